"""Inputs for the dispatch tests, and the backend that must serve them."""

import contextlib
import functools

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import attnmux

FORWARD, BACKWARD = torch.ops.attnmux.forward.default, torch.ops.attnmux.backward.default


def fused_backend(device):
    if device.type == "cpu":
        return "torch"
    if torch.version.hip:
        return "aotriton"
    major, _ = torch.cuda.get_device_capability(device)
    return "hopper" if major == 9 else "cuda" if major == 8 else "cudnn" if major >= 10 else "math"


def usual_dtype(device):
    return torch.float32 if device.type == "cpu" else torch.bfloat16


def randn(device, *shapes, dtype=None, grad=False, seed=0):
    generator = torch.Generator().manual_seed(seed)
    dtype = dtype or usual_dtype(device)
    return [torch.randn(shape, generator=generator).to(device, dtype).requires_grad_(grad) for shape in shapes]


def qkv(device, queries=24, keys=40, *, batch=2, heads=4, kv_heads=4, dim=16, **options):
    shared = (batch, kv_heads, keys, dim)
    return randn(device, (batch, heads, queries, dim), shared, shared, **options)


def with_gradients(function, inputs):
    """The function's results, then the gradients of a fixed weighted sum of them."""
    results = function(*inputs)
    results = list(results) if isinstance(results, tuple) else [results]
    weights = [randn(each.device, each.shape, dtype=each.dtype, seed=9)[0] for each in results]
    return [*results, *torch.autograd.grad(results, [each for each in inputs if each.requires_grad], weights)]


def assert_same(actual, expected):
    """For two routes to the same formula, which may differ by rounding. The accuracy tests hold each to the rule."""
    assert len(actual) == len(expected)
    for a, b in zip(actual, expected, strict=True):
        tolerance = {torch.float64: 1e-11, torch.float32: 2e-5}.get(b.dtype, 2**-6)
        largest = b.detach().nan_to_num(neginf=0).abs().max().item() if b.numel() else 0
        torch.testing.assert_close(a, b, rtol=0, atol=tolerance * largest)


@contextlib.contextmanager
def served_by(backend, calls=None):
    with attnmux.record() as counts:
        yield
    assert set(counts) == {backend}
    assert calls is None or counts[backend] == calls


class OpLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op, args))
        return op(*args, **kwargs or {})


def opcheck(function, inputs, ops=(FORWARD, BACKWARD)):
    """Checks both ops on the very arguments that a call and its backward hand them."""
    with OpLog() as log:
        with_gradients(function, inputs)
    ours = [(op, args) for op, args in log.calls if op.namespace == "attnmux"]
    assert [op for op, _ in ours] == list(ops)
    for op, args in ours:
        leaves = tree_map_only(torch.Tensor, functools.partial(_leaf, differentiable=op is ops[0]), args)
        torch.library.opcheck(op, leaves)


def _leaf(tensor, differentiable):
    return tensor.detach().requires_grad_(tensor.requires_grad and differentiable)
