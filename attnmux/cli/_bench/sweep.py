"""The sweep: calls drawn at random from what models do, to find those on which we lose to torch."""

import math
import random
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch

from attnmux.cli._bench.cells import BACKWARD, FORWARD, SWEEP, Cell

_Option = TypeVar("_Option")
_Range = tuple[int, int]

_DTYPES = {torch.bfloat16: 6, torch.float16: 3, torch.float32: 1}
_HEAD_DIMS = {64: 14, 128: 14, 32: 1, 40: 1, 72: 1, 80: 1, 96: 1, 160: 1, 192: 1, 256: 2, 384: 1, 512: 1}
_GROUPS = {1: 4, 2: 1, 4: 2, 7: 1}
_MOST_HEADS = 56
_TOKENS = 2048, 32768
# Torch may hold every score in fp32, several times over, and either side a bias's whole gradient.
_MOST_SCORES, _MOST_CACHE_BYTES = 2**31, 2**32
_LONGEST_ON_CPU, _LARGEST_BATCH_ON_CPU = 128, 3


class _Family(NamedTuple):
    calls: int
    trained: float  # the share of those that have a backward pass
    masks: dict[str | None, int]  # with their weights, as above
    queries: _Range
    keys: _Range | None = None  # or as many as the queries
    batch: _Range | None = None  # or as many as make `_TOKENS`
    head_dims: dict[int, int] = _HEAD_DIMS
    most_heads: int = _MOST_HEADS


_ANY_MASK = {None: 2, "causal": 4, "key padding": 1, "left padding": 2, "bias": 1}
FAMILIES = {
    "training": _Family(58, 1, _ANY_MASK, (64, 8192)),
    "prefill": _Family(29, 0, _ANY_MASK, (64, 8192)),
    "decode": _Family(60, 0, {None: 5, "key padding": 1, "left padding": 3, "bias": 1}, (1, 1), (64, 65536), (1, 64)),
    "chunks": _Family(33, 0, _ANY_MASK, (2, 512), (64, 65536), (1, 4)),
    "cross": _Family(34, 0.5, {None: 2, "key padding": 1}, (32, 8192), (16, 4096)),
    "windows": _Family(34, 0.5, {None: 1, "key padding": 1, "bias": 2}, (8, 196), None, (64, 4096), {32: 1, 64: 1}, 16),
}
CALLS = sum(family.calls for family in FAMILIES.values())


def _pick(source: random.Random, weights: dict[_Option, int]) -> _Option:
    return source.choices([*weights], [*weights.values()])[0]


def _log_uniform(source: random.Random, low: int, high: int) -> int:
    return round(low * (high / low) ** source.random())


def _mask_fields(source: random.Random, kind: str | None, cell: Cell) -> dict[str, Any]:
    if kind == "bias":
        return {"bias": True, "autocast": cell.dtype != torch.float32 and source.random() < 0.5}
    if kind == "causal" and cell.queries == cell.keys:
        return {"causal": True}
    hidden = source.choice([None, "min", -1e4]) if kind == "left padding" else None
    return {"mask": kind, "hidden": hidden}


def _draw(source: random.Random, family: str, number: int) -> Cell:
    spec, dtype = FAMILIES[family], _pick(source, _DTYPES)
    head_dim, group, mask = _pick(source, spec.head_dims), _pick(source, _GROUPS), _pick(source, spec.masks)
    is_trained = number * spec.trained % 1 == 0 and spec.trained > 0
    while True:  # only the sizes are drawn again, so that the other shares hold
        kv_heads, queries = _log_uniform(source, 1, spec.most_heads // group), _log_uniform(source, *spec.queries)
        keys = _log_uniform(source, *spec.keys) if spec.keys else queries
        batch = _log_uniform(source, *spec.batch) if spec.batch else _log_uniform(source, *_TOKENS) // queries
        cache_bytes = 2 * batch * kv_heads * keys * head_dim * dtype.itemsize
        fits = 0 < batch * kv_heads * group * queries * keys <= _MOST_SCORES and cache_bytes <= _MOST_CACHE_BYTES
        if fits and (queries <= keys or family == "cross"):
            break
    cell = Cell(
        f"{SWEEP}-{family}-{number}", SWEEP, batch, kv_heads * group, queries, head_dim, kv_heads, keys,
        dropout=0.1 if family == "training" and source.random() < 0.2 else 0.0,
        dtype=dtype, passes=(FORWARD, BACKWARD) if is_trained else (FORWARD,), family=family,
    )  # fmt: skip
    return replace(cell, **_mask_fields(source, mask, cell))


def _shrunk(cell: Cell) -> Cell:
    scale = min(_LONGEST_ON_CPU / max(cell.queries, cell.keys), 1)
    queries, keys = (max(math.ceil(length * scale), min(length, 8)) for length in (cell.queries, cell.keys))
    batch, group = min(cell.batch, _LARGEST_BATCH_ON_CPU), cell.heads // cell.kv_heads
    return replace(cell, batch=batch, heads=group, kv_heads=1, queries=queries, keys=keys)


def draw(seed: int, calls: int, on_cpu: bool) -> list[Cell]:
    """A call depends only on the seed and its name. The families take turns, so fewer calls are still a fair sample."""
    turns = sorted((number / spec.calls, name, number) for name, spec in FAMILIES.items() for number in range(calls))
    cells = [_draw(random.Random(f"{seed} {name} {number}"), name, number) for _, name, number in turns[:calls]]
    return [*map(_shrunk, cells)] if on_cpu else cells
