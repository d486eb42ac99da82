"""What the plain bf16 main loops have reached on CDNA. No AMD GPU times them, so the audit fails if one falls back."""

from typing import NamedTuple

from tools.machine_code.kernel import Kernel, Loop


class Limit(NamedTuple):
    waves: float  # the fewest on a SIMD
    port: float  # the highest loads; see Loop.loads
    lds: float


# gfx90a has gfx942's loops at half the matrix rate. A few percent above the counts, which move with the compiler.
LIMITS = {
    ("gfx942", "forward_bfloat16_64_64"): Limit(2, 1.80, 0.65),
    ("gfx942", "forward_bfloat16_128_128"): Limit(2, 1.10, 0.60),
    ("gfx942", "backward_bfloat16_64_64"): Limit(2, 1.28, 1.20),
    ("gfx942", "backward_bfloat16_128_128"): Limit(1, 0.90, 0.55),
    ("gfx950", "forward_bfloat16_64_64"): Limit(2, 2.20, 0.80),
    ("gfx950", "forward_bfloat16_128_128"): Limit(2, 1.30, 0.65),
    ("gfx950", "backward_bfloat16_64_64"): Limit(2, 1.35, 1.10),
    ("gfx950", "backward_bfloat16_128_128"): Limit(2, 1.10, 1.10),
    # aotriton's images
    ("gfx942", "bfloat16_64_forward"): Limit(2, 2.20, 0.72),
    ("gfx942", "bfloat16_64_query_gradient"): Limit(2, 1.45, 0.80),
    ("gfx942", "bfloat16_64_key_value_gradients"): Limit(2, 1.90, 1.70),
    ("gfx942", "bfloat16_128_forward"): Limit(2, 1.45, 0.72),
    ("gfx942", "bfloat16_128_query_gradient"): Limit(2, 1.12, 1.55),
    ("gfx942", "bfloat16_128_key_value_gradients"): Limit(2, 1.05, 1.30),
    ("gfx950", "bfloat16_64_forward"): Limit(2, 2.70, 0.80),
    ("gfx950", "bfloat16_64_query_gradient"): Limit(2, 1.45, 0.70),
    ("gfx950", "bfloat16_64_key_value_gradients"): Limit(2, 1.55, 0.65),
    ("gfx950", "bfloat16_128_forward"): Limit(2, 1.60, 0.65),
    ("gfx950", "bfloat16_128_query_gradient"): Limit(2, 1.03, 1.20),
    ("gfx950", "bfloat16_128_key_value_gradients"): Limit(2, 1.30, 1.17),
}


def find_faults(source: str, kernel: Kernel, loop: Loop) -> list[str]:
    limit, loads = LIMITS.get((kernel.architecture, source)), loop.loads
    if limit is None or loads is None:
        return []
    faults = []
    if kernel.occupancy < limit.waves:
        faults.append(f"runs {kernel.occupancy:g} waves on a SIMD, and must run {limit.waves:g}")
    for unit, load, highest in zip(("vector port", "LDS"), loads, limit[1:], strict=True):
        if load > highest:
            faults.append(f"loads the {unit} by {load:.2f}; the limit is {highest:.2f}")
    return faults
