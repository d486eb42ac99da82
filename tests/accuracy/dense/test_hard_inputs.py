"""Values and arguments on which attention libraries are known to go wrong."""

import math

import pytest
import torch
from checks import assert_meets_rule, check, check_forward, run
from inputs import PEAKED, make_grad_out, make_qkv, normal, small_integers
from targets import in_half_dtypes, on_every_target

import attnmux
from attnmux._accuracy import Formula, reference

in_each_dtype = pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float32], ids=["bf16", "fp16", "fp32"]
)


def assert_rows_have_no_key(results, rows):
    assert not results["out"][:, :, rows].any()
    assert not results["grad_query"][:, :, rows].any()
    assert "lse" not in results or results["lse"][:, :, rows].isneginf().all()


@on_every_target
@pytest.mark.parametrize("return_lse", [False, True])
@pytest.mark.parametrize("kind", ["bool", "float"])
def test_masked_rows_with_no_key(target, kind, return_lse):
    mask = torch.zeros(8, 8, dtype=torch.bool, device=target.device)
    mask[:4, :4] = True
    mask = mask if kind == "bool" else mask.bfloat16().log()
    results = check(target, *make_qkv(target, (1, 1, 8, 8)), attn_mask=mask, return_lse=return_lse)
    assert_rows_have_no_key(results, slice(4, 8))
    assert not results["grad_key"][:, :, 4:].any()
    assert not results["grad_value"][:, :, 4:].any()


@on_every_target
@pytest.mark.parametrize(
    ("arguments", "rows"),
    [({"is_causal": True, "causal_align": "bottom_right"}, slice(0, 230)), ({"window": (10, None)}, slice(80, 300))],
    ids=["causal", "window"],
)
def test_rows_outside_the_band(target, arguments, rows):
    results = check(target, *make_qkv(target, (2, 2, 300, 64), keys=70), return_lse=True, **arguments)
    assert_rows_have_no_key(results, rows)


@on_every_target
def test_keys_that_no_query_sees_get_zero_gradients(target):
    results = check(target, *make_qkv(target, (2, 2, 70, 64), keys=400), is_causal=True)
    assert not results["grad_key"][:, :, 70:].any()
    assert not results["grad_value"][:, :, 70:].any()


@on_every_target
@in_half_dtypes
@pytest.mark.parametrize("head_dim", [8, 64, 256])
def test_one_key_passes_its_value_on_and_has_no_score_gradient(target, dtype, head_dim):
    query, key, value = make_qkv(target, (2, 3, 70, head_dim), keys=1, dtype=dtype, score_std=PEAKED)
    assert torch.equal(check_forward(target, query, key, value)["out"], value.expand_as(query))
    results = check(target, query, key, small_integers(value), grad_out=small_integers(make_grad_out(query, value)))
    assert not results["grad_query"].any()
    assert not results["grad_key"].any()


@on_every_target
@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 5, 7), (2, 0, 7), (2, 5, 0)])
def test_empty_sequences(target, batch, queries, keys):
    results = check(target, *make_qkv(target, (batch, 2, queries, 64), keys=keys), return_lse=True)
    assert results.pop("lse").isneginf().all()
    assert not any(result.any() for result in results.values())


@on_every_target
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
def test_huge_finite_bias(target, dtype):
    query, key, value = make_qkv(target, (1, 1, 3, 8), dtype=dtype)
    bias = query.new_zeros(3, 3)
    bias[0] = torch.finfo(dtype).min
    out = check(target, query, key, value, attn_mask=bias)["out"]
    torch.testing.assert_close(out[0, 0, 0], value[0, 0].mean(0))


@on_every_target
@pytest.mark.parametrize("key_value", [-960, 960, -30000])
def test_logits_far_from_zero(target, key_value):
    query, key, value = make_qkv(target, (1, 1, 704, 64))
    query[..., 0], key[..., 0] = 1, key_value
    check(target, query, key, value)


@on_every_target
@in_half_dtypes
@pytest.mark.parametrize("rise", [-300, 12, 300])
def test_scores_that_drift_along_the_keys(target, dtype, rise):
    # A running maximum that moves at every tile, by a little or a lot, or never after the first.
    query, key, value = make_qkv(target, (1, 2, 130, 64), keys=1500, dtype=dtype)
    query[..., 0], key[..., 0] = 8, torch.linspace(-rise / 2, rise / 2, 1500, device=target.device)
    check(target, query, key, value)


@on_every_target
def test_dot_products_beyond_the_range_of_fp16(target):
    query, key, value = make_qkv(target, (2, 2, 130, 64), dtype=torch.float16)
    check(target, query * 128, key * 128, value, scale=2.0**-17)


@on_every_target
@pytest.mark.parametrize("keys", [7, 200])
@pytest.mark.parametrize("is_causal", [False, True])
def test_nan_in_a_query_spoils_that_row_alone(target, keys, is_causal):
    query, key, value = make_qkv(target, (2, 2, 70, 64), keys=keys)
    spoiled = query.clone()
    spoiled[1, 0, 33, 5] = math.nan
    out = target.attend(spoiled, key, value, is_causal=is_causal)
    assert out[1, 0, 33].isnan().sum().item() == 64, "the NaN did not come out"
    out[1, 0, 33] = reference(Formula(query, key, value, is_causal=is_causal))["out"][1, 0, 33]
    assert_meets_rule({"out": out}, query=query, key=key, value=value, is_causal=is_causal)


@on_every_target
@pytest.mark.parametrize("name", ["key", "value", "grad_out"])
def test_nan_in_use_comes_out_in_its_own_head_alone(target, name):
    query, key, value = make_qkv(target, (2, 2, 70, 64))
    tensors = {"query": query, "key": key, "value": value, "grad_out": make_grad_out(query, value)}
    tensors[name][1, 0, 0, 5] = math.nan
    results = run(target, **tensors)
    for spoiled in ("grad_query", "grad_key") if name == "grad_out" else ("out", "grad_query", "grad_key"):
        assert results[spoiled].isnan().any(-1).any(-1).tolist() == [[False, False], [True, False]], spoiled


@on_every_target
@in_each_dtype
@pytest.mark.parametrize("scale", [0.0, -1.0, 1e-3, 4.0])
def test_any_finite_scale(target, dtype, scale):
    check(target, *make_qkv(target, (2, 4, 5, 8), keys=7, dtype=dtype), is_causal=True, scale=scale)
    check(target, *make_qkv(target, (1, 2, 150, 8), keys=210, dtype=dtype), is_causal=True, scale=scale)


@on_every_target
def test_fp32_bias_with_bf16_inputs(target):
    bias = normal(2, 1, 64, 64, dtype=torch.float32, device=target.device)
    check(target, *make_qkv(target, (2, 4, 64, 64)), attn_mask=bias)


@on_every_target
@pytest.mark.parametrize("keys", [43, 361, 364])
def test_odd_bias_width(target, keys):
    qkv, bias = make_qkv(target, (2, 2, 50, 64), keys=keys), normal(1, 2, 50, keys, device=target.device)
    check(target, *qkv, attn_mask=bias)
    check_forward(target, *qkv, attn_mask=bias)
    with torch.autograd.graph.save_on_cpu():
        check(target, *qkv, attn_mask=bias)


@on_every_target
def test_sliding_window_of_four(target):
    query, key, _ = make_qkv(target, (1, 2, 200, 64))
    # With the identity as V, the output is the weight of each key.
    identity = torch.eye(200, dtype=query.dtype, device=target.device).expand(1, 2, 200, 200)
    weights = check(target, query, key, identity, is_causal=True, window=(3, 0))["out"]
    assert torch.equal(weights != 0, torch.ones_like(weights, dtype=torch.bool).tril().triu(-3))


@on_every_target
@pytest.mark.parametrize("causal_align", ["top_left", "bottom_right"])
@pytest.mark.parametrize("window", [(None, 0), (-1, 3), (0, None), (3, -1), (2**31, 2**40)], ids=str)
def test_window_wider_than_the_keys(target, window, causal_align):
    check(target, *make_qkv(target, (4, 4, 8, 64), keys=2), window=window, causal_align=causal_align)


@on_every_target
@in_half_dtypes
def test_softcap(target, dtype):
    check(target, *(4 * tensor for tensor in make_qkv(target, (2, 2, 130, 64), dtype=dtype)), softcap=15.0)


@on_every_target
@in_each_dtype
@pytest.mark.parametrize("score_std", [1, PEAKED])
def test_sinks_with_every_other_score_change(target, dtype, score_std):
    qkv = make_qkv(target, (2, 32, 70, 32), keys=50, kv_heads=8, dtype=dtype, score_std=score_std)
    sinks, slopes = normal(2, 32, dtype=torch.float32, device=target.device)
    changes = {"sinks": score_std * sinks, "alibi_slopes": slopes.abs() / 8, "softcap": 30.0}
    bias = normal(32, 1, 50, dtype=dtype, device=target.device, seed=9)
    band = {"is_causal": True, "causal_align": "bottom_right", "window": (30, 5)}
    check(target, *qkv, attn_mask=bias, **changes, **band, enable_gqa=True, return_lse=True)


@on_every_target
@pytest.mark.parametrize("head_dim", [257, 384, 512])
def test_wide_heads(target, head_dim):
    check(target, *make_qkv(target, (1, 2, 130, head_dim)), is_causal=True)


@on_every_target
@pytest.mark.parametrize("values", [63, 65])
def test_mismatched_lengths(target, values):
    query, key, _ = make_qkv(target, (1, 2, 64, 64))
    with attnmux.record() as calls, pytest.raises(ValueError, match="value"):
        target.attend(query, key, normal(1, 2, values, 64, device=target.device))
    assert not calls


@on_every_target
def test_rounding_is_unbiased_over_many_keys(target):
    query, key, value = make_qkv(target, (1, 1, 16, 64), keys=70001, dtype=torch.float16)
    out = check_forward(target, query, key, torch.ones_like(value))["out"]
    assert out.unique().tolist() == [1.0]
    if query.is_cuda:  # where only a gradient keeps so few queries on the forward kernel
        assert target.attend(query.requires_grad_(), key, torch.ones_like(value)).unique().tolist() == [1.0]


@on_every_target
@in_half_dtypes
@pytest.mark.parametrize("score_std", [1, PEAKED])
def test_lse_is_fine_enough_to_merge_with(target, dtype, score_std):
    # An LSE's error is a merged output's relative error. The rule's floor would let it exceed fp16's rounding, 2^-11.
    query, key, value = make_qkv(target, (2, 2, 200, 64), keys=333, dtype=dtype, score_std=score_std)
    _, lse = target.attend(query, key, value, is_causal=True, return_lse=True)
    assert (lse - reference(Formula(query, key, value, is_causal=True))["lse"]).abs().max().item() <= 2**-12


@on_every_target
def test_gradient_through_the_lse_alone(target):
    query, key, value = (tensor.requires_grad_() for tensor in make_qkv(target, (2, 2, 130, 64)))
    _, lse = target.attend(query, key, value, return_lse=True)
    lse.sum().backward()
    results = {"grad_query": query.grad, "grad_key": key.grad}
    assert_meets_rule(results, query=query, key=key, value=value, grad_lse=torch.ones_like(lse))


@on_every_target
def test_parts_from_two_backends_merge_into_one_pass(target):
    query, key, value = make_qkv(target, (1, 2, 33, 64), keys=3136)
    long = target.attend(query, key[:, :, :3072], value[:, :, :3072], return_lse=True)
    short = attnmux.scaled_dot_product_attention(
        query, key[:, :, 3072:], value[:, :, 3072:], return_lse=True, backend="math"
    )
    out, lse = attnmux.merge_attn_states([long[0], short[0]], [long[1], short[1]])
    assert_meets_rule({"out": out, "lse": lse}, query=query, key=key, value=value)


@on_every_target
@pytest.mark.parametrize(
    "shapes",
    [
        [(70, 64), (90, 64), (90, 64)],
        [(3, 70, 64), (3, 90, 64), (3, 90, 64)],
        [(2, 3, 2, 70, 64), (2, 3, 2, 90, 64), (2, 3, 2, 90, 64)],
        [(1, 4, 70, 64), (2, 4, 90, 64), (2, 4, 90, 64)],
        [(2, 4, 70, 64), (1, 1, 90, 64), (1, 1, 90, 64)],
        [(2, 4, 70, 64), (2, 2, 90, 64), (2, 1, 90, 64)],
    ],
    ids=["2-D", "3-D", "5-D", "shared-query", "shared-keys", "fewer-value-heads"],
)
def test_other_ranks_and_broadcasting(target, shapes):
    qkv = [normal(*shape, device=target.device, seed=seed) for seed, shape in enumerate(shapes, 1)]
    grad_out = normal(*reference(Formula(*qkv))["out"].shape, device=target.device)
    check(target, *qkv, grad_out=grad_out, enable_gqa=len(shapes[0]) == 4)


@on_every_target
@pytest.mark.parametrize("score_std", [1, PEAKED])
def test_fp32(target, score_std):
    check(target, *make_qkv(target, (2, 2, 300, 64), dtype=torch.float32, score_std=score_std), is_causal=True)


@on_every_target
def test_float64(target):
    check(target, *make_qkv(target, (2, 2, 130, 64), dtype=torch.float64), is_causal=True)
