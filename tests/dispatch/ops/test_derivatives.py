"""Gradients of every order and mode, autocast, checkpointing and CUDA graphs."""

import functools

import pytest
import torch
from calls import assert_same, fused_backend, qkv, randn, served_by, with_gradients
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

import attnmux
from attnmux import scaled_dot_product_attention as sdpa
from attnmux.backends import sdpa_kernel

CPU = torch.device("cpu")
causal = functools.partial(sdpa, is_causal=True)


def formula(query, key, value):
    return (query @ key.mT / query.shape[-1] ** 0.5).softmax(-1) @ value


def everything(query, key, value, bias, sinks):
    torch.manual_seed(0)
    slopes = torch.tensor([0.5, 0.25], dtype=query.dtype)
    band = {"window": (2, 1), "causal_align": "bottom_right", "alibi_slopes": slopes}
    return sdpa(query, key, value, bias, 0.25, enable_gqa=True, softcap=2.0, sinks=sinks, return_lse=True, **band)


def test_gradcheck_with_every_feature():
    inputs = randn(CPU, (1, 2, 6, 2), (1, 1, 4, 2), (1, 1, 4, 3), (6, 4), (2,), dtype=torch.float64, grad=True)
    assert gradcheck(everything, inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(everything, inputs, check_fwd_over_rev=True, fast_mode=True)


def test_gradcheck_on_the_fused_kernel():
    inputs = qkv(CPU, 3, 4, batch=1, heads=2, kv_heads=1, dim=2, dtype=torch.float64, grad=True)
    function = functools.partial(causal, enable_gqa=True, return_lse=True)
    with served_by("torch"):
        assert gradcheck(function, inputs, check_batched_grad=True)
        assert gradgradcheck(function, inputs)


def test_gradient_through_the_lse_alone(device):
    tensors = qkv(device, grad=True)
    with served_by(fused_backend(device)):
        actual = with_gradients(lambda *t: sdpa(*t, return_lse=True)[1], tensors)
    assert_same(actual, with_gradients(lambda *t: sdpa(*t, return_lse=True, backend="math")[1], tensors))


def test_second_derivative_of_self_attention():
    def penalty(attention):
        (x,) = randn(CPU, (1, 2, 5, 4), dtype=torch.float64, grad=True)
        (first,) = torch.autograd.grad(attention(x, x, x).square().sum(), x, create_graph=True)
        return first, *torch.autograd.grad(first.square().sum(), x)

    assert_same(penalty(sdpa), penalty(formula))


def test_rows_without_keys_have_finite_second_derivatives():
    tensors = qkv(CPU, 6, 3, dtype=torch.float64, grad=True)
    out = causal(*tensors, causal_align="bottom_right")
    first = torch.autograd.grad(out.square().sum(), tensors, create_graph=True)
    second = torch.autograd.grad(sum(each.square().sum() for each in first), tensors)
    assert all(each.isfinite().all() for each in second)
    assert not second[0][:, :, :3].any()


TRANSFORMS = {
    "vmap": lambda f, q, k, v: torch.vmap(f, (None, 0, None))(q, torch.stack((k, -k)), v),
    "grad": lambda f, q, k, v: torch.func.grad(lambda x: f(x, k, v).square().sum())(q),
    "jvp": lambda f, q, k, v: torch.func.jvp(f, (q, k, v), (q, v, k))[1],
    "per-sample grad": lambda f, q, k, v: torch.vmap(torch.func.grad(lambda *t: f(*t).square().sum()))(q, k, v),
    "hessian": lambda f, q, k, v: torch.func.hessian(lambda x: f(q, x, v).square().sum())(k),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_functorch_transform(name):
    tensors = qkv(CPU, 3, 4, heads=1, kv_heads=1, dim=2, dtype=torch.float64)
    with served_by("math" if name in ("jvp", "hessian") else "torch", 1):
        assert_same([TRANSFORMS[name](sdpa, *tensors)], [TRANSFORMS[name](formula, *tensors)])


def test_transforms_respect_a_named_backend():
    query, key, value = qkv(CPU)
    with forward_ad.dual_level(), pytest.raises(attnmux.NoBackendError, match="forward-mode AD"):
        sdpa(forward_ad.make_dual(query, query), key, value, backend="torch")


def test_autocast(device):
    query, key, value = qkv(device, dtype=torch.float32, grad=True)
    with torch.autocast(device.type, torch.bfloat16), served_by(fused_backend(device)):
        actual = with_gradients(lambda q, k, v: causal(q, k.half(), v.bfloat16()), (query, key, value))
    cast = with_gradients(lambda q, k, v: causal(q.bfloat16(), k.half().bfloat16(), v.bfloat16()), (query, key, value))
    assert [each.dtype for each in actual] == [torch.bfloat16] + 3 * [torch.float32]
    assert_same([each.bfloat16() for each in actual], [each.bfloat16() for each in cast])


def test_autocast_leaves_float64_and_the_masks_range_alone():
    query, key, value = qkv(CPU)
    with torch.autocast("cpu", torch.float16):
        out = sdpa(query, key, value, torch.full((40,), torch.finfo(torch.float32).min))
        assert sdpa(query.double(), key.double(), value.double()).dtype == torch.float64
    assert_same([out], [value.mean(2, keepdim=True).expand_as(out).half()])


def test_math_ignores_autocast_and_reduced_matmul_precision(device):
    tensors = qkv(device, 64, 64, dim=64, dtype=torch.float32, grad=True)
    function = functools.partial(causal, backend="math")
    expected = with_gradients(function, tensors)
    (weights,) = randn(device, expected[0].shape, dtype=torch.float32, seed=9)
    matmul = (torch.backends.mkldnn if device.type == "cpu" else torch.backends.cuda).matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "bf16" if device.type == "cpu" else "tf32"
    try:
        out = function(*tensors)
        with torch.autocast(device.type, torch.bfloat16):
            grads = torch.autograd.grad(out, tensors, weights)
    finally:
        matmul.fp32_precision = before
    assert_same([out, *grads], expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint(device, reentrant):
    tensors = qkv(device, grad=True)
    expected = torch.autograd.grad(causal(*tensors).sum(), tensors)
    with served_by(fused_backend(device), 2):
        checkpoint(causal, *tensors, use_reentrant=reentrant).sum().backward()
    assert_same([tensor.grad for tensor in tensors], expected)


@pytest.mark.parametrize("math_first", [True, False])
def test_checkpoint_recomputes_on_the_backend_then_preferred(device, math_first):
    tensors = qkv(device, grad=True)
    first, second = ("math", fused_backend(device))[:: 1 if math_first else -1]
    with sdpa_kernel(first), served_by(first):
        out = checkpoint(causal, *tensors, use_reentrant=False)
    with sdpa_kernel(second), served_by(second):
        actual = torch.autograd.grad(out.sum(), tensors)
    assert_same(actual, torch.autograd.grad(causal(*tensors).sum(), tensors))


@pytest.mark.gpu
def test_cuda_graph_holds_a_shape_first_seen_during_capture():
    device = torch.device("cuda")

    def step(tensors):
        out = causal(*tensors)
        return out, *torch.autograd.grad(out.square().sum(), tensors)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        step(qkv(device, grad=True))
        tensors = qkv(device, 131, 257, grad=True)
    with torch.cuda.graph(graph, stream=stream), served_by(fused_backend(device), 1):
        results = step(tensors)
    tensors[0].detach().neg_()
    graph.replay()
    assert_same(results, step([tensor.detach().requires_grad_() for tensor in tensors]))


def test_inference_mode_outranks_enable_grad():
    tensors = qkv(CPU, grad=True)
    with torch.inference_mode(), torch.enable_grad():
        out = sdpa(*tensors)
    assert not out.requires_grad
    assert_same([out], [sdpa(*tensors)])
