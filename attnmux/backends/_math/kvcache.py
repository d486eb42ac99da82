"""The `math` backend's attention over a KV cache, and its writes to one.

Lengths and offsets stay tensors throughout, so a GPU is never waited for and a captured graph follows their changes.
Where they can be read, they only shorten the loops.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnmux._private import no_autocast
from attnmux.backends._index_errors import Fault, Kind, report
from attnmux.backends._interface import Call, Kernels, new_paged_lse
from attnmux.backends._kvcache import (
    Cache,
    CacheWriters,
    Rotary,
    advanced,
    append_faults,
    cache_of,
    position_fault,
    read_faults,
    slot_fault,
)
from attnmux.backends._math.packed import Packing
from attnmux.backends._math.tiles import WeightedSum, _reduces_fp32_matmul
from attnmux.problem import (
    BAND,
    FP8_DTYPES,
    OPEN,
    PARTITION_KEYS,
    SCORE_CHANGES,
    BlockSparse,
    Extras,
    Feature,
    Vllm,
    stats_dtype,
)

_QUERY_STEP = 256
_GPU_KEY_STEP = 4096


def _can_read(tensor: Tensor) -> bool:
    return tensor.is_cpu


def _report(fault: Fault) -> None:
    if not _can_read(fault.is_bad) or fault.is_bad.any():
        report(fault)


def _bits(cache: Tensor) -> Tensor:
    """Few ops take fp8, so it is moved as bytes."""
    return cache.view(torch.uint8) if cache.dtype in FP8_DTYPES else cache


def _head_scales(scale: Tensor | None, factor: float, like: Tensor) -> Tensor | float:
    return factor if scale is None else scale.to(like.dtype).reshape(-1, 1) * factor


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    return (a.double() @ b.double()).to(a.dtype) if _reduces_fp32_matmul(a.device) else a @ b


def _offset(peak: Tensor) -> Tensor:
    return torch.where(peak == -torch.inf, 0.0, peak)


def _rotated(tokens: Tensor, positions: Fault, rotary: Rotary) -> Tensor:
    """Rotary embedding of (tokens, heads, width), in fp32 or better. A bad position turns a token to NaN."""
    tokens = tokens.to(stats_dtype(tokens.dtype), copy=True)
    rows, pairs = positions.values * ~positions.is_bad, rotary.cos.shape[1]
    cos, sin = (table[rows, None].to(tokens.dtype) for table in (rotary.cos, rotary.sin))
    cos = cos.masked_fill(positions.is_bad[:, None, None], torch.nan)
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
    queries: Tensor


def _kept_by_tree(tree: Tensor, sequence: _Sequence, slots: Tensor) -> Tensor:
    """Which of the slots each row of a tree mask leaves visible."""
    columns, last = slots - (sequence.end - sequence.queries), tree.shape[1] - 1
    return (columns < 0) | ((columns <= last) & tree[:, columns.clamp(0, last)])


class _Attention:
    """One call, a sequence at a time, so that no result depends on the rest of the batch."""

    def __init__(self, call: Call, query: Tensor, cache: Cache, extras: Extras, counts: Tensor) -> None:
        """`counts` has each sequence's number of queries. Reports the call's faults."""
        self.call, self.cache, self.extras, self.counts = call, cache, extras, counts
        self.sparse, self.partitions = extras.vllm or Vllm()
        self.device, self.out_dtype, self.dtype = query.device, query.dtype, stats_dtype(query.dtype)
        self.heads, self.kv_heads = query.shape[-2], cache.value.shape[2]
        self.is_bad = torch.zeros_like(counts, dtype=torch.bool)
        for fault in read_faults(call.left if call.bottom_right else OPEN, cache, extras.seq_starts, counts):
            _report(fault)
            self.is_bad |= fault.is_bad if fault.is_bad.dim() == 1 else fault.is_bad.any(1)
        reads = (counts > 0) & ~self.is_bad  # the others are left with no keys
        self.ends = cache.seq_lens.long() * reads
        self.starts = torch.zeros_like(self.ends) if extras.seq_starts is None else extras.seq_starts.long() * reads

    def sequence(self, index: int) -> _Sequence:
        return _Sequence(index, self.starts[index], self.ends[index], self.counts[index])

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
        """The keys, then the values, as (KV heads, slots, width), unscaled, with zeros in place of unused memory."""
        cache = self.cache
        page_size = cache.key.shape[1]
        if cache.block_table is None:
            pages = torch.full_like(slots, sequence.number)
        else:
            pages = cache.block_table[sequence.number, slots // page_size] * in_use
        for tensor in (cache.key, cache.value):
            rows = _bits(tensor)[pages, slots % page_size].view(tensor.dtype).flatten(2).to(self.dtype)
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
        if self.sparse is not None:
            seen = seen & self._kept_blocks(self.sparse, sequence, slots)
        return torch.where(seen, scores, -torch.inf)

    def _by_group(self, per_head: Tensor, per_kv_head: Tensor) -> Tensor:
        heads, queries, width = per_head.shape
        stacked = per_head.reshape(self.kv_heads, heads // self.kv_heads * queries, width)
        return _matmul(stacked, per_kv_head).view(heads, queries, per_kv_head.shape[2])

    def _scaled(self, per_head: Tensor, scale: Tensor | None, factor: float) -> Tensor:
        if scale is not None:
            by_group = per_head.unflatten(0, (self.kv_heads, -1))
            per_head = (by_group * scale.to(self.dtype).reshape(-1, 1, 1, 1)).flatten(0, 1)
        return per_head if factor == 1 else per_head * factor

    def _new_sum(self, per_head: Tensor) -> WeightedSum:
        zeros = per_head.new_zeros(*per_head.shape[:2], self.cache.value.shape[3])
        return WeightedSum(zeros, self._by_group, self.out_dtype, _can_read(zeros))

    def _output(self, weighted: WeightedSum, total: Tensor) -> Tensor:
        """The average is scaled, and not each value, since a hidden one that overflowed would spoil it."""
        average = weighted.average(torch.where(total == 0, 1.0, total))
        return self._scaled(average, self.cache.v_scale, self.cache.v_factor)

    def _write_partition(self, sequence: _Sequence, block: int, scores: Tensor, value: Tensor) -> None:
        if self.partitions is None or block >= self.partitions.max_logits.shape[2]:
            return
        peak = scores.amax(-1, keepdim=True)
        weights = (scores - _offset(peak)).exp()
        total = weights.sum(-1, keepdim=True)
        weighted = self._new_sum(weights)
        weighted.add(weights, value)
        for workspace, result in zip(self.partitions, (peak, total, self._output(weighted, total)), strict=True):
            place = workspace[sequence.number, :, block]
            place.copy_(torch.where(sequence.end > block * PARTITION_KEYS, result.view(place.shape), place))

    def rows(self, sequence: _Sequence, query: Tensor, where: Any, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The output (tokens, heads, Dv) and the LSE (heads, tokens) of `query[where]`, at these positions."""
        tree = None if self.extras.tree_mask is None else self.extras.tree_mask[where]
        query = query[where].transpose(0, 1).to(self.dtype).contiguous()
        diagonal = positions + (sequence.end - sequence.queries if self.call.bottom_right else sequence.start)
        weighted = self._new_sum(query)
        total = query.new_zeros(*query.shape[:2], 1)
        peak = total - torch.inf
        if self.extras.sinks is not None:
            peak = total + self.extras.sinks[:, None, None].to(self.dtype)
            total = torch.exp(peak - _offset(peak))
        for block, slots, in_use in self._key_blocks(sequence, diagonal):
            key, value = self._gather(sequence, slots, in_use)
            scores = self._by_group(query, self._scaled(key, self.cache.k_scale, self.cache.k_factor).mT)
            seen = in_use if tree is None else in_use & _kept_by_tree(tree, sequence, slots)
            scores = self._changed(scores * self.call.scale, sequence, slots, diagonal, seen)
            self._write_partition(sequence, block, scores, value)
            old_peak, peak = peak, torch.maximum(peak, scores.amax(-1, keepdim=True))
            weights, decay = (scores - _offset(peak)).exp_(), torch.exp(old_peak - _offset(peak))
            total = total * decay + weights.sum(-1, keepdim=True)
            weighted.add(weights, value, decay)
        return self._output(weighted, total).transpose(0, 1), (_offset(peak) + total.log()).squeeze(-1)


def _attend_batched(attention: _Attention, query: Tensor, out: Tensor, lse: Tensor | None) -> None:
    positions = torch.arange(query.shape[1], device=query.device)
    for index in range(len(query)):
        sequence = attention.sequence(index)
        for first in range(0, len(positions), _QUERY_STEP):
            span = slice(first, first + _QUERY_STEP)
            out[index, span], row_lse = attention.rows(sequence, query, (index, span), positions[span])
            if lse is not None:
                lse[index, :, span] = row_lse
    for result in (out, lse, *(attention.partitions or ())):
        if result is not None:
            result.movedim(0, -1).masked_fill_(attention.is_bad, torch.nan)


def _attend_packed(attention: _Attention, query: Tensor, packing: Packing, out: Tensor, lse: Tensor | None) -> None:
    tokens = torch.arange(len(query), device=query.device)
    is_good = packing.is_good & ~attention.is_bad
    lost = packing.locate(is_good).lost
    out.zero_().masked_fill_(lost[:, None, None], torch.nan)
    if lse is not None:
        lse.fill_(-torch.inf).masked_fill_(lost, torch.nan)
    end_tokens = packing.rising[:-1] + attention.counts * is_good
    for index in range(len(end_tokens)):
        sequence, first_token, end_token = attention.sequence(index), packing.rising[index], end_tokens[index]
        begin, end = (int(first_token), int(end_token)) if _can_read(first_token) else (0, len(query))
        for first in range(begin, end, _QUERY_STEP):
            span = slice(first, min(first + _QUERY_STEP, end))
            is_own = (tokens[span] >= first_token) & (tokens[span] < end_token)
            row_out, row_lse = attention.rows(sequence, query, span, (tokens[span] - first_token).clamp(min=0))
            out[span] = torch.where(is_own[:, None, None], row_out, out[span])
            if lse is not None:
                lse[:, span] = torch.where(is_own, row_lse, lse[:, span])


def _packing(kind: Kind, tokens: Tensor, offsets: Tensor | None) -> Packing:
    """A batch is packed in equal shares."""
    if offsets is not None:
        return Packing.of(kind, offsets, len(tokens))
    rising = torch.arange(len(tokens) + 1, device=tokens.device) * tokens.shape[1]
    return Packing(rising, torch.ones_like(rising, dtype=torch.bool), tokens.shape[:2].numel())


def _encoded(tokens: Tensor, scale: Tensor | None, factor: float, dtype: torch.dtype) -> Tensor:
    if scale is not None or factor != 1:
        tokens = tokens.to(stats_dtype(tokens.dtype))
        tokens = tokens / _head_scales(scale, factor, tokens)
    if dtype in FP8_DTYPES:
        tokens = tokens.float().clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return _bits(tokens.to(dtype))


def _scatter(key: Tensor, value: Tensor, cache: Cache, pages: Tensor, slots: Tensor, is_placed: Tensor) -> None:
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


_CACHES = frozenset({Feature.PAGED, Feature.FP8_CACHE})


class _Paged(Kernels):
    supports = (
        _CACHES
        | BAND
        | SCORE_CHANGES
        | {Feature.SCALED_CACHE, Feature.LEFT_PADDING, Feature.FIXED_SPLITS, Feature.TREE, Feature.VLLM}
    )

    def forward(
        self, call: Call, query: Tensor, key: Tensor, value: Tensor, extras: Extras, out: Tensor | None, stats: bool
    ) -> tuple[Tensor, Tensor | None]:
        if out is None:
            out = call.new_output(query)
        lse = new_paged_lse(query, stats_dtype(query.dtype)) if stats else None
        if query.is_meta or query.shape[-2] == 0:
            return out, lse
        cache = cache_of(key, value, extras, call.k_factor, call.v_factor)
        with torch.no_grad(), no_autocast():
            packing = _packing(Kind.QUERY_OFFSET, query, extras.cu_seqlens_q)
            attention = _Attention(call, query, cache, extras, packing.rising.diff() * packing.is_good)
            if extras.cu_seqlens_q is None:
                _attend_batched(attention, query, out, lse)
            else:
                _attend_packed(attention, query, packing, out, lse)
        return out, lse


class _Writers(CacheWriters):
    supports = _CACHES | {Feature.CACHE_WRITES}

    def append(
        self, key: Tensor, value: Tensor, cache: Cache, cu_seqlens: Tensor | None, rotary: Rotary | None,
        ends: Tensor | None,
    ) -> None:  # fmt: skip
        if key.is_meta:
            return
        if ends is not None:
            ends.copy_(advanced(cache.seq_lens, key, cu_seqlens))
        packing = _packing(Kind.APPEND_OFFSET, key, cu_seqlens)
        for fault in append_faults(cache, rotary, packing.rising.diff() * packing.is_good):
            _report(fault)
        if 0 in (packing.tokens, len(cache.seq_lens), cache.capacity):
            return
        key, value = key.detach().flatten(0, -3), value.detach().flatten(0, -3)
        tokens = packing.locate(packing.is_good)
        lengths = cache.seq_lens[tokens.sequence].long()
        is_placed = tokens.inside & (lengths >= 0) & (lengths < cache.capacity - tokens.position)
        positions, page_size = (lengths + tokens.position) * is_placed, cache.key.shape[1]
        table = cache.block_table
        pages = tokens.sequence if table is None else table[tokens.sequence, positions // page_size]
        if rotary is not None:
            key = _rotated(key, position_fault(positions, None, rotary), rotary)
        _scatter(key, value, cache, pages, positions % page_size, is_placed)

    def write_slots(self, key: Tensor, value: Tensor, cache: Cache, slots: Tensor) -> None:
        _report(slot_fault(cache, slots))
        if not key.is_meta and 0 not in (len(key), cache.capacity):
            page_size = cache.key.shape[1]
            _scatter(key.detach(), value.detach(), cache, slots // page_size, slots % page_size, slots >= 0)

    def rotate(self, tensors: Sequence[Tensor], positions: Tensor, offsets: Tensor | None, rotary: Rotary) -> None:
        _report(rows := position_fault(positions, offsets, rotary))
        for tensor in tensors:
            tensor.copy_(_rotated(tensor, rows, rotary))


PAGED, WRITERS = _Paged(), _Writers()
