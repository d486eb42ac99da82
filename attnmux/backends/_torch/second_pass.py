"""Our own kernels compute again the rows that a borrowed GPU kernel got wrong: those with huge scores or an overflow.

The host cannot know whether there are any. So the call goes to our kernels as packed sequences, with offsets that the
device sets to zero if every row is sound, which leaves them nothing to compute. Packed sequences take no mask, so a
masked call goes with a mask that the device empties instead. Sound rows always keep their bits.
"""

from collections.abc import Hashable
from dataclasses import replace

import torch
from torch import Tensor

from attnmux.backends import _registry, _selftest
from attnmux.backends._interface import Backend, Call, Gradients, Saved
from attnmux.backends._torch import bias, unsound_rows
from attnmux.problem import MASKS, PLAIN, Extras, Feature, Problem, band_features

_OWN = "hopper", "cuda", "ck", "aotriton"

_choices: dict[Hashable, Backend | None] = _registry.new_cache()


def _accepts(backend: Backend, problem: Problem) -> bool:
    """Only its general kernels skip the tokens outside every sequence."""
    is_general = Feature.PACKED not in problem.features or backend.kernels(problem) is backend
    return is_general and not (_selftest.out_of_use(backend.name, problem.device) or backend.refusals(problem))


def _is_fit(backend: Backend, problem: Problem) -> bool:
    return _accepts(backend, problem) and _selftest.passes(backend, problem)


def is_possible(problem: Problem) -> bool:
    """Whether one of our backends would take this problem's second pass. Runs nothing."""
    second = Problem(*problem[:4]).needing(*problem.features & PLAIN, *problem.features & MASKS or [Feature.PACKED])
    return any(_accepts(_registry.BACKENDS[name], second) for name in _OWN)


def _first_fit(call: Call, query: Tensor, *features: Feature) -> Backend | None:
    operands, band = (
        (query.device, query.dtype, query.shape[3], call.value_dim),
        (call.left, call.right, call.bottom_right),
    )
    try:
        return _choices[operands, band, features]
    except KeyError:
        problem = Problem(*operands).needing(*features, *band_features(*band))
        with _registry.preferences_lock:
            found = next(
                (_registry.BACKENDS[name] for name in _OWN if _is_fit(_registry.BACKENDS[name], problem)), None
            )
            _registry.remember(_choices, (operands, band, features), found)
        return found


def _kind_of(mask: Tensor) -> Feature:
    return Feature.BOOL_MASK if mask.dtype == torch.bool else Feature.FLOAT_MASK


def own_kernels(call: Call, query: Tensor, needs_grad: bool, mask: Tensor | None = None) -> Backend | None:
    """The first of our backends that can take a call's second pass."""
    form = Feature.PACKED if mask is None else _kind_of(mask)
    return _first_fit(call, query, form, *[Feature.GRADIENTS] * needs_grad)


class _Packing:
    """A dense call as a batch of one. The batch joins the tokens or the heads, as the longer tensor's layout allows."""

    def __init__(self, call: Call, query: Tensor, key: Tensor, has_work: Tensor) -> None:
        self.call = replace(call, out_like_query=False, skips_outside=True)
        self._batch, _, queries, _ = query.shape
        longer = key if key.shape[2] > queries else query
        self._by_token = longer.stride(0) == longer.shape[2] * longer.stride(2)
        keys, ends = key.shape[2], 1 + (self._batch if self._by_token else 1)

        def offsets(length: int) -> Tensor:
            if ends == 2:
                return has_work if length == 1 else has_work * length
            return torch.arange(0, ends * length, length, dtype=torch.int32, device=query.device).mul_(has_work[1])

        # In a small call each launch counts.
        query_offsets = key_offsets = offsets(queries)
        if keys != queries:
            key_offsets = offsets(keys) if keys % queries else query_offsets * (keys // queries)
        self.extras = Extras(cu_seqlens_q=query_offsets, cu_seqlens_k=key_offsets)

    def pack(self, tensor: Tensor) -> Tensor:
        return (tensor.transpose(0, 1).flatten(1, 2) if self._by_token else tensor.flatten(0, 1)).unsqueeze(0)

    def unpack(self, tensor: Tensor) -> Tensor:
        if self._by_token:
            return tensor[0].unflatten(1, (self._batch, -1)).transpose(0, 1)
        return tensor[0].unflatten(0, (self._batch, -1))


class _Masking:
    """A masked call as it is, but that its mask hides every key unless there is work."""

    def __init__(self, call: Call, mask: Tensor, has_work: Tensor) -> None:
        self.call, self.extras = call, Extras(attn_mask=bias.hidden_unless(has_work[1] != 0, bias.stored(mask)))

    def pack(self, tensor: Tensor) -> Tensor:
        return tensor

    unpack = pack


def _attend(own: Backend, call: Call, first: Saved, has_work: Tensor) -> tuple[_Packing | _Masking, Saved]:
    """The form that the second pass takes, and its forward in that form."""
    mask = first.extras.attn_mask
    form = _Packing(call, first.query, first.key, has_work) if mask is None else _Masking(call, mask, has_work)
    query, key, value = map(form.pack, first[:3])
    out, stats = own.forward(form.call, query, key, value, form.extras, None, True)
    assert stats is not None
    return form, Saved(query, key, value, out, stats, form.extras)


def mend_results(
    own: Backend, call: Call, first: Saved, out: Tensor | None, stats: bool
) -> tuple[Tensor, Tensor | None]:
    """Forward's results, from those of a borrowed kernel, which are overwritten."""
    result, row_stats = first.out, first.stats
    marks, has_work = unsound_rows.mark(result, row_stats)
    form, second = _attend(own, call, first, has_work)
    unsound_rows.copy_marked(result, marks, form.unpack(second.out))
    if stats:
        unsound_rows.copy_marked(row_stats, marks, form.unpack(second.stats))
    return result if out is None else out.copy_(result), row_stats if stats else None


def mend_gradients(
    own: Backend, call: Call, saved: Saved, grad_out: Tensor, grad_lse: Tensor | None, grads: Gradients
) -> Gradients:
    """Overwrites a borrowed kernel's dQ in each row that is not sound, and its dK and dV in the heads of those rows."""
    rows, has_work = unsound_rows.mark(grads.query, saved.stats)
    heads = rows.view(*saved.key.shape[:2], -1).amax(2, keepdim=True)
    if saved.extras.attn_mask is not None:
        # The queries that pad a tile may read a bias that all rows share, and overflow where no row of dQ shows it.
        no_stats = saved.stats.new_zeros(*saved.key.shape[:3], 2)
        keys, has_bad_keys = unsound_rows.mark(grads.value, no_stats)
        heads, has_work = heads | keys.amax(2, keepdim=True), has_work | has_bad_keys
    # Huge scores agree only with the statistics of the kernels that round them, and any backend may have run forward.
    form, fresh = _attend(own, call, saved, has_work)
    second = own.backward(
        form.call, fresh, form.pack(grad_out), None if grad_lse is None else form.pack(grad_lse), False, False
    )
    for marks, grad, redone in zip((rows, heads, heads), grads[:3], second[:3], strict=True):
        unsound_rows.copy_marked(grad, marks, form.unpack(redone))
    return grads


def whole_backward(
    call: Call, saved: Saved, grad_out: Tensor, grad_lse: Tensor | None, mask_grad: bool
) -> Gradients | None:
    """Every row's gradients from our kernels, on their own statistics where scores are huge. None if they cannot."""
    query, mask = saved.query, saved.extras.attn_mask
    features = [Feature.GRADIENTS] + ([] if mask is None else [_kind_of(mask)]) + [Feature.MASK_GRADIENT] * mask_grad
    own = _first_fit(call, query, *features)
    if own is None or own is not own_kernels(call, query, True, mask):
        return None
    saved = saved._replace(out=saved.out.clone(), stats=saved.stats.clone())
    mend_results(own, call, saved, None, True)
    kernels = own.kernels(Problem(query.device, query.dtype, query.shape[3], call.value_dim, frozenset(features)))
    return kernels.backward(call, saved, grad_out, grad_lse, mask_grad, False)
