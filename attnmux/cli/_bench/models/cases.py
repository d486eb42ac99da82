"""What the suite runs, and the ratio that each case should reach on an H100."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from attnmux.cli._common import UsageError

SUITE, PREFIX = "transformers", "hf-"
PEERS = {"sdpa": "sdpa", "flash": "flash_attention_2"}  # the second through attnmux.compat.flash_attn


@dataclass(frozen=True)
class Case:
    name: str
    task: str  # "train", "encode" or "generate"
    lengths: tuple[int, ...]  # of rows or of packed documents; of images, the patches along a side
    bar: float = 1.0
    against: tuple[str, ...] = tuple(PEERS)  # the best of these
    packed: bool = False
    steps: int = 0
    static: bool = False
    tiny: bool = False

    def shrunk(self) -> "Case":
        lengths = tuple(length // 8 if self.task == "encode" else max(length // 128, 1) for length in self.lengths)
        return replace(self, lengths=lengths, steps=min(self.steps, 3), tiny=True)

    def describe(self) -> str:
        count, least, most = len(self.lengths), min(self.lengths), max(self.lengths)
        sizes = f"{most}" if least == most else f"{least} to {most}"
        model = "tiny" if self.tiny else "Qwen2.5-VL's tower" if self.task == "encode" else "Qwen3-0.6B"
        if self.task == "encode":
            return f"{model}, {count} images of {sizes} patches a side"
        rows = f"{model}, {count} {'packed documents' if self.packed else 'rows'} of {sizes} tokens"
        return f"{rows}, {self.steps} steps, {'static' if self.static else 'dynamic'} cache" if self.steps else rows


CASES = (
    Case("hf-dense", "train", (4096, 4096)),
    Case("hf-padded", "train", (2048, 1536, 1024, 512)),
    Case("hf-packed", "train", (3000, 200, 1500, 700, 90, 1200, 400, 1102), packed=True),
    Case("hf-tower", "encode", (96, 64, 64, 48, 32, 80)),
    Case("hf-generate", "generate", (2048, 1800, 1600, 1400, 1200, 1000, 800, 600), against=("sdpa",), steps=32),
    Case("hf-static", "generate", (8160, 7000, 6000, 4000), 1.15, ("sdpa",), steps=32, static=True),
)


def is_named(patterns: Sequence[str]) -> bool:
    return any(pattern == SUITE or pattern.startswith(PREFIX) for pattern in patterns)


def select(patterns: Sequence[str], on_cpu: bool) -> list[Case]:
    chosen: set[Case] = set()
    for pattern in patterns:
        matches = {case for case in CASES if pattern == SUITE or fnmatchcase(case.name, pattern)}
        if not matches:
            names = ", ".join(case.name for case in CASES)
            raise UsageError(f"the {SUITE} suite runs on its own, and {pattern!r} is none of its cells: {names}")
        chosen |= matches
    return [case.shrunk() if on_cpu else case for case in CASES if case in chosen]
