"""Bad offsets of packed sequences, forward and backward."""

import pytest
import torch
from caches import Server, normal, stop_checking_values
from index_faults import OFFSETS, assert_lost, assert_raised_once, half
from targets import on_own_targets

import attnmux
from attnmux.backends._math import attention as math_attention


def check_packed_offsets(target, case, name, scale):
    """Forward, forward into `out`, and backward, with one of the two offset tensors bad."""
    case = OFFSETS[case]
    inputs = [half(target, 1, 2, 11 * scale, 64, seed=seed).requires_grad_() for seed in range(3)]
    grad_out, (sound, bad) = half(target, 1, 2, 11 * scale, 64, seed=3), case.tensors(target, scale)

    def with_gradients(**offsets):
        out, lse = target.attend(*inputs, **offsets, is_causal=True, return_lse=True, deterministic=True)
        return [each[0].transpose(0, 1) for each in (out, lse, *torch.autograd.grad(out, inputs, grad_out))]

    offsets = {"cu_seqlens_q": sound, "cu_seqlens_k": sound}
    expected = with_gradients(**offsets)
    offsets[name] = bad
    queries, keys = (case.lost_rows(scale, each is bad) for each in offsets.values())
    results = zip(with_gradients(**offsets), expected, [queries] * 3 + [keys] * 2, strict=True)
    for index, (actual, wanted, rows) in enumerate(results):
        assert_lost(actual, wanted, rows, exact=index < 2 or target.backend == "math")
    assert_raised_once(target, case.message(name, scale))
    with torch.no_grad():
        out = target.attend(*inputs, **offsets, is_causal=True, out=torch.full_like(grad_out, 7))
    assert_lost(out[0].transpose(0, 1), expected[0], queries, exact=False)
    assert_raised_once(target, case.message(name, scale))


@pytest.fixture
def unread_offsets(monkeypatch):
    stop_checking_values(monkeypatch)
    monkeypatch.setattr(math_attention, "sequence_spans", lambda *arguments: None)


@pytest.mark.memcheck
@on_own_targets
@pytest.mark.usefixtures("unread_offsets")
@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
@pytest.mark.parametrize("case", OFFSETS)
def test_bad_offsets_of_packed_sequences(target, case, name):
    check_packed_offsets(target, case, name, scale=50)


@pytest.mark.usefixtures("unread_offsets")
@pytest.mark.filterwarnings("ignore:torch.searchsorted")
def test_bad_offsets_under_transforms():
    cpu, case = Server("cpu", "math"), OFFSETS["falls"]
    inputs = normal(3, 11, 2, 8, dtype=torch.float32, device="cpu").unbind()

    def loss(query, key, value, offsets):
        out = attnmux.varlen_attention(query, key, value, offsets, offsets, 11, 11)
        return out.sum(), out

    batched = torch.vmap(torch.func.grad(loss, (0, 1, 2), has_aux=True), (None, None, None, 0))
    sound, bad = case.tensors(cpu)
    results = [batched(*inputs, torch.stack((sound, second))) for second in (sound, bad)]
    for expected, actual in zip(*[(out, *grads) for grads, out in results], strict=True):
        assert torch.equal(actual[0], expected[0])
        assert_lost(actual[1], expected[1], case.lost)
    assert_raised_once(cpu, case.message("cu_seqlens_[qk]"))
