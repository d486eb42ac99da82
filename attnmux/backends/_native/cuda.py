"""The `cuda` backend: our portable kernels, compiled by nvcc."""

from attnmux.backends import _device
from attnmux.backends._native.portable import Portable


class Cuda(Portable):
    name = "cuda"
    hardware = "an NVIDIA GPU with sm_8x, sm_90, sm_10x or sm_12x"
    build_flag = "TORCH_CUDA_ARCH_LIST set to this GPU's compute capability"

    def runs_on(self, arch: str) -> bool:
        return arch[:-1] in ("sm_8", "sm_9", "sm_10", "sm_12") and arch != "sm_87"  # Jetson's code stands apart

    def code_runs_on(self, code: str, arch: str) -> bool:
        # Machine code also runs on the later minor versions of its architecture.
        return code[:-1] == arch[:-1] and code[-1] <= arch[-1]

    def runtime_conflict(self) -> str | None:
        return _device.too_old_for(self._build_info.get("cuda"))  # the library holds its own CUDA runtime
