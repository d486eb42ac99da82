"""The `hopper` backend: our wgmma and TMA kernels."""

from attnmux.backends import _driver
from attnmux.backends._native import NativeBackend


class Hopper(NativeBackend):
    name = "hopper"
    hardware = "an NVIDIA Hopper GPU (sm_90)"
    build_flag = "TORCH_CUDA_ARCH_LIST=9.0"

    def runs_on(self, arch: str) -> bool:
        return arch == "sm_90"

    def runtime_conflict(self) -> str | None:
        return _driver.too_old_for(self._build_info.get("cuda"))  # the library holds its own CUDA runtime
