"""Ring attention: each rank keeps its queries, and takes from each other rank in turn the keys that they see."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from attnmux.backends._interface import Saved
from attnmux.backends._layout import dense_strides
from attnmux.dispatch.inputs import context_parallel
from attnmux.dispatch.inputs.arguments import Scalars
from attnmux.dispatch.ops.sharded import draw_shard_state
from attnmux.distributed import _call
from attnmux.distributed._group import Group, agree, find_group, uncompiled
from attnmux.distributed._partial import Part, for_training, merged
from attnmux.distributed._placement import Band, count
from attnmux.distributed._rows import Rows, rows_at
from attnmux.distributed._schedule import Schedule, Step, schedule
from attnmux.distributed._transfers import Move, Transfer, connect
from attnmux.problem import NO_EXTRAS, Extras, Options, stats_dtype


def _visits(group: Group, steps: Sequence[Step], key: Tensor, value: Tensor) -> Iterator[tuple[Step, list[Tensor]]]:
    """Each step with its keys and values. The next ones travel while the caller computes."""
    held = [key, value]
    for step, after in itertools.pairwise(steps):
        sent = rows_at(after.sent, key.device)
        transfer = Transfer(group, (key[sent], value[sent]), after.target, count(after.wanted), after.source)
        yield step, held
        held = transfer.wait()
    yield steps[-1], held


def _before_any_key(query: Tensor, value: Tensor, sinks: Tensor | None, plan: Schedule) -> tuple[Tensor, Tensor]:
    """The output and statistics so far. A sink enters here, and so once."""
    wide, shape = stats_dtype(query.dtype), (*query.shape[:3], value.shape[3])
    out = query.new_empty_strided(shape, dense_strides(shape, query.stride()), dtype=wide).zero_()
    stats = query.new_zeros(*query.shape[:3], 2, dtype=wide)
    stats[..., 1].fill_(-torch.inf)
    if sinks is not None:
        logits = sinks.to(wide)[:, None]
        is_off = logits == -torch.inf
        stats[rows_at(plan.rows, query.device)] = torch.stack((logits.where(~is_off, 0), logits.where(is_off, 0)), -1)
    return out, stats


def _sinks_gradient(sinks: Tensor, saved: Saved, grad_out: Tensor, grad_lse: Tensor | None, rows: Rows) -> Tensor:
    """That of this rank's rows."""
    offset, log_sum = saved.stats[rows].unbind(-1)
    delta = (grad_out[rows].to(offset.dtype) * saved.out[rows]).sum(-1)
    grad_scores = -delta if grad_lse is None else grad_lse[rows] - delta
    weights = (sinks.to(offset.dtype)[:, None] - offset - log_sum).exp()
    return (weights * grad_scores).masked_fill(log_sum == -torch.inf, 0).sum((0, 2)).to(sinks.dtype)


class _Ring(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        group: Group,
        options: Options,
        plan: Schedule,
    ) -> Any:
        if any(ctx.needs_input_grad):
            options = for_training(query, key, value, options)
        out, stats = _before_any_key(query, value, sinks, plan)
        # One draw, however many calls this rank makes, so that generators which were seeded alike stay alike.
        first_state = draw_shard_state(options, query.device, group.rank)
        rng_states: list[Tensor | None] = []
        for step, held in _visits(group, plan.steps, key, value):
            for blocks in step.calls:
                rng_state = None if first_state is None else first_state + group.size * len(rng_states)
                part = Part(blocks, options, rng_state, query.device)
                part_out, part_stats = part.forward(query, held[0], held[1], any(ctx.needs_input_grad))
                rows, part_out = part.queries, part_out.to(out.dtype)
                if rng_states or sinks is not None:
                    part_out, part_stats = merged((out[rows], part_out), (stats[rows], part_stats))
                out[rows], stats[rows] = part_out, part_stats
                rng_states.append(part.extras.rng_state)
        out = out.to(query.dtype)
        ctx.save_for_backward(query, key, value, out, stats, None if sinks is None else sinks.clone(), *rng_states)
        ctx.group, ctx.options, ctx.plan = group, options, plan
        ctx.set_materialize_grads(False)
        return out, stats.sum(-1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> Any:  # type: ignore[override]
        query, key, value, out, stats, sinks, *rng_states = ctx.saved_tensors
        saved, states = Saved(query, key, value, out, stats, NO_EXTRAS), iter(rng_states)
        grad_out = torch.zeros_like(out) if grad_out is None else grad_out
        grad_query, *totals = (torch.zeros_like(tensor, dtype=stats.dtype) for tensor in (query, key, value))
        returning: list[tuple[Transfer, Rows]] = []

        def add_returned() -> None:
            while returning:
                transfer, rows = returning.pop()
                for total, grad in zip(totals, transfer.wait(), strict=True):
                    total[rows] += grad

        for step, held in _visits(ctx.group, ctx.plan.steps, key, value):
            is_own = step.source == ctx.group.rank
            sums = totals if is_own else [torch.zeros_like(tensor) for tensor in held]
            for blocks in step.calls:
                part = Part(blocks, ctx.options, next(states), query.device)
                grads = part.backward(saved._replace(key=held[0], value=held[1]), grad_out, grad_lse)
                for total, rows, grad in zip(
                    (grad_query, *sums), (part.queries, part.keys, part.keys), grads, strict=True
                ):
                    total[rows] += grad
            add_returned()
            if not is_own:  # the gradients go back to their keys' rank during the next step
                transfer = Transfer(ctx.group, sums, step.source, count(step.sent), step.target)
                returning.append((transfer, rows_at(step.sent, query.device)))
        grad_sinks = None
        if ctx.needs_input_grad[3]:
            grad_sinks = _sinks_gradient(sinks, saved, grad_out, grad_lse, rows_at(ctx.plan.rows, query.device))
        add_returned()
        return *(grad.to(query.dtype) for grad in (grad_query, *totals)), grad_sinks, None, None, None


def attend(shards: _call.Shards, group: Group, layout: str) -> tuple[Tensor, ...]:
    """The output, and the LSE if it was asked for."""
    query, key, value, extras, options, offsets = shards
    band = Band(options.left, options.right)
    plan = schedule(offsets, query.shape[2], key.shape[2], band, layout, group.rank, group.size)
    connect(group, query.device)
    if plan.route is not None:
        query, key, value = (Move.apply(tensor, plan.route, group, 0.0) for tensor in (query, key, value))
    with context_parallel.suspended():
        results = _Ring.apply(query, key, value, extras.sinks, group, options, plan)[: 2 if options.return_lse else 1]
    if plan.route is None:
        return tuple(results)
    back = plan.route.reverse()
    return tuple(
        Move.apply(each, back, group, no_key) for each, no_key in zip(results, (0.0, -torch.inf), strict=False)
    )


@uncompiled
def ring_attention(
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
    sinks: Tensor | None = None,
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
        layout: "contiguous" or "zigzag", as given to `shard_sequence`. Where it gives the ranks unequal work, the
            tokens are moved, and the results moved back. "zigzag" saves that for one causal document.
        cu_seqlens: the n + 1 rising offsets of n documents in the whole sequence, the same on every rank and for the
            whole batch. A query sees only its own document, and rows outside all give output and gradient 0. The host
            reads the offsets, so keep them on the CPU to save a wait for the device.
        sinks: (H,). Their gradient, like a weight's, is the sum over the ranks.
        check_ranks: first compares the call between the ranks, which waits for the device. Without that, a
            difference may hang or give wrong results.

    The other arguments are those of `attnmux.scaled_dot_product_attention`.

    Returns:
        This rank's share of the output; with `return_lse`, (output, lse).
    """
    ranks = find_group(group)
    scalars = Scalars(
        window, dropout_p, is_causal, scale, enable_gqa, "top_left", softcap, return_lse, deterministic, backend
    )

    def parse() -> tuple[_call.Shards, dict[str, Any]]:
        parsed = _call.parse("ring_attention", layout, query, key, value, Extras(sinks=sinks), scalars)
        return _call.with_documents(*parsed, cu_seqlens, ranks.size)

    shards = agree(ranks, check_ranks, parse)
    results = attend(shards, ranks, layout)
    return results if shards.options.return_lse else results[0]
