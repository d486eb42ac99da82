"""Masks, windows and bottom-right causal calls on cuDNN, to which torch passes only a bias and a top-left causal flag.

A row's largest bias tells whether it has no key, or lies so far from zero that its scores may be absorbed. Neither case
is left to cuDNN. The first is filled in, and the second goes to the second pass, as does all that is not finite.
"""

import torch
from torch import Tensor

from attnmux._private import no_autocast
from attnmux.backends import _selftest
from attnmux.backends._interface import Backend, Call, Gradients, Kernels, Saved
from attnmux.backends._selftest.kinds import BIASED_CALLS
from attnmux.backends._torch import bias, cudnn_ops, gpu, huge_scores, second_pass
from attnmux.backends._torch.cudnn_ops import KEY_TILE
from attnmux.backends._torch.operands import addressable, as_output, round_up
from attnmux.backends._torch.overflow import Results
from attnmux.problem import MASKS, OPEN, PLAIN, Extras, Feature, Problem

FEATURES = MASKS | {Feature.WINDOW, Feature.BOTTOM_RIGHT}
# The queries for which a band is written out at a time. It keeps the bias linear in the keys, and the work near the
# band's. As a multiple of KEY_TILE, it gives the chunks inside a window one shape, and so one plan.
_CHUNK = 1024


def _takes_whole(call: Call, mask: Tensor, keys: int) -> bool:
    """Whether the causal flag says all of the band, and the bias is then no larger than the mask."""
    is_flag = call.left == OPEN and (call.right == OPEN or (call.right == 0 and not call.bottom_right))
    return is_flag and mask.shape[3] == keys


def _causal_peaks(call: Call, query: Tensor, values: Tensor) -> Tensor:
    queries, keys = query.shape[2], values.shape[3]
    if values.shape[2] > 1:
        return bias.with_band(values, call, query, keys, 0).amax(-1, keepdim=True)
    running = values.cummax(-1).values.mT
    if queries <= keys:
        return running[:, :, :queries]
    return torch.cat((running, running[:, :, -1:].expand(-1, -1, queries - keys, -1)), 2)


def _attend(
    call: Call, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, is_causal: bool
) -> tuple[Tensor, Tensor]:
    values = bias.additive(mask, query.dtype)
    result, offset = cudnn_ops.forward(query, key, value, values, is_causal, call.scale, True)
    peak = _causal_peaks(call, query, values) if is_causal else values.amax(-1, keepdim=True)
    no_key = peak == -torch.inf
    if mask.is_floating_point():  # a huge offset is what sends a row to the second pass
        offset = torch.where(peak.abs() >= huge_scores.LIMITS[query.dtype], peak, offset)
    stats = offset.new_zeros(*offset.shape[:3], 2)
    stats[..., :1] = offset.masked_fill_(no_key, 0)
    stats[..., 1:].masked_fill_(no_key, -torch.inf)
    return result.masked_fill_(no_key, 0), stats


def _keys_in_reach(call: Call, first: int, last: int, keys: int) -> slice:
    """Whole tiles that hold the band between two diagonals. Even an empty band gets two keys, as cuDNN needs."""
    start = 0 if call.left == OPEN else min(max(first - call.left, 0), keys - 2) // KEY_TILE * KEY_TILE
    stop = keys if call.right == OPEN else round_up(max(last + call.right + 1, start + 2), KEY_TILE)
    return slice(start, min(stop, keys))


def _attend_in_chunks(
    call: Call, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    queries, keys = query.shape[2], key.shape[2]
    diagonal = keys - queries if call.bottom_right else 0
    result, stats = call.new_output(query), query.new_empty(*query.shape[:3], 2, dtype=torch.float32)
    query, key, value = map(addressable, (query, key, value))
    for start in range(0, queries, _CHUNK):
        rows = slice(min(start, queries - 2), min(start + _CHUNK, queries))  # cuDNN treats a lone query differently
        columns = _keys_in_reach(call, rows.start + diagonal, rows.stop - 1 + diagonal, keys)
        chunk, part = query[:, :, rows], None
        if mask is not None:
            part = mask[..., rows if mask.shape[2] > 1 else slice(1), columns if mask.shape[3] > 1 else slice(1)]
        part = bias.with_band(part, call, chunk, columns.stop - columns.start, rows.start + diagonal - columns.start)
        results = _attend(call, chunk, key[:, :, columns], value[:, :, columns], part, False)
        result[:, :, rows], stats[:, :, rows] = results
    return result, stats


class Biased(Kernels):
    supports = PLAIN | MASKS
    own_test = BIASED_CALLS

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def limits(self, problem: Problem) -> list[str]:
        has_failed = _selftest.is_withdrawn(self._backend.name, self, problem.device)
        faults = {
            "needs a float attn_mask in the query's dtype, got float32": problem.wide_mask,
            gpu.LARGE_MASK: problem.large_mask,
            f"failed its self-test of {self.own_test} on {problem.device}": has_failed,
        }
        reasons = self._backend.limits(problem) + [reason for reason, applies in faults.items() if applies]
        if not reasons and problem.features <= self.supports and not second_pass.is_possible(problem):
            return [f"needs hopper, cuda or aotriton to guard its {self.own_test}"]
        return reasons

    def forward(
        self, call: Call, query: Tensor, key: Tensor, value: Tensor, extras: Extras, out: Tensor | None, stats: bool
    ) -> Results:
        own = second_pass.own_kernels(call, query, False, extras.attn_mask)
        if own is None:  # they have failed their self-test since this call was accepted
            return gpu.forward(call, query, key, value, extras.attn_mask, out, stats)
        with torch.no_grad(), no_autocast():
            mask = None if extras.attn_mask is None else bias.stored(extras.attn_mask)
            if mask is not None and _takes_whole(call, mask, key.shape[2]):
                result, row_stats = _attend(call, query, key, value, mask, call.right == 0)
                result = as_output(call, result, query, None)
            else:
                result, row_stats = _attend_in_chunks(call, query, key, value, mask)
            return second_pass.mend_results(own, call, Saved(query, key, value, result, row_stats, extras), out, stats)

    def backward(
        self, call: Call, saved: Saved, grad_out: Tensor, grad_lse: Tensor | None, mask_grad: bool, sinks_grad: bool
    ) -> Gradients:
        mask = None if saved.extras.attn_mask is None else bias.stored(saved.extras.attn_mask)
        is_beyond_cudnn = mask_grad or not cudnn_ops.has_backward(call, saved, grad_lse)
        # Chunks would each round their share of dK and dV to 16 bits.
        if mask is None or is_beyond_cudnn or not _takes_whole(call, mask, saved.key.shape[2]):
            return gpu.own_backward(call, saved, grad_out, grad_lse, mask_grad)
        own = second_pass.own_kernels(call, saved.query, True, mask)
        if own is None:
            return gpu.backward(call, saved, grad_out, None, False)
        with torch.no_grad(), no_autocast():
            # Under an LSE of 0, a row with no key has weights of 0.
            lse = saved.stats.sum(-1, keepdim=True).nan_to_num_(torch.nan, torch.inf, 0.0)
            grads = cudnn_ops.backward(call, saved, grad_out, lse, bias.additive(mask, saved.query.dtype))
            return second_pass.mend_gradients(own, call, saved, grad_out, None, grads)
