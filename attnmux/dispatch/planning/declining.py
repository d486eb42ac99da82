"""Declining a call that only `math` would serve, for a caller that has torch's own attention to turn to."""

from collections.abc import Hashable
from typing import NamedTuple

from torch import Tensor

from attnmux._private import is_fake, no_modes
from attnmux.backends import _device, _registry
from attnmux.dispatch.inputs.interception import wants_gradient, wants_mask_gradient
from attnmux.dispatch.inputs.shapes import check_tensors
from attnmux.dispatch.planning import describe, select
from attnmux.dispatch.planning.cache import PlanCache
from attnmux.dispatch.planning.describe import Request, size_hint
from attnmux.problem import Extras, Feature, Geometry, Options, Problem


class Declined(NamedTuple):
    """What such a call returns in place of its result."""

    reason: str
    is_fallback: bool  # which strict mode forbids


declined: PlanCache[Declined] = PlanCache()
_verdicts: dict[Hashable, Declined | None] = _registry.new_cache()


def _judge(problem: Problem, can_run: bool) -> Declined | None:
    # Whoever names backends, or turns torch's kernels off, does not want them back by this door.
    if problem.allowed is not None or problem.empty or _registry.turned_off("torch"):
        return None
    if can_run and no_modes is not None:
        with no_modes():
            select.choose(problem)  # a failed self-test may leave only `math`
    accepting, refusals = select.eligible_backends(problem)
    if accepting != ["math"]:
        return None
    usable = [name for name in refusals if not _registry.BACKENDS[name].unavailable(problem.device)]
    reasons = "; ".join(f"{name}: {', '.join(refusals[name])}" for name in usable)
    reasons = reasons or f"no other backend runs on {_device.architecture(problem.device)}"
    return Declined(f"attnmux has only math for it ({reasons})", select.is_fallback("math", problem))


def decline(request: Request, geometry: Geometry) -> Declined | None:
    """Either answer gives the right result, so symbolic sizes count as they are in this call, and add no guard."""
    batch, *sizes, _ = geometry
    heads, key_heads, value_heads, queries, keys, head_dim, value_dim = map(size_hint, sizes)
    geometry = Geometry(
        tuple(map(size_hint, batch)), heads, key_heads, value_heads, queries, keys, head_dim, value_dim, ()
    )
    problem = describe.make_problem(request, geometry, describe.make_call(request, geometry))
    if Feature.DROPOUT in problem.features:  # a checkpoint's two passes must drop the same scores
        problem = problem.needing(Feature.GRADIENTS)
    key = problem, not is_fake(request.query)
    with _registry.preferences_lock:
        if key not in _verdicts:
            _registry.remember(_verdicts, key, _judge(*key))
        return _verdicts[key]


def decline_traced(
    query: Tensor, key: Tensor, value: Tensor, extras: Extras, options: Options, geometry: Geometry
) -> Declined | None:
    """For what `parse` gave, where the call has no plan."""
    needs_grad = wants_gradient(query, key, value, extras)
    request = Request(query, key, value, extras, options, needs_grad, wants_mask_gradient(extras, needs_grad))
    return decline(request, geometry)


def decline_kind(kind: Hashable, request: Request) -> Declined | None:
    """Checks real tensors, and files a refusal in `declined` as a plan would be filed, if the call has a kind."""
    geometry = check_tensors(request.query, request.key, request.value, request.extras, request.options)
    with _registry.preferences_lock:
        answer = decline(request, geometry)
        if answer is not None and kind is not None:
            declined.add(kind, geometry.queries, geometry.keys, describe.length_limits(request, geometry), answer)
    return answer
