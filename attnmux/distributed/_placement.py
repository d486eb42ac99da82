"""Which tokens of which documents each rank holds, and where to put them so that the ranks have equal work."""

import bisect
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from attnmux.distributed._layouts import piece_length, pieces_of
from attnmux.problem import OPEN

Span = tuple[int, int]  # a start and a stop

FAR = 2**62  # in arithmetic, a side of the band that has no limit
_SLACK = 1 / 4  # by how much a rank may exceed the mean work


class Band(NamedTuple):
    """How far left and right of its diagonal a query sees, as in `Options`."""

    left: int
    right: int

    def reach(self) -> tuple[int, int]:
        return FAR if self.left == OPEN else self.left, FAR if self.right == OPEN else self.right


class Run(NamedTuple):
    """Consecutive tokens of one document, by their positions in the whole sequence, and the first one's row."""

    start: int
    stop: int
    row: int

    def rows(self, start: int, stop: int) -> Span:
        return start - self.start + self.row, stop - self.start + self.row


class Share(NamedTuple):
    """What one rank holds, in the sequence's order. Rows that are in no run are padding."""

    runs: dict[int, list[Run]]  # by document: one or two, whose rows are adjacent
    length: int

    def rows(self) -> list[Span]:
        return union(run.rows(run.start, run.stop) for runs in self.runs.values() for run in runs)

    def rows_also_in(self, other: "Share") -> list[Span]:
        return union(
            ours.rows(max(ours.start, theirs.start), min(ours.stop, theirs.stop))
            for document, runs in self.runs.items()
            for ours, theirs in itertools.product(runs, other.runs.get(document, ()))
        )


def union(spans: Iterable[Span]) -> list[Span]:
    """The fewest spans that cover the same, in order."""
    joined: list[Span] = []
    for start, stop in sorted(span for span in spans if span[0] < span[1]):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(joined[-1][1], stop)
        else:
            joined.append((start, stop))
    return joined


def count(spans: Iterable[Span]) -> int:
    return sum(stop - start for start, stop in spans)


def _share(spans: Iterable[Span], offsets: Sequence[int]) -> Share:
    runs: dict[int, list[Run]] = {}
    row = 0
    for start, stop in union(spans):
        first, last = bisect.bisect_right(offsets, start) - 1, bisect.bisect_left(offsets, stop)
        for document in range(max(first, 0), min(last, len(offsets) - 1)):
            low, high = max(start, offsets[document]), min(stop, offsets[document + 1])
            if low < high:
                runs.setdefault(document, []).append(Run(low, high, row + low - start))
        row += stop - start
    return Share(runs, row)


def in_layout(offsets: Sequence[int], length: int, ranks: int, layout: str) -> list[Share]:
    """The shares as `shard_sequence` makes them, each of `length` tokens."""
    edges = [0, *itertools.accumulate(piece_length(piece, length) for piece in range(2 * ranks))]
    pieces = list(itertools.pairwise(edges))
    return [_share([pieces[piece] for piece in pieces_of(rank, ranks, layout)], offsets) for rank in range(ranks)]


def _scores(start: int, stop: int, document: Span, band: Band) -> int:
    """How many keys the queries from `start` to `stop` see in all."""

    def triangle(side: int) -> int:
        return side * (side - 1) // 2 if side > 0 else 0

    (first, end), (left, right) = document, band.reach()
    hidden_before = triangle(stop - left - first) - triangle(start - left - first)
    hidden_after = triangle(end - start - right) - triangle(end - stop - right)
    return (stop - start) * (end - first) - hidden_before - hidden_after


def is_balanced(shares: Sequence[Share], offsets: Sequence[int], band: Band) -> bool:
    documents = list(itertools.pairwise(offsets))
    work = [
        sum(_scores(run.start, run.stop, documents[index], band) for index, runs in share.runs.items() for run in runs)
        for share in shares
    ]
    return max(work) * len(work) <= (1 + _SLACK) * sum(work)


def balanced(offsets: Sequence[int], ranks: int, band: Band) -> list[Share]:
    """Shares within the slack of the mean, in both work and tokens, but for rounding. They hold no padding.

    A large document is cut into a zigzag of its own. The others stay whole, and are dealt out from the longest down,
    so that two ranks differ by at most the first of them.
    """
    documents = sorted(itertools.pairwise(offsets), key=lambda span: span[0] - span[1])
    work = [_scores(*document, document, band) for document in documents]
    most_work, most_tokens = _SLACK * sum(work) / ranks, _SLACK * count(documents) / ranks
    spans: list[list[Span]] = [[] for _ in range(ranks)]
    turns = itertools.cycle([*range(ranks), *reversed(range(ranks))])
    for (start, stop), scores in zip(documents, work, strict=True):
        if scores <= most_work and stop - start <= most_tokens:
            spans[next(turns)].append((start, stop))
            continue
        edges = [start + -(-piece * (stop - start) // (2 * ranks)) for piece in range(2 * ranks + 1)]
        for rank in range(ranks):
            spans[rank] += [(edges[piece], edges[piece + 1]) for piece in pieces_of(rank, ranks, "zigzag")]
    return [_share(each, offsets) for each in spans]
