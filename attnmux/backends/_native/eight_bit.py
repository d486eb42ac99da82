"""Hopper's 8-bit forward: on 16-bit tensors that it quantises itself, and on fp8 operands."""

import functools
from typing import Any

import torch
from torch import Tensor

from attnmux.backends._index_errors import mailbox
from attnmux.backends._interface import Call, new_stats
from attnmux.backends._native import slim
from attnmux.backends._native.workspace import WorkspaceOp
from attnmux.problem import BAND, FP8_OPERAND, HALF_DTYPES, Extras, Feature, Problem

_WIDEST_HEAD = 256
# Quantising pays only on heads that nearly fill a kernel. Up to 64, the exponentials outlast even 16-bit products.
_FASTER_HEADS = range(97, 129), range(193, 257)


class EightBit(slim.BuiltKernels):
    claims = BAND | {Feature.PACKED, Feature.SOFTCAP, Feature.SINKS}

    def __init__(self, built: dict[str, Any]) -> None:
        self._built = built

    @property
    def built(self) -> dict[str, Any]:
        return self._built

    @functools.cached_property
    def _op(self) -> WorkspaceOp:
        return WorkspaceOp(torch.ops._attnmux_hopper.eight_bit)

    def limits(self, problem: Problem) -> list[str]:
        widest, setting = max(problem.head_dim, problem.value_dim), self.built.get("disabled", {}).get("8bit")
        is_odd = problem.head_dim % 2 or problem.value_dim % 2
        fills_a_kernel = any(problem.head_dim in dims and problem.value_dim in dims for dims in _FASTER_HEADS)
        reasons = {
            f"was left out of the build ({setting})": setting,
            "needs bfloat16 or float16": problem.dtype not in HALF_DTYPES,
            f"needs head dims up to {_WIDEST_HEAD}": widest > _WIDEST_HEAD,
            "needs even head dims": problem.fp8_operands and is_odd,
            "is no faster at these head dims": not (fills_a_kernel or problem.fp8_operands or widest > _WIDEST_HEAD),
            "is no faster on so few queries, or on so few keys for each": problem.splitting or not problem.long,
        }
        return [reason for reason, holds in reasons.items() if holds]

    def forward(
        self, call: Call, query: Tensor, key: Tensor, value: Tensor, extras: Extras, out: Tensor | None, stats: bool
    ) -> tuple[Tensor, Tensor | None]:
        """fp8 operands come with `out`, and with their scales in the places of a cache's, as (sequences, KV heads)."""
        if out is None:
            out = call.new_output(query)
        row_stats = new_stats(query) if stats else None
        if is_fp8 := query.dtype == FP8_OPERAND:
            query, key, value = (_in_pairs(each, out.dtype) for each in (query, key, value))
        offsets, sinks = extras.cu_seqlens_q, extras.sinks
        self._op.run(
            query, key, value, out, row_stats, call.scale, call.band,
            None if sinks is None else sinks.float().contiguous(), call.softcap or 0.0,
            offsets, extras.cu_seqlens_k, None if offsets is None else mailbox(offsets.device),
            is_fp8, extras.k_scale, call.k_factor, extras.v_scale, call.v_factor,
        )  # fmt: skip
        return out, row_stats

    forward_packed = forward  # the op reads either shape


def _in_pairs(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    *strides, last = tensor.stride()
    is_paired = last == 1 and not any(each % 2 for each in (*strides, tensor.storage_offset()))
    return (tensor if is_paired else tensor.new_empty(tensor.shape).copy_(tensor)).view(dtype)
