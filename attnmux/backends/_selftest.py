"""A small forward and backward against `math`, for architectures on which our tests have never run."""

import itertools

import torch
from torch import Tensor

from attnmux.backends import _native
from attnmux.backends._interface import Backend, Call, Saved
from attnmux.backends._math import Math
from attnmux.problem import NO_EXTRAS, OPEN, Problem

_PROVEN = ("cpu", "meta", "sm_90")
_HEADS, _TOKENS = 2, 75  # two heads on one key head, and more than one tile, the last of them ragged
# Of the largest value: several times a sound kernel's error, and far below that of a wrong layout or reduction.
_TOLERANCES = {torch.bfloat16: 2**-5, torch.float16: 2**-7, torch.float32: 2**-13, torch.float64: 2**-30}

_verdicts: dict[tuple[str, torch.device], str | None] = {}  # why a backend failed on a device, or None if it passed


def _key(name: str, device: torch.device) -> tuple[str, torch.device]:
    if device.type == "cuda" and device.index is None and torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())
    return name, device


def is_due(name: str, device: torch.device) -> bool:
    return name != "math" and _native.architecture(device) not in _PROVEN and _key(name, device) not in _verdicts


def failed(name: str, device: torch.device) -> list[str]:
    fault = _verdicts.get(_key(name, device)) if _verdicts else None
    return [] if fault is None else [f"turned off on {device} because it failed its self-test: {fault}"]


def run_once(backend: Backend, problem: Problem) -> None:
    """Tests the kernels for the dtype and head dims of a problem that the backend accepts, and keeps the verdict."""
    small = Problem(problem.device, problem.dtype, problem.head_dim, problem.value_dim)
    _verdicts[_key(backend.name, problem.device)] = _find_fault(backend, small)


def find_faults(backend: Backend, device: torch.device) -> list[str]:
    """Tests each dtype and common head dim that the backend accepts on the device."""
    dtypes, head_dims = (torch.bfloat16, torch.float16, torch.float32), (64, 128, 256)
    problems = [Problem(device, dtype, dim, dim) for dtype, dim in itertools.product(dtypes, head_dims)]
    faults = [_find_fault(backend, problem) for problem in problems if not backend.refusals(problem)]
    return [fault for fault in faults if fault is not None]


def _results(backend: Backend, call: Call, tensors: list[Tensor], with_gradients: bool) -> dict[str, Tensor]:
    query, key, value, grad_out = tensors
    out, stats = backend.forward(call, query, key, value, NO_EXTRAS, None, True)
    assert stats is not None
    results = {"the output": out, "the LSE": stats.sum(-1)}
    if with_gradients:
        grads = backend.backward(call, Saved(query, key, value, out, stats, NO_EXTRAS), grad_out, None, False, False)
        results |= {"dQ": grads.query, "dK": grads.key, "dV": grads.value}
    return {name: result.cpu().double() for name, result in results.items()}


def _find_fault(backend: Backend, problem: Problem) -> str | None:
    causal = not backend.refusals(problem._replace(causal=True))
    with_gradients = not backend.refusals(problem._replace(causal=causal, needs_grad=True))
    head_dim, value_dim = problem.head_dim, problem.value_dim
    generator = torch.Generator("cpu").manual_seed(0)
    tensors = [
        torch.randn(1, heads, _TOKENS, width, generator=generator, dtype=torch.float32, device="cpu").to(problem.dtype)
        for heads, width in ((_HEADS, head_dim), (1, head_dim), (1, value_dim), (_HEADS, value_dim))
    ]
    call = Call(
        scale=head_dim**-0.5,
        left=OPEN,
        right=0 if causal else OPEN,
        bottom_right=False,
        dropout_p=0.0,
        softcap=None,
        return_lse=True,
        deterministic=False,
        out_shape=tuple(tensors[3].shape),
        out_strides=tensors[3].stride(),
        out_like_query=False,
        stats_shape=(1, _HEADS, _TOKENS, 2),
    )
    case = f"{str(problem.dtype).removeprefix('torch.')} with head dim {head_dim}"
    with torch.no_grad(), torch._C._DisableAutocast():
        # On the CPU, so that the verdict does not rest on the device that is in doubt.
        expected = _results(Math(), call, [tensor.double() for tensor in tensors], with_gradients)
        try:
            actual = _results(backend, call, [tensor.to(problem.device) for tensor in tensors], with_gradients)
        except torch.OutOfMemoryError:
            raise  # says nothing about the kernels
        except RuntimeError as error:
            return " ".join([case, "raised", *str(error).splitlines()[:1]])
    for name, exact in expected.items():
        difference = float((actual[name] - exact).abs().max())
        allowed = _TOLERANCES[problem.dtype] * float(exact.abs().max())
        if not difference <= allowed:
            return f"in {case}, {name} differs from math's by {difference:.3g}, where {allowed:.3g} is allowed"
    return None
