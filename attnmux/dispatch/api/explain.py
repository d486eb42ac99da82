"""Which backend would serve a call, and why not the others."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from attnmux._checks import check_tensor
from attnmux._private import is_fake
from attnmux.backends import _registry
from attnmux.dispatch.api.paged import with_scales
from attnmux.dispatch.inputs import fp8, jagged
from attnmux.dispatch.inputs.arguments import Scalars, with_rare
from attnmux.dispatch.inputs.autocast import without_autocast
from attnmux.dispatch.inputs.interception import PLAIN_OR_NONE, is_transformed, may_have_tangent
from attnmux.dispatch.inputs.kvcache import check_hint
from attnmux.dispatch.inputs.overlap import check_writable
from attnmux.dispatch.inputs.shapes import check_out
from attnmux.dispatch.masks.tile_mask import TileMask, dense_extras
from attnmux.dispatch.planning import describe, select, timing, whole_masks
from attnmux.dispatch.planning.fp8_operands import fused_plan
from attnmux.dispatch.planning.plan import parse_request
from attnmux.dispatch.planning.transformed import tangent_features
from attnmux.problem import INDEX_DTYPES, Extras, Feature


@dataclass(frozen=True, repr=False)
class Explanation:
    backend: str | None  # None when every backend refuses
    refusals: dict[str, list[str]]  # all the reasons of each backend that refuses
    times: dict[str, float] = field(default_factory=dict)  # in seconds, the fastest first, where timing chooses
    precision: str | None = None  # "8bit" if the call permits that or has fp8 operands, and would get it
    why_not_8bit: list[str] = field(default_factory=list)  # if it permits that, and would not

    def _verdict(self, name: str) -> str:
        if name == self.backend:
            return "chosen"
        return "refuses" if name in self.refusals else "accepts"

    def __repr__(self) -> str:
        rows = [("backend", "verdict", "time or reasons" if self.times else "reasons")]
        for name in dict.fromkeys(filter(None, (*_registry.BACKENDS, self.backend))):
            verdict = self._verdict(name)
            time = f"{self.times[name] * 1e6:.1f} us" if name in self.times else ""
            first, *rest = self.refusals[name] if verdict == "refuses" else [time]
            rows += [(name, verdict, first), *(("", "", reason) for reason in rest)]
        width = max(len(row[0]) for row in rows)
        lines = [f"{name:{width}}  {verdict:7}  {reason}".rstrip() for name, verdict, reason in rows]
        lines += ["runs in 8 bits"] if self.precision else []
        lines += [f"does not run in 8 bits: {'; '.join(self.why_not_8bit)}"] if self.why_not_8bit else []
        return "\n".join(lines)


def explain_call(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    extras: Extras,
    scalars: Scalars,
    out: Tensor | None,
    max_seqlen_q: int | None = None,
) -> Explanation:
    if fp8.is_operand(query):
        with without_autocast(query):
            checked = fp8.check(query, key, value, extras, scalars, out)
            if plan := fused_plan(checked):
                refusals = select.eligible_backends(plan.choice.problem)[1]
                return Explanation(plan.choice.backend, refusals, precision="8bit")
            return explain_call(*fp8.widen(checked)[:5], None, max_seqlen_q)
    request, geometry = parse_request(query, key, value, extras, scalars, out, max_seqlen_q)
    query, key, value, extras, options, needs_grad, *_ = request
    transformed = is_transformed(query, key, value, *extras)
    if out is not None:
        check_out(out, query, geometry.out_shape, needs_grad)
        if not transformed and PLAIN_OR_NONE.issuperset(map(type, (out, query, key, value, *extras))):
            check_writable(out, query, key, value, extras)
    call = describe.make_call(request, geometry)
    problem = describe.make_problem(request, geometry, call)
    if extras.seq_lens is None and may_have_tangent(query, key, value, *extras):  # its backward is chosen apart
        problem = problem._replace(features=problem.features - {Feature.GRADIENTS})
        problem = problem.needing(*tangent_features(extras, options))
    trial = describe.trial_for(request, geometry, call, problem)
    can_run = not transformed and not any(map(is_fake, (query, key, value)))
    times = select.race(trial) if trial is not None and can_run else None
    if (whole := whole_masks.with_bool_mask(problem)) is not None:
        problem, times = whole, None
    accepting, refusals = select.eligible_backends(problem)
    chosen, finished = next(iter(accepting), None), {}
    if trial is not None and times is not None:
        chosen = timing.winner(trial, times)
        finished = {name: times[name] for name in sorted(times, key=times.__getitem__) if times[name] < math.inf}
    if chosen is None or options.precision is None:
        return Explanation(chosen, refusals, finished)
    reasons = _registry.BACKENDS[chosen].why_not_8bit(problem)
    return Explanation(chosen, refusals, finished, None if reasons else options.precision, reasons)


def explain(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | TileMask | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    causal_align: str = "top_left",
    window: Sequence[int | None] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    return_max_logit: bool = False,
    deterministic: bool | None = None,
    out: Tensor | None = None,
    backend: str | Sequence[str] | None = None,
    q_scale: Tensor | float | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    precision: str | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
) -> Explanation:
    """Says how `scaled_dot_product_attention` would serve these arguments, without running it.

    Only where timing chooses the backend does anything run: the backends are timed, as by a first call. With
    `cu_seqlens_q` and `cu_seqlens_k`, the tensors hold packed sequences, as for `varlen_attention`.

    Returns:
        An object that prints as a table. `.backend` is the chosen backend's name, or None if all refuse.
        `.refusals` maps the name of each backend that refuses to all its reasons, and `.times` that of each timed one
        to its seconds. With `precision`, `.precision` is "8bit", or else None and `.why_not_8bit` has the reasons.

    Example:
        >>> query, key, value = torch.randn(3, 2, 8, 128, 64)
        >>> explanation = attnmux.explain(query, key, value, softcap=30.0)
        >>> explanation.backend, explanation.refusals["torch"]
        ('math', ['does not support softcap'])
    """
    extras = dense_extras(query, key, attn_mask, alibi_slopes, sinks, cu_seqlens_q, cu_seqlens_k)
    if jagged.is_jagged(query):
        query, key, value, extras = jagged.unpack(query, key, value, extras, out)
    scalars = window, dropout_p, is_causal, scale, enable_gqa, causal_align, softcap, return_lse, deterministic, backend
    rare = return_max_logit, precision, q_scale, k_scale, v_scale, out_dtype
    return explain_call(query, key, value, extras, Scalars(*with_rare(scalars, *rare)), out)


def explain_paged(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor | None,
    seq_lens: Tensor,
    *,
    is_causal: bool = True,
    enable_gqa: bool = True,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    num_splits: int | None = None,
    tree_mask: Tensor | None = None,
    scale: float | None = None,
    causal_align: str = "bottom_right",
    window: Sequence[int | None] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    deterministic: bool | None = None,
    out: Tensor | None = None,
    backend: str | Sequence[str] | None = None,
    q_scale: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
) -> Explanation:
    """Says how `paged_attention` would serve these arguments, without running it, as `explain` does.

    Example:
        >>> cache = torch.randn(2, 16, 2, 64)
        >>> attnmux.explain_paged(torch.randn(2, 1, 8, 64), cache, cache, None, torch.tensor([16, 9])).backend
        'math'
    """
    check_tensor("seq_lens", seq_lens, None, INDEX_DTYPES)
    scalars: tuple[Any, ...] = (
        window, 0.0, is_causal, scale, enable_gqa, causal_align, softcap, return_lse, deterministic, backend, num_splits
    )  # fmt: skip
    scalars, k_tensor, v_tensor = with_scales(scalars, query, key_cache, q_scale, k_scale, v_scale, out_dtype)
    extras = Extras(
        alibi_slopes=alibi_slopes, sinks=sinks, cu_seqlens_q=cu_seqlens_q, seq_lens=seq_lens, block_table=block_table,
        k_scale=k_tensor, v_scale=v_tensor, tree_mask=tree_mask,
    )  # fmt: skip
    return explain_call(query, key_cache, value_cache, extras, Scalars(*scalars), out, check_hint(max_seqlen_q))
