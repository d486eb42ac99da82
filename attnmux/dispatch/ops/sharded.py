"""Attention on one rank's share of the batch or the heads, and so on DTensors that are sharded that way."""

import math
from typing import Any

import torch
from torch import Tensor

from attnmux.backends._math.dropout import draw_state
from attnmux.dispatch.ops.attention import results_of
from attnmux.problem import Extras, Options

_HEADS = -3


def is_dtensor(tensor: Any) -> bool:
    # By name, because importing DTensor is slow, and fails where torch was built without it.
    return type(tensor).__name__ == "DTensor"


def draw_shard_state(options: Options, device: torch.device, shard: int) -> Tensor | None:
    """Ranks are often seeded alike, so the shard's number goes into the state, or all would drop the same scores."""
    return draw_state(device) + shard if options.dropout_p > 0 else None


def _shared_by_replicas(state: Tensor | None, mesh: Any, axes: list[int | None]) -> Tensor | None:
    """Ranks may also be seeded apart, and yet those that hold the same shard must drop the same scores."""
    from torch.distributed.tensor import DTensor, Partial, Replicate

    if state is None or None not in axes:
        return state
    placements = [Partial("max") if axis is None else Replicate() for axis in axes]
    return DTensor.from_local(state, mesh, placements, run_check=False).full_tensor()


def sharding_refusal(query: Any, key: Any, value: Any) -> str | None:
    """Why these tensors, of which one is a DTensor, cannot be served rank by rank."""
    from torch.distributed.tensor import Shard

    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not is_dtensor(tensor) or tensor.device_mesh != query.device_mesh:
            return f"with a DTensor in the call, {name} must be a DTensor too, on query's mesh"
        for placement in tensor.placements:
            by_batch_or_head = type(placement) is Shard and placement.dim < tensor.dim() - 2
            if not (by_batch_or_head or placement.is_replicate() or placement.is_partial()):
                return (
                    f"{name} must be sharded by batch or head, got {placement!r} of {tensor.dim()} dimensions; "
                    "attnmux.distributed serves sharded sequences"
                )
        if tensor.dim() != query.dim() or any(tensor.shape[i] > query.shape[i] for i in range(query.dim() - 2)):
            return f"a DTensor query must not be broadcast, but it is {tuple(query.shape)} and {name} is {tensor.shape}"
    return None


def _local(tensor: Any, mesh: Any, axes: list[int | None]) -> Any:
    """This rank's part, where each mesh dimension cuts the axis that it names, counted from the end."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    if tensor is None:
        return None
    if not is_dtensor(tensor):
        tensor = DTensor.from_local(tensor, mesh, [Replicate()] * len(axes), run_check=False)
    placements: list[Any] = []
    gradients: list[Any] = []
    for axis in axes:
        is_cut = axis is not None and tensor.dim() >= -axis and tensor.shape[axis] != 1
        placements.append(Shard(tensor.dim() + axis) if is_cut else Replicate())
        gradients.append(Partial() if axis is not None and not is_cut else placements[-1])
    return tensor.redistribute(mesh, placements).to_local(grad_placements=gradients)


def _with_whole_groups(tensor: Any, heads: int, head_shards: int) -> Any:
    """Repeats KV heads that cannot be cut where the query's are."""
    from torch.distributed.tensor import DTensor, Replicate

    if head_shards == 1 or tensor.shape[_HEADS] in (1, heads) or tensor.shape[_HEADS] % head_shards == 0:
        return tensor
    mesh = tensor.device_mesh
    repeated = tensor.full_tensor().repeat_interleave(heads // tensor.shape[_HEADS], _HEADS)
    return DTensor.from_local(repeated, mesh, [Replicate()] * mesh.ndim, run_check=False)


def _whole(local: Tensor, mesh: Any, placements: list[Any], shape: tuple[int, ...], tokens_first: bool) -> Any:
    """The caller names the memory order, because a part with a single head would not show it."""
    from torch.distributed.tensor import DTensor

    order = list(range(len(shape)))
    if tokens_first:
        order[-3], order[-2] = order[-2], order[-3]
    strides = tuple([math.prod([shape[inner] for inner in order[place + 1 :]]) for place in order])
    local = local.permute(order).contiguous().permute(order)
    return DTensor.from_local(local, mesh, placements, run_check=False, shape=torch.Size(shape), stride=strides)


def attend(query: Any, key: Any, value: Any, extras: Extras, options: Options, out: Tensor | None) -> Any:
    """The dense call on DTensors, whose whole shapes have been checked. The result is sharded as the query is."""
    from torch.distributed.tensor import Replicate

    if out is not None or extras.cu_seqlens_q is not None:
        raise ValueError("DTensors go with neither out= nor packed sequences; pass their to_local() instead")
    if (refusal := sharding_refusal(query, key, value)) is not None:
        raise ValueError(refusal)
    mesh = query.device_mesh
    axes = [each.dim - query.dim() if each.is_shard() else None for each in query.placements]
    axes = [None if axis is None or query.shape[axis] == 1 else axis for axis in axes]
    head_shards = math.prod([mesh.size(at) for at, axis in enumerate(axes) if axis == _HEADS])
    shard = 0
    for at, axis in enumerate(axes):
        shard = shard if axis is None else shard * mesh.size(at) + mesh.get_local_rank(at)

    heads = query.shape[_HEADS] if query.dim() > 2 else 1
    shared = [_local(_with_whole_groups(tensor, heads, head_shards), mesh, axes) for tensor in (key, value)]
    head_axes = [None if axis is None else axis + 2 for axis in axes]  # of tensors whose last axis is the heads
    extras = Extras(
        attn_mask=_local(extras.attn_mask, mesh, axes),
        tile_mask=_local(extras.tile_mask, mesh, axes),
        tile_bits=extras.tile_bits,
        alibi_slopes=_local(extras.alibi_slopes, mesh, head_axes),
        sinks=_local(extras.sinks, mesh, head_axes),
        rng_state=_shared_by_replicas(draw_shard_state(options, query.device, shard), mesh, axes),
    )
    result, *per_row = results_of(_local(query, mesh, axes), shared[0], shared[1], extras, options)
    placements = [Replicate() if axis is None else each for axis, each in zip(axes, query.placements, strict=True)]

    rows = tuple(query.shape[:-1])
    tokens_first = query.dim() > 2 and query.stride(_HEADS) < query.stride(-2)
    result = _whole(result, mesh, placements, (*rows, value.shape[-1]), tokens_first)
    return (result, *[_whole(each, mesh, placements, rows, False) for each in per_row]) if per_row else result
