"""From llvm-objdump's text to steps: closures that apply one instruction to a `Waves`.

Each module registers builders with `@instruction(pattern)`. A builder runs once per instruction of a program, and
takes the modifiers it understands. Any that is left over makes the instruction `Unsupported`.
"""

import re
from dataclasses import dataclass, replace

from tests.emulator.faults import Unsupported
from tests.emulator.state.waves import EXEC, FIRST_AGPR, FIRST_TTMP, FLAT_SCRATCH, M0, PRIVATE_BASE, SHARED_BASE, VCC

# Name -> first scalar register and count.
_NAMED_REGISTERS = {
    "m0": (M0, 1),
    "src_shared_base": (SHARED_BASE, 2),
    "src_private_base": (PRIVATE_BASE, 2),
    **{
        name + suffix: (first + offset, count)
        for name, first in (("vcc", VCC), ("exec", EXEC), ("flat_scratch", FLAT_SCRATCH))
        for suffix, offset, count in (("", 0, 2), ("_lo", 0, 1), ("_hi", 1, 1))
    },
}
_REGISTER_FILES = {"v": ("vector", 0), "a": ("vector", FIRST_AGPR), "s": ("scalar", 0), "ttmp": ("scalar", FIRST_TTMP)}
# The generations spell the same operation differently; the tables use one spelling.
_SPELLINGS = [
    (r"(_e32|_e64|_sdwa|_dpp)+$", ""),
    (r"^v_(dual|s)_", "v_"),
    (r"_(nc|num)_", "_"),
    (r"^s_(add|sub|addk)_co_(?=[iu]32)", r"s_\1_"),
    (r"^s_add_co_ci", "s_addc"),
    (r"^s_sub_co_ci", "s_subb"),
    (r"^v_add_co_ci", "v_addc_co"),
    (r"^v_sub(rev)?_co_ci", r"v_subb\1_co"),
    (r"^v_mad_co_", "v_mad_"),
    (r"_(and|or)_not([01])_", lambda match: f"_{match[1]}n{int(match[2]) + 1}_"),
]
_FLAGS = "clamp|offen|idxen|lds|glc|slc|dlc|sc0|sc1|nt|nv|gds|row_mirror|row_half_mirror"
_MODIFIER = re.compile(rf" (?:([a-z]\w+):(\S+)|({_FLAGS})\b)")
# Timing, caches and wait counts are not modelled, so these have no effect.
_WITHOUT_EFFECT = re.compile(
    r"[sv]_nop|s_(wait|delay_alu|clause|setprio|set_inst_prefetch|inst_prefetch|prefetch|barrier_signal -1|dcache_inv)"
    r"|s_sendmsg sendmsg\(MSG_DEALLOC_VGPRS|buffer_(gl[01]_inv|wbl2|inv|wbinvl1)|global_(inv|wb)"
)
_builders = []


@dataclass(frozen=True)
class Operand:
    kind: str  # "vector", "scalar", "constant" or "null"
    index: int = 0
    count: int = 1
    value: int | float = 0
    half: int | None = None  # v0.l is 0 and v0.h is 1
    negate: bool = False
    absolute: bool = False
    sign_extend: bool = False

    def register(self, offset):
        """One register of a range."""
        return replace(self, index=self.index + offset, count=1)


class Instruction:
    def __init__(self, text, target):
        self.target = target
        self.name, _, rest = text.strip().partition(" ")
        for pattern, spelling in _SPELLINGS:
            self.name = re.sub(pattern, spelling, self.name)
        rest = " " + rest
        self.modifiers = {
            key or flag: _modifier(value) if key else True for key, value, flag in _MODIFIER.findall(rest)
        }
        self.operands = [_operand(word.strip()) for word in _MODIFIER.sub("", rest).split(",") if word.strip()]

    def take(self, modifier, default=None):
        return self.modifiers.pop(modifier, default)

    def finish(self):
        if self.modifiers:
            raise Unsupported(f"unknown modifier {', '.join(self.modifiers)}")


def _modifier(text):
    if text.startswith("["):
        return [int(number, 0) for number in text[1:-1].split(",")]
    return text if text[0].isalpha() else int(text, 0)


def _operand(text):
    text = re.sub(r"^lit\((.+)\)$", r"\1", text)
    if match := re.fullmatch(r"-?(0x[0-9a-f]+|\d+)|(-?\d+\.\d+)", text):
        return Operand("constant", value=float(text) if match[2] else int(text, 0))
    for flag, pattern in (
        ("negate", r"-(.+)|neg\((.+)\)"),
        ("absolute", r"\|(.+)\|"),
        ("sign_extend", r"sext\((.+)\)"),
    ):
        if match := re.fullmatch(pattern, text):
            return replace(_operand(match[match.lastindex]), **{flag: True})
    if text.endswith((".l", ".h")):
        return replace(_operand(text[:-2]), half=int(text[-1] == "h"))
    if text in ("null", "off"):
        return Operand("null")
    if text in _NAMED_REGISTERS:
        return Operand("scalar", *_NAMED_REGISTERS[text])
    if match := re.fullmatch(r"(v|a|s|ttmp)\[?(\d+)(?::(\d+)\])?", text):
        kind, base = _REGISTER_FILES[match[1]]
        return Operand(kind, base + int(match[2]), int(match[3] or match[2]) - int(match[2]) + 1)
    raise Unsupported(f"unknown operand {text}")


def instruction(pattern):
    """Register `builder(instruction, *groups) -> step` for the names that match `pattern`."""

    def register(builder):
        _builders.append((re.compile(pattern), builder))
        return builder

    return register


def has_effect(text):
    return not _WITHOUT_EFFECT.match(text)


def build_step(decoded):
    """The step of the first builder that matches and does not decline by returning None."""
    for pattern, builder in _builders:
        if (match := pattern.fullmatch(decoded.name)) and (step := builder(decoded, *match.groups())):
            decoded.finish()
            return step
    raise Unsupported("unknown instruction")
