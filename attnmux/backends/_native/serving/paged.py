"""The kernels that attend over a KV cache: decode, in `cuda` and `ck`, and prefill, in those and in `hopper`.

Each has a second op for plain calls, with few arguments, because every argument costs host time.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnmux.backends import _selftest
from attnmux.backends._index_errors import mailbox
from attnmux.backends._interface import Call, Kernels, new_paged_lse
from attnmux.backends._native import slim
from attnmux.backends._native.workspace import WorkspaceOp
from attnmux.problem import BAND, HALF_DTYPES, SCORE_CHANGES, WIDEST_DECODING_HEAD, Extras, Feature, Problem, Vllm

CACHES = frozenset({Feature.PAGED, Feature.FP8_CACHE})
_PLAIN = CACHES | BAND
_GENERAL = _PLAIN | SCORE_CHANGES | {Feature.SCALED_CACHE, Feature.LEFT_PADDING, Feature.FIXED_SPLITS}
_WIDEST_HEAD, _WIDEST_VALUE = 576, 512  # of the prefill kernels


def readable(tensor: Tensor | None) -> Tensor | None:
    return tensor.float() if tensor is not None and tensor.dtype == torch.float64 else tensor


def refuse_dtype_and_size(problem: Problem, dtypes: Sequence[torch.dtype]) -> list[str]:
    reasons = []
    if problem.dtype not in dtypes:
        reasons.append(f"needs {' or '.join(map(str, dtypes))}, got {problem.dtype}".replace("torch.", ""))
    if problem.huge:
        reasons.append("needs pages, the slots of a sequence, and tokens times heads, below 2^29")
    return reasons


class ServingKernels(slim.BuiltKernels):
    """Kernels for serving, behind one op of the library with this name and this entry in build_info.json."""

    op_name: str

    def __init__(self, name: str, built: dict[str, Any]) -> None:
        self._name, self._built = name, built
        self._ops = getattr(torch.ops, f"_attnmux_{name}")  # empty until the library is loaded

    @property
    def built(self) -> dict[str, Any]:
        return self._built

    @functools.cached_property
    def _op(self) -> WorkspaceOp:
        return WorkspaceOp(getattr(self._ops, self.op_name))

    def takes(self, problem: Problem) -> bool:
        """Whether they can serve a call with no cache, in place of their backend's general kernels."""
        is_built = Feature.PAGED.slim_flag not in self.built.get("disabled", ())
        return is_built and not (self.why_not(problem) or _selftest.is_withdrawn(self._name, self, problem.device))


class DecodeKernels(ServingKernels):
    is_specialised = True

    def limits(self, problem: Problem) -> list[str]:
        reasons = refuse_dtype_and_size(problem, HALF_DTYPES)
        if (head_dim := max(problem.head_dim, problem.value_dim)) > WIDEST_DECODING_HEAD:
            reasons.append(f"needs head dims up to {WIDEST_DECODING_HEAD}, got {head_dim}")
        return reasons + slim.limits(problem, self.built)


class PrefillKernels(ServingKernels):
    def limits(self, problem: Problem) -> list[str]:
        reasons, head_dim, value_dim = refuse_dtype_and_size(problem, HALF_DTYPES), problem.head_dim, problem.value_dim
        setting = self.built.get("disabled", {}).get("mla")
        if head_dim > _WIDEST_HEAD or value_dim > _WIDEST_VALUE:
            reasons.append(
                f"needs a head dim up to {_WIDEST_HEAD} and a value dim up to {_WIDEST_VALUE}, "
                f"got {head_dim} and {value_dim}"
            )
        elif setting and max(head_dim, value_dim) > WIDEST_DECODING_HEAD:
            reasons.append(f"was built without head dims above {WIDEST_DECODING_HEAD} on a cache ({setting})")
        return reasons + slim.limits(problem, self.built, "paged_head_dims")


class _PlainOp(ServingKernels):
    claims = _PLAIN

    def forward(
        self, call: Call, query: Tensor, key: Tensor, value: Tensor, extras: Extras, out: Tensor | None, stats: bool
    ) -> tuple[Tensor, Tensor | None]:
        if out is None:
            out = call.new_output(query)
        lse = new_paged_lse(query) if stats else None
        self._op.run(
            query, key, value, extras.block_table, extras.seq_lens, extras.cu_seqlens_q,
            call.scale, call.band, out, lse, mailbox(query.device),
        )  # fmt: skip
        return out, lse


class _PlainDecode(_PlainOp, DecodeKernels):
    op_name = "paged_plain"


class _PlainPrefill(_PlainOp, PrefillKernels):
    op_name = "prefill_plain"


def _leading_arguments(call: Call, query: Tensor, key: Tensor, value: Tensor, extras: Extras) -> tuple[object, ...]:
    """Those that `paged` and `prefill` share: ATTNMUX_PAGED_ARGUMENTS in cuda/binding/serving/cache.h."""
    return (
        query, key, value, extras.block_table, extras.seq_lens,
        readable(extras.k_scale), readable(extras.v_scale), call.k_factor, call.v_factor,
        extras.cu_seqlens_q, readable(extras.alibi_slopes), readable(extras.sinks), extras.seq_starts,
        call.scale, call.band, call.softcap or 0.0,
    )  # fmt: skip


class _Decode(DecodeKernels):
    op_name = "paged"
    claims = _GENERAL | {Feature.VLLM}

    def forward(
        self, call: Call, query: Tensor, key: Tensor, value: Tensor, extras: Extras, out: Tensor | None, stats: bool
    ) -> tuple[Tensor, Tensor | None]:
        if out is None:
            out = call.new_output(query)
        lse = new_paged_lse(query) if stats else None
        sparse, partitions = extras.vllm or Vllm()
        leading = _leading_arguments(call, query, key, value, extras)
        self._op.run(*leading, sparse or (), out, lse, partitions or (), mailbox(query.device))
        return out, lse


class _Prefill(PrefillKernels):
    op_name = "prefill"
    claims = _GENERAL | {Feature.TREE}

    def forward(
        self, call: Call, query: Tensor, key: Tensor, value: Tensor, extras: Extras, out: Tensor | None, stats: bool
    ) -> tuple[Tensor, Tensor | None]:
        if out is None:
            out = call.new_output(query)
        lse = new_paged_lse(query) if stats else None
        leading = _leading_arguments(call, query, key, value, extras)
        self._op.run(*leading, call.num_splits, extras.tree_mask, out, lse, mailbox(query.device))
        return out, lse


class PagedKernel:
    """One kernel of a library, with its two ops."""

    def __init__(self, plain: Kernels, general: Kernels) -> None:
        self._plain, self._general = plain, general

    def kernels(self, problem: Problem) -> Kernels:
        return self._plain if problem.features <= self._plain.supports else self._general


def decode_kernel(name: str, built: dict[str, Any]) -> PagedKernel:
    return PagedKernel(_PlainDecode(name, built), _Decode(name, built))


def prefill_kernel(name: str, built: dict[str, Any]) -> PagedKernel:
    return PagedKernel(_PlainPrefill(name, built), _Prefill(name, built))
