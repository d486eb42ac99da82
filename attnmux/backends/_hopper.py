"""The `hopper` backend: our wgmma and TMA kernels."""

from attnmux.backends._native import NativeBackend
from attnmux.problem import Problem


class Hopper(NativeBackend):
    name = "hopper"
    hardware = "an NVIDIA Hopper GPU (sm_90)"
    build_flag = "TORCH_CUDA_ARCH_LIST=9.0"

    def runs_on(self, arch: str) -> bool:
        return arch == "sm_90"

    def refusals(self, problem: Problem) -> list[str]:
        # The kernels have a packed path, but it has yet to pass the accuracy tests on a GPU. `cuda` serves these calls.
        return super().refusals(problem) + (["does not support packed sequences"] if problem.varlen else [])
