"""The kernels for a KV cache, on dense and packed tensors. They split the keys and pack a group's heads in one tile."""

from typing import Any

from torch import Tensor

from attnmux.backends._index_errors import mailbox
from attnmux.backends._interface import Call, new_stats
from attnmux.backends._native.serving.paged import DecodeKernels, PrefillKernels, ServingKernels, readable
from attnmux.problem import BAND, SCORE_CHANGES, WIDEST_DECODING_HEAD, Extras, Feature, Problem


def _packing(extras: Extras) -> tuple[Tensor | None, ...]:
    offsets = extras.cu_seqlens_q
    return offsets, extras.cu_seqlens_k, None if offsets is None else mailbox(offsets.device)


class _OnTensors(ServingKernels):
    claims = BAND | SCORE_CHANGES

    def _last_arguments(self, extras: Extras) -> tuple[Tensor | None, ...]:
        """Those after ATTNMUX_DENSE_ARGUMENTS in cuda/binding/serving/dense.h."""
        return _packing(extras)

    def forward(
        self, call: Call, query: Tensor, key: Tensor, value: Tensor, extras: Extras, out: Tensor | None, stats: bool
    ) -> tuple[Tensor, Tensor | None]:
        if out is None:
            out = call.new_output(query)
        row_stats = new_stats(query) if stats else None
        self._op.run(
            query, key, value, out, row_stats, readable(extras.alibi_slopes), readable(extras.sinks),
            call.scale, call.band, call.softcap or 0.0, *self._last_arguments(extras),
        )  # fmt: skip
        return out, row_stats

    forward_packed = forward  # the ops read either shape


class DenseDecode(_OnTensors, DecodeKernels):
    op_name = "decode"

    def _last_arguments(self, extras: Extras) -> tuple[Tensor | None, ...]:
        return (extras.attn_mask,)


class MaskedDecode(DenseDecode):
    claims = _OnTensors.claims | {Feature.BOOL_MASK, Feature.FLOAT_MASK}
    own_test = "decoding with a mask"


class PackedDecode(_OnTensors, DecodeKernels):
    op_name = "decode_packed"
    claims = _OnTensors.claims | {Feature.PACKED}
    own_test = "decoding packed sequences"


class SplitForward(_OnTensors, PrefillKernels):
    op_name = "prefill_tensors"
    claims = _OnTensors.claims | {Feature.PACKED}
    own_test = "splitting the keys of few queries"

    def _last_arguments(self, extras: Extras) -> tuple[Tensor | None, ...]:
        return *_packing(extras), extras.attn_mask


class MaskedSplitForward(SplitForward):
    claims = MaskedDecode.claims
    own_test = "splitting the keys under a mask"

    def limits(self, problem: Problem) -> list[str]:
        is_wide = max(problem.head_dim, problem.value_dim) > WIDEST_DECODING_HEAD
        return super().limits(problem) + ([] if is_wide else [f"needs a head dim above {WIDEST_DECODING_HEAD}"])


def split_forwards(name: str, built: dict[str, Any]) -> list[ServingKernels]:
    return [SplitForward(name, built), MaskedSplitForward(name, built)]
