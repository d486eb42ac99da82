"""When a call on fp8 operands goes to a kernel that multiplies them as they are, and is not widened."""

import functools
import math
from dataclasses import replace

import torch
from torch import Tensor

from attnmux.backends._layout import real_dense_strides
from attnmux.backends._registry import BACKENDS
from attnmux.dispatch.inputs.fp8 import Fp8Call, Scale
from attnmux.dispatch.planning.describe import Request
from attnmux.dispatch.planning.plan import Plan, plan_for
from attnmux.problem import Extras, any_mask


@functools.cache
def _has_kernels(device: torch.device) -> bool:
    """Elsewhere a plan would only test a backend for a call that is never made."""
    return any(each.eight_bit and not each.unavailable(device) for name, each in BACKENDS.items() if name != "math")


def fused_plan(call: Fp8Call) -> Plan | None:
    extras, geometry = call.extras, call.geometry
    if not call.is_eager or extras.seq_lens is not None or geometry.key_heads != geometry.value_heads:
        return None
    if any_mask(extras) is not None or call.options.return_max_logit or not _has_kernels(call.query.device):
        return None
    options = call.options._replace(precision="8bit")
    plan = plan_for(Request(*call.stand_ins(call.out_dtype), extras, options, fp8_operands=True))
    return plan if plan.is_8bit else None


def _of_kv_heads(call: Fp8Call, *scales: Scale) -> tuple[Tensor | None, float]:
    """Their product, as a tensor of (sequences, KV heads) and a number."""
    tensors = [scale.tensor.float() for scale in scales if scale.tensor is not None]
    factor = math.prod(scale.factor for scale in scales)
    if not tensors:
        return None, factor
    product = tensors[0] if len(tensors) == 1 else torch.mul(*tensors)
    return product.expand(*call.sequences, call.geometry.key_heads).reshape(
        -1, call.geometry.key_heads
    ).contiguous(), factor


def fused_arguments(
    plan: Plan, call: Fp8Call, out: Tensor | None
) -> tuple[Plan, Tensor, Tensor, Tensor, Extras, Tensor]:
    """What to run. The kernel finds the scales where it would find a cache's."""
    of_scores, k_factor = _of_kv_heads(call, call.q_scale, call.k_scale)
    of_values, v_factor = _of_kv_heads(call, call.v_scale)
    if out is None:
        shape = call.geometry.out_shape
        out = call.query.new_empty_strided(shape, real_dense_strides(shape, call.query.stride()), dtype=call.out_dtype)
    plan = replace(plan, call=replace(plan.call, k_factor=k_factor, v_factor=v_factor))
    return plan, call.query, call.key, call.value, call.extras._replace(k_scale=of_scores, v_scale=of_values), out
