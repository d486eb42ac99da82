"""The kernels for serving, which the `cuda` and `ck` libraries hold: decode, append, rotate and merge."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from attnmux.backends import _slim
from attnmux.backends._cache import Cache, PagedCall, PagedExtras, Partitions, Rotary
from attnmux.backends._index_errors import mailbox
from attnmux.backends._interface import Backend, Call, Gradients, Saved, new_stats
from attnmux.backends._native import NativeBackend
from attnmux.backends._workspace import WorkspaceOp
from attnmux.problem import Extras, Problem

PORTABLE = ("cuda", "ck")
_DECODE_DTYPES = (torch.bfloat16, torch.float16)
ELEMENTWISE_DTYPES = (*_DECODE_DTYPES, torch.float32)
MOST_MERGED_PARTS = 16
_WIDEST_HEAD = 256


def _readable(tensor: Tensor | None) -> Tensor | None:
    return tensor.float() if tensor is not None and tensor.dtype == torch.float64 else tensor


def _readable_cache(cache: Cache) -> Cache:
    if cache.k_scale is None and cache.v_scale is None:
        return cache
    return cache._replace(k_scale=_readable(cache.k_scale), v_scale=_readable(cache.v_scale))


class NativeCache:
    """Also a `Kernels`, for the dense calls that are `Problem.decoding`."""

    def __init__(self, backend: NativeBackend) -> None:
        self._backend = backend
        self.ops = getattr(torch.ops, f"_attnmux_{backend.name}")

    @functools.cached_property
    def _paged(self) -> WorkspaceOp:
        return WorkspaceOp(self.ops.paged)

    @functools.cached_property
    def _decode(self) -> WorkspaceOp:
        return WorkspaceOp(self.ops.decode)

    @property
    def is_built(self) -> bool:
        return "paged" not in self._backend.built.get("disabled", ())

    def refusals(self, problem: Problem) -> list[str]:
        reasons = self._backend.unavailable(problem.device)
        dtypes = ELEMENTWISE_DTYPES if problem.writes_cache else _DECODE_DTYPES
        if problem.dtype not in dtypes:
            reasons.append(f"needs {' or '.join(map(str, dtypes))}, got {problem.dtype}".replace("torch.", ""))
        if not problem.writes_cache and (head_dim := max(problem.head_dim, problem.value_dim)) > _WIDEST_HEAD:
            reasons.append(f"needs head dims up to {_WIDEST_HEAD}, got {head_dim}")
        if problem.huge:
            reasons.append("needs pages, the slots of a sequence, and tokens times heads, below 2^29")
        return reasons + _slim.refusals(problem, self._backend.built)

    def attend(
        self,
        call: PagedCall,
        query: Tensor,
        cache: Cache,
        extras: PagedExtras,
        out: Tensor,
        lse: Tensor | None,
        partitions: Partitions | None = None,
        gathered: Tensor | None = None,
    ) -> None:
        """Leaves out the sequences that `gather` has copied whole, according to its last result, `gathered`."""
        offsets, slopes, sinks, starts = extras
        self._paged.run(
            query, *_readable_cache(cache), offsets, _readable(slopes), _readable(sinks), starts,
            call.scale, call.left, call.right, call.bottom_right, call.softcap or 0.0, call.num_splits,
            call.sparse or (), out, lse, partitions or (), gathered, mailbox(query.device),
        )  # fmt: skip

    def gather(
        self, call: PagedCall, query: Tensor, cache: Cache, extras: PagedExtras, least_queries: int, room: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The keys and values that the sequences with so many queries see, packed, and a record of them.

        The record begins with every sequence's offset, and the offset of their end.
        Any other sequence, and one that would not fit the `room` in tokens, is given no keys.
        """
        key, value = (query.new_empty((room, *each.shape[2:])) for each in cache[:2])
        gathered = query.new_empty(2 * len(cache.seq_lens) + 1, dtype=torch.int32)
        self.ops.gather.default._op(
            query, *cache[:4], extras.cu_seqlens_q, extras.seq_starts, call.left, call.bottom_right, least_queries,
            key, value, gathered,
        )  # fmt: skip
        return key, value, gathered

    def append(
        self, key: Tensor, value: Tensor, cache: Cache, cu_seqlens: Tensor | None, rotary: Rotary | None
    ) -> None:
        cos, sin, interleaved = rotary if rotary is not None and rotary.cos.numel() else (None, None, False)
        self.ops.append.default._op(
            key, value, *_readable_cache(cache), cu_seqlens, _readable(cos), _readable(sin), interleaved, False,
            mailbox(key.device),
        )  # fmt: skip

    def write_slots(self, key: Tensor, value: Tensor, cache: Cache, slots: Tensor) -> None:
        cache = _readable_cache(cache)._replace(seq_lens=slots)
        tokens = key.unsqueeze(1), value.unsqueeze(1)
        self.ops.append.default._op(*tokens, *cache, None, None, None, False, True, mailbox(key.device))

    def rotate(self, tensors: Sequence[Tensor], positions: Tensor, offsets: Tensor | None, rotary: Rotary) -> None:
        cos, sin, interleaved = rotary
        tables = _readable(cos), _readable(sin)
        self.ops.rotate.default._op(tensors, positions, offsets, *tables, interleaved, mailbox(positions.device))

    def forward(
        self, call: Call, query: Tensor, key: Tensor, value: Tensor, extras: Extras, out: Tensor | None, stats: bool
    ) -> tuple[Tensor, Tensor | None]:
        if out is None:
            out = call.new_output(query)
        row_stats = new_stats(query) if stats else None
        self._decode.run(
            query, key, value, out, row_stats, _readable(extras.alibi_slopes), _readable(extras.sinks),
            call.scale, call.left, call.right, call.bottom_right, call.softcap or 0.0,
        )  # fmt: skip
        return out, row_stats

    def backward(
        self, call: Call, saved: Saved, grad_out: Tensor, grad_lse: Tensor | None, mask_grad: bool, sinks_grad: bool
    ) -> Gradients:
        raise AssertionError("a call that needs gradients is never planned for the decode kernel")


def native_kernels(backend: Backend) -> NativeCache | None:
    return NativeCache(backend) if isinstance(backend, NativeBackend) and backend.name in PORTABLE else None
