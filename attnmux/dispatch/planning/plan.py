"""A plan is all that can be worked out about a call before it runs. It holds none of the call's lengths."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from torch import Tensor

from attnmux.backends import _order, _registry
from attnmux.backends._index_errors import raise_pending
from attnmux.backends._interface import Call, Kernels
from attnmux.backends._layout import is_usual_layout
from attnmux.dispatch.inputs import reshape, values
from attnmux.dispatch.inputs.arguments import Scalars, parse
from attnmux.dispatch.inputs.interception import records_graph, wants_mask_gradient
from attnmux.dispatch.inputs.shapes import check_tensors
from attnmux.dispatch.planning import describe, select, whole_masks
from attnmux.dispatch.planning.cache import PlanCache, kind_of
from attnmux.dispatch.planning.describe import Request
from attnmux.dispatch.planning.timing import Trial
from attnmux.problem import Extras, Geometry, Options, Outline, Problem, length_axis

plans: PlanCache["Plan"] = PlanCache()


@dataclass(slots=True)
class Plan:
    choice: select.Choice
    kernels: Kernels = field(compare=False)  # the chosen ones, made to take the tensors as the user gives them
    call: Call
    options: Options
    outline: Outline
    needs_grad: bool
    has_indices: bool  # it is packed or paged
    is_quiet: bool  # `start` has nothing to do, unless there is mail, something records, or ATTNMUX_CHECK is set
    is_8bit: bool
    token: object = field(default_factory=object, compare=False)  # stands for its kind of tensors in another key

    def start(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        extras: Extras,
        max_seqlen_q: int | None = None,
        max_seqlen_k: int | None = None,
    ) -> None:
        """What every forward call does last before it writes anything."""
        raise_pending(self.choice.problem.device)
        if self.has_indices and values.checks_values(query):
            values.check_indices(self.options, query, key, value, extras, max_seqlen_q, max_seqlen_k)
        self.choice.announce()


def parse_request(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    extras: Extras,
    scalars: Scalars,
    out: Tensor | None,
    max_seqlen_q: int | None,
) -> tuple[Request, Geometry]:
    """Checks a call's arguments. No plan for a paged call has gradients."""
    query, key, value, extras, options, geometry = parse(query, key, value, extras, scalars, out)
    needs_grad = extras.seq_lens is None and records_graph(query, key, value, extras)
    mask_grad = wants_mask_gradient(extras, needs_grad)
    return Request(query, key, value, extras, options, needs_grad, mask_grad, max_seqlen_q), geometry


def _is_output_like_query(request: Request, geometry: Geometry) -> bool:
    """May depend on the strides only as `kind_of` does, or a plan would be found for a layout that it does not fit."""
    query, key, value, extras, *_ = request
    if geometry.out_shape != query.shape:
        return False
    if extras.cu_seqlens_q is not None:
        return 0 not in query.shape and query.stride() == (geometry.heads * geometry.head_dim, geometry.head_dim, 1)
    if not query.dim() == key.dim() == value.dim() == 4:
        return False
    return is_usual_layout(query.shape[1], query.shape[2], query.shape[3], query.stride())


def _choose(problem: Problem, trial: Trial | None, precision: str | None) -> tuple[select.Choice, Kernels]:
    """The backend, and the kernels that take the call's 4-D tensors."""
    if (whole := whole_masks.with_bool_mask(problem)) is None:
        choice = select.choose(problem, trial)
        whole = whole_masks.with_bool_mask(problem)  # a self-test may just have failed
    if whole is not None:
        choice = select.choose(whole)
        return choice, whole_masks.WholeMask(choice.kernels)
    backend = _registry.BACKENDS[choice.backend]
    if precision and backend.eight_bit is not None and not backend.why_not_8bit(problem):
        return choice, backend.eight_bit
    return choice, choice.kernels


def make_plan(request: Request, geometry: Geometry) -> Plan:
    query, key, value, extras, options, *_ = request
    call = describe.make_call(request, geometry)
    problem = describe.make_problem(request, geometry, call)
    choice, kernels = _choose(problem, describe.trial_for(request, geometry, call, problem), options.precision)
    outline, has_indices = geometry.outline(extras), length_axis(extras) == -3
    return Plan(
        choice,
        reshape.fit(kernels, outline, query, key, value, extras),
        replace(call, out_like_query=_is_output_like_query(request, geometry)),
        options._replace(backend=problem.allowed),  # so that backward keeps to the same backends
        outline,
        request.needs_grad,
        has_indices,
        is_quiet=choice.fallback is None and (query.is_cuda or not has_indices),
        is_8bit=kernels is _registry.BACKENDS[choice.backend].eight_bit,
    )


def add_plan(kind: Hashable, request: Request) -> Plan:
    """Checks the tensors, and makes the plan that `plans` lacks."""
    geometry = check_tensors(request.query, request.key, request.value, request.extras, request.options)
    with _registry.preferences_lock:
        plan = make_plan(request, geometry)
        limits = describe.length_limits(request, geometry, plan.choice.lengths)
        plans.add(kind, geometry.queries, geometry.keys, limits, plan)
    return plan


def plan_for(request: Request) -> Plan:
    """For real tensors and checked options."""
    query, key, value, extras, options, needs_grad, mask_grad, max_seqlen_q, fp8_operands = request
    try:
        tensors, queries, keys = kind_of(query, key, value, extras, max_seqlen_q)
    except (AttributeError, RuntimeError, ValueError):
        check_tensors(query, key, value, extras, options)  # which says what is wrong
        raise
    kind = tensors, options, _order.allowed_names(options.backend), needs_grad, mask_grad, fp8_operands
    return plans.find(kind, queries, keys) or add_plan(kind, request)
