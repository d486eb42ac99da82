"""A plan is all that can be worked out about a call before it runs. It holds none of the call's lengths."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from attnmux import backends
from attnmux.backends import _math, _order, _registry, _serving
from attnmux.backends._interface import Call, Kernels
from attnmux.backends._layout import dense_strides, is_usual_layout
from attnmux.dispatch import packed, record, reshape, select, timing
from attnmux.dispatch.plan_cache import Limits, PlanCache, mask_kind, signature, split_lengths
from attnmux.problem import OPEN, Extras, Geometry, Options, Outline, Problem, check_tensors, length_axis, lse_shape

_HUGE = 2**30
_LARGE_MASK = 2**31
_SMALLEST_FP32 = torch.finfo(torch.float32).tiny
_LARGEST_SOFTCAP = 2.0**100

_plans: PlanCache["Plan"] = PlanCache()


@dataclass(slots=True)
class Plan:
    kernels: Kernels
    call: Call
    options: Options
    backend: str
    fallback: select.Refusals | None
    problem: Problem
    outline: Outline

    def announce(self) -> None:
        """Reports a forward call that is about to run. Needed only with a fallback, or while something records."""
        if self.fallback is not None:
            select.report_fallback(self.fallback)
        record.count(self.backend, self.problem)


def _longest_ordinary(geometry: Geometry) -> int:
    """The greatest length at which a call is not `Problem.large`."""
    batch, heads = math.prod(geometry.batch), geometry.heads
    if batch >= 2**16 or heads >= 2**16:
        return 0
    per_token = batch * heads * (max(geometry.head_dim, geometry.value_dim) + 16)  # rows may be padded
    return min(2**15, (2**31 - 1) // max(per_token, 1))


def _shortest_huge(geometry: Geometry, extras: Extras) -> int:
    """The least length at which a call is `Problem.huge`. Our kernels count tiles of 16 tokens or more in 32 bits."""
    packed = 0 if extras.cu_seqlens_q is None else extras.cu_seqlens_q.shape[0]
    lines = max(math.prod(geometry.batch) * geometry.heads, 1)
    return 0 if lines * max(packed, 1) >= _HUGE else min(_HUGE, 16 * _HUGE // lines)


def _is_large_mask(mask: Tensor | None, queries: int, keys: int, banded: bool) -> bool:
    if mask is None:
        return False
    rows = queries if banded else math.prod(mask.shape[-2:-1])
    return bool(math.prod(mask.shape[:-2]) * rows * keys >= _LARGE_MASK)


def wants_mask_gradient(extras: Extras, needs_grad: bool) -> bool:
    return needs_grad and extras.attn_mask is not None and extras.attn_mask.requires_grad


def _band(queries: int, keys: int, extras: Extras, options: Options) -> tuple[int, int, bool]:
    """Drops a side that excludes nothing, so that more backends accept the call and no side exceeds the lengths."""
    if extras.cu_seqlens_q is None:
        diagonal = keys - queries if options.bottom_right else 0
        reach_left, reach_right, corners_differ = queries - 1 + diagonal, keys - 1 - diagonal, diagonal != 0
    else:
        reach_left = reach_right = torch.sym_max(queries, keys) - 1
        corners_differ = options.bottom_right
    left = OPEN if options.left >= reach_left else options.left
    right = OPEN if options.right >= reach_right else options.right
    return left, right, bool(corners_differ and (left != OPEN or right != OPEN or extras.alibi_slopes is not None))


def describe(
    geometry: Geometry, query: Tensor, extras: Extras, options: Options, needs_grad: bool, mask_grad: bool
) -> tuple[Call, Problem]:
    """The numbers that the kernels need, and the facts that the choice of backend needs.

    Whatever a length is compared with here must be among `length_limits`.
    """
    batch, heads, _, _, queries, keys, head_dim, value_dim, _ = geometry
    scale = 1 / math.sqrt(max(head_dim, 1)) if options.scale is None else options.scale
    sequences = math.prod(batch) if extras.cu_seqlens_q is None else extras.cu_seqlens_q.shape[0] - 1
    left, right, bottom_right = _band(queries, keys, extras, options)

    # In fp32 a cap beyond these limits would be 0 or infinite, and give NaN. The nearest one gives the same softmax.
    softcap = options.softcap
    if softcap is not None and query.dtype != torch.float64:
        softcap = min(max(softcap, _SMALLEST_FP32), _LARGEST_SOFTCAP)

    call = Call(
        scale,
        left,
        right,
        bottom_right,
        options.dropout_p,
        softcap,
        options.return_lse,
        options.deterministic,
        value_dim,
    )
    problem = Problem(
        query.device,
        query.dtype,
        int(head_dim),
        int(value_dim),
        mask_dtype=None if extras.attn_mask is None else extras.attn_mask.dtype,
        causal=bool(right == 0),
        window=bool(left != OPEN or right > 0),
        bottom_right=bottom_right,
        dropout=options.dropout_p > 0,
        softcap=options.softcap is not None,
        alibi=extras.alibi_slopes is not None,
        sinks=extras.sinks is not None,
        positive_scale=bool(scale >= _SMALLEST_FP32),
        needs_grad=needs_grad,
        huge=bool(max(queries, keys) >= _shortest_huge(geometry, extras)),
        empty=0 in (sequences, heads, queries, keys, head_dim, value_dim),
        single=bool(queries == 1 or keys == 1),
        large=bool(max(queries, keys) > _longest_ordinary(geometry)),
        large_mask=_is_large_mask(extras.attn_mask, queries, keys, left != OPEN or right != OPEN),
        mask_grad=mask_grad,
        varlen=extras.cu_seqlens_q is not None,
        decoding=_serving.is_decoding(geometry, extras, options.dropout_p, needs_grad),
    )
    return call, problem


def length_limits(geometry: Geometry, extras: Extras, options: Options) -> Limits:
    """The lengths at which the plan for this kind of call may change."""
    lengths = {1, 2, _longest_ordinary(geometry) + 1, _shortest_huge(geometry, extras)}  # not empty, not single, ...
    lengths |= {options.left + 2, options.right + 2}  # a side of the band starts to exclude keys
    lengths.update(_serving.decoding_limits(geometry), timing.LIMITS if backends.benchmark else ())
    if extras.attn_mask is None:
        return Limits(sorted(lengths))
    large_mask = -(-_LARGE_MASK // max(math.prod(extras.attn_mask.shape[:-2]), 1))  # for one row, or for all
    return Limits(sorted({*lengths, large_mask}), large_mask)


def allowed_names(options: Options) -> str | None:
    return (
        options.backend or (_registry.scoped_names() if _registry.open_scopes else None) or _order.environment_names()
    )


def trial_for(
    problem: Problem, call: Call, geometry: Geometry, tensors: tuple[Tensor, Tensor, Tensor], extras: Extras
) -> timing.Trial | None:
    """What to time the backends on, if the user wants them timed and the call has work for them."""
    if not backends.benchmark or problem.empty or problem.device.type == "meta":
        return None
    return timing.Trial(problem, call, geometry, tensors, extras)


def make_plan(
    query: Tensor, key: Tensor, value: Tensor, extras: Extras, options: Options, needs_grad: bool, mask_grad: bool
) -> Plan:
    geometry = check_tensors(query, key, value, extras, options.enable_gqa)
    call, problem = describe(geometry, query, extras, options, needs_grad, mask_grad)
    allowed = allowed_names(options)
    trial = trial_for(problem, call, geometry, (query, key, value), extras)
    backend, fallback = select.choose(problem, allowed, trial)
    outline = geometry.outline(extras)
    kernels = reshape.fit(_serving.dense_kernels(backend, problem), outline, query, key, value, extras)
    if query.dim() == key.dim() == value.dim() == 4 and geometry.out_shape == query.shape:
        _, heads, queries, width = query.shape
        call = replace(call, out_like_query=is_usual_layout(heads, queries, width, query.stride()))
    if allowed != options.backend:
        options = options._replace(backend=allowed)
    return Plan(kernels, call, options, backend.name, fallback, problem, outline)


def add_plan(
    plans: PlanCache[Plan],
    kind: Hashable,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    extras: Extras,
    options: Options,
    needs_grad: bool,
    mask_grad: bool,
) -> Plan:
    """Makes the plan that `plans` lacks."""
    geometry = check_tensors(query, key, value, extras, options.enable_gqa)
    with _registry.preferences_lock:
        plan = make_plan(query, key, value, extras, options, needs_grad, mask_grad)
        plans.add(kind, geometry.queries, geometry.keys, length_limits(geometry, extras, options), plan)
    return plan


def cached_plan(
    query: Tensor, key: Tensor, value: Tensor, extras: Extras, options: Options, needs_grad: bool, mask_grad: bool
) -> Plan:
    """For real, dense tensors and checked options."""
    if _registry.watches:
        _registry.check_watches()
    tensors, queries, keys = split_lengths(query, key, value, length_axis(extras))
    mask = mask_kind(extras.attn_mask, queries, keys)
    kind = (tensors, mask, signature(*extras[1:]), options, allowed_names(options), needs_grad, mask_grad)
    plan = _plans.find(kind, queries, keys)
    return plan or add_plan(_plans, kind, query, key, value, extras, options, needs_grad, mask_grad)


def transformable_forward(
    query: Tensor, key: Tensor, value: Tensor, extras: Extras, options: Options, counted: bool = True
) -> tuple[Tensor, Tensor]:
    """The output and statistics from plain PyTorch ops, for vmap, forward-mode AD and double backward."""
    geometry = check_tensors(query, key, value, extras, options.enable_gqa)
    call, problem = describe(geometry, query, extras, options, needs_grad=False, mask_grad=False)
    backend, fallback = select.choose(problem._replace(transformed=True), allowed_names(options))
    if fallback is not None:
        select.report_fallback(fallback)
    if counted:
        record.count(backend.name, problem._replace(transformed=True))
    to_4d = packed.to_4d if problem.varlen else reshape.to_4d
    out, stats = _math.differentiable_forward(call, *to_4d(geometry.outline(extras), query, key, value, extras))
    if problem.varlen:
        out = packed.by_token(out)
    shape = geometry.out_shape
    order = sorted(range(len(shape)), key=dense_strides(shape, query.stride()).__getitem__, reverse=True)
    out = out.reshape(shape).permute(order).contiguous().permute([*map(order.index, range(len(order)))])
    return out, stats.reshape(*lse_shape(shape, extras), 2)
