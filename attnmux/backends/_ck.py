"""The `ck` backend: our portable kernels, hipified. In composable_kernel's style, but not AMD's library."""

import torch

from attnmux.backends._native import NativeBackend

_ARCHITECTURES = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201")


class Ck(NativeBackend):
    name = "ck"
    hardware = f"an AMD GPU ({', '.join(_ARCHITECTURES)})"
    build_flag = "USE_ROCM=1 and PYTORCH_ROCM_ARCH set to this GPU's architecture"

    def runs_on(self, arch: str) -> bool:
        return arch in _ARCHITECTURES

    def runtime_conflict(self) -> str | None:
        # Another major version would load a second HIP runtime, to which torch's streams and memory mean nothing.
        built, running = self._build_info.get("hip"), torch.version.hip
        if built and running and built.partition(".")[0] != running.partition(".")[0]:
            return (
                f"was built with HIP {built}, and torch uses HIP {running}; reinstall attnmux with ROCM_PATH to match"
            )
        return None
