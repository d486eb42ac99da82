"""Gives the long queries of a paged call to the prefill kernels, and the rest to the decode kernel.

The keys and values of the sequences with long queries are copied into a workspace, and the packed call runs on that.
Which sequences those are is decided on the device, so a captured graph follows the offsets.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from attnmux.backends._cache import Cache, CacheKernels, PagedCall, PagedExtras
from attnmux.backends._native_cache import NativeCache
from attnmux.dispatch import select
from attnmux.dispatch.plan import Plan, make_plan
from attnmux.problem import OPEN, Extras, Options

# With this many queries for each KV head, the copy takes less time than the prefill kernels save.
_LEAST_ROWS, _LEAST_QUERIES = 512, 64
_WORKSPACE_BYTES = 2**29


class Prefill(NamedTuple):
    kernels: NativeCache
    packed: Plan
    least_queries: int
    room: int  # the workspace's tokens

    def attend(
        self, call: PagedCall, query: Tensor, cache: Cache, extras: PagedExtras, out: Tensor, lse: Tensor | None
    ) -> None:
        if not _can_pack(out):
            return self.kernels.attend(call, query, cache, extras, out, lse)
        key, value, key_offsets = self.kernels.gather(call, query, cache, extras, self.least_queries, self.room)
        tensors = query.flatten(0, -3), key, value, _packed_extras(query, extras, key_offsets)
        _, stats = self.packed.kernels.forward(self.packed.call, *tensors, out.flatten(0, -3), lse is not None)
        if lse is not None and stats is not None:
            by_head = lse.movedim(-2, 0)
            by_head.copy_(stats.sum(-1).view(by_head.shape))
        self.kernels.attend(call, query, cache, extras, out, lse, gathered=key_offsets)


def _can_pack(tokens: Tensor) -> bool:
    return tokens.dim() == 3 or len(tokens) == 1 or tokens.stride(0) == tokens.shape[1] * tokens.stride(1)


def _packed_extras(query: Tensor, extras: PagedExtras, key_offsets: Tensor) -> Extras:
    offsets = extras.cu_seqlens_q
    if offsets is None:
        batch, count = query.shape[:2]
        offsets = torch.arange(0, batch * count + 1, count, dtype=torch.int32, device=query.device)
    return Extras(None, extras.alibi_slopes, extras.sinks, None, offsets, key_offsets)


def plan_prefill(
    kernels: CacheKernels,
    call: PagedCall,
    query: Tensor,
    cache: Cache,
    extras: PagedExtras,
    max_seqlen_q: int | None,
    allowed: str | None,
) -> Prefill | None:
    """None if the decode kernel is to serve every sequence."""
    # The workspace would round a scaled entry, and fixed splits promise a result that no other sequence changes.
    is_scaled = cache.k_scale is not None or cache.v_scale is not None or (cache.k_factor, cache.v_factor) != (1, 1)
    if not isinstance(kernels, NativeCache) or cache.key.dtype != query.dtype or is_scaled or call.num_splits:
        return None
    sequences, tokens, (kv_heads, head_dim) = len(cache.seq_lens), query.shape[:-2].numel(), cache.key.shape[2:]
    least = max(_LEAST_ROWS * kv_heads // query.shape[-2], _LEAST_QUERIES)
    if extras.cu_seqlens_q is None:
        longest = query.shape[1]
    else:  # without the hint, suppose that the others are speculative steps
        longest = tokens - 8 * (sequences - 1) if max_seqlen_q is None else min(max_seqlen_q, tokens)
    if longest < least:
        return None

    keys = cache.capacity if call.left == OPEN or not call.bottom_right else min(cache.capacity, tokens + call.left)
    token_bytes = kv_heads * (head_dim + cache.value.shape[3]) * query.element_size()
    room = min(min(sequences, tokens // least) * keys, max(_WORKSPACE_BYTES // token_bytes, tokens))
    key, value = (query.new_zeros(1, *each.shape[2:]).expand(room, -1, -1) for each in cache[:2])
    packed_extras = _packed_extras(query, extras, query.new_zeros(sequences + 1, dtype=torch.int32))
    options = Options(
        0.0, call.scale, True, call.left, call.right, call.bottom_right, call.softcap, True, False, allowed
    )
    try:
        packed = make_plan(query.flatten(0, -3), key, value, packed_extras, options, False, False)
    except select.NoBackendError:
        return None
    return None if packed.backend == "math" else Prefill(kernels, packed, least, room)
