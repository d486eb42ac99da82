"""The `hopper` backend: our wgmma and TMA kernels."""

import functools

import torch
from torch import Tensor

from attnmux.backends import _device
from attnmux.backends._interface import Call, Kernels, Saved
from attnmux.backends._native.eight_bit import EightBit
from attnmux.backends._native.library import NativeBackend
from attnmux.backends._native.serving.few_queries import split_forwards
from attnmux.backends._native.serving.paged import PagedKernel, ServingKernels, prefill_kernel
from attnmux.problem import WIDEST_DECODING_HEAD, Feature, Problem

_UNSTAGED = 256


class Hopper(NativeBackend):
    name = "hopper"
    hardware = "an NVIDIA Hopper GPU (sm_90)"
    build_flag = "TORCH_CUDA_ARCH_LIST=9.0"
    default_max_head_dim = 512

    def runs_on(self, arch: str) -> bool:
        return arch == "sm_90"

    def runtime_conflict(self) -> str | None:
        return _device.too_old_for(self._build_info.get("cuda"))  # the library holds its own CUDA runtime

    def limits(self, problem: Problem) -> list[str]:
        reasons = super().limits(problem)
        if self._needs_wide_kernels(problem):
            if {Feature.PACKED, Feature.GRADIENTS} <= problem.features:  # see cuda/hopper/backward/staged
                reasons.append(f"has gradients for packed sequences only in its kernels up to head dim {_UNSTAGED}")
            if Feature.MAX_LOGIT in problem.features:
                reasons.append(f"has return_max_logit only in its kernels up to head dim {_UNSTAGED}")
        return reasons

    def _needs_wide_kernels(self, problem: Problem) -> bool:
        buckets = [each for each in self.built.get("head_dims", [[_UNSTAGED] * 2]) if max(each) <= _UNSTAGED]
        return not any(problem.head_dim <= head and problem.value_dim <= value for head, value in buckets)

    @functools.cached_property
    def eight_bit(self) -> Kernels:  # type: ignore[override]
        return EightBit(self.built)

    @functools.cached_property
    def _prefill(self) -> PagedKernel:
        return prefill_kernel(self.name, self.built)

    @functools.cached_property
    def _split_forwards(self) -> list[ServingKernels]:
        return split_forwards(self.name, self.built)

    def kernels(self, problem: Problem) -> Kernels:
        if Feature.PAGED in problem.features:
            return self._prefill.kernels(problem)
        is_wide = max(problem.head_dim, problem.value_dim) > WIDEST_DECODING_HEAD
        # Only the forward kernel skips what a mask hides.
        suits_forward = problem.short_and_wide or (problem.is_masked and not problem.splitting)
        is_split = (problem.splitting or is_wide) and not (suits_forward and not self.why_not(problem))
        offered = self._split_forwards if is_split else []
        return next((kernels for kernels in offered if kernels.takes(problem)), super().kernels(problem))

    def mask_gradient_parts(self, call: Call, saved: Saved, mask: Tensor) -> int:
        """0 where backward's main kernel adds up the gradient as it goes: see cuda/hopper/shared_bias.cuh."""
        is_narrow = max(saved.query.shape[3], call.value_dim) <= 128
        is_whole = min(mask.shape[2:]) > 1 and 0 not in mask.stride()[1:]
        has_atomics = not (call.deterministic or torch.are_deterministic_algorithms_enabled())
        if is_narrow and is_whole and has_atomics and call.softcap is saved.extras.alibi_slopes is None:
            return 0
        return super().mask_gradient_parts(call, saved, mask)
