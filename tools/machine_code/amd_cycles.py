"""How long an AMD instruction keeps each unit busy. It is a model, whose limits are in docs/internals/audit.md."""

import math
import re
from dataclasses import dataclass

from tools.machine_code.kernel import Cycles
from tools.targets import Gpu


@dataclass(frozen=True)
class _Rates:
    matrix_flops: int  # of one SIMD in a cycle, on 16-bit inputs
    matrix_issue: int  # cycles of the vector port that a matrix instruction takes
    vector: int
    transcendental: int
    simds: int  # that share one LDS
    wide_read_bytes: int = 128  # in a cycle, for a read of 8 or 16 bytes at one address


_LDS_BYTES, _FP32_MATRIX_FLOPS = 128, 64
_RATES = {  # by a GPU's name, or else its family
    "gfx90a": _Rates(256, 4, 4, 16, 4),
    "Cdna2": _Rates(512, 4, 4, 16, 4),
    "Cdna4": _Rates(1024, 8, 4, 8, 4, wide_read_bytes=256),
    "Rdna3": _Rates(256, 1, 1, 4, 2),
    "Rdna4": _Rates(512, 1, 1, 4, 2),
}
_MATRIX = re.compile(r"v_(?:mfma|wmma)_\w+?_(\d+)x(\d+)x(\d+)_?(\w+)")
_LDS = re.compile(r"ds_(read|load|write|store)(2|_2addr)?(?:st64|_stride64)?_[biu](\d+)")


def cycles_of(mnemonic: str, gpu: Gpu) -> Cycles:
    rates = _RATES.get(gpu.name) or _RATES[gpu.family]
    if matrix := _MATRIX.match(mnemonic):
        flops = 2 * math.prod(map(int, matrix.groups()[:3]))
        return Cycles(flops / (_FP32_MATRIX_FLOPS if matrix[4] == "f32" else rates.matrix_flops), rates.matrix_issue)
    if re.match(r"v_(exp|log|rcp|rsq|sqrt)_", mnemonic):
        return Cycles(port=rates.transcendental)
    if mnemonic.startswith("v_"):
        return Cycles(port=rates.vector)
    if mnemonic.startswith("ds_"):
        access = _LDS.match(mnemonic)
        direction, is_double, bits = access.groups() if access else ("", None, 32)
        size = max(int(bits) // 8, 4)  # a bank serves one lane, however little that wants
        is_wide = direction == "read" and not is_double and size in (8, 16)
        moved = gpu.warp_size * size * (2 if is_double else 1)
        return Cycles(lds=rates.simds * moved / (rates.wide_read_bytes if is_wide else _LDS_BYTES))
    return Cycles()
