"""`precision="8bit"`: when a call gets it, and the error of its arithmetic in `math`."""

import contextlib
import functools
import math

import pytest
import torch
from inputs import PEAKED, make_qkv, normal
from targets import TARGETS, in_half_dtypes, on_math_targets
from torch.nn import functional

import attnmux
from attnmux._accuracy import MOST_8BIT_L1, Formula, reference

CPU = TARGETS[0]
IN_8_BITS = {"precision": "8bit", "backend": "math"}
LEAST_COSINE = 0.998
attend = attnmux.scaled_dot_product_attention


def relative_l1(result, exact):
    return float((result.double() - exact).abs().sum() / exact.abs().sum())


def cosine(result, exact):
    return float(torch.cosine_similarity(result.double().flatten(), exact.flatten(), 0))


def against_float64(query, key, value, **arguments):
    """The output and the LSE, each with its true value."""
    results = attend(query, key, value, **arguments, **IN_8_BITS, enable_gqa=True, return_lse=True)
    exact = reference(Formula(query, key, value, **arguments))
    return (results[0], exact["out"]), (results[1], exact["lse"])


@on_math_targets
@in_half_dtypes
@pytest.mark.parametrize(("head_dim", "is_causal"), [(64, False), (128, True), (256, False)])
def test_unit_normal_data(target, dtype, head_dim, is_causal):
    qkv = make_qkv(target, (1, 2, 700, head_dim), kv_heads=1, dtype=dtype)
    outputs, _ = against_float64(*qkv, is_causal=is_causal)
    assert outputs[0].dtype == dtype
    print(f"relative L1 error {relative_l1(*outputs):.4f}")
    assert 0.02 < relative_l1(*outputs) <= MOST_8BIT_L1  # with less, it was not quantised


def test_peaked_scores():
    assert cosine(*against_float64(*make_qkv(CPU, (1, 2, 600, 128), score_std=PEAKED))[0]) >= LEAST_COSINE


def test_outlier_channels_in_the_keys_and_the_values():
    query, key, value = make_qkv(CPU, (1, 2, 600, 64))
    key[..., 3] += 60
    value[..., 5] *= 2.0**20
    (out, exact), lses = against_float64(query, key, value)
    size = value.float().std(2, keepdim=True)  # or the large channel would hide the others
    assert relative_l1(out / size, exact / size) <= MOST_8BIT_L1
    assert lses[1].abs().max() > 20 and (lses[0] - lses[1]).abs().max() < 0.01


def test_softcap_and_sinks_meet_the_true_scores_and_not_those_less_the_mean():
    query, key, value = make_qkv(CPU, (2, 2, 300, 64))
    changes = {"softcap": 6.0, "sinks": torch.tensor([3.0, 7.0]), "alibi_slopes": torch.tensor([0.1, 0.01])}
    outputs, lses = against_float64(query, key + 3, value, **changes, window=(150, 20))
    assert relative_l1(*outputs) <= MOST_8BIT_L1 and (lses[0] - lses[1]).abs().max() < 0.02


@pytest.mark.parametrize("place", [0, 77_777, 2**17 - 1])
def test_a_needle_among_128k_keys(place):
    query, key, value = make_qkv(CPU, (1, 1, 1, 64), keys=2**17)
    key[0, 0, place] = query[0, 0, 0] * (15 * 8 / query.float().square().sum())
    (out, exact), _ = against_float64(query, key, value)
    assert cosine(exact, value[0, 0, place].double()) > 0.99 and cosine(out, exact) >= LEAST_COSINE


def test_128k_faint_keys_after_a_sink_keep_their_share():
    """Each weighs e^-14 of the first key, which e4m3 would round to 0."""
    query, key, value = make_qkv(CPU, (1, 1, 1, 64), keys=2**17)
    key, value = key / 8, value + 1
    key[0, 0, 0], value[0, 0, 0] = query[0, 0, 0] * (14 * 8 / query.float().square().sum()), 0
    (out, exact), _ = against_float64(query, key, value)
    assert exact.mean() > 0.09 and relative_l1(out, exact) <= MOST_8BIT_L1


@in_half_dtypes
def test_the_largest_values_give_a_finite_output(dtype):
    query, key, value = make_qkv(CPU, (1, 1, 200, 64), keys=9, dtype=dtype)
    out = attend(query, key, value.fill_(torch.finfo(dtype).max), **IN_8_BITS)
    assert out.isfinite().all() and out.min() > 0.9 * torch.finfo(dtype).max


def test_zeros_and_rows_with_no_key():
    zeros = torch.zeros(1, 1, 9, 16, dtype=torch.bfloat16)
    keys = zeros[:, :, :4]
    out, lse = attend(zeros, keys, keys, is_causal=True, causal_align="bottom_right", return_lse=True, **IN_8_BITS)
    assert not out.any() and torch.equal(lse.flatten(), torch.tensor([0.0] * 5 + [1, 2, 3, 4]).log())


def test_keys_that_no_query_sees_do_not_matter():
    query, key, value = make_qkv(CPU, (1, 2, 20, 64), keys=300)
    for unseen, band in ((slice(20, None), {}), (slice(230), {"window": (50, 0), "causal_align": "bottom_right"})):
        spoilt = key.clone(), value.clone()
        for each in spoilt:
            each[:, :, unseen] = math.nan
        call = functools.partial(attend, query, is_causal=True, **band, **IN_8_BITS)
        assert torch.equal(call(*spoilt), call(key, value))


def test_a_packed_sequence_has_the_bits_of_a_dense_call():
    qkv, offsets = make_qkv(CPU, (1, 2, 200, 64)), torch.tensor([0, 30, 30, 190])
    qkv[1][:, :, 190:], qkv[2][:, :, :30] = math.nan, 1e30
    out = attnmux.varlen_attention(*[each[0].transpose(0, 1) for each in qkv], offsets, offsets, 160, 160, **IN_8_BITS)
    assert torch.equal(out[30:190].transpose(0, 1)[None], attend(*[each[:, :, 30:190] for each in qkv], **IN_8_BITS))
    assert not out[190:].any()


def trained(tensors):
    return [each.requires_grad_() for each in tensors]


@pytest.mark.parametrize(
    ("change", "arguments", "reason"),
    [
        (list, {}, "torch has no 8-bit kernels"),
        (list, {"softcap": 5.0}, "math in 8 bits is slower than in 16 bits"),
        (trained, {"backend": "math"}, "math in 8 bits does not support gradients"),
        (list, {"backend": "math", "attn_mask": normal(40, 40) > 0}, "math in 8 bits does not support bool masks"),
        (lambda qkv: [each.float() for each in qkv], {"backend": "math"}, "math in 8 bits needs bfloat16 or float16"),
    ],
)
def test_it_is_a_permission_and_explain_says_why_it_was_not_used(change, arguments, reason):
    qkv = change(make_qkv(CPU, (1, 2, 40, 16)))
    assert torch.equal(attend(*qkv, **arguments, precision="8bit"), attend(*qkv, **arguments))
    explanation = attnmux.explain(*qkv, **arguments, precision="8bit")
    assert explanation.precision is None and f"does not run in 8 bits: {reason}" in repr(explanation)


def test_explain_speaks_of_8_bits_only_where_they_are_permitted():
    qkv = make_qkv(CPU, (1, 2, 40, 16))
    explanation = attnmux.explain(*qkv, **IN_8_BITS)
    assert (explanation.precision, explanation.why_not_8bit) == ("8bit", [])
    assert repr(explanation).endswith("\nruns in 8 bits") and "bits" not in repr(attnmux.explain(*qkv))


def test_a_compiled_call_decides_as_an_eager_one_does():
    qkv, compiled = make_qkv(CPU, (1, 2, 40, 16)), torch.compile(attend, backend="aot_eager", fullgraph=True)
    quantised, usual = attend(*qkv, **IN_8_BITS), attend(*qkv, backend="math")
    assert torch.equal(compiled(*qkv, **IN_8_BITS), quantised) and not torch.equal(quantised, usual)
    assert torch.equal(compiled(*trained(qkv), **IN_8_BITS), usual)


@pytest.mark.parametrize("compiles", [False, True])
def test_activate_gives_it_to_torchs_calls_until_its_block_ends(compiles):
    def model(*qkv):
        return functional.scaled_dot_product_attention(*qkv)

    qkv, model = make_qkv(CPU, (1, 2, 40, 16)), torch.compile(model, backend="aot_eager") if compiles else model
    with attnmux.backends.sdpa_kernel("math"), attnmux.activate():
        for block, precision in ((None, None), (functools.partial(attnmux.activate, precision="8bit"), "8bit")) * 2:
            with (block or contextlib.nullcontext)():
                assert torch.equal(model(*qkv), attend(*qkv, precision=precision))


@pytest.mark.parametrize("precision", ["fp8", 8, torch.int8])
def test_no_other_precision_is_taken(precision):
    qkv = make_qkv(CPU, (1, 1, 4, 16))
    for call in (functools.partial(attend, *qkv), attnmux.activate):
        with pytest.raises(ValueError, match="precision must be '8bit' or None"):
            call(precision=precision)
    with attnmux.record() as calls:
        functional.scaled_dot_product_attention(*qkv)
    assert not calls
