"""The emulated devices: the main AMD targets, and any other that PYTORCH_ROCM_ARCH names."""

import os
from typing import NamedTuple

from tools.targets import GPUS


class Target(NamedTuple):
    name: str
    generation: int  # 9 is CDNA; 11 and 12 are RDNA 3 and 4
    lanes: int
    lds_bytes: int  # the most that one workgroup may have


TARGETS = {
    name: Target(name, int(name[3:-2]), gpu.warp_size, gpu.block_shared_bytes)
    for name, gpu in GPUS.items()
    if gpu.platform == "hip" and (gpu.relative is None or name in os.environ.get("PYTORCH_ROCM_ARCH", ""))
}
