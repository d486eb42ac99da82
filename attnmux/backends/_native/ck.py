"""The `ck` backend: our portable kernels, hipified. In composable_kernel's style, but not AMD's library."""

import torch

from attnmux.backends._native.portable import Portable
from attnmux.problem import Problem


class Ck(Portable):
    name = "ck"
    hardware = "an AMD GPU that docs/backends.md lists"
    build_flag = "USE_ROCM=1 and PYTORCH_ROCM_ARCH set to this GPU's architecture"

    def runs_on(self, arch: str) -> bool:
        return self.has_source_for(arch, "gfx")

    def refusals(self, problem: Problem) -> list[str]:
        too_many = ["may need 2^32 threads in one launch, which HIP does not allow"] if problem.many_threads else []
        return super().refusals(problem) + too_many

    def runtime_conflict(self) -> str | None:
        # Another major version would load a second HIP runtime, to which torch's streams and memory mean nothing.
        built, running = self._build_info.get("hip"), torch.version.hip
        if built and running and built.partition(".")[0] != running.partition(".")[0]:
            return (
                f"was built with HIP {built}, and torch uses HIP {running}; reinstall attnmux with ROCM_PATH to match"
            )
        return None
