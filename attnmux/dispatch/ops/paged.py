"""`attnmux::paged_forward`, and other ops of its shape."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from attnmux.backends._layout import dense_strides
from attnmux.dispatch.inputs import context_parallel
from attnmux.dispatch.inputs.autocast import cast_for_cache
from attnmux.dispatch.inputs.shapes import check_tensors
from attnmux.dispatch.ops.library import AttentionOp, library, refuse_backward, register_autocast
from attnmux.dispatch.planning.describe import Request
from attnmux.dispatch.planning.plan import plan_for
from attnmux.problem import Extras, Options, lse_shape, stats_dtype

_ARGUMENTS = (
    "Tensor query, Tensor key_cache, Tensor value_cache, Tensor? block_table, Tensor seq_lens, Tensor? k_scale, "
    "Tensor? v_scale, float k_factor, float v_factor, Tensor? cu_seqlens_q, Tensor? alibi_slopes, Tensor? sinks, "
    "Tensor? seq_starts, float? scale, bool enable_gqa, SymInt left, SymInt right, bool bottom_right, float? softcap, "
    "bool return_lse, SymInt? max_seqlen_q, SymInt num_splits, str? backend"
)


def _fake(
    extras: Extras, options: Options, query: Tensor, key_cache: Tensor, value_cache: Tensor
) -> tuple[Tensor, Tensor]:
    shape = check_tensors(query, key_cache, value_cache, extras, options).out_shape
    lse = query.new_empty(lse_shape(shape, extras) if options.return_lse else (0,), dtype=stats_dtype(query.dtype))
    return query.new_empty_strided(shape, dense_strides(shape, query.stride())), lse


def _call_cast(op: Callable[..., Any], query: Tensor, key_cache: Tensor, *rest: Any) -> Any:
    return op(cast_for_cache(query, key_cache), key_cache, *rest)


def define(name: str, attend: Callable[..., tuple[Tensor, Tensor | None]], more_arguments: str) -> AttentionOp:
    """An op with the arguments that paged calls share, and more. Without `return_lse`, its LSE is empty."""
    op = AttentionOp(name, _ARGUMENTS + more_arguments, "Tensor out, Tensor lse")
    kernel = op.by_name(attend)

    def run(*args: Any) -> tuple[Tensor, Tensor]:
        context_parallel.refuse("paged_attention")
        out, lse = kernel(*args)
        return out, out.new_empty(0, dtype=stats_dtype(out.dtype)) if lse is None else lse

    library.impl(name, run, "CompositeExplicitAutograd")
    op.implement_fake(_fake)
    register_autocast(name, _call_cast)
    refuse_backward(
        name,
        "paged_attention is for inference and has no gradient; run it under torch.no_grad(), or train with "
        "scaled_dot_product_attention or varlen_attention",
    )
    return op


def _attend(
    extras: Extras, options: Options, query: Tensor, key_cache: Tensor, value_cache: Tensor, max_seqlen_q: int | None
) -> tuple[Tensor, Tensor | None]:
    plan = plan_for(Request(query, key_cache, value_cache, extras, options, max_seqlen_q=max_seqlen_q))
    plan.start(query, key_cache, value_cache, extras, max_seqlen_q)
    return plan.kernels.forward(plan.call, query, key_cache, value_cache, extras, None, options.return_lse)


forward = define("paged_forward", _attend, ", Tensor? tree_mask=None")
