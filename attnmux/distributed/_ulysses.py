"""Ulysses attention: the ranks trade a share of the tokens for a share of the heads, attend, and trade back."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from attnmux.dispatch.inputs import context_parallel
from attnmux.dispatch.inputs.arguments import Scalars
from attnmux.dispatch.ops import attention
from attnmux.dispatch.ops.sharded import draw_shard_state
from attnmux.distributed import _call
from attnmux.distributed._group import Group, agree, find_group, uncompiled
from attnmux.distributed._layouts import to_natural_order, to_stacked_order
from attnmux.distributed._rows import pack, unpack, upload
from attnmux.problem import Extras, Options


class _AllToAll(torch.autograd.Function):
    """Sends entry r of the first dimension to rank r, and puts what rank r sends in its place."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group) -> Tensor:
        ctx.group = group
        sent = tensor.contiguous()
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=group.handle)
        return received

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        return _AllToAll.apply(grad, ctx.group), None


# Both trades go as (ranks, tokens, batch, heads, dim), so that the ranks' tokens join without another copy.
def _gather_tokens(tensor: Tensor, group: Group, layout: str) -> Tensor:
    heads = tensor.shape[1] // group.size
    stacked = _AllToAll.apply(tensor.unflatten(1, (group.size, heads)).permute(1, 3, 0, 2, 4), group).flatten(0, 1)
    return to_natural_order(stacked, 0, group.size, layout).permute(1, 2, 0, 3)


def _gather_heads(tensor: Tensor, group: Group, layout: str) -> Tensor:
    stacked = to_stacked_order(tensor.permute(2, 0, 1, 3), 0, group.size, layout)
    received: Tensor = _AllToAll.apply(stacked.unflatten(0, (group.size, len(stacked) // group.size)), group)
    return received.permute(2, 1, 0, 3, 4).flatten(2, 3).transpose(1, 2)


def _own_heads(tensor: Tensor | None, group: Group) -> Tensor | None:
    if tensor is None or tensor.shape[-1:] in ((), (1,)):
        return tensor
    return tensor.chunk(group.size, -1)[group.rank]


def _attend_whole(
    query: Tensor, key: Tensor, value: Tensor, extras: Extras, options: Options, offsets: Sequence[int] | None
) -> tuple[Tensor, Tensor]:
    if offsets is None:
        return attention.call_forward(query, key, value, extras, options, False)
    slopes, sinks = (
        None if each is None else each.expand(query.shape[:2]).flatten() for each in (extras.alibi_slopes, extras.sinks)
    )
    cu_seqlens = upload(offsets, query.device)
    extras = extras._replace(alibi_slopes=slopes, sinks=sinks, cu_seqlens_q=cu_seqlens, cu_seqlens_k=cu_seqlens)
    out, stats = attention.call_forward(pack(query), pack(key), pack(value), extras, options, False)
    return unpack(out, query), stats.unflatten(0, query.shape[:2])


def attend(shards: _call.Shards, group: Group, layout: str) -> tuple[Tensor, ...]:
    """The output, and the LSE if it was asked for."""
    tensors = list(shards[:3])
    kv_heads = shards.key.shape[1]
    if kv_heads % group.size:  # every rank needs whole KV heads
        tensors[1:] = [each.repeat_interleave(math.lcm(kv_heads, group.size) // kv_heads, 1) for each in tensors[1:]]
    query, key, value = (_gather_tokens(tensor, group, layout) for tensor in tensors)
    slopes, sinks = _own_heads(shards.extras.alibi_slopes, group), _own_heads(shards.extras.sinks, group)
    extras = Extras(None, slopes, sinks, draw_shard_state(shards.options, query.device, group.rank))
    with context_parallel.suspended():
        out, stats = _attend_whole(query, key, value, extras, shards.options, shards.offsets)
    out = _gather_heads(out, group, layout)
    if not shards.options.return_lse:
        return (out,)
    return out, _gather_heads(stats.sum(-1, keepdim=True), group, layout).squeeze(-1)


@uncompiled
def ulysses_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    group: Any = None,
    layout: str = "contiguous",
    cu_seqlens: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = True,
    window: Sequence[int | None] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    deterministic: bool | None = None,
    backend: str | Sequence[str] | None = None,
    check_ranks: bool = True,
) -> Any:
    """Attention over a sharded sequence, with each rank computing some of the heads. All ranks of the group call it.

    The arguments and results are those of `ring_attention`, and the number of ranks must divide query's heads.
    `alibi_slopes` and `sinks` cover all heads. The gradient of `sinks`, like a weight's, is the sum over the ranks.
    """
    ranks = find_group(group)

    def parse() -> tuple[_call.Shards, dict[str, Any]]:
        scalars = Scalars(
            window, dropout_p, is_causal, scale, enable_gqa, "top_left", softcap, return_lse, deterministic, backend
        )
        extras = Extras(alibi_slopes=alibi_slopes, sinks=sinks)
        parsed = _call.parse("ulysses_attention", layout, query, key, value, extras, scalars)
        if query.shape[1] % ranks.size:
            raise ValueError(
                f"the number of ranks, {ranks.size}, must divide the heads of query, {query.shape[1]}; "
                "ring_attention takes any number"
            )
        return _call.with_documents(*parsed, cu_seqlens, ranks.size)

    shards = agree(ranks, check_ranks, parse)
    results = attend(shards, ranks, layout)
    return results if shards.options.return_lse else results[0]
