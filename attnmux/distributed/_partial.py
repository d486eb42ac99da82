"""Attention over a part of each row's keys: one call of the ring, both ways, and merging its result into the whole."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from attnmux.backends import _device
from attnmux.backends._interface import Saved
from attnmux.backends._math.attention import LSE_LIMIT
from attnmux.dispatch.api.merge import merge_attn_states
from attnmux.dispatch.inputs.shapes import check_tensors
from attnmux.dispatch.ops import attention
from attnmux.dispatch.planning.describe import Request, make_call, make_problem
from attnmux.dispatch.planning.plan import plan_for
from attnmux.dispatch.planning.select import eligible_backends
from attnmux.distributed._rows import pack, rows_at, unpack, upload
from attnmux.distributed._schedule import Block
from attnmux.problem import NO_EXTRAS, Extras, Options

_BORROWED = "cudnn", "torch"


def for_training(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Options:
    """Puts our own kernels first on a GPU, unless backends are named. The borrowed ones mend the gradients of huge
    scores by computing whole rows again, which a part cannot."""
    if not _device.is_gpu(query.device):
        return options
    request = Request(query, key, value, NO_EXTRAS, options, True)
    geometry = check_tensors(query, key, value, NO_EXTRAS, options)
    problem = make_problem(request, geometry, make_call(request, geometry))
    own = [name for name in eligible_backends(problem)[0] if name not in (*_BORROWED, "math")]
    return options._replace(backend=",".join([*own, *_BORROWED, "math"])) if own and not problem.allowed else options


class Part:
    """Blocks that make one call: a dense one if there is one block, since more backends take that, or else packed."""

    def __init__(
        self, blocks: Sequence[Block], options: Options, rng_state: Tensor | None, device: torch.device
    ) -> None:
        queries, keys = [block.queries for block in blocks], [block.keys for block in blocks]
        self.queries, self.keys = rows_at(queries, device), rows_at(keys, device)
        left, right = blocks[0].band
        self._options = options._replace(left=left, right=right, bottom_right=False, return_lse=True)
        self._is_packed, self.extras = len(blocks) > 1, Extras(rng_state=rng_state)
        if self._is_packed:
            of_queries, of_keys = (
                upload([0, *itertools.accumulate(stop - start for start, stop in spans)], device)
                for spans in (queries, keys)
            )
            self.extras = self.extras._replace(cu_seqlens_q=of_queries, cu_seqlens_k=of_keys)

    def _operands(self, *tensors: Tensor) -> list[Tensor]:
        return [pack(tensor) if self._is_packed else tensor for tensor in tensors]

    def _per_row(self, tensor: Tensor) -> Tensor:
        return tensor[self.queries].flatten(0, 1) if self._is_packed else tensor[self.queries]

    def forward(self, whole_query: Tensor, key: Tensor, value: Tensor, trains: bool) -> tuple[Tensor, Tensor]:
        """The output and statistics of the part's queries. It leaves backward's dropout state in `extras`."""
        query, key, value = self._operands(whole_query[self.queries], key[self.keys], value[self.keys])
        if trains:
            *_, out, stats, self.extras = attention.call_forward_for_backward(
                query, key, value, self.extras, self._options
            )
        else:
            out, stats = attention.call_forward(query, key, value, self.extras, self._options, False)
        if stats.is_cpu:  # where torch's kernel gives one LSE, which has lost the sum if the scores are huge
            is_lost = (stats[..., 1:] == 0) & (stats[..., :1].abs() >= LSE_LIMIT[query.dtype])
            if is_lost.any():
                exact = self._options._replace(backend="math")
                stats = attention.call_forward(query, key, value, self.extras, exact, False)[1].where(is_lost, stats)
        return (
            (unpack(out, whole_query), stats.unflatten(0, whole_query.shape[:2])) if self._is_packed else (out, stats)
        )

    def backward(self, whole: Saved, grad_out: Tensor, grad_lse: Tensor | None) -> list[Tensor]:
        """The part's share of the gradients of its queries, keys and values, given the results of whole rows."""
        query, out, grad_out = self._operands(*(each[self.queries] for each in (whole.query, whole.out, grad_out)))
        key, value = self._operands(whole.key[self.keys], whole.value[self.keys])
        backend = plan_for(Request(query, key, value, self.extras, self._options, True)).choice.backend
        stats = _as_partial(self._per_row(whole.stats), backend in _BORROWED and not query.is_cpu)
        saved, options = Saved(query, key, value, out, stats, self.extras), self._options._replace(backend=backend)
        grad_lse = None if grad_lse is None else self._per_row(grad_lse)
        grads = attention.call_backward(saved, options, grad_out, grad_lse, False, False)[:3]
        return [unpack(grad, like) if self._is_packed else grad for grad, like in zip(grads, whole[:3], strict=True)]


def _as_partial(stats: Tensor, as_one_lse: bool) -> Tensor:
    """Statistics that no backend will compute again from the part's keys alone.

    `math` would if the log-sum were 0. Torch's GPU kernels would unless it is tiny, so those get one rounded LSE.
    """
    offset, log_sum = (stats.sum(-1), torch.zeros_like(stats[..., 1])) if as_one_lse else stats.unbind(-1)
    return torch.stack((offset, log_sum.masked_fill(log_sum == 0, torch.finfo(stats.dtype).tiny)), -1).contiguous()


def merged(outs: Sequence[Tensor], stats: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The output and statistics over all the parts' keys. The offsets are never added to the log-sums."""
    offsets, log_sums = torch.stack(tuple(stats)).unbind(-1)
    peak = offsets.masked_fill(log_sums == -torch.inf, -torch.inf).amax(0)
    offset = peak.masked_fill(peak == -torch.inf, 0)
    out, log_sum = merge_attn_states(outs, (offsets - offset + log_sums).unbind())
    return out, torch.stack((offset, log_sum), -1)
