"""Hopper's 8-bit kernels, with the same arithmetic in `math` as their yardstick."""

import itertools
import math

import pytest
import torch
from inputs import PEAKED, in_layout, make_qkv, normal
from targets import in_half_dtypes, on_hopper

import attnmux
from attnmux._accuracy import MOST_8BIT_L1, Formula, reference
from attnmux.backends import _registry
from attnmux.backends._native import eight_bit
from attnmux.dispatch.planning import describe
from tests.accuracy.eight_bit.test_precision import LEAST_COSINE, cosine, relative_l1

pytestmark = on_hopper
FP8 = torch.float8_e4m3fn
in_both_forms = pytest.mark.parametrize("form", ["fp8", "quantised"])
BOTTOM_RIGHT = {"is_causal": True, "causal_align": "bottom_right"}


@pytest.fixture
def at_any_length(monkeypatch):
    """Takes away the rules that keep short calls in 16 bits for their speed."""
    monkeypatch.setattr(describe, "_shortest_for_8_bits", lambda *arguments: 1)
    monkeypatch.setattr(eight_bit, "_FASTER_HEADS", [range(257)])
    monkeypatch.setattr(describe.few_queries, "facts", lambda *arguments: (False, False))
    _registry.forget_choices()
    yield
    _registry.forget_choices()


def as_form(form, qkv):
    """The tensors to pass, those that they stand for, and the keywords."""
    if form == "quantised":
        return qkv, qkv, {"precision": "8bit"}
    operands = [each.to(FP8) for each in qkv]
    return operands, [each.to(qkv[0].dtype) for each in operands], {"out_dtype": qkv[0].dtype}


def attend(*tensors, **keywords):
    __tracebackhide__ = True
    keywords |= {"enable_gqa": True, "return_lse": True}
    explanation = attnmux.explain(*tensors, **keywords)
    assert (explanation.backend, explanation.precision) == ("hopper", "8bit"), explanation
    return attnmux.scaled_dot_product_attention(*tensors, **keywords)


def assert_as_good_as_math(out, lse, qkv, **arguments):
    """Twice the yardstick's error, as in the usual rule. Each row also counts alone, so that none can hide."""
    __tracebackhide__ = True
    exact = reference(Formula(*qkv, **arguments))
    in_8_bits = {"precision": "8bit", "backend": "math", "enable_gqa": True, "return_lse": True}
    yardstick, its_lse = attnmux.scaled_dot_product_attention(*qkv, **arguments, **in_8_bits)

    def of_rows(result):
        return (result.double() - exact["out"]).abs().sum(-1)

    assert of_rows(out).sum() <= 1.1 * of_rows(yardstick).sum()
    assert of_rows(out).max() <= 2 * of_rows(yardstick).max()
    has_key = exact["lse"].isfinite()
    assert torch.equal(lse.isfinite(), has_key) and not out[~has_key].any()
    errors = [(each - exact["lse"])[has_key].abs().max() for each in (lse, its_lse)]
    assert errors[0] <= 2 * errors[1]


def check(form, qkv, **arguments):
    __tracebackhide__ = True
    given, meant, keywords = as_form(form, qkv)
    out, lse = attend(*given, **arguments, **keywords)
    assert out.dtype == qkv[0].dtype
    assert_as_good_as_math(out, lse, meant, **arguments)
    return out, lse


@pytest.mark.memcheck
@in_both_forms
@in_half_dtypes
@pytest.mark.parametrize(("head_dim", "value_dim"), [(128, 128), (256, 256), (72, 72), (192, 128), (40, 200), (90, 66)])
@pytest.mark.parametrize("band", [{}, BOTTOM_RIGHT, {"window": (200, 30)}], ids=["full", "causal", "window"])
def test_shapes_and_bands(target, at_any_length, form, dtype, head_dim, value_dim, band):
    check(form, make_qkv(target, (2, 4, 500, head_dim), keys=421, kv_heads=2, value_dim=value_dim, dtype=dtype), **band)


@pytest.mark.memcheck
@pytest.mark.parametrize("head_dim", [64, 24])
@pytest.mark.parametrize("is_causal", [False, True])
def test_narrow_fp8_operands(target, head_dim, is_causal):
    check("fp8", make_qkv(target, (3, 20, 700, head_dim), kv_heads=5), is_causal=is_causal)


@in_both_forms
@pytest.mark.parametrize("head_dim", [128, 256])
@pytest.mark.parametrize("is_causal", [False, True])
def test_unit_normal_data_at_a_length_that_needs_no_help(target, form, head_dim, is_causal):
    given, meant, keywords = as_form(form, make_qkv(target, (1, 12, 24600, head_dim), kv_heads=2))
    out, _ = attend(*given, is_causal=is_causal, **keywords)
    query, key, value = (each[:, -1:] for each in meant)
    exact = reference(Formula(query[:, :, -2000:], key, value, **BOTTOM_RIGHT if is_causal else {}))["out"]
    assert 0.01 < relative_l1(out[:, -1:, -2000:], exact) <= MOST_8BIT_L1  # with less, it was not 8 bits


@pytest.mark.parametrize("head_dim", [128, 256])
@pytest.mark.parametrize("size", [0.1, 1, 30])
def test_int8_products_at_both_ends_of_their_range(target, at_any_length, head_dim, size):
    query, _, value = make_qkv(target, (1, 2, 256, head_dim))
    signs = torch.tensor([1.0, -1.0], device=target.device).repeat(128)[:, None]
    query = key = torch.ones_like(query) * (size * signs).to(query.dtype)
    out, lse = attend(query, key, value, precision="8bit")
    exact = reference(Formula(query, key, value))
    assert relative_l1(out, exact["out"]) <= MOST_8BIT_L1
    torch.testing.assert_close(lse.double(), exact["lse"], rtol=1e-5, atol=2e-3)


@in_both_forms
@pytest.mark.parametrize("head_dim", [128, 256])
@pytest.mark.parametrize("scale", [None, -0.07])
def test_softcap_and_sinks_meet_the_true_scores(target, at_any_length, form, head_dim, scale):
    query, key, value = make_qkv(target, (2, 2, 300, head_dim))
    sinks = torch.tensor([3.0, 7.0], device=target.device)
    for changes in ({"softcap": 6.0}, {"sinks": sinks}, {"softcap": 6.0, "sinks": sinks, "window": (150, 20)}):
        check(form, (query, key + 3, value), scale=scale, **changes)


@in_both_forms
def test_peaked_scores(target, at_any_length, form):
    given, meant, keywords = as_form(form, make_qkv(target, (1, 2, 600, 128), score_std=PEAKED))
    assert cosine(attend(*given, **keywords)[0], reference(Formula(*meant))["out"]) >= LEAST_COSINE


def test_outlier_channels_in_the_keys_and_the_values(target, at_any_length):
    query, key, value = make_qkv(target, (1, 2, 600, 128))
    key[..., 3] += 90
    value[..., 5] *= 2.0**20
    (out, lse), exact = attend(query, key, value, precision="8bit"), reference(Formula(query, key, value))
    size = value.float().std(2, keepdim=True)  # or the large channel would hide the others
    assert relative_l1(out / size, exact["out"] / size) <= MOST_8BIT_L1
    assert exact["lse"].abs().max() > 20 and (lse - exact["lse"]).abs().max() < 0.01


def towards(query, score):
    return query[0, 0, 0] * (score * math.sqrt(query.shape[3]) / query.float().square().sum())


@in_both_forms
@pytest.mark.parametrize("head_dim", [128, 256])
@pytest.mark.parametrize("place", [0, 77_777, 2**17 - 1])
def test_a_needle_among_128k_keys(target, at_any_length, form, head_dim, place):
    query, key, value = make_qkv(target, (1, 1, 1, head_dim), keys=2**17)
    key[0, 0, place] = towards(query, 15)
    given, meant, keywords = as_form(form, (query, key, value))
    exact = reference(Formula(*meant))["out"]
    assert cosine(exact, meant[2][0, 0, place].double()) > 0.99
    assert cosine(attend(*given, **keywords)[0], exact) >= LEAST_COSINE


@in_both_forms
@pytest.mark.parametrize("place", [0, -1])
def test_128k_faint_keys_beside_a_sink_keep_their_share(target, at_any_length, form, place):
    """Each weighs e^-14 of the sink, which e4m3 would round to 0, and an 8-bit MMA would not add to it."""
    query, key, value = make_qkv(target, (1, 1, 1, 128), keys=2**17)
    key, value = key / 8, value + 1
    key[0, 0, place], value[0, 0, place] = towards(query, 14), 0
    given, meant, keywords = as_form(form, (query, key, value))
    exact = reference(Formula(*meant))["out"]
    assert exact.mean() > 0.05 and relative_l1(attend(*given, **keywords)[0], exact) <= MOST_8BIT_L1


@in_both_forms
@pytest.mark.parametrize("scale", [1e3, 1e9, 1e20])
def test_huge_scores_choose_one_key(target, at_any_length, form, scale):
    _, key, value = make_qkv(target, (1, 1, 300, 128))
    given, meant, keywords = as_form(form, (key, key, value))
    assert relative_l1(attend(*given, scale=scale, **keywords)[0], meant[2].double()) <= MOST_8BIT_L1


@in_half_dtypes
def test_the_largest_values_give_a_finite_output(target, at_any_length, dtype):
    query, key, value = make_qkv(target, (1, 1, 200, 128), keys=9, dtype=dtype)
    out, _ = attend(query, key, value.fill_(torch.finfo(dtype).max), precision="8bit")
    assert out.isfinite().all() and out.min() > 0.9 * torch.finfo(dtype).max


@in_both_forms
def test_zeros_and_rows_with_no_key(target, at_any_length, form):
    zeros = torch.zeros(1, 1, 300, 128, dtype=torch.bfloat16, device=target.device)
    given, _, keywords = as_form(form, (zeros, zeros[:, :, :4], zeros[:, :, :4]))
    out, lse = attend(*given, **BOTTOM_RIGHT, **keywords)
    assert not out.any()
    torch.testing.assert_close(lse.flatten().cpu(), torch.tensor([0.0] * 296 + [1, 2, 3, 4]).log())


@in_both_forms
@pytest.mark.parametrize("spoilt", range(3))
def test_nan_in_use_comes_out_in_its_own_head_alone(target, at_any_length, form, spoilt):
    qkv = make_qkv(target, (1, 2, 300, 128))
    qkv[spoilt][0, 1, 7, 5] = math.nan
    given, _, keywords = as_form(form, qkv)
    out, _ = attend(*given, **keywords)
    assert out[0, 1, 7].isnan().any() and not out[0, 0].isnan().any()


@in_both_forms
def test_keys_that_no_query_sees_do_not_matter(target, at_any_length, form):
    query, key, value = make_qkv(target, (1, 2, 20, 128), keys=300)
    for unseen, band in ((slice(20, None), {"is_causal": True}), (slice(230), {"window": (50, 0), **BOTTOM_RIGHT})):
        spoilt = key.clone(), value.clone()
        for each in spoilt:
            each[:, :, unseen] = math.nan
        calls = as_form(form, (query, key, value)), as_form(form, (query, *spoilt))
        assert torch.equal(*(attend(*given, **band, **keywords)[0] for given, _, keywords in calls))


@pytest.mark.memcheck
@in_both_forms
@pytest.mark.parametrize("layout", ["sequence_major", "padded", "offset_1", "transposed"])
def test_views_among_nan(target, at_any_length, form, layout):
    given, _, keywords = as_form(form, make_qkv(target, (2, 2, 200, 80), keys=150))
    views = [in_layout(each.bfloat16(), layout) for each in given]
    views = [
        each._base.to(given[0].dtype).as_strided(each.shape, each.stride(), each.storage_offset()) for each in views
    ]
    assert torch.equal(attend(*views, **keywords)[0], attend(*given, **keywords)[0])


@pytest.mark.memcheck
@in_both_forms
@pytest.mark.parametrize("head_dim", [128, 256])
@pytest.mark.parametrize("copies", [1, 40])
def test_a_packed_sequence_has_the_bits_of_a_dense_call(target, at_any_length, form, head_dim, copies):
    lengths = [(130, 300), (0, 5), (257, 128), (9, 0), (40, 1)] * copies
    edges = [[*itertools.accumulate(each, initial=3)] for each in zip(*lengths, strict=True)]
    qkv = make_qkv(target, (1, 4, edges[0][-1] + 70, head_dim), keys=edges[1][-1] + 9, kv_heads=2)
    for tensor, own in zip(qkv, (edges[0], edges[1], edges[1]), strict=True):
        tensor[:, :, :3] = tensor[:, :, own[-1] :] = math.nan
    (query, key, value), _, keywords = as_form(form, qkv)
    scales = normal(len(lengths), 2, dtype=torch.float32, device=target.device).abs() + 0.5
    sinks = normal(4, device=target.device)

    def arguments(rows):
        return (
            keywords | BOTTOM_RIGHT | {"sinks": sinks} | ({"k_scale": rows, "v_scale": rows} if form == "fp8" else {})
        )

    offsets = [torch.tensor(each, device=target.device) for each in edges]
    tokens = [each[0].transpose(0, 1) for each in (query, key, value)]
    out, lse = attnmux.varlen_attention(*tokens, *offsets, 257, 300, return_lse=True, **arguments(scales))
    assert not out[:3].any() and not out[edges[0][-1] :].any()
    for index in (0, 2, len(lengths) - 3, len(lengths) - 1):
        queries, keys = (slice(*each[index : index + 2]) for each in edges)
        dense = attend(query[:, :, queries], key[:, :, keys], value[:, :, keys], **arguments(scales[index]))
        assert torch.equal(out[queries].transpose(0, 1), dense[0][0]) and torch.equal(lse[:, queries], dense[1][0])
    assert not out[slice(*edges[0][3:5])].any()


@pytest.mark.memcheck
@in_both_forms
def test_bad_offsets_spoil_only_their_own_sequences(target, at_any_length, form):
    given, _, keywords = as_form(form, make_qkv(target, (1, 2, 900, 128)))
    tokens = [each[0].transpose(0, 1) for each in given]
    good, bad = (torch.tensor([0, 300, middle, 600, 900], device=target.device) for middle in (400, 10))
    expected = attnmux.varlen_attention(*tokens, good, good, 900, 900, **keywords)
    out = attnmux.varlen_attention(*tokens, bad, bad, 900, 900, **keywords)
    assert (
        out[300:600].isnan().all() and torch.equal(out[:300], expected[:300]) and torch.equal(out[600:], expected[600:])
    )
    with pytest.raises(ValueError, match="cu_seqlens"):
        attnmux.varlen_attention(*tokens, good, good, 900, 900, **keywords)


@pytest.mark.parametrize("shape", [None, (), (2,), (3, 1), (3, 2)], ids=str)
def test_the_scales_of_fp8_operands(target, shape):
    """Powers of two change no rounding."""
    operands, meant, _ = as_form("fp8", make_qkv(target, (3, 4, 300, 128), kv_heads=2))
    draws = [2.0 ** normal(*shape or (1,), device=target.device, seed=seed).float().round() / 2 for seed in range(3)]
    scales = [each.item() if shape is None else each.view(shape) for each in draws]
    out, lse = attend(*operands, **dict(zip(("q_scale", "k_scale", "v_scale"), scales, strict=True)))
    q, k, v = (each.expand(3, 2)[..., None, None].bfloat16() for each in draws)
    assert_as_good_as_math(out, lse, (meant[0], meant[1] * q * k, meant[2] * v))


def test_later_fp8_tokens_change_no_earlier_row(target):
    operands, _, _ = as_form("fp8", make_qkv(target, (1, 2, 512, 128), score_std=8))
    changed = [each.clone() for each in operands]
    for each in changed:
        each[:, :, 203:] = 448.0
    assert torch.equal(*(attend(*each, is_causal=True)[0][:, :, :203] for each in (operands, changed)))


@in_both_forms
def test_a_graph_follows_its_inputs(target, at_any_length, form):
    (given, _, keywords), (later, _, _) = (as_form(form, make_qkv(target, (4, 8, 700, 128), seed=n)) for n in (0, 9))
    expected, graph = attend(*later, **keywords)[0], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attnmux.scaled_dot_product_attention(*given, **keywords)
    for tensor, values in zip(given, later, strict=True):
        tensor.copy_(values)
    graph.replay()
    assert torch.equal(out, expected)


@pytest.mark.parametrize(
    ("shape", "arguments", "reason"),
    [
        ((1, 2, 1000, 128), {}, "is no faster on so few queries"),
        ((1, 2, 13000, 128), {}, "is no faster on so few queries"),
        ((1, 32, 13000, 128), {"window": (500, 0)}, "is no faster on so few queries"),
        ((1, 32, 13000, 64), {}, "is no faster at these head dims"),
        ((1, 32, 13000, 192), {}, "is no faster at these head dims"),
        ((1, 2, 9000, 128), {"dropout_p": 0.1}, "does not support dropout"),
    ],
)
def test_calls_that_stay_in_16_bits(target, shape, arguments, reason):
    explanation = attnmux.explain(*make_qkv(target, shape), **arguments, precision="8bit")
    assert explanation.precision is None and f"hopper in 8 bits {reason}" in repr(explanation)
