"""Serving a TileMask as the bool mask that it stands for, where a GPU call would otherwise find no kernel."""

from dataclasses import dataclass

import torch
from torch import Tensor

from attnmux.backends import _device, _tile_mask
from attnmux.backends._interface import Call, Gradients, Kernels, Saved
from attnmux.dispatch.planning import select
from attnmux.problem import Extras, Feature, Problem

_SCORES_AT_ONCE = 2**25  # each takes several bytes on its way to one


def _has_kernel(problem: Problem) -> bool:
    return select.eligible_backends(problem)[0][:1] not in ([], ["math"])


def with_bool_mask(problem: Problem) -> Problem | None:
    """The problem to serve in place of this one, if only that would find a kernel."""
    if Feature.TILE_MASK not in problem.features or not _device.is_gpu(problem.device) or _has_kernel(problem):
        return None
    whole = problem._replace(features=problem.features - {Feature.TILE_MASK} | {Feature.BOOL_MASK})
    return whole if _has_kernel(whole) else None


def _written_out(extras: Extras, query: Tensor, key: Tensor) -> Extras:
    table, queries, keys = extras.tile_mask, query.shape[2], key.shape[2]
    assert table is not None
    mask = table.new_empty(*table.shape[:2], queries, keys, dtype=torch.bool)
    step = max(_SCORES_AT_ONCE // (mask.numel() // queries), 1)
    for first in range(0, queries, step):
        rows = slice(first, min(first + step, queries))
        mask[:, :, rows] = _tile_mask.keeps(table, extras.tile_bits, rows, slice(0, keys))
    return extras._replace(attn_mask=mask, tile_mask=None, tile_bits=None)


@dataclass(slots=True)
class WholeMask(Kernels):
    """Kernels for a TileMask, over those for a bool mask. Each pass makes that anew, so no layer keeps one."""

    kernels: Kernels

    def forward(
        self, call: Call, query: Tensor, key: Tensor, value: Tensor, extras: Extras, out: Tensor | None, stats: bool
    ) -> tuple[Tensor, Tensor | None]:
        return self.kernels.forward(call, query, key, value, _written_out(extras, query, key), out, stats)

    def backward(
        self, call: Call, saved: Saved, grad_out: Tensor, grad_lse: Tensor | None, mask_grad: bool, sinks_grad: bool
    ) -> Gradients:
        saved = saved._replace(extras=_written_out(saved.extras, saved.query, saved.key))
        return self.kernels.backward(call, saved, grad_out, grad_lse, mask_grad, sinks_grad)
