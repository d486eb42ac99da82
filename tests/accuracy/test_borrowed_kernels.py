"""The repairs that `cudnn` and `torch` make around the GPU kernels that torch ships."""

import math

import pytest
import torch
from checks import assert_meets_rule, assert_same_bits, check, check_forward, run
from inputs import PEAKED, in_layout, make_grad_out, make_qkv, normal
from targets import on_every_target, on_gpu_targets, on_masked_targets
from torch.nn.attention import SDPBackend, sdpa_kernel

import attnmux

BANDS = {
    "full": {},
    "causal": {"is_causal": True},
    "bottom-right": {"is_causal": True, "causal_align": "bottom_right"},
    "window": {"window": (40, 9)},
}
in_each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
in_each_band = pytest.mark.parametrize("band", BANDS)


@on_masked_targets
@in_each_dtype
@in_each_band
@pytest.mark.parametrize(("queries", "keys"), [(150, 203), (200, 136)])
def test_masks_of_every_shape_and_kind(target, dtype, band, queries, keys):
    qkv = make_qkv(target, (2, 4, queries, 40), keys=keys, kv_heads=2, value_dim=20, dtype=dtype)
    for shape in [(2, 4, queries, keys), (2, 1, 1, keys), (queries, keys)]:
        bias = normal(*shape, dtype=torch.float32, device=target.device, seed=7)
        for mask in (bias > -0.5, bias, bias.to(dtype).masked_fill(bias < -0.5, -math.inf)):
            check(target, *qkv, attn_mask=mask, enable_gqa=True, return_lse=len(shape) == 4, **BANDS[band])


@on_masked_targets
@pytest.mark.parametrize("layout", ["transposed", "odd_rows", "offset_1", "same_heads", "same_rows"])
def test_masks_in_any_layout(target, layout):
    qkv, bias = make_qkv(target, (2, 2, 72, 64), keys=80), normal(2, 2, 72, 80, device=target.device, seed=7)
    check(target, *qkv, attn_mask=in_layout(bias, layout))
    check(target, *qkv, attn_mask=in_layout(bias > 0, layout, fill=True))
    check_forward(target, *qkv, attn_mask=bias[..., :1] > 0)


@on_masked_targets
@in_each_dtype
@pytest.mark.parametrize("hidden", [-300.0, -1e4, -1e9, "min"])
@pytest.mark.parametrize("is_causal", [False, True])
def test_left_padding_written_as_a_finite_bias(target, dtype, hidden, is_causal):
    # The first rows see padding alone, so their whole softmax lies under the bias.
    lowest = torch.finfo(dtype).min
    bias = torch.zeros(2, 1, 1, 150, dtype=dtype, device=target.device)
    bias[0, ..., :70] = bias[1] = lowest if hidden == "min" else max(hidden, lowest)
    check(target, *make_qkv(target, (2, 2, 150, 64), dtype=dtype), attn_mask=bias, is_causal=is_causal, return_lse=True)


@on_masked_targets
@pytest.mark.parametrize("score_std", [1, PEAKED])
@pytest.mark.parametrize(("tokens", "head_dim"), [(1000, 32), (4096, 64), (700, 128), (300, 256)])
def test_fp32_at_larger_sizes(target, score_std, tokens, head_dim):
    check(target, *make_qkv(target, (1, 2, tokens, head_dim), dtype=torch.float32, score_std=score_std))


@on_masked_targets
def test_deterministic_masked_calls_repeat_bitwise(target):
    query, key, value = make_qkv(target, (1, 4, 1500, 64), kv_heads=2)
    bias = normal(1, 1, 1500, 1500, device=target.device, seed=7)
    arguments = {"query": query, "key": key, "value": value, "attn_mask": bias, "enable_gqa": True}
    first = check(target, **arguments, deterministic=True)
    assert_same_bits(first, run(target, make_grad_out(query, value), **arguments, deterministic=True))


@on_every_target
@pytest.mark.parametrize(("queries", "keys"), [(1, 128), (2, 128), (70, 256), (192, 192), (203, 203), (200, 64)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_very_negative_logits_beside_the_padding_of_a_tile(target, queries, keys, is_causal):
    query, key, value = make_qkv(target, (2, 2, queries, 64), keys=keys)
    query[..., 0], key[..., 0] = 1, -960
    check(target, query, key, value, is_causal=is_causal, return_lse=queries == 1)


@on_every_target
def test_nan_in_a_query_reaches_its_lse(target):
    query, key, value = make_qkv(target, (1, 1, 70, 64))
    query[0, 0, 33, 5] = math.nan
    assert target.attend(query, key, value, return_lse=True)[1].isnan().nonzero().tolist() == [[0, 0, 33]]


@on_gpu_targets
def test_torchs_own_call_of_the_same_shape_leaves_no_trace(target):
    query, key, value = make_qkv(target, (3, 2, 128, 64))
    leaves = [tensor.detach().requires_grad_() for tensor in (query, key, value)]
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH], set_priority=True):
        out = torch.nn.functional.scaled_dot_product_attention(*leaves)
    out.backward(in_layout(make_grad_out(query, value), "sequence_major"))
    for layout in ("contiguous", "sequence_major", "transposed", "same_rows", "offset_1"):
        check(target, query, key, value, grad_out=in_layout(make_grad_out(query, value), layout))


@on_masked_targets
@pytest.mark.parametrize("hidden", [-1e4, torch.finfo(torch.bfloat16).min])
@pytest.mark.parametrize("math_runs", ["forward", "backward"])
def test_statistics_under_a_huge_bias_suit_another_backend(target, hidden, math_runs):
    query, key, value = make_qkv(target, (1, 2, 70, 64))
    grad_out, bias = make_grad_out(query, value), query.new_zeros(70, 70)
    bias[:9], bias[9:12] = hidden, -math.inf
    first, second = ("math", target.backend) if math_runs == "forward" else (target.backend, "math")
    out, _, state = attnmux.attention_forward(query, key, value, bias, backend=first)
    grads = attnmux.attention_backward(grad_out, query, key, value, out, state, bias, backend=second)
    results = dict(zip(("grad_query", "grad_key", "grad_value"), grads, strict=True))
    assert_meets_rule(results, query=query, key=key, value=value, attn_mask=bias, grad_out=grad_out)
