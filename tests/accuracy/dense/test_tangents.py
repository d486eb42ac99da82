"""Forward-mode AD of plain calls. The AMD emulator runs the same cases, in test_aotriton_jvp.py."""

import math

import pytest
import torch
from checks import assert_meets_rule, assert_same_bits, check_tangents, run_with_tangents
from inputs import PEAKED, in_layout, make_qkv, make_tangents, normal
from targets import JVP_TARGETS, in_half_dtypes, on_jvp_targets

from attnmux._accuracy import Sample
from tests.accuracy.dense.test_extreme_values import assert_is_that_row, at_the_limit, in_every_dtype


def check(target, qkv, **arguments):
    __tracebackhide__ = True
    return check_tangents(target, *qkv, make_tangents(*qkv), **arguments)


@on_jvp_targets
@in_every_dtype
@pytest.mark.parametrize(("head_dim", "score_std"), [(64, PEAKED), (128, 1)])
def test_ragged_lengths_and_grouped_heads(target, dtype, head_dim, score_std):
    qkv = make_qkv(target, (1, 2, 135, head_dim), keys=203, kv_heads=1, dtype=dtype, score_std=score_std)
    check(target, qkv, is_causal=True, causal_align="bottom_right", enable_gqa=True)


@on_jvp_targets
def test_a_window_with_an_edge_on_each_side_and_rows_with_no_key(target):
    results = check(target, make_qkv(target, (1, 1, 430, 64), keys=400), window=(210, 9), causal_align="bottom_right")
    assert results["lse"][..., :21].isneginf().all()
    assert not any(results[name][:, :, :21].any() for name in ("out", "tangent_out", "tangent_lse"))


@on_jvp_targets
@pytest.mark.parametrize("given", ["q", "k", "v", "qk", "qv", "kv"])
def test_missing_tangents(target, given):
    qkv = make_qkv(target, (2, 1, 33, 40), keys=77, score_std=4)
    tangents = [tangent if name in given else None for name, tangent in zip("qkv", make_tangents(*qkv), strict=True)]
    check_tangents(target, *qkv, tangents)


@on_jvp_targets
@pytest.mark.parametrize("layout", ["aligned_rows", "odd_rows"])
def test_views_among_nan_with_unequal_head_dims(target, layout):
    qkv = make_qkv(target, (2, 3, 37, 20), keys=75, value_dim=72, dtype=torch.float16)
    views = [in_layout(tensor, layout) for tensor in (*qkv, *make_tangents(*qkv))]
    check_tangents(target, *views[:3], views[3:])


@on_jvp_targets
@pytest.mark.parametrize("scale", [-0.3, 0.0, 4.0])
def test_any_finite_scale(target, scale):
    check(target, make_qkv(target, (1, 1, 140, 8), keys=150), window=(130, 70), scale=scale)


@on_jvp_targets
@in_half_dtypes
def test_a_tangent_that_all_keys_share_cancels(target, dtype):
    # As when a time embedding is added to every token. It moves all of a row's scores alike, and so no weight.
    query, key, value = make_qkv(target, (1, 1, 130, 64), keys=200, dtype=dtype)
    (own,) = make_tangents(key)
    check_tangents(target, query, key, value + 3, [None, own + 100 * own[:, :, :1], None])


@on_jvp_targets
def test_huge_scores_pick_one_value_and_its_tangent(target):
    query = normal(1, 1, 140, 64, device=target.device) * 1e6  # a query is nearest itself
    qkv = query, query, normal(1, 1, 140, 64, device=target.device, seed=7)
    tangents = make_tangents(*qkv)
    results = run_with_tangents(target, *qkv, tangents)
    assert torch.equal(results["out"], qkv[2]) and torch.equal(results["tangent_out"], tangents[2])


@on_jvp_targets
@pytest.mark.parametrize("size", [2.0**9, 2.0**-11], ids=["huge", "tiny"])
def test_tangents_of_scores_beyond_the_range_of_fp16(target, size):
    # With entries in eighths, these scalings are exact: they leave the scores, and multiply their tangents by size^2.
    qkv = make_qkv(target, (1, 1, 70, 64), keys=150, dtype=torch.float16)
    query, key, value, tangent = ((each * 8).round() / 8 for each in (*qkv, *make_tangents(qkv[1])))
    results = run_with_tangents(target, query * size, key / size, value / size, [None, tangent * size, None])
    unscaled = {"tangent_out": (results["tangent_out"].float() / size).half()}
    assert_meets_rule(unscaled, query=query, key=key, value=value, tangent_key=tangent)


@on_jvp_targets
@in_every_dtype
def test_the_average_of_the_largest_values_is_that_value(target, dtype):
    query, key, value = make_qkv(target, (1, 1, 70, 64), keys=150, dtype=dtype)
    value, tangent = at_the_limit(value), at_the_limit(value, 0.5)
    results = run_with_tangents(target, query, key, value, [None, None, tangent])
    assert_is_that_row(results["out"], value)
    assert_is_that_row(results["tangent_out"], tangent)


@on_jvp_targets
def test_the_largest_later_tokens_change_no_earlier_row(target):
    qkv = make_qkv(target, (1, 1, 100, 64))
    tangents = make_tangents(*qkv)

    def earlier_rows():
        results = run_with_tangents(target, *qkv, tangents, is_causal=True)
        return {name: result[:, :, :77] for name, result in results.items()}

    before = earlier_rows()
    for tensor in (*qkv, *tangents):
        tensor[:, :, 77:] = at_the_limit(tensor[:, :, 77:])
    assert_same_bits(before, earlier_rows())


@on_jvp_targets
def test_nan_in_the_tangent_of_a_query_spoils_that_rows_tangent_alone(target):
    qkv = make_qkv(target, (1, 1, 20, 64))
    tangents = make_tangents(*qkv)
    tangents[0][0, 0, 7, 5] = math.nan
    results = run_with_tangents(target, *qkv, tangents)
    assert results["tangent_out"].isnan().sum(-1).flatten().tolist() == [64 * (row == 7) for row in range(20)]
    assert results["out"].isfinite().all()


@on_jvp_targets
def test_more_keys_than_one_sum_may_hold(target):
    # Rows favour either chunk, and the mean tangent of the scores differs between the two.
    query, key, value = make_qkv(target, (1, 1, 5, 8), keys=2**13 + 300, dtype=torch.float32)
    ramp = torch.linspace(-30, 30, key.shape[2])
    query[..., 0], key[..., 0] = torch.linspace(-1, 1, 5), ramp
    check(target, (query, key, value + ramp[:, None].to(value.device) / 30))


@pytest.mark.gpu
@in_half_dtypes
@pytest.mark.parametrize("head_dim", [64, 128])
def test_a_long_call_takes_memory_linear_in_length(dtype, head_dim):
    target = JVP_TARGETS[-1]
    qkv = make_qkv(target, (1, 4, 40000, head_dim), dtype=dtype)
    tangents = make_tangents(*qkv)
    check_tangents(target, *qkv, tangents, is_causal=True, sample=Sample.spread(*qkv[:2]))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run_with_tangents(target, *qkv, tangents)
    assert torch.cuda.max_memory_allocated() - before < 8 * qkv[0].nbytes
