"""Turns a structure into a call of attnmux."""

from typing import Any

import torch
from torch import Tensor

import attnmux
from attnmux import TileMask
from attnmux.integrations.transformers._keyless import fill_keyless
from attnmux.integrations.transformers._structure import Runs, Structure, both, key_runs, visible

Options = dict[str, Any]  # the keywords that dense and packed calls share


def packed(query: Tensor, key: Tensor, value: Tensor, offsets: tuple[Tensor, Tensor], options: Options) -> Tensor:
    """Returns (B, L, H, Dv)."""
    q, k, v = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value))
    cu_seqlens_q, cu_seqlens_k = (each.to(query.device) for each in offsets)
    out = attnmux.varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, q.shape[0], k.shape[0], **options)
    return out.unflatten(0, (query.shape[0], query.shape[2]))


def dense(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | TileMask | None,
    row_sinks: Tensor | None,
    options: Options,
) -> Tensor:
    if (
        isinstance(mask, Tensor)
        and mask.dtype not in (torch.bool, torch.float32, query.dtype)
        and mask.is_floating_point()
    ):
        mask = mask.float()
    if row_sinks is None:
        return attnmux.scaled_dot_product_attention(query, key, value, mask, **options)
    out, lse = attnmux.scaled_dot_product_attention(query, key, value, mask, return_lse=True, **options)
    return (out * torch.sigmoid(lse.unsqueeze(-1) - row_sinks)).to(out.dtype)


def _filled(key: Tensor, value: Tensor, keep: Tensor | None, end: int | Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """The keys of a static cache, such that the last one filled comes last."""
    if not isinstance(end, Tensor):
        return key[:, :, :end], value[:, :, :end], None if keep is None else keep[..., :end]
    index = torch.arange(-key.shape[2], 0, device=key.device) + end.to(key.device)
    inside, index = index >= 0, index.clamp_min(0)
    return (
        key[:, :, index],
        value[:, :, index],
        both(None if keep is None else keep[..., index], inside[None, None, None]),
    )


def _in_runs(
    query: Tensor, key: Tensor, value: Tensor, runs: Runs, row_sinks: Tensor | None, options: Options
) -> Tensor:
    batch, _, length, _ = key.shape
    if runs.order is not None:
        order = runs.order.to(query.device)
        key, value = (
            each.transpose(1, 2).flatten(0, 1).index_select(0, order).unflatten(0, (batch, length)).transpose(1, 2)
            for each in (key, value)
        )
    mask = TileMask.from_intervals(runs.starts.to(query.device), runs.ends.to(query.device), length)
    return dense(query, key, value, mask, row_sinks, options | {"window": None})


def structured(
    query: Tensor, key: Tensor, value: Tensor, structure: Structure, row_sinks: Tensor | None, options: Options
) -> Tensor:
    """Returns (B, L, H, Dv). `options` has the window. Builds no (L, S) mask that a kernel can do without."""
    _, end, keep, offsets, keyless, step_mask, runs = structure
    if step_mask is not None:
        keep = step_mask
    if keep is not None and keep.device != query.device:
        keep = keep.to(query.device)
    if row_sinks is not None or options["sinks"] is not None:
        keyless = None  # a sink takes all of such a row's weight, which leaves 0

    if offsets is None:
        k, v, keep = (key, value, keep) if end is None else _filled(key, value, keep, end)
        out = dense(query, k, v, keep, row_sinks, options)
    elif keep is not None and runs is None:
        mask = visible(structure, query.shape[0], query.shape[2], key.shape[2], query.device)
        out = dense(query, key, value, mask, row_sinks, options | {"window": None})
    else:
        filled = structure.filled(key.shape[2])
        k, v = (key, value) if end is None else (key[:, :, :filled], value[:, :, :filled])
        if keep is None and row_sinks is None and filled == query.shape[2]:
            return packed(query, k, v, (offsets, offsets), options)
        if runs is None:
            runs = key_runs(structure, offsets, query.shape[0], query.shape[2], key.shape[2])
        out = _in_runs(query, k, v, runs, row_sinks, options)
    if keyless is not None:
        out = fill_keyless(out, query, key, value, keyless.to(query.device), options["scale"], options["softcap"])
    return out.transpose(1, 2)
