"""The (device, backend) pairs that every accuracy test runs on, and the calls that each one must serve."""

import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch

import attnmux
from attnmux.backends import _device, _registry
from attnmux.backends._device import architecture

HALF_DTYPES = (torch.bfloat16, torch.float16)
OURS_ALONE = ("dropout_p", "softcap", "alibi_slopes", "sinks", "cu_seqlens_q")  # no borrowed kernel takes these


def uses(arguments, *names):
    return any(arguments.get(name) is not None for name in names)


def any_call(query, key, value, arguments):
    return True


def fused_call(query, key, value, arguments):
    return query.dtype in HALF_DTYPES and max(query.shape[-1], value.shape[-1]) <= 256


def wide_fused_call(query, key, value, arguments):
    return query.dtype in (*HALF_DTYPES, torch.float32) and max(query.shape[-1], value.shape[-1]) <= 512


def plain_call(query, key, value, arguments):
    realigned_or_scaled = arguments.get("causal_align") == "bottom_right" or uses(arguments, "scale")
    return (
        query.shape[-1] == value.shape[-1]
        and not uses(arguments, "window", "attn_mask", *OURS_ALONE)
        and not (arguments.get("is_causal") and realigned_or_scaled)
    )


def is_modest(query, key):
    heads, longest = query.shape[:-2].numel(), max(query.shape[-2], key.shape[-2])
    return heads < 2**16 and longest <= 2**15 and heads * longest * query.shape[-1] <= 2**30


def masked_call(query, key, value, arguments):
    return query.dtype != torch.float64 and is_modest(query, key) and not uses(arguments, *OURS_ALONE)


def cudnn_call(query, key, value, arguments):
    dims, mask = (query.shape[-1], value.shape[-1]), arguments.get("attn_mask")
    gpu = architecture(query.device)
    widest = 256 if gpu == "sm_90" else 128
    return (
        query.dtype in HALF_DTYPES
        and masked_call(query, key, value, arguments)
        and (mask is None or (isinstance(mask, torch.Tensor) and mask.dtype in (torch.bool, query.dtype)))
        and (arguments.get("scale") is None or arguments["scale"] > 0)
        and (all(dim in range(8, widest + 1, 8) for dim in dims) or (gpu.startswith("sm_10") and dims == (192, 128)))
        and min(query.shape[-2], key.shape[-2]) > 1
    )


def _by_token(tensor):
    return tensor.squeeze(0).transpose(0, 1)


def _varlen(query, key, value, cu_seqlens_q, cu_seqlens_k, causal_align="top_left", out=None, **arguments):
    """`varlen_attention` with the dense call's shapes: a batch of one."""
    tensors, out = map(_by_token, (query, key, value)), None if out is None else _by_token(out)
    packing = cu_seqlens_q, cu_seqlens_k, query.shape[2], key.shape[2]
    result = attnmux.varlen_attention(*tensors, *packing, causal_align=causal_align, out=out, **arguments)
    if arguments.get("return_lse"):
        return result[0].transpose(0, 1)[None], result[1][None]
    return result.transpose(0, 1)[None]


def _explain(query, key, value, **arguments):
    if not uses(arguments, "cu_seqlens_q"):
        return attnmux.explain(query, key, value, **arguments)
    return attnmux.explain(*map(_by_token, (query, key, value)), **arguments | {"out": None})


@dataclass(frozen=True)
class Target:
    device: str
    backend: str
    must_serve: Callable
    is_default: bool = False  # if so the call names no backend, so that the choice is tested too
    architectures: str = ""  # a pattern for the only GPUs that it runs on

    def __str__(self):
        return f"{self.device}-{self.backend}"

    def attend(self, query, key, value, **arguments):
        """Make the public call and assert who served it: this backend if it must, or else whichever explain names."""
        __tracebackhide__ = True
        # The decode kernel would take such a call by default, and has tests of its own.
        may_decode = query.is_cuda and (query.shape[-2] <= 16 or key.shape[-2] >= 2048)
        named = {} if self.is_default and not may_decode else {"backend": self.backend}
        expected = self.backend
        with warnings.catch_warnings():
            if not (query.numel() and key.numel() and self.must_serve(query, key, value, arguments)):
                warnings.filterwarnings("ignore", message=".*math")
                named, expected = {}, _explain(query, key, value, **arguments).backend
            with attnmux.record() as calls:
                call = _varlen if uses(arguments, "cu_seqlens_q") else attnmux.scaled_dot_product_attention
                result = call(query, key, value, **arguments, **named)
        if dict(calls) != {expected: 1}:
            explanation = _explain(query, key, value, **arguments)
            raise AssertionError(f"served by {dict(calls)}, expected {expected}\n{explanation}")
        return result


def without_forward(server, monkeypatch):
    """A server's backend, on which a call larger than the self-test's fails if it reaches the forward kernel."""
    backend = _registry.BACKENDS[server.backend]

    def guarded(forward):
        def only_for_the_self_test(call, query, key, *rest):
            assert key.shape[:-1].numel() < 256, "the forward kernel served the call"
            return forward(call, query, key, *rest)

        return only_for_the_self_test

    for name in ("forward", "forward_packed"):
        monkeypatch.setattr(backend, name, guarded(getattr(backend, name)))
    monkeypatch.setattr(_device, "multiprocessors", lambda device: 132)
    _registry.forget_choices()
    return Target(server.device, server.backend, any_call)


TARGETS = [
    Target("cpu", "math", any_call),
    Target("cpu", "torch", plain_call, is_default=True),
    Target("cuda", "math", any_call),
    Target("cuda", "hopper", fused_call, is_default=True, architectures="sm_90"),
    Target("cuda", "cuda", fused_call, architectures=r"sm_(8|9|10|12)\d"),
    Target("cuda", "aotriton", wide_fused_call, architectures=r"gfx|sm_(8|9|10|12)\d"),
    Target("cuda", "ck", fused_call, architectures="gfx"),
    Target("cuda", "cudnn", cudnn_call, architectures=r"sm_(8|9|1\d)\d"),
    Target("cuda", "torch", masked_call, architectures=r"sm_(8|9|1\d)\d"),
]


def _parametrize(targets):
    def marks(target):
        if target.device == "cpu":
            return []
        other_gpu = torch.cuda.is_available() and not re.match(target.architectures, architecture(torch.device("cuda")))
        return [pytest.mark.gpu, pytest.mark.skipif(other_gpu, reason=f"needs a GPU that is {target.architectures}")]

    return pytest.mark.parametrize("target", [pytest.param(each, id=str(each), marks=marks(each)) for each in targets])


on_every_target = _parametrize(TARGETS)
on_gpu_targets = _parametrize([target for target in TARGETS if target.device != "cpu"])
on_math_targets = _parametrize([target for target in TARGETS if target.backend == "math"])
on_masked_targets = _parametrize([target for target in TARGETS if target.must_serve is masked_call])
on_borrowed_targets = _parametrize([target for target in TARGETS if target.must_serve in (masked_call, cudnn_call)])
on_fused_targets = _parametrize([target for target in TARGETS if target.must_serve in (fused_call, wide_fused_call)])
on_wide_targets = _parametrize([target for target in TARGETS if target.must_serve is wide_fused_call])
on_hopper = _parametrize([Target("cuda", "hopper", any_call, is_default=True, architectures="sm_90")])
_OWN = [target for target in TARGETS if target.must_serve in (any_call, fused_call, wide_fused_call)]
on_own_targets = _parametrize(_OWN)
on_tile_mask_targets = _parametrize([target for target in _OWN if target.backend != "aotriton"])
on_own_gpu_targets = _parametrize([target for target in _OWN if target.device != "cpu"])
JVP_TARGETS = [
    Target("cpu", "math", any_call, is_default=True),
    Target("cuda", "aotriton", any_call, is_default=True, architectures=r"gfx|sm_(8|9|10|12)\d"),
]
on_jvp_targets = _parametrize(JVP_TARGETS)
in_half_dtypes = pytest.mark.parametrize("dtype", HALF_DTYPES, ids=["bf16", "fp16"])
