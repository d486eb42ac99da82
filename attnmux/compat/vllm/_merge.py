"""`merge_attn_states` in vLLM's Python order, and `torch.ops.attnmux.merge_attn_states` in its C++ order."""

import torch
from torch import Tensor

from attnmux._checks import check_count, check_exactly, check_shape, check_tensor
from attnmux.compat.vllm._cache import check_tokens
from attnmux.compat.vllm._ops import registered
from attnmux.dispatch.inputs.overlap import check_apart
from attnmux.dispatch.ops.merge import merge_into
from attnmux.problem import FP8_DTYPES, stats_dtype


def _is_same_view(a: Tensor, b: Tensor) -> bool:
    return a.data_ptr() == b.data_ptr() and a.stride() == b.stride() and a.dtype == b.dtype


def _merge(
    output: Tensor,
    output_lse: Tensor | None,
    prefix_output: Tensor,
    prefix_lse: Tensor,
    suffix_output: Tensor,
    suffix_lse: Tensor,
    merged_tokens: int | None = None,
    output_scale: Tensor | None = None,
) -> None:
    check_tokens("prefix_output", prefix_output)
    device, dtype, shape = prefix_output.device, prefix_output.dtype, tuple(prefix_output.shape)
    check_exactly("suffix_output", suffix_output, device, dtype, shape)
    check_tensor("output", output, device, (dtype,) if output_scale is None else FP8_DTYPES)
    check_shape("output", output, "(tokens, heads, head dim)", *shape)
    if output_scale is not None:
        check_tensor("output_scale", output_scale, device, (torch.float32,))
        if output_scale.numel() != 1:
            raise ValueError(f"output_scale must have one element, got shape {tuple(output_scale.shape)}")
    lse = prefix_output.new_empty(shape[1::-1], dtype=stats_dtype(dtype)) if output_lse is None else output_lse
    lses = [("prefix_lse", prefix_lse), ("suffix_lse", suffix_lse)]
    for name, each in (*lses, ("output_lse", lse)):
        check_exactly(name, each, device, stats_dtype(dtype), shape[1::-1])
    parts = [("prefix_output", prefix_output), ("suffix_output", suffix_output)]
    check_apart("output", output, [*lses, *((name, part) for name, part in parts if not _is_same_view(output, part))])
    check_apart("output_lse", lse, [*lses, *parts, ("output", output)])
    torch.autograd.graph.increment_version((output, lse))

    result, count = output, shape[0] if merged_tokens is None else min(merged_tokens, shape[0])
    if output_scale is not None:  # in fp32, so that there is one rounding
        prefix_output, suffix_output = prefix_output.to(lse.dtype), suffix_output.to(lse.dtype)
        result = torch.empty_like(prefix_output)
    outputs = prefix_output[:count], suffix_output[:count]
    merge_into(outputs, (prefix_lse.T[:count], suffix_lse.T[:count]), result[:count], lse.T[:count])
    if count < shape[0]:
        result[count:], lse[:, count:] = suffix_output[count:], suffix_lse[:, count:]
    if output_scale is not None:
        largest = torch.finfo(output.dtype).max
        output.copy_(result.div_(output_scale.reshape(())).clamp_(-largest, largest))


_merge_op = registered(
    "merge_attn_states",
    "Tensor(a!) output, Tensor(b!)? output_lse, Tensor prefix_output, Tensor prefix_lse, Tensor suffix_output, "
    "Tensor suffix_lse, SymInt? prefill_tokens_with_context=None, Tensor? output_scale=None",
    _merge,
)


def merge_attn_states(
    output: Tensor,
    prefix_output: Tensor,
    prefix_lse: Tensor,
    suffix_output: Tensor,
    suffix_lse: Tensor,
    output_lse: Tensor | None = None,
    prefill_tokens_with_context: int | None = None,
    output_scale: Tensor | None = None,
) -> None:
    """Merges two outputs of (tokens, H, D), with LSEs of (H, tokens), into `output`, which may be one of them.

    Args:
        prefill_tokens_with_context: the tokens from this one on take the suffix as it is.
        output_scale: divides the result, for an `output` in fp8.
    """
    count = prefill_tokens_with_context
    if count is not None:
        count = check_count("prefill_tokens_with_context", count, 0)
    _merge_op(output, output_lse, prefix_output, prefix_lse, suffix_output, suffix_lse, count, output_scale)
