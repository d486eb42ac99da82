"""Our own kernels compute again the rows that a borrowed GPU kernel got wrong: those with huge scores or an overflow.

The host cannot know whether there are any. So the call goes to our kernels as packed sequences, with offsets that the
device sets to zero if every row is sound, which leaves them nothing to compute. Sound rows always keep their bits.
"""

from collections.abc import Hashable
from dataclasses import replace

import torch
from torch import Tensor

from attnmux.backends import _registry, _selftest
from attnmux.backends._interface import Backend, Call, Gradients, Saved
from attnmux.backends._torch import unsound_rows
from attnmux.problem import PLAIN, Extras, Feature, Problem, band_features

_OWN = "hopper", "cuda", "ck", "aotriton"

_choices: dict[Hashable, Backend | None] = _registry.new_cache()


def _accepts(backend: Backend, problem: Problem) -> bool:
    """With its general kernels, which are those that skip the tokens outside every sequence."""
    is_general = backend.kernels(problem) is backend
    return is_general and not (_selftest.out_of_use(backend.name, problem.device) or backend.refusals(problem))


def _is_fit(backend: Backend, problem: Problem) -> bool:
    return _accepts(backend, problem) and _selftest.passes(backend, problem)


def is_possible(problem: Problem) -> bool:
    """Whether, but for its mask, one of our backends would take this problem's second pass. Runs nothing."""
    packed = Problem(*problem[:4]).needing(Feature.PACKED, *problem.features & PLAIN)
    return any(_accepts(_registry.BACKENDS[name], packed) for name in _OWN)


def own_kernels(call: Call, query: Tensor, needs_grad: bool) -> Backend | None:
    """The first of our backends that can take the second pass of a call with no mask."""
    operands, band = (
        (query.device, query.dtype, query.shape[3], call.value_dim),
        (call.left, call.right, call.bottom_right),
    )
    try:
        return _choices[operands, band, needs_grad]
    except KeyError:
        problem = Problem(*operands).needing(Feature.PACKED, *band_features(*band), *[Feature.GRADIENTS] * needs_grad)
        with _registry.preferences_lock:
            found = next(
                (_registry.BACKENDS[name] for name in _OWN if _is_fit(_registry.BACKENDS[name], problem)), None
            )
            _registry.remember(_choices, (operands, band, needs_grad), found)
        return found


class _Packing:
    """A dense call as a batch of one. The batch joins the tokens or the heads, as the longer tensor's layout allows."""

    def __init__(self, query: Tensor, key: Tensor, has_work: Tensor) -> None:
        self._batch, _, queries, _ = query.shape
        longer = key if key.shape[2] > queries else query
        self._by_token = longer.stride(0) == longer.shape[2] * longer.stride(2)
        keys, ends = key.shape[2], 1 + (self._batch if self._by_token else 1)

        def offsets(length: int) -> Tensor:
            return torch.arange(0, ends * length, length, dtype=torch.int32, device=query.device).mul_(has_work)

        query_offsets = offsets(queries)
        key_offsets = query_offsets if keys == queries else offsets(keys)
        self.extras = Extras(cu_seqlens_q=query_offsets, cu_seqlens_k=key_offsets)

    def pack(self, tensor: Tensor) -> Tensor:
        return (tensor.transpose(0, 1).flatten(1, 2) if self._by_token else tensor.flatten(0, 1)).unsqueeze(0)

    def unpack(self, tensor: Tensor) -> Tensor:
        if self._by_token:
            return tensor[0].unflatten(1, (self._batch, -1)).transpose(0, 1)
        return tensor[0].unflatten(0, (self._batch, -1))

    def attend(self, own: Backend, call: Call, query: Tensor, key: Tensor, value: Tensor) -> Saved:
        query, key, value = map(self.pack, (query, key, value))
        out, stats = own.forward(_packed_call(call), query, key, value, self.extras, None, True)
        assert stats is not None
        return Saved(query, key, value, out, stats, self.extras)


def _packed_call(call: Call) -> Call:
    return replace(call, out_like_query=False, skips_outside=True)


def mend_results(
    own: Backend, call: Call, first: Saved, out: Tensor | None, stats: bool
) -> tuple[Tensor, Tensor | None]:
    """Forward's results, from those of a borrowed kernel, which are overwritten."""
    query, key, value, result, row_stats, _ = first
    marks, has_work = unsound_rows.mark(result, row_stats)
    packing = _Packing(query, key, has_work)
    second = packing.attend(own, call, query, key, value)
    unsound_rows.copy_marked(result, marks, packing.unpack(second.out))
    if stats:
        unsound_rows.copy_marked(row_stats, marks, packing.unpack(second.stats))
    return result if out is None else out.copy_(result), row_stats if stats else None


def mend_gradients(
    own: Backend, call: Call, saved: Saved, grad_out: Tensor, grad_lse: Tensor | None, grads: Gradients
) -> Gradients:
    """Overwrites a borrowed kernel's dQ in each row that is not sound, and its dK and dV in the heads of those rows."""
    query, key, value, _, stats, _ = saved
    rows, has_work = unsound_rows.mark(grads.query, stats)
    packing = _Packing(query, key, has_work)
    # Huge scores agree only with the statistics of the kernels that round them, and any backend may have run forward.
    fresh = packing.attend(own, call, query, key, value)
    packed_grad_lse = None if grad_lse is None else packing.pack(grad_lse)
    second = own.backward(_packed_call(call), fresh, packing.pack(grad_out), packed_grad_lse, False, False)
    heads = rows.view(*key.shape[:2], -1).amax(2, keepdim=True)
    for marks, grad, redone in zip((rows, heads, heads), grads[:3], second[:3], strict=True):
        unsound_rows.copy_marked(grad, marks, packing.unpack(redone))
    return grads
