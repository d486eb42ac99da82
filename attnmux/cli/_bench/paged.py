"""The cells that decode over a paged cache: a workload's keys and values in shuffled pages, and the calls on those."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

import attnmux
from attnmux.cli._bench.workload import Workload, cached_lengths
from attnmux.compat import vllm
from attnmux.problem import PARTITION_KEYS


def in_pages(work: Workload) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The key cache, the value cache, the block table and the lengths."""
    cell, device = work.cell, work.query.device
    lengths = torch.tensor(cached_lengths(cell), dtype=torch.int32, device=device)
    in_use = torch.arange(0, cell.keys, cell.page, device=device) < lengths[:, None]
    order = torch.randperm(int(in_use.sum()), generator=torch.Generator().manual_seed(0)).to(device)
    table = torch.zeros_like(in_use, dtype=torch.int32).masked_scatter_(in_use, order.int())
    key, value = (
        each.transpose(1, 2).unflatten(1, (-1, cell.page))[in_use][order.argsort()].to(cell.cache_dtype or each.dtype)
        for each in (work.key, work.value)
    )
    return key, value, table, lengths


def ours(work: Workload, backend: str | None) -> Callable[[], Tensor]:
    if work.cell.vllm:
        return _ours_as_vllm(work, backend)
    return partial(attnmux.paged_attention, work.query.transpose(1, 2), *in_pages(work), backend=backend)


def _ours_as_vllm(work: Workload, backend: str | None) -> Callable[[], Tensor]:
    cell, query = work.cell, work.query[:, :, 0]
    key, value, table, lengths = in_pages(work)
    key = key.unflatten(3, (-1, 16 // key.element_size())).permute(0, 2, 3, 1, 4).contiguous()
    value = value.permute(0, 2, 3, 1).contiguous()
    shape = (cell.batch, cell.heads, -(-cell.keys // PARTITION_KEYS))
    sums, maxima = query.new_empty((2, *shape), dtype=torch.float32)
    out, parts = torch.empty_like(query), query.new_empty((*shape, cell.head_dim))

    def call() -> Tensor:
        with attnmux.backends.sdpa_kernel(backend) if backend else nullcontext():
            vllm.paged_attention_v2(
                out, sums, maxima, parts, query, key, value, cell.kv_heads, cell.head_dim**-0.5, table, lengths,
                cell.page, cell.keys, None, "auto", 1.0, 1.0,
            )  # fmt: skip
        return out[:, None]

    return call


def fa3(module: ModuleType, work: Workload) -> Callable[[], Tensor]:
    key, value, table, lengths = in_pages(work)
    query = work.query.transpose(1, 2)
    return partial(module.flash_attn_with_kvcache, query, key, value, cache_seqlens=lengths, page_table=table)
