"""The dense call with few queries, and the fused merge. tests/rocm runs the same functions under emulation."""

import math

import pytest
import torch
from caches import Paged, Server, check_paged, check_sequence, normal

import attnmux
from attnmux.backends import _merge, _registry, _serving
from attnmux.backends._math import Math
from attnmux.dispatch import prefill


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
        for seed, (length, heads) in enumerate([(queries, 6), (333, 2), (333, 2)])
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
    expected = _merge.differentiable_forward(exact[:count], exact[count:])
    expected += torch.autograd.grad(expected, exact, [each.double() for each in incoming])
    monkeypatch.delattr(_merge, "forward")
    monkeypatch.delattr(_merge, "backward")
    inputs = [each.requires_grad_() for each in (*outputs, *lses)]
    results = attnmux.merge_attn_states(inputs[:count], inputs[count:])
    results += torch.autograd.grad(results, inputs, incoming)
    for result, wanted in zip(results, expected, strict=True):
        rounding = torch.finfo(result.dtype).eps / 2
        torch.testing.assert_close(result.double(), wanted, rtol=rounding, atol=2**-18 * math.sqrt(shape[-1]))


@pytest.fixture
def prefills(server, monkeypatch):
    """The key offsets of each packed call that paged ones make. `math` stands in for the prefill kernel."""
    seen = []

    class Watched(Math):
        name = "torch"

        def forward(self, call, query, key, value, extras, *rest):
            seen.append(extras.cu_seqlens_k.tolist())
            return super().forward(call, query, key, value, extras, *rest)

    monkeypatch.setitem(_registry.BACKENDS, "torch", Watched())
    monkeypatch.setattr(Server, "scope", lambda self: attnmux.backends.sdpa_kernel(["torch", self.backend]))
    monkeypatch.setattr(_serving, "cache_kernels", _serving.native_kernels)
    monkeypatch.setattr(prefill, "_WORKSPACE_BYTES", 400 * 256)
    _registry.forget_choices()
    yield seen
    _registry.forget_choices()


@pytest.mark.parametrize(
    ("keywords", "offsets"),
    [({}, [0, 0, 300, 300, 300, 340]), ({"window": (9, 0), "softcap": 20.0}, [0, 0, 79, 152, 152, 192])],
)
def test_long_queries_are_gathered_for_the_prefill_kernels_while_there_is_room(server, prefills, keywords, offsets):
    cache = Paged(server.device, [90, 300, 150, 20, 40], kv_heads=1)
    query = normal(206, 8, 64, dtype=torch.bfloat16, device=server.device, std=4)
    cu_seqlens_q = torch.tensor([0, 1, 71, 135, 139, 204]).to(server.device)
    out, _ = check_paged(server, query, cache, cu_seqlens_q=cu_seqlens_q, sinks=query[0, :, 0], **keywords)
    assert prefills == [offsets] and (out[204:] == 0).all()


def test_batched_long_queries_are_gathered_too(server, prefills):
    query = normal(2, 64, 8, 64, dtype=torch.bfloat16, device=server.device)
    check_paged(server, query, Paged(server.device, [70, 500], kv_heads=1))
    assert prefills == [[0, 70, 70]]
