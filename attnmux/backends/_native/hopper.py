"""The `hopper` backend: our wgmma and TMA kernels."""

import functools

from attnmux.backends import _device
from attnmux.backends._interface import Kernels
from attnmux.backends._native.few_queries import SplitForward
from attnmux.backends._native.library import NativeBackend
from attnmux.backends._native.paged import PagedKernel, prefill_kernel
from attnmux.problem import Feature, Problem


class Hopper(NativeBackend):
    name = "hopper"
    hardware = "an NVIDIA Hopper GPU (sm_90)"
    build_flag = "TORCH_CUDA_ARCH_LIST=9.0"

    def runs_on(self, arch: str) -> bool:
        return arch == "sm_90"

    def runtime_conflict(self) -> str | None:
        return _device.too_old_for(self._build_info.get("cuda"))  # the library holds its own CUDA runtime

    @functools.cached_property
    def _prefill(self) -> PagedKernel:
        return prefill_kernel(self.name, self.built)

    @functools.cached_property
    def _split_forward(self) -> SplitForward:
        return SplitForward(self.name, self.built)

    def kernels(self, problem: Problem) -> Kernels:
        if Feature.PAGED in problem.features:
            return self._prefill.kernels(problem)
        return self._split_forward if problem.splitting and self._split_forward.takes(problem) else self
