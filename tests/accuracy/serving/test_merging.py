"""`merge_attn_states` against the formula in float64."""

import math

import pytest
import torch
from inputs import in_layout, normal

from attnmux import merge_attn_states
from attnmux._accuracy import FLOORS


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=["bf16", "fp16", "fp32"])
@pytest.mark.parametrize(("parts", "head_dim"), [(1, 64), (2, 128), (3, 20), (37, 264)])
def test_merge_and_its_gradients(device, dtype, parts, head_dim):
    shape, layouts = (2, 3, 41, head_dim), ["sequence_major", "contiguous", "offset_1", "transposed"]
    outputs = [in_layout(normal(*shape, dtype=dtype, device=device, seed=i), layouts[i % 4]) for i in range(parts)]
    lses = normal(parts + 1, 2, 41, 3, dtype=torch.float32, device=device, seed=99, std=3).mT
    grads = normal(*shape, dtype=dtype, device=device, seed=98), lses[-1]
    leaves = [each.detach().requires_grad_() for each in (*outputs, *(lses[:-1] + 200))]
    results = merge_attn_states(leaves[:parts], leaves[parts:])
    actual = torch.autograd.grad(results, leaves, grads)

    wide = [torch.stack(each).detach().double().requires_grad_() for each in (leaves[:parts], leaves[parts:])]
    exact = (wide[0] * wide[1].softmax(0)[..., None]).sum(0), wide[1].logsumexp(0)
    expected = torch.autograd.grad(exact, wide, [grad.double() for grad in grads])
    for name, got, want, floor in [
        ("out", results[0], exact[0], FLOORS[dtype]),
        ("lse", results[1], exact[1], 2**-22),
        ("grad_outputs", torch.stack(actual[:parts]), expected[0], FLOORS[dtype]),
        ("grad_lses", torch.stack(actual[parts:]), expected[1], FLOORS[dtype]),
    ]:
        allowed = floor * want.abs().max().item()
        torch.testing.assert_close(
            got.double(), want, rtol=0, atol=allowed, msg=lambda text, name=name: f"{name}: {text}"
        )
    assert (results[0].dtype, results[1].dtype) == (dtype, torch.float32)


def test_either_infinity_is_an_empty_part(device):
    first, second = torch.full((2, 3, 64), math.nan, dtype=torch.bfloat16, device=device)
    second[2] = normal(64, device=device)
    lses = torch.tensor([[-math.inf, math.inf, math.inf], [-math.inf, math.inf, 0.5]], device=device)
    leaves = [each.clone().requires_grad_() for each in (first, second, *lses)]
    out, lse = merge_attn_states(leaves[:2], leaves[2:])
    assert not out[:2].any() and torch.equal(out[2], second[2])
    assert lse.tolist() == [-math.inf, -math.inf, 0.5]
    grads = torch.autograd.grad((out, lse), leaves, (torch.ones_like(out), torch.ones_like(lse)))
    assert not any(grad.any() for grad in (grads[0], grads[1][:2], grads[2], grads[3][:2]))
    assert (grads[1][2] == 1).all() and grads[3][2].item() == pytest.approx(1, abs=1e-5)


def test_a_nan_in_use_comes_out_in_its_row_alone(device):
    outputs, lses = normal(2, 3, 64, device=device), torch.zeros(2, 3, device=device)
    outputs[0, 0, 5] = lses[1, 1] = math.nan
    out, lse = merge_attn_states(list(outputs), list(lses))
    assert out.isnan().sum(-1).tolist() == [1, 64, 0] and lse.isnan().tolist() == [False, True, False]
