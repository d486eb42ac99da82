"""The emulated devices."""

from typing import NamedTuple


class Target(NamedTuple):
    name: str
    generation: int  # 9 is CDNA; 11 and 12 are RDNA 3 and 4
    lanes: int
    lds_bytes: int  # the most that one workgroup may have


TARGETS = {
    target.name: target
    for target in (
        Target("gfx90a", 9, 64, 64 * 1024),
        Target("gfx942", 9, 64, 64 * 1024),
        Target("gfx950", 9, 64, 160 * 1024),
        Target("gfx1100", 11, 32, 64 * 1024),
        Target("gfx1201", 12, 32, 64 * 1024),
    )
}
