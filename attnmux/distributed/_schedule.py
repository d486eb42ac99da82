"""What one rank of the ring computes, sends and receives at each step. Every rank works this out alone, on the host."""

import bisect
import collections
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from attnmux.distributed import _placement
from attnmux.distributed._placement import Band, Run, Share, Span, union
from attnmux.problem import OPEN

_UNMASKED = Band(OPEN, OPEN)


class Block(NamedTuple):
    """Rows of one document's queries, and of keys that they see. The band hangs from the top left corner."""

    queries: Span
    keys: Span
    band: Band


class Step(NamedTuple):
    source: int  # the rank whose keys this one attends to
    wanted: list[Span]  # the rows that come from there, which the blocks number from 0
    target: int  # the rank that attends to this one's keys
    sent: list[Span]
    calls: list[list[Block]]  # the blocks of one call have one band, and no row in common


class Route(NamedTuple):
    """From one placement to another: by rank, the rows that go there, and the rows that it fills."""

    outgoing: list[list[Span]]
    incoming: list[list[Span]]
    old_length: int
    new_length: int

    def reverse(self) -> "Route":
        return Route(self.incoming, self.outgoing, self.new_length, self.old_length)


class Schedule(NamedTuple):
    route: Route | None  # where the tokens go first, if they must move
    rows: list[Span]  # the queries that are in a document
    steps: list[Step]


def _block(queries: Run, keys: Run, band: Band) -> Block | None:
    """Without the queries that see none of these keys, and the keys that none of them sees."""
    left, right = band.reach()
    first, end = max(queries.start, keys.start - right), min(queries.stop, keys.stop + left)
    first_key, key_end = max(keys.start, queries.start - left), min(keys.stop, queries.stop + right)
    if first >= end or first_key >= key_end:
        return None
    if shift := first - first_key:  # the trimming has left room for it on both sides
        left, right = left - shift, right + shift
        band = Band(OPEN if left >= end - first - 1 else left, OPEN if right >= key_end - first_key - 1 else right)
    return Block(queries.rows(first, end), keys.rows(first_key, key_end), band)


def _joined(first: Block, second: Block) -> Block | None:
    if first.band == second.band == _UNMASKED:
        if first.queries == second.queries and first.keys[1] == second.keys[0]:
            return first._replace(keys=(first.keys[0], second.keys[1]))
        if first.keys == second.keys and first.queries[1] == second.queries[0]:
            return first._replace(queries=(first.queries[0], second.queries[1]))
    return None


def _document_blocks(queries: list[Run], keys: list[Run], band: Band) -> list[Block]:
    if queries == keys and band == (OPEN, 0):  # only the order counts, so a gap between the runs does not
        rows = queries[0].row, queries[0].row + sum(run.stop - run.start for run in queries)
        return [Block(rows, rows, band)]
    blocks: list[Block] = []
    for pair in itertools.product(queries, keys):
        if (block := _block(*pair, band)) is not None:
            while blocks and (joined := _joined(blocks[-1], block)) is not None:
                block = joined
                blocks.pop()
            blocks.append(block)
    return blocks


def _blocks(queries: Share, keys: Share, band: Band) -> Iterator[list[Block]]:
    for document in sorted(queries.runs.keys() & keys.runs.keys()):
        yield _document_blocks(queries.runs[document], keys.runs[document], band)


def _seen_keys(queries: Share, keys: Share, band: Band) -> list[Span]:
    return union(block.keys for blocks in _blocks(queries, keys, band) for block in blocks)


def _calls(queries: Share, keys: Share, band: Band, held: list[Span]) -> list[list[Block]]:
    """For keys of which the rows in `held` are at hand, end to end."""
    starts = [start for start, _ in held]
    places = [0, *itertools.accumulate(stop - start for start, stop in held)]
    calls: dict[tuple[Band, int], list[Block]] = {}
    for blocks in _blocks(queries, keys, band):
        earlier: collections.Counter[Band] = collections.Counter()
        for block in blocks:
            span = bisect.bisect_right(starts, block.keys[0]) - 1
            start, stop = (row - starts[span] + places[span] for row in block.keys)
            calls.setdefault((block.band, earlier[block.band]), []).append(block._replace(keys=(start, stop)))
            earlier[block.band] += 1
    return list(calls.values())


@functools.lru_cache(maxsize=32)  # a model's layers all ask for the same one or two
def schedule(
    offsets: tuple[int, ...] | None, queries: int, keys: int, band: Band, layout: str, rank: int, ranks: int
) -> Schedule:
    """For shares of these lengths. They differ only with no offsets and no band, where no rank has more work."""
    query_offsets, key_offsets = (offsets or (0, length * ranks) for length in (queries, keys))
    of_queries = _placement.in_layout(query_offsets, queries, ranks, layout)
    of_keys = of_queries if keys == queries else _placement.in_layout(key_offsets, keys, ranks, layout)
    route = None
    if not _placement.is_balanced(of_queries, query_offsets, band):
        old, new = of_queries, _placement.balanced(query_offsets, ranks, band)
        if new != old:
            outgoing, incoming = (
                [ours[rank].rows_also_in(each) for each in theirs] for ours, theirs in ((old, new), (new, old))
            )
            route = Route(outgoing, incoming, queries, new[rank].length)
            of_queries = of_keys = new
    own_queries, own_keys = of_queries[rank], of_keys[rank]
    steps = [Step(rank, [], rank, [], _calls(own_queries, own_keys, band, [(0, own_keys.length)]))]
    # Neighbours come first, so that both edges of a window travel while there is work to do. An idle step stays in
    # the list: NCCL runs transfers in order, so all ranks must start them in the same one.
    for distance in sorted(range(1, ranks), key=lambda distance: min(distance, ranks - distance)):
        source, target = (rank - distance) % ranks, (rank + distance) % ranks
        wanted, sent = _seen_keys(own_queries, of_keys[source], band), _seen_keys(of_queries[target], own_keys, band)
        steps.append(Step(source, wanted, target, sent, _calls(own_queries, of_keys[source], band, wanted)))
    return Schedule(route, own_queries.rows(), steps)
