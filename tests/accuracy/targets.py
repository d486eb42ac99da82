"""The (device, backend) pairs that every accuracy test runs on, and the calls that each one must serve."""

import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch

import attnmux
from attnmux.backends._native import architecture

HALF_DTYPES = (torch.bfloat16, torch.float16)
MASKS_AND_SCORE_CHANGES = ("attn_mask", "dropout_p", "softcap", "alibi_slopes", "sinks")


def uses(arguments, *names):
    return any(arguments.get(name) is not None for name in names)


def any_call(query, key, value, arguments):
    return True


def fused_call(query, key, value, arguments):
    return (
        query.dtype in HALF_DTYPES
        and max(query.shape[-1], value.shape[-1]) <= 256
        and not uses(arguments, *MASKS_AND_SCORE_CHANGES)
    )


def plain_call(query, key, value, arguments):
    realigned_or_scaled = arguments.get("causal_align") == "bottom_right" or uses(arguments, "scale")
    return (
        query.shape[-1] == value.shape[-1]
        and not uses(arguments, "window", *MASKS_AND_SCORE_CHANGES)
        and not (arguments.get("is_causal") and realigned_or_scaled)
    )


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
        named = {} if self.is_default else {"backend": self.backend}
        expected = self.backend
        with warnings.catch_warnings():
            if not (query.numel() and key.numel() and self.must_serve(query, key, value, arguments)):
                warnings.filterwarnings("ignore", message=".*math")
                named, expected = {}, attnmux.explain(query, key, value, **arguments).backend
            with attnmux.record() as calls:
                result = attnmux.scaled_dot_product_attention(query, key, value, **arguments, **named)
        if dict(calls) != {expected: 1}:
            explanation = attnmux.explain(query, key, value, **arguments)
            raise AssertionError(f"served by {dict(calls)}, expected {expected}\n{explanation}")
        return result


TARGETS = [
    Target("cpu", "math", any_call),
    Target("cpu", "torch", plain_call, is_default=True),
    Target("cuda", "math", any_call),
    Target("cuda", "hopper", fused_call, is_default=True, architectures="sm_90"),
    Target("cuda", "cuda", fused_call, architectures=r"sm_(8|9|10|12)\d"),
    Target("cuda", "ck", fused_call, is_default=True, architectures="gfx"),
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
on_fused_targets = _parametrize([target for target in TARGETS if target.must_serve is fused_call])
in_half_dtypes = pytest.mark.parametrize("dtype", HALF_DTYPES, ids=["bf16", "fp16"])
