"""The dense call inside torch's `context_parallel`, as ring or Ulysses attention over its mesh."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from attnmux._private import is_fake, require
from attnmux.backends import _device
from attnmux.dispatch.inputs import context_parallel, jagged
from attnmux.dispatch.inputs.arguments import Scalars
from attnmux.dispatch.inputs.interception import is_transformed, wants_gradient
from attnmux.dispatch.inputs.shapes import check_out
from attnmux.dispatch.ops.sharded import is_dtensor
from attnmux.distributed import _call, _ring, _ulysses
from attnmux.distributed._group import agree, find_group, uncompiled
from attnmux.problem import OPEN, Extras

_NAME = "attention inside context_parallel"

_compared_wrapper: object = None


def _must_compare(context: context_parallel.Context, device: torch.device) -> bool:
    """Comparing the ranks' calls waits for a GPU. There only the first is compared, which finds unequal shares."""
    global _compared_wrapper
    is_first, _compared_wrapper = context.wrapper is not _compared_wrapper, context.wrapper
    return device.type == "cpu" or (is_first and not _device.is_capturing(device))


def _local(tensor: Any, mesh: Any) -> Any:
    """Torch's wrapper hands over each rank's share as a DTensor."""
    if not is_dtensor(tensor):
        return tensor
    if tensor.device_mesh != mesh or not tensor.placements[0].is_shard(2):
        raise NotImplementedError(
            f"{_NAME} takes DTensors only if they are sharded by sequence over its mesh, got {tensor.placements} "
            f"over {tensor.device_mesh}; pass their to_local()"
        )
    return tensor.to_local()


def _needs_whole_rows(shards: _call.Shards) -> bool:
    """Whether the call runs as Ulysses attention."""
    extras, options = shards.extras, shards.options
    return options.left != OPEN or options.right > 0 or extras.alibi_slopes is not None or extras.sinks is not None


def _break_graph(context: context_parallel.Context) -> NoReturn:
    """Under `activate`, where `torch.compile` meets us inside torch's op, and takes this error for a graph break."""
    from attnmux._private import SKIP_FRAME, FrameStrategy, set_frame_strategy

    # It would go on to compile the DTensor code that torch's wrapper calls, one function at a time, and fail.
    require("SKIP_FRAME")
    set_frame_strategy(context.wrapper.__code__, FrameStrategy(SKIP_FRAME, SKIP_FRAME))
    raise NotImplementedError(f"{_NAME} cannot be traced; compile without fullgraph=True")


@uncompiled
def attend(query: Any, key: Any, value: Any, extras: Extras, scalars: Scalars, out: Tensor | None) -> Any:
    if jagged.is_jagged(query):
        context_parallel.refuse("a call on jagged tensors")
    context = context_parallel.current()
    if is_fake(query):
        _break_graph(context)
    group = find_group(context.mesh)

    def parse() -> tuple[_call.Shards, dict[str, Any]]:
        if extras.attn_mask is not None or extras.tile_mask is not None:
            raise NotImplementedError(
                f"{_NAME} takes no attn_mask, since each rank has only a part of it; use is_causal or window"
            )
        local_query, local_key, local_value = (_local(tensor, context.mesh) for tensor in (query, key, value))
        shards, shared = _call.parse(_NAME, context.layout, local_query, local_key, local_value, extras, scalars)
        if shards.options.return_max_logit:
            raise NotImplementedError(f"{_NAME} has no return_max_logit")
        if is_transformed(*shards[:3], *shards.extras):
            raise NotImplementedError(f"{_NAME} supports neither torch.func transforms nor forward-mode AD")
        if _needs_whole_rows(shards) and shards.query.shape[1] % group.size:
            raise NotImplementedError(
                f"with window, alibi_slopes or sinks, {_NAME} needs the number of ranks, {group.size}, to divide the "
                f"heads of query, {shards.query.shape[1]}"
            )
        if out is not None:
            shape = (*shards.query.shape[:3], shards.value.shape[3])
            check_out(out, shards.query, shape, wants_gradient(*shards[:4]))
        return shards, shared

    shards = agree(group, _must_compare(context, getattr(query, "device", torch.device("cpu"))), parse)
    results = list((_ulysses if _needs_whole_rows(shards) else _ring).attend(shards, group, context.layout))
    if out is not None:
        results[0] = out.copy_(results[0])
    if is_dtensor(query):
        results = [type(query).from_local(each, context.mesh, query.placements, run_check=False) for each in results]
    return tuple(results) if shards.options.return_lse else results[0]
