"""A run's results, as text and as JSON."""

import json
import math
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from attnmux.cli._bench.cells import EIGHT_BIT
from attnmux.cli._bench.contenders import OURS
from attnmux.cli._bench.memory import Peak
from attnmux.cli._bench.rows import RELATIVE_L1, Result, Row
from attnmux.cli._bench.sweep import FAMILIES
from attnmux.cli._common import format_table

BEST = "best peer"
_LOSING = 0.9
LEGEND = (
    "Each entry is microseconds / rate, and also / GB/s of the cache in serving, or / relative L1 error in 8bit.\n"
    "A ratio is the peer's time over ours: above 1, attnmux is faster.\n"
    "! breaks the accuracy rule. (Brackets): not served by our own kernels, so it has no ratio."
)


@dataclass
class Mean:
    suite: str
    direction: str
    contender: str
    against: str
    ratio: float
    rows: int
    of_rows: int


@dataclass
class Family:
    """How a contender did on one family of the sweep, or on all."""

    name: str
    contender: str
    ratio: float
    rows: int
    of_rows: int
    losers: int
    worst: float


@dataclass
class Report:
    environment: dict[str, Any]
    device: str
    rounds: int
    rows: list[Row] = field(default_factory=list)
    memory: list[Peak] = field(default_factory=list)
    seed: int | None = None  # of the sweep
    stopped: str | None = None  # why the run ended early
    backends: dict[str, Any] = field(default_factory=dict)  # these two as `doctor` has them, after the run
    timing: dict[str, Any] = field(default_factory=dict)

    def means(self) -> list[Mean]:
        """Geometric means of the ratios, over the rows that both sides ran."""
        means = []
        for suite, direction in dict.fromkeys((row.suite, row.direction) for row in self.rows):
            rows = [row for row in self.rows if (row.suite, row.direction) == (suite, direction)]
            peers = list(dict.fromkeys(name for row in rows for name in row.peers))
            for contender in rows[0].ours:
                for peer in [*peers, None] if len(peers) > 1 else peers:
                    if ratios := [ratio for row in rows if (ratio := row.ratio(contender, peer))]:
                        mean = statistics.geometric_mean(ratios)
                        means.append(Mean(suite, direction, contender, peer or BEST, mean, len(ratios), len(rows)))
        return means

    def families(self) -> list[Family]:
        swept, families = [row for row in self.rows if row.family], []
        for contender in swept[0].ours if swept else ():
            for name in (*FAMILIES, "all"):
                rows = [row for row in swept if name in (row.family, "all")]
                if ratios := [ratio for row in rows if (ratio := row.ratio(contender))]:
                    mean, losers = statistics.geometric_mean(ratios), sum(ratio < _LOSING for ratio in ratios)
                    families.append(Family(name, contender, mean, len(ratios), len(rows), losers, min(ratios)))
        return families

    def _sweep_lines(self) -> Iterator[str]:
        """The losers, the worst last, then the means by family."""
        ratios = [(row.ratio(name), row, name) for row in self.rows if row.family for name in row.ours]
        losers = [(ratio, row, name) for ratio, row, name in ratios if ratio and ratio < _LOSING]
        body = [
            [f"{ratio:.2f}", row.cell, row.direction, row.ours[name].backend or "-", row.shape]
            for ratio, row, name in sorted(losers, key=lambda loser: -loser[0])
        ]
        if body:
            yield f"\n{format_table([['ratio', f'under {_LOSING}', 'pass', 'served by', 'call'], *body])}"
        header = [f"seed {self.seed}", "contender", "geometric mean", "rows", f"under {_LOSING}", "worst"]
        body = [
            [f.name, f.contender, f"{f.ratio:.3f}", f"{f.rows} of {f.of_rows}", str(f.losers), f"{f.worst:.2f}"]
            for f in self.families()
        ]
        if body:
            yield f"\n{format_table([header, *body])}"

    @property
    def passed(self) -> bool:
        results = (result for row in self.rows for result in row.ours.values())
        return self.stopped is None and all(result.status in ("ok", "refused") for result in results)

    def to_json(self) -> str:
        document = asdict(self) | {"means": [asdict(mean) for mean in self.means()]}
        document["families"] = [asdict(family) for family in self.families()]
        for row, entry in zip(self.rows, document["rows"], strict=True):
            for name, result in entry["ours"].items():
                result["ratio"] = row.ratio(name)
        return json.dumps(_finite(document), indent=2) + "\n"

    def closing_lines(self) -> Iterator[str]:
        """What follows the tables: why entries are missing or marked, then the means."""
        notes: dict[tuple[str, str, str], list[str]] = {}
        for row in self.rows:
            for name, result in (row.ours | row.peers).items():
                if result.detail:
                    place = row.cell if result.status == "refused" else f"{row.cell} {row.direction}"
                    notes.setdefault((name, result.status, result.detail), []).append(place)
        if self.rows:
            yield f"\n{LEGEND}"
        for (name, status, detail), places in notes.items():
            yield f"{name} {status} ({', '.join(dict.fromkeys(places))}): {detail}"
        if means := self.means():
            header = ["suite", "pass", "contender", "against", "geometric mean", "rows"]
            body = [
                [m.suite, m.direction, m.contender, m.against, f"{m.ratio:.3f}", f"{m.rows} of {m.of_rows}"]
                for m in means
            ]
            yield f"\n{format_table([header, *body])}"
        yield from self._sweep_lines()


class Table:
    """One suite's table. Its columns are fixed first, so that each row can be printed as it is measured."""

    def __init__(self, contenders: Mapping[str, bool], suite: str) -> None:
        """`contenders` says of each name whether it is ours."""
        self.contenders, self.suite = contenders, suite
        self.name_width, self.entry_width = (22, 21) if suite in ("serving", EIGHT_BIT) else (18, 16)

    def header(self) -> str:
        ratios = [f"{n.removeprefix(OURS).lstrip(':')} ratio".strip() for n, ours in self.contenders.items() if ours]
        return self._line(f"[{self.suite}]", "pass", "rate", list(self.contenders), ratios, "served by")

    def line(self, row: Row) -> str:
        results = row.ours | row.peers
        entries = [_entry(results.get(name)) for name in self.contenders]
        ratios = [f"{ratio:.2f}" if (ratio := row.ratio(name)) else "-" for name in row.ours]
        served = ", ".join(result.backend or "-" for result in row.ours.values())
        return self._line(row.cell, row.direction, row.rate_unit or "-", entries, ratios, served)

    def _line(self, cell: str, direction: str, unit: str, entries: list[str], ratios: list[str], served: str) -> str:
        columns = [*(f"{entry:>{self.entry_width}}" for entry in entries), *(f"{ratio:>12}" for ratio in ratios)]
        return f"{cell:<{self.name_width}} {direction:<8} {unit:<7} {' '.join(columns)}  {served}"


def describe_peak(peak: Peak) -> str:
    if (size := peak.bytes_above_inputs) is None:
        return f"{peak.cell}: {peak.backend} refused: {peak.refusal}"
    return (
        f"{peak.cell} ({peak.shape}): forward and backward on {peak.backend} peak {size / 1e6:.0f} MB above the inputs"
        f", {size / peak.tokens:.0f} bytes a token"
    )


def _entry(result: Result | None) -> str:
    if result is None:
        return "-"
    if result.microseconds is None:
        return result.status
    figures = result.microseconds, result.rate, result.gigabytes_per_second
    text = " / ".join(f"{n:.{0 if n >= 100 else 1}f}" for n in figures if n is not None)
    text += "".join(f" / {verdict.error:.1%}" for verdict in result.accuracy if verdict.name == RELATIVE_L1)
    if result.status == "inaccurate":
        return f"!{text}"
    return text if result.counted else f"({text})"


def _finite(value: Any) -> Any:
    """JSON has no NaN, and a broken kernel's error may be one."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
