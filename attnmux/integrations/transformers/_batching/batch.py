"""One step of continuous batching: any mix of prompts, chunks and decodes, packed into one row.

transformers describes it by a block table if every request decodes and no layer has a window, and otherwise by the slot
of each token to write and to read. It may pad the tokens, the requests and the slots, for a CUDA graph. Nothing here
reads a tensor on the host, and each choice rests on sizes that are part of a graph's key.
"""

from typing import Any

import torch
from torch import Tensor

import attnmux
from attnmux.integrations.transformers._batching.cache import Layer, find_layer, pages, write_and_gather


def _by_token(tensor: Tensor) -> Tensor:
    return tensor[0].transpose(0, 1)


def _of_layer(each: Any, layer: Layer) -> Any:
    return each[layer.kind] if isinstance(each, dict) else each


class Batch:
    """Made anew for each forward pass, in which it stands in for the cache."""

    def __init__(self, given: dict[str, Any], in_place: bool) -> None:
        """`in_place`: whether the model attends over just what it caches. An MLA model, say, expands that first."""
        self.cache, self.in_place = given["cache"], in_place
        self.query_offsets, self.key_offsets = given["cu_seq_lens_q"], given["cu_seq_lens_k"]
        self.most_queries: Any = given.get("max_length_q", given.get("max_seqlen_q"))  # renamed in 5.19
        self.most_keys = given.get("max_length_k", given.get("max_seqlen_k"))
        self.block_table, self.reads, self.writes = given["block_table"], given["read_index"], given["write_index"]
        self.updated: int | None = None  # the layer that called `update` last
        self.tables: dict[int, tuple[Tensor, Tensor, Tensor | None]] = {}

    @torch.compiler.disable  # as transformers' own is: the cache's tensors are overlapping views
    def update(self, key: Tensor, value: Tensor, layer_idx: int, kwargs: Any = None) -> tuple[Tensor, Tensor]:
        """From transformers 5.24 on, a layer calls this before it attends."""
        self.updated = layer_idx
        if self.in_place:
            return key, value
        key, value = self._gathered(find_layer(self.cache, layer_idx), _by_token(key), _by_token(value))
        return key.transpose(0, 1)[None], value.transpose(0, 1)[None]

    @torch.compiler.disable
    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """Takes (1, H, T, D) tensors and returns (1, T, H, Dv). Rows of padding give 0."""
        layer = find_layer(self.cache, module.layer_idx if self.updated is None else self.updated)
        query, key, value = _by_token(query), _by_token(key), _by_token(value)
        if not self.in_place:
            return self._packed(layer, query, key, value, options)
        if self.block_table is None and not self.reads[layer.group].numel():  # no request has a past
            attnmux.write_kv(key, value, *pages(self.cache, layer), self.writes[layer.group])
            return self._packed(layer, query, key, value, options)
        if layer.window is not None and self.most_queries > 1:  # a chunk overwrites slots of the ring that it reads
            return self._packed(layer, query, *self._gathered(layer, key, value), options)
        return self._paged(layer, query, key, value, options)

    def _gathered(self, layer: Layer, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return write_and_gather(self.cache, layer, key, value, self.reads, self.writes)

    def _packed(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        offsets = self.query_offsets, _of_layer(self.key_offsets, layer)
        window = None if layer.window is None else layer.window - 1, 0
        out = attnmux.varlen_attention(query, key, value, *offsets, len(query), len(key), window=window, **options)
        return out[None]

    def _paged(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        key_cache, value_cache = pages(self.cache, layer)
        if layer.window is not None:  # a ring starts anywhere in a page, so each slot is a page of its own
            key_cache, value_cache = key_cache.flatten(0, 1)[:, None], value_cache.flatten(0, 1)[:, None]
        if layer.group not in self.tables:
            self.tables[layer.group] = self._table(layer, key_cache.shape[1])
        table, lengths, past = self.tables[layer.group]
        if past is None:
            attnmux.write_kv(key, value, key_cache, value_cache, self.writes[layer.group])
        else:
            attnmux.append_kv(key, value, key_cache, value_cache, table, past, cu_seqlens=self.query_offsets)
        return attnmux.paged_attention(
            query, key_cache, value_cache, table, lengths,
            cu_seqlens_q=self.query_offsets, max_seqlen_q=self.most_queries, **options,
        )[None]  # fmt: skip

    def _table(self, layer: Layer, page_size: int) -> tuple[Tensor, Tensor, Tensor | None]:
        """A group's block table and lengths, and the lengths before this step if there are no slots to write at."""
        offsets = _of_layer(self.key_offsets, layer)
        lengths = offsets.diff()
        if self.block_table is not None:
            return self.block_table[layer.group], lengths, lengths - self.query_offsets.diff()
        reads, most_keys = self.reads[layer.group], _of_layer(self.most_keys, layer)
        most_keys = min(most_keys, layer.window or most_keys)
        # The slot of each page's first token names the page. What follows a request's last page is never used.
        firsts = offsets[:-1, None] + torch.arange(0, most_keys, page_size, dtype=offsets.dtype, device=offsets.device)
        table = (reads // page_size).int()[firsts.clamp_max_(len(reads) - 1)]
        if layer.window is not None:
            table = table.where(table != layer.sentinel, self.writes[layer.group][: len(table), None].int())
        return table, lengths, None
