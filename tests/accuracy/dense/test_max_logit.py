"""`return_max_logit` against the largest score in float64. The AMD emulator runs `test_largest_scores` too."""

import math

import pytest
import torch
from checks import assert_meets_rule
from inputs import PEAKED, make_grad_out, make_qkv, normal
from stand_ins import StandIn
from targets import JVP_TARGETS, in_half_dtypes, on_fused_targets, on_own_targets

import attnmux
from attnmux.problem import Feature

CPU = JVP_TARGETS[0]
attend = attnmux.scaled_dot_product_attention


def largest_scores(query, key, attn_mask=None, scale=None, window=None, softcap=None, alibi_slopes=None, **_):
    key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
    scores = query.double() @ key.double().mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
    rows, columns = (torch.arange(size, device=query.device) for size in scores.shape[-2:])
    distance = columns - rows[:, None]
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[:, None, None] * distance.abs()
    if attn_mask is not None:
        scores = scores + attn_mask if attn_mask.is_floating_point() else scores.masked_fill(~attn_mask, -math.inf)
    if window is not None:
        scores = scores.masked_fill((distance < -window[0]) | (distance > window[1]), -math.inf)
    return scores.amax(-1).float()


def assert_largest(result, expected):
    __tracebackhide__ = True
    assert not result.requires_grad
    torch.testing.assert_close(result, expected, rtol=2**-18, atol=2**-16)


CASES = {
    "plain": lambda device: {},
    "a negative scale": lambda device: {"scale": -0.2},
    "rows with no key": lambda device: {"window": (5, 9)},
    "a bool mask": lambda device: {"attn_mask": normal(170, 150, device=device) > 2.5},
    "all score changes": lambda device: {
        "attn_mask": normal(2, 170, 150, dtype=torch.float32, device=device),
        "softcap": 20.0,
        "alibi_slopes": torch.tensor([0.5, 0.01], device=device),
    },
    "a sink above every score": lambda device: {"sinks": torch.tensor([500.0, 0], device=device), "window": (5, 9)},
}


@on_own_targets
@pytest.mark.parametrize("case", CASES)
def test_largest_scores(target, case):
    qkv = make_qkv(target, (1, 2, 170, 64), keys=150, kv_heads=1, score_std=PEAKED)
    arguments, grad_out = CASES[case](target.device), make_grad_out(qkv[0], qkv[2])
    query, key, value = (each.requires_grad_() for each in qkv)
    with attnmux.record() as calls, attnmux.backends.sdpa_kernel(target.backend):
        out, lse, largest = attend(*qkv, **arguments, enable_gqa=True, return_lse=True, return_max_logit=True)
    assert set(calls) == {target.backend}
    assert_largest(largest, largest_scores(query.detach(), key.detach(), **arguments))
    grads = dict(zip(("grad_query", "grad_key", "grad_value"), torch.autograd.grad(out, qkv, grad_out), strict=True))
    results = {"out": out, "lse": lse} | grads
    assert_meets_rule(results, query=query, key=key, value=value, grad_out=grad_out, **arguments)


@on_own_targets
def test_packed_sequences_and_the_rows_outside_them(target):
    query, key, value = (each[0].transpose(0, 1) for each in make_qkv(target, (1, 2, 40, 64), score_std=PEAKED))
    offsets = torch.tensor([0, 9, 9, 33], device=target.device)
    _, largest = attnmux.varlen_attention(
        query, key, value, offsets, offsets, 24, 24, return_max_logit=True, backend=target.backend
    )
    for rows in (slice(0, 9), slice(9, 33)):
        assert_largest(largest[:, rows], largest_scores(query[rows].transpose(0, 1), key[rows].transpose(0, 1)))
    assert largest[:, 33:].isneginf().all()


@on_own_targets
def test_a_nan_comes_out_in_its_row_alone(target):
    query, key, value = make_qkv(target, (1, 1, 20, 64))
    query[0, 0, 7, 3] = math.nan
    _, largest = attend(query, key, value, return_max_logit=True, backend=target.backend)
    assert largest.isnan().flatten().nonzero().tolist() == [[7]]


@on_fused_targets
@in_half_dtypes
@pytest.mark.parametrize("head_dim", [64, 96, 128, 192, 256])
@pytest.mark.parametrize(("length", "shift"), [(70, 0), (1300, 0), (1300, -9)])
@pytest.mark.memcheck
def test_many_tiles_keep_their_output(target, dtype, head_dim, length, shift):
    """A block takes several tiles in turn. With the shift, every score is negative."""
    query, key, value = make_qkv(target, (40_000 // length, 4, length, head_dim), kv_heads=2, dtype=dtype)
    query[..., 0], key[..., 0] = shift, head_dim**0.5
    arguments = {"window": (length, 0), "enable_gqa": True, "backend": target.backend}
    out, largest = attend(query, key, value, **arguments, return_max_logit=True)
    torch.testing.assert_close(largest, largest_scores(query, key, **arguments), rtol=2**-16, atol=2**-16)
    torch.testing.assert_close(out, attend(query, key, value, **arguments), rtol=2**-7, atol=2**-7)


@pytest.mark.gpu
@pytest.mark.parametrize(("queries", "keys", "head_dim"), [(1, 8192, 64), (300, 300, 512)])
def test_few_queries_and_wide_heads_keep_a_kernel_that_suits_them(monkeypatch, queries, keys, head_dim):
    monkeypatch.setattr(attnmux.backends, "benchmark", False)
    qkv = make_qkv(JVP_TARGETS[1], (1, 2, queries, head_dim), keys=keys)
    assert attnmux.explain(*qkv, return_max_logit=True).backend == "aotriton"


def test_dropout_changes_no_score_and_sinks_draw_nothing_more():
    qkv, arguments = make_qkv(CPU, (1, 2, 20, 16)), {"dropout_p": 0.5, "sinks": torch.zeros(2)}
    torch.manual_seed(0)
    expected, state = attend(*qkv, **arguments), torch.get_rng_state()
    torch.manual_seed(0)
    out, largest = attend(*qkv, **arguments, return_max_logit=True)
    assert torch.equal(out, expected) and torch.equal(torch.get_rng_state(), state)
    assert_largest(largest, largest_scores(*qkv[:2]))


def test_jagged_tensors_get_a_jagged_result():
    parts = [normal(length, 2, 16, seed=length) for length in (5, 8)]
    tokens = torch.nested.nested_tensor(parts, layout=torch.jagged).transpose(1, 2)
    *_, largest = attend(tokens, tokens, tokens, return_lse=True, return_max_logit=True)
    for result, part in zip(largest.unbind(), parts, strict=True):
        assert_largest(result, largest_scores(part.transpose(0, 1), part.transpose(0, 1)))


class Largest(torch.nn.Module):
    def forward(self, query, key, value):
        return attend(query, key, value, return_max_logit=True)[1]


@pytest.mark.parametrize(
    "through",
    [
        lambda module, qkv: torch.compile(module, backend="aot_eager", fullgraph=True)(*qkv),
        lambda module, qkv: torch.export.export(module, qkv).module()(*qkv),
        lambda module, qkv: torch.vmap(module)(*qkv),
        lambda module, qkv: torch.func.jvp(module, qkv, qkv)[0],
    ],
    ids=["compile", "export", "vmap", "jvp"],
)
def test_under_torchs_transforms(through):
    qkv = make_qkv(CPU, (2, 2, 20, 16), score_std=PEAKED)
    assert_largest(through(Largest(), qkv), largest_scores(*qkv[:2]))


def test_backward_goes_to_the_first_backend_although_that_lacks_it(pretend):
    first = StandIn("hopper", refuses=lambda problem: Feature.MAX_LOGIT in problem.features)
    pretend("sm_90", first, StandIn("aotriton"))
    qkv = [each.requires_grad_() for each in make_qkv(CPU, (1, 1, 8, 16))]
    assert attnmux.explain(*qkv, return_max_logit=True).backend == "aotriton"
    attend(*qkv, return_max_logit=True)[0].sum().backward()
    assert first.runs == {"backward": 1}


def test_it_takes_only_a_bool():
    with pytest.raises(TypeError, match="return_max_logit must be a bool, got int"):
        attend(*make_qkv(CPU, (1, 1, 8, 16)), return_max_logit=1)
