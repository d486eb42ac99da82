"""Which backend would serve a call, and why not the others."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from attnmux.backends import _registry
from attnmux.dispatch import arguments, jagged, plan, select
from attnmux.dispatch.autograd import is_transformed, wants_gradient
from attnmux.dispatch.overlap import check_writable


@dataclass(frozen=True, repr=False)
class Explanation:
    backend: str | None  # None when every backend refuses
    refusals: dict[str, list[str]]  # all the reasons of each backend that refuses
    times: dict[str, float] = field(default_factory=dict)  # in seconds, under `attnmux.backends.benchmark`

    def __repr__(self) -> str:
        rows = [("backend", "verdict", "time or reasons" if self.times else "reasons")]
        for name in _registry.BACKENDS:
            verdict = "chosen" if name == self.backend else "refuses" if name in self.refusals else "accepts"
            time = f"{self.times[name] * 1e6:.1f} us" if name in self.times else ""
            first, *rest = self.refusals[name] if verdict == "refuses" else [time]
            rows += [(name, verdict, first), *(("", "", reason) for reason in rest)]
        width = max(len(row[0]) for row in rows)
        return "\n".join(f"{name:{width}}  {verdict:7}  {reason}".rstrip() for name, verdict, reason in rows)


def explain(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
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
    deterministic: bool | None = None,
    out: Tensor | None = None,
    backend: str | Sequence[str] | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
) -> Explanation:
    """Says how `scaled_dot_product_attention` would serve these arguments, without running it.

    Only with `attnmux.backends.benchmark` set does anything run: the backends are timed, as by a first call. With
    `cu_seqlens_q` and `cu_seqlens_k`, the tensors hold packed sequences, as for `varlen_attention`.

    Returns:
        An object that prints as a table. `.backend` is the chosen backend's name, or None if all refuse;
        `.refusals` maps the name of each backend that refuses to all its reasons, and `.times` that of each timed
        one to its seconds.
    """
    if jagged.is_jagged(query):
        refused = {"attn_mask": attn_mask, "out": out, "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
        query, key, value, cu_seqlens_q, cu_seqlens_k = jagged.unpack(query, key, value, **refused)
    query, key, value, extras, options, geometry = arguments.parse(
        query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa,
        causal_align, window, softcap, alibi_slopes, sinks, return_lse, deterministic, backend,
        cu_seqlens_q, cu_seqlens_k,
    )  # fmt: skip
    needs_grad = wants_gradient(query, key, value, extras)
    transformed = is_transformed(query, key, value, *extras)
    if out is not None:
        arguments.check_out(out, query, geometry.out_shape, needs_grad)
        if not transformed and arguments.PLAIN_OR_NONE.issuperset(map(type, (out, query, key, value, *extras))):
            check_writable(out, query, key, value, extras)
    call, problem = plan.describe(
        geometry, query, extras, options, needs_grad, plan.wants_mask_gradient(extras, needs_grad)
    )
    problem = problem._replace(transformed=transformed)
    allowed = plan.allowed_names(options)
    trial = plan.trial_for(problem, call, geometry, (query, key, value), extras)
    can_run = not transformed and not any(map(is_fake, (query, key, value)))
    times = select.race(trial, allowed) if trial is not None and can_run else {}
    accepting, refusals = select.survey(problem, allowed)
    return Explanation(next(iter(times or accepting), None), refusals, times)
