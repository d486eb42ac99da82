"""Ring attention: each rank keeps its queries, and the keys and values travel from rank to rank."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from attnmux.backends._interface import Saved
from attnmux.dispatch.api.merge import merge_attn_states
from attnmux.dispatch.inputs import context_parallel
from attnmux.dispatch.inputs.arguments import Scalars
from attnmux.dispatch.ops import attention
from attnmux.dispatch.ops.sharded import draw_shard_state
from attnmux.distributed import _call
from attnmux.distributed._group import Group, agree, find_group, uncompiled
from attnmux.distributed._layouts import Relayout, piece_length
from attnmux.problem import OPEN, Extras, Options, stats_dtype

_ALL = slice(None)


class Block(NamedTuple):
    """What a rank computes of its queries and of the keys that it holds at one step."""

    queries: slice
    keys: slice
    causal: bool


def block_of(rank: int, source: int, share: int, causal: bool) -> Block:
    """For the keys of rank `source`. Causal attention takes the zigzag layout, in which each block is half a square."""
    if not causal or source == rank:
        return Block(_ALL, _ALL, causal)
    if source < rank:  # their early piece precedes both of ours, and their late one follows both
        return Block(_ALL, slice(piece_length(source, share)), False)
    return Block(slice(piece_length(rank, share), None), _ALL, False)  # both of theirs lie between ours


class _Transfer:
    """Tensors on their way to the next rank, and their like from the previous one."""

    def __init__(self, group: Group, tensors: Sequence[Tensor]) -> None:
        after, before = (dist.get_global_rank(group.handle, (group.rank + step) % group.size) for step in (1, -1))
        self._sent = [tensor.contiguous() for tensor in tensors]
        self._received = [torch.empty_like(tensor) for tensor in self._sent]
        sends = [dist.P2POp(dist.isend, tensor, after, group.handle) for tensor in self._sent]
        receives = [dist.P2POp(dist.irecv, tensor, before, group.handle) for tensor in self._received]
        self._requests = dist.batch_isend_irecv(sends + receives)

    def wait(self) -> list[Tensor]:
        for request in self._requests:
            request.wait()
        return self._received


def _steps(group: Group, options: Options, key: Tensor, value: Tensor) -> Iterator[tuple[Block, Options, list[Tensor]]]:
    """Each step's block, options, keys and values. The next ones travel while the caller computes."""
    held = [key, value]
    for step in range(group.size):
        transfer = _Transfer(group, held) if step + 1 < group.size else None
        block = block_of(group.rank, (group.rank - step) % group.size, key.shape[2], options.right == 0)
        block_options = options._replace(right=0 if block.causal else OPEN, return_lse=True)
        yield block, block_options, [tensor[:, :, block.keys] for tensor in held]
        if transfer is not None:
            held = transfer.wait()


class _Ring(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, group: Group, options: Options) -> Any:
        wide, trains, rng_states = stats_dtype(query.dtype), any(ctx.needs_input_grad), []
        for step, (block, block_options, held) in enumerate(_steps(group, options, key, value)):
            extras = Extras(rng_state=draw_shard_state(options, query.device, group.rank))
            rows = _ALL, _ALL, block.queries
            inputs = query[rows], held[0], held[1], extras, block_options
            if trains:
                *_, part, stats, extras = attention.call_forward_for_backward(*inputs)
            else:
                part, stats = attention.call_forward(*inputs, False)
            rng_states.append(extras.rng_state)
            if step == 0:  # a copy, since a checkpoint may have saved the part
                out, lse = part.to(wide, copy=True), stats.sum(-1)
            else:
                out[rows], lse[rows] = merge_attn_states((out[rows], part.to(wide)), (lse[rows], stats.sum(-1)))
        out = out.to(query.dtype)
        ctx.save_for_backward(query, key, value, out, lse, *rng_states)
        ctx.group, ctx.options = group, options
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> Any:  # type: ignore[override]
        query, key, value, out, lse, *rng_states = ctx.saved_tensors
        grad_out = torch.zeros_like(out) if grad_out is None else grad_out
        # The whole row's statistics serve every block. A log-sum of exactly 0 would mark them as rounded away, and
        # have them computed again from the block alone.
        stats = torch.stack((lse, torch.full_like(lse, torch.finfo(lse.dtype).tiny)), -1)
        grad_query = torch.zeros_like(query, dtype=lse.dtype)
        # The gradients of a rank's keys and values follow them round the ring, one step behind.
        sums = [tensor.new_zeros(tensor.shape, dtype=lse.dtype) for tensor in (key, value)]
        transfer = None
        for step, (block, options, held) in enumerate(_steps(ctx.group, ctx.options, key, value)):
            rows = _ALL, _ALL, block.queries
            extras = Extras(rng_state=rng_states[step])
            saved = Saved(query[rows], held[0], held[1], out[rows], stats[rows].contiguous(), extras)
            row_grad_lse = None if grad_lse is None else grad_lse[rows]
            grads = attention.call_backward(saved, options, grad_out[rows], row_grad_lse, False, False)
            grad_query[rows].add_(grads.query)
            sums = sums if transfer is None else transfer.wait()
            for total, grad in zip(sums, (grads.key, grads.value), strict=True):
                total[:, :, block.keys].add_(grad)
            transfer = _Transfer(ctx.group, sums) if ctx.group.size > 1 else None
        sums = sums if transfer is None else transfer.wait()
        return *(grad.to(query.dtype) for grad in (grad_query, *sums)), None, None


def attend(shards: _call.Shards, group: Group, layout: str) -> tuple[Tensor, ...]:
    """The output, and the LSE if it was asked for."""
    tensors, options = shards[:3], shards.options
    moves = options.right == 0 and layout == "contiguous" and group.size > 1
    if moves:
        tensors = tuple(Relayout.apply(tensor, 2, group, "contiguous", "zigzag") for tensor in tensors)
    with context_parallel.suspended():
        results = _Ring.apply(*tensors, group, options)[: 2 if options.return_lse else 1]
    return tuple(Relayout.apply(result, 2, group, "zigzag", "contiguous") if moves else result for result in results)


@uncompiled
def ring_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    group: Any = None,
    layout: str = "contiguous",
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = True,
    softcap: float | None = None,
    return_lse: bool = False,
    deterministic: bool | None = None,
    backend: str | Sequence[str] | None = None,
    check_ranks: bool = True,
) -> Any:
    """Attention over a sharded sequence, passing keys and values round the ranks. All ranks of the group call it.

    Args:
        query: (B, H, S / ranks, D), this rank's share.
        key: (B, Hk, Sk / ranks, D).
        value: (B, Hk, Sk / ranks, Dv).
        group: a process group or a 1-D device mesh; all ranks by default.
        layout: "contiguous" or "zigzag", as given to `shard_sequence`. Causal attention always computes in the
            second, so tensors that are already in it save a move there and back.
        check_ranks: first compares the call between the ranks, which waits for the device. Without that, a
            difference may hang or give wrong results.

    The other arguments are those of `attnmux.scaled_dot_product_attention`.

    Returns:
        This rank's share of the output; with `return_lse`, (output, lse).
    """
    ranks = find_group(group)
    scalars = Scalars(
        None, dropout_p, is_causal, scale, enable_gqa, "top_left", softcap, return_lse, deterministic, backend
    )
    shards = agree(
        ranks, check_ranks, lambda: _call.parse("ring_attention", layout, query, key, value, Extras(), scalars)
    )
    results = attend(shards, ranks, layout)
    return results if shards.options.return_lse else results[0]
