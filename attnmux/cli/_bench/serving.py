"""The calls that serve an engine's step: ours, and FlashAttention-3's."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import attnmux
from attnmux.cli._bench.step import Step

_Part = Callable[[], Any]  # gives an output and an LSE first


def _merged(*parts: _Part) -> Tensor:
    results = [part() for part in parts]
    return attnmux.merge_attn_states([each[0] for each in results], [each[1].T for each in results])[0]


def _as_one_sequence(work: Step) -> tuple[Tensor, Tensor, Tensor, int]:
    """All the queries on the shared prefix: the table, the lengths, the offsets and the most queries."""
    return work.block_table[-1:], work.seq_lens[-1:], work.cu_seqlens_q[[0, -1]], len(work.query)


def _as_requests(work: Step) -> tuple[Tensor, Tensor, Tensor, int]:
    count, longest = len(work.lengths), max(queries for queries, _ in work.lengths)
    return work.block_table[:count], work.seq_lens[:count], work.cu_seqlens_q, longest


def our_call(function: Callable[..., Any], work: Step, is_prefix: bool = False, **keywords: Any) -> Callable[[], Any]:
    """`function` is `paged_attention` or `explain_paged`."""
    table, lengths, offsets, longest = _as_one_sequence(work) if is_prefix else _as_requests(work)
    if work.scales is not None:
        keywords |= {"k_scale": work.scales[0], "v_scale": work.scales[1]}
    return partial(
        function, work.query, work.key, work.value, table, lengths, is_causal=not is_prefix, cu_seqlens_q=offsets,
        max_seqlen_q=longest, num_splits=work.traffic.num_splits, tree_mask=work.tree_mask,
        **work.keywords(), **keywords,
    )  # fmt: skip


def ours(work: Step, backend: str | None) -> Callable[[], Tensor]:
    call = partial(our_call, attnmux.paged_attention, work, backend=backend)
    if work.traffic.shared_keys:
        return partial(_merged, call(is_prefix=True, return_lse=True), call(return_lse=True))
    return call()


def _fa3_part(
    module: ModuleType,
    work: Step,
    caches: tuple[Tensor, Tensor],
    batch: tuple[Tensor, Tensor, Tensor, int],
    causal: bool,
) -> _Part:
    cell, query, (key, value), (table, lengths, offsets, longest) = work.cell, work.query, caches, batch
    keywords: dict[str, Any] = {"softmax_scale": cell.head_dim**-0.5, "num_splits": work.traffic.num_splits or 0}
    if work.traffic.layout == "latent":  # it takes the columns that meet the values apart from the others
        keywords["qv"], query, key = (
            query[..., : cell.value_dim],
            query[..., cell.value_dim :],
            key[..., cell.value_dim :],
        )
    if work.scales is not None:
        keywords["k_descale"], keywords["v_descale"] = work.scales[:, None, None].repeat(1, len(table), cell.kv_heads)
    return lambda: module.flash_attn_with_kvcache(
        query.to(key.dtype), key, value, cache_seqlens=lengths, page_table=table, cu_seqlens_q=offsets,
        max_seqlen_q=longest, causal=causal, window_size=work.keywords().get("window", (-1, -1)),
        return_softmax_lse=True, **keywords,
    )  # fmt: skip


def _ancestors(work: Step, tree: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    """Each node as a sequence of its own, whose table lists the slots of the new tokens that it sees."""
    page, (tokens, nodes) = work.cell.page, tree.shape
    positions = work.seq_lens[:, None] - nodes + torch.arange(nodes, device=tree.device)
    slots = (work.block_table.gather(1, positions // page) * page + positions % page).repeat_interleave(nodes, 0)
    table = slots.gather(1, tree.int().argsort(dim=1, descending=True, stable=True))
    return table.int(), tree.sum(1).int(), torch.arange(tokens + 1, dtype=torch.int32, device=tree.device), 1


def fa3(module: ModuleType, work: Step) -> Callable[[], Tensor]:
    """It has no tree mask, so as engines do, one call takes the earlier keys and another the trees."""
    part, caches, requests = partial(_fa3_part, module, work), (work.key, work.value), _as_requests(work)
    if work.traffic.shared_keys:
        return partial(_merged, part(caches, _as_one_sequence(work), False), part(caches, requests, True))
    if work.tree_mask is not None:
        table, lengths, offsets, nodes = requests
        by_slot = work.key.flatten(0, 1)[:, None], work.value.flatten(0, 1)[:, None]
        earlier = part(caches, (table, lengths - nodes, offsets, nodes), False)
        return partial(_merged, earlier, part(by_slot, _ancestors(work, work.tree_mask), False))
    whole = part(caches, requests, True)
    return lambda: whole()[0]
