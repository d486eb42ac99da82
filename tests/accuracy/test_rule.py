"""The rule itself: its reference is the right formula, and planted errors fail it."""

import math
from dataclasses import replace

import pytest
import torch
from checks import check, check_out
from inputs import PEAKED, make_grad_out, make_qkv, make_tangents, normal
from targets import TARGETS, Target, any_call, in_half_dtypes
from torch.nn.attention import SDPBackend, sdpa_kernel

from attnmux import _accuracy
from attnmux._accuracy import Formula, Sample, Verdict, judge, reference, yardstick

CPU = TARGETS[0]
RESULTS = ["out", "lse", "grad_query", "grad_key", "grad_value"]


def make_formula(dtype=torch.bfloat16, score_std=1, **arguments):
    query, key, value = make_qkv(CPU, (2, 4, 40, 16), keys=50, kv_heads=2, dtype=dtype, score_std=score_std)
    return Formula(query, key, value, grad_out=make_grad_out(query, value), **arguments)


def with_every_argument(dtype, mask_shape=(2, 1, 40, 50)):
    def random(*shape, seed):
        return normal(*shape, dtype=dtype, seed=seed)

    return make_formula(
        dtype,
        attn_mask=random(*mask_shape, seed=10),
        dropout_p=0.25,
        keep=random(2, 4, 40, 50, seed=11) > -0.67,
        scale=0.4,
        causal_align="bottom_right",
        window=(20, 3),
        softcap=3.0,
        alibi_slopes=random(2, 4, seed=12).abs() / 8,
        sinks=random(4, seed=13),
        grad_lse=random(2, 4, 40, seed=14),
    )


def failures(formula, results, sample=None):
    return {verdict.name for verdict in judge(formula, results, sample) if not verdict.passed}


def by_autograd(formula, function, *names):
    leaves = [getattr(formula, name).clone().requires_grad_() for name in names]
    results = function(*leaves)
    gradients = torch.autograd.grad(list(results.values()), leaves, [getattr(formula, f"grad_{n}") for n in results])
    return results | {f"grad_{name}": gradient for name, gradient in zip(names, gradients, strict=True)}


@pytest.mark.parametrize("arguments", [{}, {"is_causal": True}, {"scale": -0.3}, {"attn_mask": normal(4, 40, 50) > 0}])
def test_reference_is_torchs_math_backend_in_float64(arguments):
    def attend(*qkv):
        with sdpa_kernel(SDPBackend.MATH):
            return {"out": torch.nn.functional.scaled_dot_product_attention(*qkv, enable_gqa=True, **arguments)}

    formula = make_formula(torch.float64, **arguments)
    expected, actual = by_autograd(formula, attend, "query", "key", "value"), reference(formula)
    torch.testing.assert_close({name: actual[name] for name in expected}, expected, rtol=0, atol=1e-12)


def test_reference_tangents_are_forward_mode_ad_of_the_reference(monkeypatch):
    formula = replace(with_every_argument(torch.float64), grad_out=None, grad_lse=None)
    inputs = formula.query, formula.key, formula.value
    query, key, value = tangents = tuple(make_tangents(*inputs))
    actual = reference(replace(formula, tangent_query=query, tangent_key=key, tangent_value=value))
    monkeypatch.setattr(_accuracy._Evaluation, "_widen", lambda self, tensor: tensor.double())  # which detaches
    _, expected = torch.func.jvp(lambda q, k, v: reference(replace(formula, query=q, key=k, value=v)), inputs, tangents)
    torch.testing.assert_close({name: actual[f"tangent_{name}"] for name in expected}, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("sampled", [False, True])
def test_a_tangent_that_is_rounded_before_it_is_centred_fails(sampled):
    query, key, value = make_qkv(CPU, (2, 2, 40, 16), keys=50)
    (tangent,) = make_tangents(key)
    formula = Formula(query, key, value, tangent_key=tangent + 100 * tangent[:, :, :1])
    weights = (query.float() @ key.float().mT / 4).softmax(-1)
    products = weights * (query.float() @ formula.tangent_key.float().mT / 4)
    late = (products.bfloat16() - products.sum(-1, keepdim=True) * weights) @ value.float()
    early = (products - products.sum(-1, keepdim=True) * weights).bfloat16().float() @ value.float()
    sample = Sample.spread(query, key, kv_heads=1, rows=20) if sampled else None
    assert [failures(formula, {"tangent_out": each}, sample) for each in (late, early)] == [{"tangent_out"}, set()]


@pytest.mark.parametrize("mask_shape", [(2, 1, 40, 50), (4, 1, 50), (50,)], ids=str)
def test_reference_is_autograd_of_the_formula_with_every_argument(mask_shape, monkeypatch):
    monkeypatch.setattr(_accuracy, "_SCORES_PER_STEP", 5000)
    formula = with_every_argument(torch.float64, mask_shape)

    def attend(query, key, value, bias, sinks):
        key, value = key[:, [0, 0, 1, 1]], value[:, [0, 0, 1, 1]]
        distance = torch.arange(50) - torch.arange(10, 50)[:, None]
        scores = 3 * torch.tanh(query @ key.mT * 0.4 / 3) - formula.alibi_slopes[..., None, None] * distance.abs()
        scores = torch.where((distance >= -20) & (distance <= 3), scores + bias, -math.inf)
        logits = torch.cat([scores, sinks.view(4, 1, 1).expand(2, 4, 40, 1)], -1)
        return {"out": (logits.softmax(-1)[..., :-1] * formula.keep / 0.75) @ value, "lse": logits.logsumexp(-1)}

    expected = by_autograd(formula, attend, "query", "key", "value", "attn_mask", "sinks")
    torch.testing.assert_close(reference(formula), expected, rtol=0, atol=1e-12)


@in_half_dtypes
def test_yardstick_rounds_only_p_ds_and_its_results(dtype):
    query, key, value = make_qkv(CPU, (1, 1, 40, 16), dtype=dtype)
    formula = Formula(query, key, value, grad_out=make_grad_out(query, value))
    query, key, value, grad_out = (tensor.float() for tensor in (query, key, value, formula.grad_out))

    def rounded(tensor):
        return tensor.to(dtype).float()

    scores = query @ key.mT / 4
    powers = (scores - scores.amax(-1, keepdim=True)).exp()
    weights = powers / powers.sum(-1, keepdim=True)
    out = rounded(rounded(weights) @ value)
    grad_scores = rounded(weights * (grad_out @ value.mT - (grad_out * out).sum(-1, keepdim=True)))
    expected = {
        "out": out,
        "grad_query": rounded(grad_scores @ key / 4),
        "grad_key": rounded(grad_scores.mT @ query / 4),
        "grad_value": rounded(rounded(weights).mT @ grad_out),
    }
    with torch.autocast("cpu"):
        actual = yardstick(formula)
    torch.testing.assert_close({name: actual[name] for name in expected}, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("dtype", "floor"), [(torch.bfloat16, 2**-7), (torch.float16, 2**-10), (torch.float32, 2**-18)]
)
@pytest.mark.parametrize("name", RESULTS)
def test_one_element_passes_just_inside_the_allowance_and_fails_just_outside(dtype, floor, name):
    formula = make_formula(dtype)
    exact = reference(formula)[name]
    factor = 3 if name.startswith("grad") else 2
    allowed = factor * (yardstick(formula)[name] - exact).abs().max() + floor * exact.abs().max()
    for share, passes in [(0.99, True), (1.01, False), (-1.01, False), (math.nan, False), (math.inf, False)]:
        result = exact.clone()
        result[1, 1, 7] += share * allowed
        (verdict,) = judge(formula, {name: result})
        assert verdict.passed == passes, share
        assert verdict.where[:3] == (1, 1, 7)


@in_half_dtypes
@pytest.mark.parametrize(
    "mistake",
    [{"window": (21, 0)}, {"window": (20, 1)}, {"causal_align": "bottom_right"}, {"scale": 0.25 * 1.05}],
    ids=str,
)
def test_a_slightly_different_formula_fails(dtype, mistake):
    formula = make_formula(dtype, window=(20, 0))
    assert not failures(formula, yardstick(formula))
    assert failures(formula, yardstick(replace(formula, **mistake))) == set(RESULTS)


@in_half_dtypes
def test_scores_rounded_to_16_bits_fail_when_peaked(dtype):
    def attend(query, key, value):
        return {"out": (query @ key[:, [0, 0, 1, 1]].mT / 4).softmax(-1) @ value[:, [0, 0, 1, 1]]}

    formula = make_formula(dtype, PEAKED)
    assert "out" in failures(formula, by_autograd(formula, attend, "query", "key", "value"))


@pytest.mark.parametrize("wrong", [0.0, math.inf, math.nan])
def test_the_lse_of_a_row_with_no_key_must_be_minus_infinity(wrong):
    formula = make_formula(attn_mask=(torch.arange(40) > 0)[:, None])
    results = yardstick(formula)
    assert results["lse"][..., 0].isneginf().all()
    assert not failures(formula, results)
    results["lse"][0, 0, 0] = wrong
    assert failures(formula, results) == {"lse"}


def test_an_allowance_that_is_not_finite_passes_nothing():
    assert not Verdict("out", 0.0, math.nan).passed
    assert not Verdict("out", 0.0, math.inf).passed


def test_a_sample_sees_the_same_values_as_the_whole():
    formula = with_every_argument(torch.float64)
    results = {name: result for name, result in reference(formula).items() if name in RESULTS}
    for sample in (Sample([1], [1], [0, 17, 39], [3, 49]), Sample.spread(formula.query, formula.key, rows=9)):
        assert max(verdict.error for verdict in judge(formula, results, sample)) < 1e-12


@pytest.mark.parametrize("name", RESULTS)
def test_a_sample_catches_an_error_in_the_last_row(name):
    formula = make_formula()
    results = yardstick(formula)
    results[name][-1, -1, -1] += 0.5
    assert failures(formula, results, Sample.spread(formula.query, formula.key, kv_heads=1, rows=8)) == {name}


def test_what_cannot_be_judged_is_an_error():
    formula = make_formula()
    with pytest.raises(ValueError, match="shape"):
        judge(formula, {"out": reference(formula)["out"][:1]})
    with pytest.raises(ValueError, match="grad_query"):
        judge(replace(formula, grad_out=None), {"grad_query": formula.query})
    with pytest.raises(ValueError, match="keep mask"):
        replace(formula, dropout_p=0.1)


def test_checks_fail_when_another_backend_serves():
    with pytest.raises(AssertionError, match=r"served by .*torch.*, expected math"):
        check(Target("cpu", "math", any_call, is_default=True), *make_qkv(CPU, (1, 2, 40, 16)))


def test_checks_fail_on_a_wrong_gradient_and_name_the_case():
    class DoublesKeyGradient:
        def attend(self, query, key, value):
            return CPU.attend(query, key + (key - key.detach()), value)

    with pytest.raises(AssertionError, match=r"^grad_key: error .*, allowed .*\nin .*query=bfloat16\[1, 2, 40, 16\]"):
        check(DoublesKeyGradient(), *make_qkv(CPU, (1, 2, 40, 16)))


def test_checks_fail_on_a_write_beside_out():
    class WritesOneTooMany:
        def attend(self, *qkv, out):
            out._base[out.numel()] = 0
            return CPU.attend(*qkv, out=out)

    with pytest.raises(AssertionError, match="wrote 1 elements around out"):
        check_out(WritesOneTooMany(), *make_qkv(CPU, (1, 2, 40, 16)), "contiguous")
