"""The dense call with few queries, and the fused merge. tests/rocm runs the same functions under emulation."""

import math

import pytest
import torch
from caches import Server, check_sequence, normal

import attnmux
from attnmux.backends._math import merge as math_merge


@pytest.fixture(params=[pytest.param("gpu", marks=pytest.mark.gpu)])
def server(request, monkeypatch):
    return Server.named(request.param, monkeypatch)


@pytest.mark.parametrize(
    ("queries", "head_dim", "keywords"),
    [(1, 128, {}), (1, 20, {"softcap": 8.0}), (4, 64, {"is_causal": True, "causal_align": "bottom_right"}),
     (16, 64, {"window": (2, 280)})],
)  # fmt: skip
def test_the_dense_call_takes_the_decode_kernel_by_itself(server, queries, head_dim, keywords):
    query, key, value = (
        normal(2, length, heads, head_dim, dtype=torch.float16, device=server.device, seed=seed, std=2)
        for seed, (length, heads) in enumerate([(queries, 6), (533, 2), (533, 2)])
    )
    keywords = {"is_causal": False, "causal_align": "top_left"} | keywords
    if "softcap" in keywords:
        keywords |= {"sinks": query[0, 0, :, 0], "alibi_slopes": query[0, 0, :, 1].abs() / 64}
    views = [each.transpose(1, 2) for each in (query, key, value)]
    with attnmux.record() as calls:
        out, lse = attnmux.scaled_dot_product_attention(*views, enable_gqa=True, return_lse=True, **keywords)
    assert calls == {server.backend: 1}
    for index in range(2):
        check_sequence(query[index], key[index], value[index], out[index].transpose(0, 1), lse[index], **keywords)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("count", "shape"), [(2, (2, 3, 7, 128)), (16, (5, 13)), (3, (2, 2, 3, 2, 3, 200))])
def test_the_fused_merge_and_its_gradients(server, monkeypatch, dtype, count, shape):
    outputs = [normal(*shape, dtype=dtype, device=server.device, seed=seed) for seed in range(count)]
    lses = [normal(*shape[:-1], dtype=torch.float32, device=server.device, seed=seed, std=4) for seed in range(count)]
    backwards = tuple(reversed(range(len(shape))))
    outputs[1] = outputs[1].permute(backwards).contiguous().permute(backwards)
    for part, (output, lse) in enumerate(zip(outputs, lses, strict=True)):
        rows = [0, 1] if part == 0 else [0]  # every part is empty in the first row
        output[..., rows, :], lse[..., rows] = math.nan, math.inf if part % 2 else -math.inf
    incoming = outputs[0].nan_to_num(1.0), lses[0].clamp(-1, 1)

    exact = [each.double().requires_grad_() for each in (*outputs, *lses)]
    expected = math_merge.differentiable_forward(exact[:count], exact[count:])
    expected += torch.autograd.grad(expected, exact, [each.double() for each in incoming])
    monkeypatch.delattr(math_merge, "forward")
    monkeypatch.delattr(math_merge, "backward")
    inputs = [each.requires_grad_() for each in (*outputs, *lses)]
    results = attnmux.merge_attn_states(inputs[:count], inputs[count:])
    results += torch.autograd.grad(results, inputs, incoming)
    for result, wanted in zip(results, expected, strict=True):
        rounding = torch.finfo(result.dtype).eps / 2
        torch.testing.assert_close(result.double(), wanted, rtol=rounding, atol=2**-18 * math.sqrt(shape[-1]))
