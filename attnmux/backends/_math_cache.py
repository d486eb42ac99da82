"""The `math` backend's attention over a KV cache, and its writes to one.

Lengths and offsets stay tensors throughout, so a GPU is never waited for and a captured graph follows their changes.
Where they can be read, they only shorten the loops.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attnmux.backends._cache import (
    FP8_DTYPES,
    PARTITION_KEYS,
    BlockSparse,
    Cache,
    PagedCall,
    PagedExtras,
    Partitions,
    Rotary,
)
from attnmux.backends._tiles import _reduces_fp32_matmul
from attnmux.problem import OPEN, Problem, stats_dtype

_QUERY_STEP = 256
_GPU_KEY_STEP = 4096


def _can_read(tensor: Tensor) -> bool:
    return tensor.is_cpu


def _bits(cache: Tensor) -> Tensor:
    """Few ops take fp8, so it is moved as bytes."""
    return cache.view(torch.uint8) if cache.dtype in FP8_DTYPES else cache


def _head_scales(scale: Tensor | None, factor: float, like: Tensor) -> Tensor | float:
    return factor if scale is None else scale.to(like.dtype).reshape(-1, 1) * factor


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    return (a.double() @ b.double()).to(a.dtype) if _reduces_fp32_matmul(a.device) else a @ b


def _offset(peak: Tensor) -> Tensor:
    return torch.where(peak == -torch.inf, 0.0, peak)


def rotate(tokens: Tensor, positions: Tensor, rotary: Rotary) -> Tensor:
    """Rotary embedding of (tokens, heads, width), in fp32 or better."""
    tokens = tokens.to(stats_dtype(tokens.dtype), copy=True)
    rows, pairs = rotary.cos.shape
    positions = positions.clamp(0, rows - 1)
    cos, sin = (table[positions, None].to(tokens.dtype) for table in (rotary.cos, rotary.sin))
    turned = tokens[..., : 2 * pairs]
    x, y = (turned[..., ::2], turned[..., 1::2]) if rotary.interleaved else (turned[..., :pairs], turned[..., pairs:])
    new_x, new_y = x * cos - y * sin, y * cos + x * sin
    x.copy_(new_x)
    y.copy_(new_y)
    return tokens


class _Sequence(NamedTuple):
    number: int
    start: Tensor  # the slot of its first key
    end: Tensor
    queries: Tensor | int


class _Attention:
    """One call, a sequence at a time, so that no result depends on the rest of the batch."""

    def __init__(
        self, call: PagedCall, query: Tensor, cache: Cache, extras: PagedExtras, partitions: Partitions | None
    ) -> None:
        self.call, self.cache, self.extras, self.partitions = call, cache, extras, partitions
        self.device, self.dtype = query.device, stats_dtype(query.dtype)
        self.heads, self.kv_heads = query.shape[-2], cache.value.shape[2]

    def sequence(self, index: int, queries: Tensor | int) -> _Sequence:
        end = self.cache.seq_lens[index].long().clamp(0, self.cache.capacity)
        starts = self.extras.seq_starts
        start = torch.zeros_like(end) if starts is None else starts[index].clamp(min=0).minimum(end)
        return _Sequence(index, start, end, queries)

    def _key_blocks(self, sequence: _Sequence, diagonal: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """The index of each block, its slots, and which of them some query may see."""
        first = sequence.start if self.call.left == OPEN else sequence.start.maximum(diagonal[0] - self.call.left)
        step, begin, end = PARTITION_KEYS, 0, self.cache.capacity
        if _can_read(first):
            begin, end = int(first) // step * step, int(sequence.end)
        elif self.partitions is None:
            step = _GPU_KEY_STEP
        for slot in range(begin, end, step):
            slots = torch.arange(slot, min(slot + step, end), device=self.device)
            yield slot // step, slots, (slots >= first) & (slots < sequence.end)

    def _gather(self, sequence: _Sequence, slots: Tensor, in_use: Tensor) -> Iterator[Tensor]:
        """The keys, then the values, as (KV heads, slots, width), with zeros in place of unused memory."""
        cache = self.cache
        page_count, page_size = cache.key.shape[:2]
        if cache.block_table is None:
            pages = torch.full_like(slots, sequence.number)
        else:
            pages = cache.block_table[sequence.number, slots // page_size].clamp(0, page_count - 1)
        for tensor, scale, factor in (
            (cache.key, cache.k_scale, cache.k_factor),
            (cache.value, cache.v_scale, cache.v_factor),
        ):
            rows = _bits(tensor)[pages, slots % page_size].view(tensor.dtype).flatten(2).to(self.dtype)
            rows = rows * _head_scales(scale, factor, rows)
            yield torch.where(in_use[:, None, None], rows, 0.0).transpose(0, 1)

    def _kept_blocks(self, sparse: BlockSparse, sequence: _Sequence, slots: Tensor) -> Tensor:
        heads = torch.arange(self.heads, device=self.device)[:, None, None]
        kv_heads = heads // (self.heads // self.kv_heads)
        offsets = sparse.first_offset + heads * sparse.head_step + kv_heads * sparse.kv_head_step
        blocks, last = slots // sparse.block_size, (sequence.end - 1) // sparse.block_size
        return ((blocks + offsets) % sparse.stride == 0) | (blocks > last - sparse.local_blocks)

    def _changed(self, scores: Tensor, sequence: _Sequence, slots: Tensor, diagonal: Tensor, seen: Tensor) -> Tensor:
        call, distance = self.call, slots - diagonal[:, None]
        if call.softcap is not None:
            scores = torch.tanh(scores / call.softcap) * call.softcap
        if (slopes := self.extras.alibi_slopes) is not None:
            slopes = slopes.expand(len(self.cache.seq_lens), self.heads)[sequence.number].to(self.dtype)
            scores = scores - slopes[:, None, None] * distance.abs()
        if call.left != OPEN:
            seen = seen & (distance >= -call.left)
        if call.right != OPEN:
            seen = seen & (distance <= call.right)
        if call.sparse is not None:
            seen = seen & self._kept_blocks(call.sparse, sequence, slots)
        return torch.where(seen, scores, -torch.inf)

    def _by_group(self, per_head: Tensor, per_kv_head: Tensor) -> Tensor:
        heads, queries, width = per_head.shape
        stacked = per_head.reshape(self.kv_heads, heads // self.kv_heads * queries, width)
        return _matmul(stacked, per_kv_head).view(heads, queries, per_kv_head.shape[2])

    def _write_partition(self, sequence: _Sequence, block: int, scores: Tensor, value: Tensor) -> None:
        if self.partitions is None or block >= self.partitions.max_logits.shape[2]:
            return
        peak = scores.amax(-1, keepdim=True)
        weights = (scores - _offset(peak)).exp()
        total = weights.sum(-1, keepdim=True)
        output = self._by_group(weights, value) / torch.where(total == 0, 1.0, total)
        for workspace, result in zip(self.partitions, (peak, total, output), strict=True):
            place = workspace[sequence.number, :, block]
            place.copy_(torch.where(sequence.end > block * PARTITION_KEYS, result.view(place.shape), place))

    def rows(self, sequence: _Sequence, query: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The output (tokens, heads, Dv) and the LSE (heads, tokens) of the queries at these positions."""
        query = query.transpose(0, 1).to(self.dtype).contiguous()
        diagonal = positions + (sequence.end - sequence.queries if self.call.bottom_right else sequence.start)
        weighted = query.new_zeros(*query.shape[:2], self.cache.value.shape[3])
        total = query.new_zeros(*query.shape[:2], 1)
        peak = total - torch.inf
        if self.extras.sinks is not None:
            peak = total + self.extras.sinks[:, None, None].to(self.dtype)
            total = torch.exp(peak - _offset(peak))
        for block, slots, in_use in self._key_blocks(sequence, diagonal):
            key, value = self._gather(sequence, slots, in_use)
            scores = self._changed(self._by_group(query, key.mT) * self.call.scale, sequence, slots, diagonal, in_use)
            self._write_partition(sequence, block, scores, value)
            old_peak, peak = peak, torch.maximum(peak, scores.amax(-1, keepdim=True))
            weights, decay = (scores - _offset(peak)).exp_(), torch.exp(old_peak - _offset(peak))
            total = total * decay + weights.sum(-1, keepdim=True)
            weighted = weighted * decay + self._by_group(weights, value)
        out = weighted / torch.where(total == 0, 1.0, total)
        return out.transpose(0, 1), (_offset(peak) + total.log()).squeeze(-1)


def _attend_batched(attention: _Attention, query: Tensor, out: Tensor, lse: Tensor | None) -> None:
    positions = torch.arange(query.shape[1], device=query.device)
    for index in range(len(query)):
        sequence = attention.sequence(index, len(positions))
        for first in range(0, len(positions), _QUERY_STEP):
            span = slice(first, first + _QUERY_STEP)
            out[index, span], row_lse = attention.rows(sequence, query[index, span], positions[span])
            if lse is not None:
                lse[index, :, span] = row_lse


def _attend_packed(attention: _Attention, query: Tensor, offsets: Tensor, out: Tensor, lse: Tensor | None) -> None:
    tokens = torch.arange(len(query), device=query.device)
    offsets = offsets.long().clamp(0, len(query))
    out.zero_()
    if lse is not None:
        lse.fill_(-torch.inf)
    for index in range(len(offsets) - 1):
        first_token, end_token = offsets[index], offsets[index + 1]
        sequence = attention.sequence(index, end_token - first_token)
        begin, end = (int(first_token), int(end_token)) if _can_read(offsets) else (0, len(query))
        for first in range(begin, end, _QUERY_STEP):
            span = slice(first, min(first + _QUERY_STEP, end))
            is_own = (tokens[span] >= first_token) & (tokens[span] < end_token)
            row_out, row_lse = attention.rows(sequence, query[span], (tokens[span] - first_token).clamp(min=0))
            out[span] = torch.where(is_own[:, None, None], row_out, out[span])
            if lse is not None:
                lse[:, span] = torch.where(is_own, row_lse, lse[:, span])


def locate_tokens(count: int, sequences: int, offsets: Tensor | None, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each of `count` tokens: its sequence, its place in it, and whether it has one. No offsets: equal shares."""
    tokens = torch.arange(count, device=like.device)
    if offsets is None:
        return tokens // (count // sequences), tokens % (count // sequences), tokens >= 0
    offsets = offsets.long().contiguous()
    owners = (torch.searchsorted(offsets, tokens, right=True) - 1).clamp(0, sequences - 1)
    return owners, tokens - offsets[owners].clamp(min=0), (tokens >= offsets[owners]) & (tokens < offsets[owners + 1])


def _encoded(tokens: Tensor, scale: Tensor | None, factor: float, dtype: torch.dtype) -> Tensor:
    if scale is not None or factor != 1:
        tokens = tokens.to(stats_dtype(tokens.dtype))
        tokens = tokens / _head_scales(scale, factor, tokens)
    if dtype in FP8_DTYPES:
        tokens = tokens.float().clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return _bits(tokens.to(dtype))


def scatter(key: Tensor, value: Tensor, cache: Cache, pages: Tensor, slots: Tensor, is_placed: Tensor) -> None:
    """Writes the tokens that have a place. The others repeat such a write, or, if there is none, change nothing."""
    is_placed = is_placed & (pages >= 0) & (pages < len(cache.key))
    sources = torch.where(is_placed, torch.arange(len(pages), device=pages.device), is_placed.int().argmax())
    index = pages[sources].clamp(0, len(cache.key) - 1), slots[sources]
    for tokens, tensor, scale, factor in (
        (key, cache.key, cache.k_scale, cache.k_factor),
        (value, cache.value, cache.v_scale, cache.v_factor),
    ):
        rows = _encoded(tokens[sources], scale, factor, tensor.dtype).reshape(len(sources), *tensor.shape[2:])
        _bits(tensor)[index] = torch.where(is_placed.any(), rows, _bits(tensor)[index])


class MathCache:
    def refusals(self, problem: Problem) -> list[str]:
        return []

    def attend(
        self,
        call: PagedCall,
        query: Tensor,
        cache: Cache,
        extras: PagedExtras,
        out: Tensor,
        lse: Tensor | None,
        partitions: Partitions | None = None,
    ) -> None:
        if query.is_meta or query.shape[-2] == 0:
            return
        attention = _Attention(call, query, cache, extras, partitions)
        with torch.no_grad(), torch._C._DisableAutocast():
            if extras.cu_seqlens_q is None:
                _attend_batched(attention, query, out, lse)
            else:
                _attend_packed(attention, query, extras.cu_seqlens_q, out, lse)

    def append(
        self, key: Tensor, value: Tensor, cache: Cache, cu_seqlens: Tensor | None, rotary: Rotary | None
    ) -> None:
        key, value = key.detach().flatten(0, -3), value.detach().flatten(0, -3)
        if key.is_meta or 0 in (len(key), len(cache.seq_lens), cache.capacity):
            return
        owners, places, is_placed = locate_tokens(len(key), len(cache.seq_lens), cu_seqlens, key)
        lengths = cache.seq_lens[owners].long().clamp(max=cache.capacity)
        is_placed = is_placed & (lengths >= 0) & (lengths + places < cache.capacity)
        positions, page_size = (lengths + places).clamp(0, cache.capacity - 1), cache.key.shape[1]
        pages = owners if cache.block_table is None else cache.block_table[owners, positions // page_size]
        if rotary is not None:
            key = rotate(key, positions, rotary)
        scatter(key, value, cache, pages, positions % page_size, is_placed)

    def write_slots(self, key: Tensor, value: Tensor, cache: Cache, slots: Tensor) -> None:
        if not key.is_meta and 0 not in (len(key), cache.capacity):
            page_size = cache.key.shape[1]
            scatter(key.detach(), value.detach(), cache, slots // page_size, slots % page_size, slots >= 0)

    def rotate(self, tensors: Sequence[Tensor], positions: Tensor, offsets: Tensor | None, rotary: Rotary) -> None:
        for tensor in tensors:
            tensor.copy_(rotate(tensor, positions if offsets is None else positions + offsets, rotary))
