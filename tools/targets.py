"""The GPUs that attnmux has kernels for. Run as a module, it prints the names for one platform.

The build, the audit, the Triton tiles and the emulator read this table, and the package gets its names through
build_info.json. tests/tooling/test_targets.py holds the C++ and CI lists to it.
"""

import argparse
from dataclasses import dataclass
from typing import Literal, get_args

Platform = Literal["cuda", "hip"]
KB = 1 << 10


@dataclass(frozen=True)
class Gpu:
    """A multiprocessor has four schedulers. On AMD it is CDNA's compute unit or RDNA's workgroup processor."""

    name: str
    family: str  # picks the portable kernels' tiles: an enumerator in cuda/arch/families.h or hip/arch/families.h
    triton_tiles: str  # a key of TABLES in aotriton/tiles.py
    warp_size: int
    block_shared_bytes: int  # the most that one block may have
    multiprocessor_shared_bytes: int
    registers: int  # for each lane of a scheduler, accumulation registers included
    register_granule: int
    warps: int  # the most that a scheduler holds
    runs_code_of: str | None = None  # an older GPU whose portable kernels it takes, to spare compiling its own
    first_cuda: tuple[int, int] | None = None  # the first toolkit that knows it, if that is past our oldest
    flushes_denormals: bool = False  # whether its 16-bit MMA reads them as zero
    relative: str | None = None  # a GPU with the same source and tiles, which the default tests run in its place

    @property
    def platform(self) -> Platform:
        return "cuda" if self.name.startswith("sm_") else "hip"


GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("sm_80", "Shared163K", "ampere", 32, 163 * KB, 164 * KB, 512, 8, 16),
        Gpu("sm_86", "Shared99K", "small_nvidia", 32, 99 * KB, 100 * KB, 512, 8, 12),
        Gpu("sm_89", "Shared99K", "small_nvidia", 32, 99 * KB, 100 * KB, 512, 8, 12),
        Gpu("sm_90", "Shared227K", "hopper", 32, 227 * KB, 228 * KB, 512, 8, 16),
        Gpu("sm_100", "Shared227K", "blackwell", 32, 227 * KB, 228 * KB, 512, 8, 16, first_cuda=(12, 8)),
        Gpu("sm_103", "Shared227K", "blackwell", 32, 227 * KB, 228 * KB, 512, 8, 16, runs_code_of="sm_100"),
        Gpu("sm_120", "Shared99K", "small_nvidia", 32, 99 * KB, 100 * KB, 512, 8, 12, first_cuda=(12, 8)),
        Gpu("sm_121", "Shared99K", "small_nvidia", 32, 99 * KB, 100 * KB, 512, 8, 12, runs_code_of="sm_120"),
        Gpu("gfx90a", "Cdna2", "cdna", 64, 64 * KB, 64 * KB, 512, 8, 8, flushes_denormals=True),
        Gpu("gfx942", "Cdna2", "cdna", 64, 64 * KB, 64 * KB, 512, 8, 8),
        Gpu("gfx950", "Cdna4", "cdna4", 64, 160 * KB, 160 * KB, 512, 8, 8),
        Gpu("gfx1100", "Rdna3", "rdna3", 32, 64 * KB, 128 * KB, 1536, 24, 16),
        Gpu("gfx1101", "Rdna3", "rdna3", 32, 64 * KB, 128 * KB, 1536, 24, 16, relative="gfx1100"),
        Gpu("gfx1102", "Rdna3", "rdna3", 32, 64 * KB, 128 * KB, 1024, 16, 16, relative="gfx1100"),
        Gpu("gfx1103", "Rdna3", "rdna3", 32, 64 * KB, 128 * KB, 1024, 16, 16, relative="gfx1100"),
        Gpu("gfx1150", "Rdna3", "rdna3", 32, 64 * KB, 128 * KB, 1024, 16, 16, relative="gfx1100"),
        Gpu("gfx1151", "Rdna3", "rdna3", 32, 64 * KB, 128 * KB, 1536, 24, 16, relative="gfx1100"),
        Gpu("gfx1200", "Rdna4", "rdna4", 32, 64 * KB, 128 * KB, 1536, 24, 16, relative="gfx1201"),
        Gpu("gfx1201", "Rdna4", "rdna4", 32, 64 * KB, 128 * KB, 1536, 24, 16),
    )
}


def supported_architectures(platform: Platform) -> list[str]:
    return [name for name, gpu in GPUS.items() if gpu.platform == platform]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tools.targets", description="Print the GPUs of a platform.")
    parser.add_argument("platform", choices=get_args(Platform))
    parser.add_argument("--main", action="store_true", help="leave out those that a relative stands for")
    arguments = parser.parse_args()
    names = supported_architectures(arguments.platform)
    print(*(name for name in names if not (arguments.main and GPUS[name].relative)))
