"""The workload of a serving cell: one step of an engine, with its tensors laid out as an engine has them."""

from __future__ import annotations

import itertools
import math
import random
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attnmux._accuracy import Formula, Sample, Verdict, judge
from attnmux.cli._bench.cells import Cell, Length, Traffic
from attnmux.cli._bench.workload import Workload

_K_SCALE, _V_SCALE = 0.75, 1.5  # of an fp8 cache
_JUDGED_ROWS = 32


def draw_lengths(traffic: Traffic) -> list[tuple[int, int]]:
    """Each request's queries, and the keys in its own pages. The same on every run."""
    generator = random.Random(0)

    def draw(length: Length) -> int:
        return length if isinstance(length, int) else round(math.exp(generator.uniform(*map(math.log, length))))

    return [(draw(queries), draw(keys)) for count, queries, keys in traffic.requests for _ in range(count)]


def binary_tree(nodes: int) -> Tensor:
    """In breadth-first order. Each node sees itself and its ancestors."""
    sees = torch.eye(nodes, dtype=torch.bool)
    for node in range(1, nodes):
        sees[node] |= sees[(node - 1) // 2]
    return sees


def _shuffled_table(lengths: Tensor, page: int, width: int) -> Tensor:
    in_use = torch.arange(max(width, -(-int(lengths.max()) // page))) * page < lengths[:, None]
    order = torch.randperm(int(in_use.sum()), generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    return torch.zeros_like(in_use, dtype=torch.int32).masked_scatter_(in_use, order)


@dataclass(frozen=True, eq=False)
class Step(Workload):
    """`query` is packed, and `key` and `value` are the caches. A shared prefix has the table's last row."""

    traffic: Traffic
    lengths: list[tuple[int, int]]
    block_table: Tensor
    seq_lens: Tensor
    cu_seqlens_q: Tensor
    tree_mask: Tensor | None
    scales: Tensor | None  # of the keys and of the values

    @classmethod
    def create(cls, cell: Cell, device: torch.device) -> Step:
        traffic = cell.traffic
        assert traffic is not None
        dtype = cell.dtype or (torch.float32 if device.type == "cpu" else torch.bfloat16)
        generator = torch.Generator(device).manual_seed(0)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, dtype=dtype, device=device, generator=generator)

        lengths = draw_lengths(traffic)
        offsets = [0, *itertools.accumulate(queries for queries, _ in lengths)]
        keys = torch.tensor([keys for _, keys in lengths] + [traffic.shared_keys] * bool(traffic.shared_keys))
        table = _shuffled_table(keys, cell.page, traffic.table_width)

        def pool(width: int) -> Tensor:
            return normal(int(table.max()) + 1, cell.page, cell.kv_heads, width).to(cell.cache_dtype or dtype)

        if traffic.layout == "side by side":
            key, value = pool(cell.head_dim + cell.value_dim).split([cell.head_dim, cell.value_dim], -1)
        else:
            key = pool(cell.head_dim)
            value = key[..., : cell.value_dim] if traffic.layout == "latent" else pool(cell.value_dim)
        fused_heads = cell.heads + (0 if traffic.layout == "latent" else 2 * cell.kv_heads)
        return cls(
            cell,
            query=normal(offsets[-1], fused_heads, cell.head_dim)[:, : cell.heads],
            key=key,
            value=value,
            grad_out=normal(0),
            attn_mask=None,
            alibi_slopes=normal(0),
            sinks=normal(cell.heads).float(),
            traffic=traffic,
            lengths=lengths,
            block_table=table.to(device),
            seq_lens=keys.int().to(device),
            cu_seqlens_q=torch.tensor(offsets, dtype=torch.int32, device=device),
            tree_mask=binary_tree(lengths[0][0]).repeat(len(lengths), 1).to(device) if traffic.trees else None,
            scales=torch.tensor([_K_SCALE, _V_SCALE], device=device) if cell.cache_dtype else None,
        )

    def plain(self) -> Step:
        return Step.create(self.cell.plain(), self.query.device)

    def keywords(self) -> dict[str, Any]:
        """Those that the formula and the call have in common."""
        keywords = super().keywords()
        return {name: keywords[name] for name in ("window", "sinks") if name in keywords}

    def _seen(self, queries: int, keys: int) -> int:
        """The keys that one request's last `queries` see between them."""
        return keys if self.cell.window is None else min(keys, queries + self.cell.window)

    def flops(self, direction: str) -> float:
        cell, shared = self.cell, self.traffic.shared_keys
        if self.tree_mask is not None:
            scores = sum(queries * (keys - queries) for queries, keys in self.lengths) + int(self.tree_mask.sum())
        else:
            scores = sum(shared + self._seen(1, keys - row) for queries, keys in self.lengths for row in range(queries))
        return 2 * (cell.head_dim + cell.value_dim) * cell.heads * scores

    def cache_bytes(self) -> int:
        """Of the entries that some query sees, each counted once."""
        cell = self.cell
        keys = self.traffic.shared_keys + sum(self._seen(*each) for each in self.lengths if each[0])
        width = cell.head_dim + (0 if self.traffic.layout == "latent" else cell.value_dim)
        return keys * cell.kv_heads * width * self.key.element_size()

    def _entries(self, side: int, request: int) -> Tensor:
        """A request's keys (side 0) or values (side 1), scaled, as (1, KV heads, keys, width)."""
        cache, rows = (self.key, self.value)[side], [(request, self.lengths[request][1])]
        if self.traffic.shared_keys:
            rows.insert(0, (-1, self.traffic.shared_keys))
        stored = cache if self.scales is None else cache.view(torch.uint8)  # few ops take fp8
        parts = [stored[self.block_table[row, : -(-n // self.cell.page)]].flatten(0, 1)[:n] for row, n in rows]
        entries = torch.cat(parts).view(cache.dtype).transpose(0, 1)[None]
        return entries if self.scales is None else entries.float() * self.scales[side]

    def verdicts(self, out: Tensor) -> list[Verdict]:
        """On some rows of the first request, the last and the largest."""
        busy = [index for index, (queries, _) in enumerate(self.lengths) if queries]
        offsets, verdicts = self.cu_seqlens_q.tolist(), []
        for index in sorted({busy[0], busy[-1], max(busy, key=lambda index: math.prod(self.lengths[index]))}):
            span = slice(*offsets[index : index + 2])
            query, result = (each[span].transpose(0, 1)[None] for each in (self.query, out))
            key, value = self._entries(0, index), self._entries(1, index)
            tree = None if self.tree_mask is None else self.tree_mask[span]
            formula = Formula(
                query, key, value, is_causal=True, causal_align="bottom_right", tree_mask=tree, **self.keywords()
            )
            verdicts += judge(formula, {"out": result}, Sample.spread(query, key, rows=_JUDGED_ROWS))
        return verdicts
