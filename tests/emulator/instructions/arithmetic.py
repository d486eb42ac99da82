"""What each per-lane operation computes. To add one, add a `define`; vector.py applies operands and modifiers."""

import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tests.emulator.instructions.operands import from_bf16, halves, pack_halves, to_bf16

SMALLEST_NORMAL = np.finfo(np.float32).tiny


class Operation(NamedTuple):
    function: Callable
    sources: list[str]  # the last type repeats
    result: str
    accumulates: bool  # the destination is also the last source
    carries: bool  # the function also returns a lane mask, for a second destination


OPERATIONS = {}


def define(name, function, types=None, *, sources=None, result=None, accumulates=False, carries=False):
    """Define `name`, or `name_type` for each of `types`. Sources and result default to the name's last word."""
    for full_name in [f"{name}_{kind}" for kind in types.split()] if types else [name]:
        kind = full_name.rpartition("_")[2]
        source_types = (sources or "*").replace("*", kind).split()
        OPERATIONS[full_name] = Operation(function, source_types, result or kind, accumulates, carries)


def identity(value):
    return value


def fma(a, b, c):
    return a.astype(np.float64) * b + c if a.dtype.kind == "f" else a * b + c


def flush(value):
    """The transcendental unit treats fp32 denormals as zero."""
    return np.where(np.abs(value) < SMALLEST_NORMAL, value * 0, value) if value.dtype == np.float32 else value


def shift_count(value, count):
    return (count & 8 * value.itemsize - 1).astype(value.dtype)


def shift_left(value, count):
    return value << shift_count(value, count)


def shift_right(value, count):
    return value >> shift_count(value, count)


def bit_field(value, first, width):
    """`width` bits from bit `first`, sign-extended if `value` is signed."""
    bits = 8 * value.itemsize
    first = shift_count(value, first)
    width = np.minimum(width.astype(value.dtype), bits - first)
    return np.where(width == 0, 0, value << bits - first - width >> bits - width)


def wide(value):
    return value.astype(np.int64 if value.dtype.kind == "i" else np.uint64)


def multiply_high(a, b):
    return wide(a) * wide(b) >> 32


def low24(value):
    return value << 8 >> 8


def each_bit(value):
    return value[..., None] >> np.arange(8 * value.itemsize, dtype=value.dtype) & 1


def count_ones(value):
    return each_bit(value).sum(-1).astype(np.uint32)


def reverse_bits(value):
    return (each_bit(value) << np.arange(8 * value.itemsize, dtype=value.dtype)[::-1]).sum(-1)


def trailing_zeros(value):
    return np.where(value == 0, -1, each_bit(value).argmax(-1))


def leading_zeros(value):
    return np.where(value == 0, -1, each_bit(value)[..., ::-1].argmax(-1))


def leading_sign_bits(value):
    return leading_zeros((value ^ value >> 31).view(np.uint32))


def saturate(value, dtype):
    limits = np.iinfo(dtype)
    return np.clip(np.nan_to_num(value.astype(np.float64)), limits.min, limits.max).astype(dtype)


def permute_bytes(high, low, selectors):
    both = wide(high) << 32 | low
    result = np.uint32(0)
    for position in range(0, 32, 8):
        selector = selectors >> position & 0xFF
        byte = both >> 8 * (selector & 7)
        if (selector > 7).any():  # 8 to 11 spread the sign of a half, 12 is 0x00, and the rest are 0xff
            sign = (both >> 16 * (selector & 3) + 15 & 1) * 0xFF
            byte = np.where(selector < 8, byte, np.where(selector < 12, sign, (selector > 12) * np.uint64(0xFF)))
        result = result | (byte.astype(np.uint32) & 0xFF) << position
    return result


def add_with_carry(a, b, carry=False):
    total = wide(a) + b + carry
    return total, total >> 32 != 0


def subtract_with_borrow(a, b, borrow=False):
    difference = wide(a) - b - borrow
    return difference, difference >> 32 != 0


def multiply_add_wide(a, b, c):
    total = wide(a) * wide(b) + c
    return total, total < c


def to_f16_toward_zero(value):
    nearest = value.astype(np.float16)
    return np.where(np.abs(nearest) > np.abs(value), np.nextafter(nearest, np.float16(0)), nearest)


def dot2(widen):
    def dot(a, b, c):
        return sum(widen(x).astype(np.float64) * widen(y) for x, y in zip(halves(a), halves(b), strict=True)) + c

    return dot


def float_class(value, classes):
    bits, limits = value.view(f"u{value.itemsize}"), np.finfo(value.dtype)
    size = np.abs(value)
    rank = (size > 0).astype(np.uint32) + (size >= limits.tiny) + np.isinf(size)  # zero, denormal, normal, infinite
    quiet = bits >> limits.nmant - 1 & 1
    return classes >> np.where(np.isnan(value), quiet, np.where(np.signbit(value), 5 - rank, 6 + rank)) & 1 != 0


FLOATS, INTEGERS, BITS = "f16 f32 f64", "i16 u16 i32 u32", "b16 b32"
NUMBERS = f"{FLOATS} {INTEGERS}"

define("mov", identity, "b16 b32 b64")
for direction in ("read", "write", "mov"):
    define(f"accvgpr_{direction}_b32", identity)
define("cndmask", lambda a, b, choose_b: np.where(choose_b, b, a), BITS, sources="* * mask")

define("add", np.add, f"{NUMBERS} u64")
define("sub", np.subtract, f"{NUMBERS} u64")
define("subrev", lambda a, b: b - a, NUMBERS)
define("mul", np.multiply, f"{FLOATS} u64")
define("min", np.fmin, NUMBERS)
define("max", np.fmax, NUMBERS)
define("min3", lambda a, b, c: np.fmin(np.fmin(a, b), c), NUMBERS)
define("max3", lambda a, b, c: np.fmax(np.fmax(a, b), c), NUMBERS)
define("med3", lambda a, b, c: np.fmax(np.fmin(a, b), np.fmin(np.fmax(a, b), c)), NUMBERS)
define("minmax", lambda a, b, c: np.fmax(np.fmin(a, b), c), NUMBERS)
define("maxmin", lambda a, b, c: np.fmin(np.fmax(a, b), c), NUMBERS)
define("minimum", np.minimum, FLOATS)
define("maximum", np.maximum, FLOATS)
define("minimum3", lambda a, b, c: np.minimum(np.minimum(a, b), c), FLOATS)
define("maximum3", lambda a, b, c: np.maximum(np.maximum(a, b), c), FLOATS)

for name in ("fma", "fmamk", "fmaak"):
    define(name, fma, FLOATS)
define("fmac", fma, FLOATS, accumulates=True)
for name in ("mad", "madmk", "madak"):
    define(name, lambda a, b, c: a * b + c, "f32 i16 u16")
define("mad_legacy_u16", fma)
define("mac_f32", lambda a, b, c: a * b + c, accumulates=True)
define("exp", lambda a: flush(np.exp2(a)), "f16 f32")
define("log", lambda a: np.log2(flush(a)), "f16 f32")
define("rcp", lambda a: flush(1 / flush(a)), FLOATS)
define("rcp_iflag_f32", lambda a: 1 / a)
define("sqrt", lambda a: np.sqrt(flush(a)), FLOATS)
define("rsq", lambda a: 1 / np.sqrt(flush(a)), FLOATS)
define("sin_f32", lambda turns: np.sin(2 * np.pi * turns.astype(np.float64)))
define("cos_f32", lambda turns: np.cos(2 * np.pi * turns.astype(np.float64)))
for name, rounding in (("trunc", np.trunc), ("floor", np.floor), ("ceil", np.ceil), ("rndne", np.rint)):
    define(name, rounding, FLOATS)
define("fract", lambda a: np.minimum(a - np.floor(a), 1 - np.finfo(a.dtype).epsneg), FLOATS)
define("ldexp", np.ldexp, "f32 f64", sources="* i32")
define("frexp_mant", lambda a: np.frexp(a)[0], FLOATS)
define("frexp_exp_i32", lambda a: np.frexp(a)[1], "f32 f64", result="i32")
# The compiler uses these three only together, for a correctly rounded division: the last one does all of it.
define("div_scale", lambda a, _, __: (a, np.zeros((1, 1), bool)), "f32 f64", carries=True)
define("div_fmas", fma, "f32 f64")
define("div_fixup", lambda _, denominator, numerator: numerator / denominator, FLOATS)

for kind, narrow in (("f16", lambda bits: bits.view(np.float16)), ("bf16", from_bf16)):
    pairs = f"{kind}x2 {kind}x2"
    define(f"dot2_f32_{kind}", dot2(narrow), sources=f"{pairs} f32", result="f32")
    for name in ("dot2c", "dot2acc"):
        define(f"{name}_f32_{kind}", dot2(narrow), sources=f"{pairs} f32", result="f32", accumulates=True)
define("dot2_f16_f16", dot2(lambda bits: bits.view(np.float16)), sources="f16x2 f16x2 f16")
define(
    "dot2_bf16_bf16",
    lambda a, b, c: to_bf16(dot2(from_bf16)(a, b, from_bf16(c)).astype(np.float32)),
    sources="bf16x2 bf16x2 bf16",
)

define("cvt_f16", identity, "f32 i16 u16", result="f16")
define("cvt_f32", identity, "f16 f64 i32 u32", result="f32")
define("cvt_f64", identity, "f32 i32 u32", result="f64")
define("cvt_i32", lambda a: saturate(a, np.int32), "f32 f64 i16", result="i32")
define("cvt_u32", lambda a: saturate(a, np.uint32), "f32 f64 u16", result="u32")
define("cvt_f32_bf16", from_bf16, result="f32")
define("cvt_hi_f32_f16", lambda a: halves(a)[1].view(np.float16), sources="b32", result="f32")
for byte in range(4):
    define(f"cvt_f32_ubyte{byte}", lambda a, first=8 * byte: a >> first & 0xFF, sources="u32", result="f32")
define("cvt_pk_f16_f32", lambda a, b: pack_halves(a.astype(np.float16), b.astype(np.float16)), result="b32")
define("cvt_pk_bf16_f32", lambda a, b: pack_halves(to_bf16(a), to_bf16(b)), result="b32")
for name in ("cvt_pkrtz_f16_f32", "cvt_pk_rtz_f16_f32"):
    define(name, lambda a, b: pack_halves(to_f16_toward_zero(a), to_f16_toward_zero(b)), result="b32")
define("pack_b32_f16", pack_halves, result="b32")

define("add_co_u32", add_with_carry, carries=True)
define("sub_co_u32", subtract_with_borrow, carries=True)
define("subrev_co_u32", lambda a, b: subtract_with_borrow(b, a), carries=True)
define("addc_co_u32", add_with_carry, sources="* * mask", carries=True)
define("subb_co_u32", subtract_with_borrow, sources="* * mask", carries=True)
define("subbrev_co_u32", lambda a, b, borrow: subtract_with_borrow(b, a, borrow), sources="* * mask", carries=True)
define("add3_u32", lambda a, b, c: a + b + c)
define("xad_u32", lambda a, b, c: (a ^ b) + c)
define("sad_u32", lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c)
define("mul_lo", np.multiply, "u16 u32")
define("mul_hi", multiply_high, "i32 u32")
for sign in "iu":
    word = f"{sign}32"
    define(f"mul_{word}_{sign}24", lambda a, b: low24(a) * low24(b), sources=word, result=word)
    define(f"mul_hi_{word}_{sign}24", lambda a, b: multiply_high(low24(a), low24(b)), sources=word, result=word)
    define(f"mad_{word}_{sign}24", lambda a, b, c: low24(a) * low24(b) + c, sources=word, result=word)
    define(f"mad_{word}_{sign}16", lambda a, b, c: wide(a) * b + c, sources=f"* * {word}", result=word)
    define(f"mad_{sign}64_{word}", multiply_add_wide, sources=f"* * {sign}64", result=f"{sign}64", carries=True)

define("not", np.invert, BITS)
define("and", np.bitwise_and, BITS)
define("or", np.bitwise_or, BITS)
define("xor", np.bitwise_xor, BITS)
define("xnor_b32", lambda a, b: ~(a ^ b))
define("or3_b32", lambda a, b, c: a | b | c)
define("xor3_b32", lambda a, b, c: a ^ b ^ c)
define("and_or_b32", lambda a, b, c: a & b | c)
define("lshlrev", lambda count, a: shift_left(a, count), "b16 b32 b64", sources="u32 *")
define("lshrrev", lambda count, a: shift_right(a, count), "b16 b32 b64", sources="u32 *")
define("ashrrev", lambda count, a: shift_right(a, count), "i16 i32 i64", sources="u32 *")
define("lshl_add_u32", lambda a, count, c: shift_left(a, count) + c)
define("lshl_add_u64", lambda a, count, c: shift_left(a, count & 7) + c, sources="u64 u32 u64")
define("lshl_or_b32", lambda a, count, c: shift_left(a, count) | c)
define("add_lshl_u32", lambda a, b, count: shift_left(a + b, count))
define("bfe", lambda a, first, width: bit_field(a, first, width & 31), "i32 u32")
define("bfi_b32", lambda choose_a, a, b: choose_a & a | ~choose_a & b)
define("bfm_b32", lambda width, first: shift_left((1 << (width & 31)) - 1, first))
define("bfrev_b32", reverse_bits)
define("alignbit_b32", lambda high, low, count: (wide(high) << 32 | low) >> (count & 31))
define("alignbyte_b32", lambda high, low, count: (wide(high) << 32 | low) >> 8 * (count & 3))
define("perm_b32", permute_bytes)
define("bcnt_u32_b32", lambda a, c: count_ones(a) + c)
for name in ("ffbh_u32", "clz_i32_u32"):
    define(name, leading_zeros)
for name in ("ffbh_i32", "cls_i32"):
    define(name, leading_sign_bits)
for name in ("ffbl_b32", "ctz_i32_b32"):
    define(name, trailing_zeros)

COMPARISONS = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "lg": lambda a, b: (a < b) | (a > b),
    "o": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "u": lambda a, b: np.isnan(a) | np.isnan(b),
}
for name in ("eq", "lg", "lt", "le", "gt", "ge"):
    COMPARISONS[f"n{name}"] = lambda a, b, compare=COMPARISONS[name]: ~compare(a, b)
for name, compare in COMPARISONS.items():
    define(f"cmp_{name}", compare, f"{NUMBERS} i64 u64", result="mask")
define("cmp_class", float_class, FLOATS, sources="* u32", result="mask")
