"""Gives the long queries of a paged call to the prefill kernels, and the rest to the decode kernel.

The keys and values of the sequences with long queries are copied into a workspace, and the packed call runs on that.
Which sequences those are is decided on the device, so a captured graph follows the offsets.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from attnmux.backends import _registry
from attnmux.backends._cache import Cache, CacheKernels, PagedCall, PagedExtras
from attnmux.backends._native_cache import NativeCache
from attnmux.dispatch import select
from attnmux.dispatch.plan import Plan, length_limits, make_plan
from attnmux.dispatch.plan_cache import PlanCache
from attnmux.problem import OPEN, Extras, Options, check_tensors

# With this many queries for each KV head, the copy takes less time than the prefill kernels save.
_LEAST_ROWS, _LEAST_QUERIES = 512, 64
_WORKSPACE_BYTES = 2**29


class _Packed(NamedTuple):
    plan: Plan | None  # None if no kernel takes the packed call


_packed: PlanCache[_Packed] = PlanCache()


@dataclass(slots=True, eq=False)
class Prefill:
    """For one kind of paged call, so it also stands for the kind of that call's packed one."""

    kernels: NativeCache
    options: Options  # of the packed call
    sequences: int
    least_queries: int
    token_bytes: int  # of one token's keys and values

    def is_worthwhile(self, tokens: int, extras: PagedExtras, max_seqlen_q: int | None) -> bool:
        """Whether a sequence may have enough queries. `tokens` counts those of one, or with offsets those of all."""
        if extras.cu_seqlens_q is None:
            longest = tokens
        else:  # without the hint, suppose that the others are speculative steps
            longest = tokens - 8 * (self.sequences - 1) if max_seqlen_q is None else min(max_seqlen_q, tokens)
        return longest >= self.least_queries

    def attend(
        self, call: PagedCall, query: Tensor, cache: Cache, extras: PagedExtras, out: Tensor, lse: Tensor | None
    ) -> None:
        by_token = query.flatten(0, -3)
        tokens = by_token.shape[0]
        room = self._room(call, tokens, cache.capacity)
        packed = self._packed_plan(query, cache, extras, tokens, room) if _can_pack(out) else None
        if packed is None:
            return self.kernels.attend(call, query, cache, extras, out, lse)
        key, value, gathered = self.kernels.gather(call, query, cache, extras, self.least_queries, room)
        tensors = by_token, key, value, _packed_extras(query, extras, gathered[: self.sequences + 1])
        _, stats = packed.kernels.forward(packed.call, *tensors, out.flatten(0, -3), lse is not None)
        if lse is not None and stats is not None:
            by_head = lse.movedim(-2, 0)
            by_head.copy_(stats.sum(-1).view(by_head.shape))
        self.kernels.attend(call, query, cache, extras, out, lse, gathered=gathered)

    def _room(self, call: PagedCall, tokens: int, capacity: int) -> int:
        """The workspace's tokens."""
        keys = capacity if call.left == OPEN or not call.bottom_right else min(capacity, tokens + call.left)
        wanted = min(self.sequences, tokens // self.least_queries) * keys
        return min(wanted, max(_WORKSPACE_BYTES // self.token_bytes, tokens))

    def _packed_plan(self, query: Tensor, cache: Cache, extras: PagedExtras, tokens: int, room: int) -> Plan | None:
        if (found := _packed.find(self, tokens, room)) is not None:
            return found.plan
        key, value = (query.new_zeros(1, *each.shape[2:]).expand(room, -1, -1) for each in cache[:2])
        packed_extras = _packed_extras(query, extras, query.new_zeros(self.sequences + 1, dtype=torch.int32))
        tensors = query.flatten(0, -3), key, value, packed_extras
        with _registry.preferences_lock:
            try:
                plan = make_plan(*tensors, self.options, False, False)
                found = _Packed(None if plan.backend == "math" else plan)
            except select.NoBackendError:
                found = _Packed(None)
            limits = length_limits(check_tensors(*tensors, True), packed_extras, self.options)
            _packed.add(self, tokens, room, limits, found)
        return found.plan


def _can_pack(tokens: Tensor) -> bool:
    return tokens.dim() == 3 or len(tokens) == 1 or tokens.stride(0) == tokens.shape[1] * tokens.stride(1)


def _packed_extras(query: Tensor, extras: PagedExtras, key_offsets: Tensor) -> Extras:
    offsets = extras.cu_seqlens_q
    if offsets is None:
        batch, count = query.shape[:2]
        offsets = torch.arange(0, batch * count + 1, count, dtype=torch.int32, device=query.device)
    return Extras(None, extras.alibi_slopes, extras.sinks, None, offsets, key_offsets)


def plan_prefill(
    kernels: CacheKernels, call: PagedCall, query: Tensor, cache: Cache, allowed: str | None
) -> Prefill | None:
    """None if the decode kernel is to serve every sequence, however long."""
    # The workspace would round a scaled entry, and fixed splits promise a result that no other sequence changes.
    is_scaled = cache.k_scale is not None or cache.v_scale is not None or (cache.k_factor, cache.v_factor) != (1, 1)
    if not isinstance(kernels, NativeCache) or cache.key.dtype != query.dtype or is_scaled or call.num_splits:
        return None
    kv_heads, head_dim = cache.key.shape[2:]
    least = max(_LEAST_ROWS * kv_heads // query.shape[-2], _LEAST_QUERIES)
    token_bytes = kv_heads * (head_dim + cache.value.shape[3]) * query.element_size()
    options = Options(
        0.0, call.scale, True, call.left, call.right, call.bottom_right, call.softcap, True, False, allowed
    )
    return Prefill(kernels, options, len(cache.seq_lens), least, token_bytes)
