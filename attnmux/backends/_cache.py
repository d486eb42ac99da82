"""What the kernels that read and write a KV cache are given, and what they must provide."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from attnmux.problem import Problem

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
PARTITION_KEYS = 512  # in one part of `Partitions`


class Cache(NamedTuple):
    """A cache and its sequences. An entry stands for itself times its scale tensor and its factor."""

    key: Tensor  # (pages, page size, KV heads, D), or with D cut in two: (..., D / x, x)
    value: Tensor  # (pages, page size, KV heads, Dv)
    block_table: Tensor | None  # (sequences, columns); without one, sequence i has the one page i
    seq_lens: Tensor
    k_scale: Tensor | None = None  # one element, or one for each KV head
    v_scale: Tensor | None = None
    k_factor: float = 1.0
    v_factor: float = 1.0

    @property
    def capacity(self) -> int:
        """The most keys that a sequence can have."""
        if self.key.shape[0] == 0:
            return 0
        return self.key.shape[1] * (1 if self.block_table is None else self.block_table.shape[1])


class PagedExtras(NamedTuple):
    cu_seqlens_q: Tensor | None = None
    alibi_slopes: Tensor | None = None  # broadcasts to (sequences, heads)
    sinks: Tensor | None = None
    seq_starts: Tensor | None = None  # the slots of left padding, which `seq_lens` counts too


class BlockSparse(NamedTuple):
    """Keeps a sequence's last `local_blocks` blocks of keys, and those whose index plus an offset divides by `stride`.

    The offset is `first_offset + head * head_step + kv_head * kv_head_step`.
    """

    block_size: int
    local_blocks: int
    stride: int
    first_offset: int
    head_step: int
    kv_head_step: int


class Partitions(NamedTuple):
    """The attention of one query over each run of PARTITION_KEYS keys. Runs past a length are not written."""

    max_logits: Tensor  # (sequences, heads, runs)
    exp_sums: Tensor  # of the logits minus their maximum
    outputs: Tensor  # (sequences, heads, runs, Dv), normalised


class PagedCall(NamedTuple):
    """The numbers of one validated call."""

    scale: float
    left: int  # the inclusive band around the diagonal, or OPEN
    right: int
    bottom_right: bool
    softcap: float | None
    num_splits: int  # 0 leaves the choice to the kernel
    sparse: BlockSparse | None = None


class Rotary(NamedTuple):
    cos: Tensor  # (positions, pairs)
    sin: Tensor
    interleaved: bool


class CacheKernels(Protocol):
    """Tokens are (sequences, tokens, heads, width), or with offsets (tokens, heads, width). Any strides."""

    def refusals(self, problem: Problem) -> list[str]:
        """Every reason why a problem that has a `cache_dtype` cannot be served."""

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
        """Fills `out`, and `lse`: contiguous (sequences, heads, tokens) or (heads, tokens)."""

    def append(
        self, key: Tensor, value: Tensor, cache: Cache, cu_seqlens: Tensor | None, rotary: Rotary | None
    ) -> None:
        """Writes each sequence's tokens from its length on. A token with no place in its own pages is left out."""

    def write_slots(self, key: Tensor, value: Tensor, cache: Cache, slots: Tensor) -> None:
        """Writes each of (tokens, heads, width) at its slot, counted through the whole cache, if that exists."""

    def rotate(self, tensors: Sequence[Tensor], positions: Tensor, offsets: Tensor | None, rotary: Rotary) -> None:
        """Rotates one or two (tokens, heads, width) in place, by each token's position plus its offset."""
