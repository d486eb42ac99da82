"""Bar charts of a run: one panel for each suite and pass."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from attnmux.cli._bench.report import Report
from attnmux.cli._bench.rows import Row

_GROUP_WIDTH = 0.85


def formats() -> list[str]:
    return sorted(Figure().canvas.get_supported_filetypes().keys() & {"jpeg", "jpg", "pdf", "png", "svg", "webp"})


def draw(report: Report, path: Path) -> None:
    panels: dict[tuple[str, str, str | None], list[Row]] = {}
    for row in report.rows:
        panels.setdefault((row.suite, row.direction, row.rate_unit), []).append(row)
    names = dict.fromkeys(name for row in report.rows for name in row.ours | row.peers)
    colors = {name: colormaps["tab10"](index % 10) for index, name in enumerate(names)}
    width = max(7.0, 0.7 * max(map(len, panels.values())))
    figure = Figure(figsize=(width, 0.8 + 3 * len(panels)), layout="constrained")
    for axes, rows in zip(figure.subplots(len(panels), squeeze=False)[:, 0], panels.values(), strict=True):
        _draw_panel(axes, rows, colors)
    handles = [Patch(color=color, label=name) for name, color in colors.items()]
    if any(axes.patches and any(bar.get_hatch() for bar in axes.patches) for axes in figure.axes):
        handles.append(Patch(fill=False, hatch="//", label="inaccurate, or not our kernels"))
    figure.legend(handles=handles, loc="outside lower center", ncols=min(len(handles), 4), frameon=False)
    figure.suptitle(f"{report.device}, torch {report.environment['torch']}")
    figure.savefig(path, dpi=120)


def _draw_panel(axes: Any, rows: Sequence[Row], colors: dict[str, Any]) -> None:
    names = [name for name in colors if any(name in row.ours | row.peers for row in rows)]
    step = _GROUP_WIDTH / len(names)
    for position, row in enumerate(rows):
        for name, result in (row.ours | row.peers).items():
            if height := result.rate or result.microseconds:
                offset = (names.index(name) + 0.5) * step - _GROUP_WIDTH / 2
                hatch = None if result.counted and result.status == "ok" else "//"
                axes.bar(position + offset, height, step, color=colors[name], hatch=hatch)
    axes.set_xticks(range(len(rows)), [row.cell for row in rows], rotation=30, ha="right")
    axes.set_xlim(-0.6, max(len(rows), 3) - 0.4)
    axes.set(title=f"{rows[0].suite}, {rows[0].direction}", ylabel=rows[0].rate_unit or "microseconds per call")
    axes.set_axisbelow(True)
    axes.grid(axis="y", alpha=0.3)
