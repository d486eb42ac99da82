"""The attention function: transformers' arguments as attnmux's."""

from typing import Any

import torch
from torch import Tensor

import attnmux
from attnmux.integrations.transformers._masks import Structure, needs_eager_masks, structure_of

# Sparse models hand their choice of keys to a kernel under these names, and may leave it out of the mask.
_KEY_SELECTIONS = ("indices", "block_indices")


def _implied_window(
    module: Any, is_causal: bool | None, sliding_window: Any, packed: bool, queries: int
) -> tuple[int | None, int | None]:
    """The band of a call that has no mask."""
    if is_causal is None:
        eager_only = needs_eager_masks(type(getattr(module, "config", None)).__module__)
        is_causal = not eager_only and getattr(module, "is_causal", True)
    left = right = None
    if isinstance(sliding_window, tuple):
        left, right = sliding_window
    elif sliding_window:
        left = right = sliding_window - 1
    return left, 0 if is_causal and (packed or queries > 1) else right


def _sequence_ids(cu_seqlens: Tensor, batch: int, length: int) -> Tensor:
    tokens = torch.arange(batch * length, device=cu_seqlens.device, dtype=cu_seqlens.dtype)
    return (tokens[:, None] >= cu_seqlens).sum(-1).view(batch, 1, length)


def _restrict(mask: Tensor | None, keep: Tensor) -> Tensor:
    if mask is None:
        return keep
    return mask & keep if mask.dtype == torch.bool else torch.where(keep, mask, -torch.inf)


def _add_bias(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return _restrict(bias, mask) if mask.dtype == torch.bool else bias + mask


def _packed(query: Tensor, key: Tensor, value: Tensor, offsets: tuple[Tensor, Tensor], **options: Any) -> Tensor:
    q, k, v = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value))
    out = attnmux.varlen_attention(q, k, v, offsets[0], offsets[1], q.shape[0], k.shape[0], **options)
    return out.unflatten(0, (query.shape[0], query.shape[2]))


def attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Takes (B, H, L, D) tensors and returns (B, L, H, Dv), with no weights.

    A mask is the whole truth about who sees whom. Only without one do `is_causal` and `sliding_window` count.
    `s_aux` holds a sink for each head, and `sinks` one for each row, as (B, H, L, 1).
    """
    for name in _KEY_SELECTIONS:
        if kwargs.get(name) is not None:
            raise NotImplementedError(
                f"attn_implementation='attnmux' does not take {type(module).__name__}'s sparse `{name}`; "
                "use attn_implementation='sdpa' under attnmux.activate()"
            )
    queries, keys = query.shape[2], key.shape[2]
    offsets = None
    if cu_seq_lens_q is not None and cu_seq_lens_k is not None:
        offsets = cu_seq_lens_q.to(query.device), cu_seq_lens_k.to(query.device)

    mask, align = attention_mask, "bottom_right"
    if mask is None:
        window = _implied_window(module, is_causal, sliding_window, offsets is not None, queries)
        if window[1] == 0 and offsets is None and queries > 1:
            align = "top_left"  # with more keys than queries, these are the first tokens of a static cache
    else:
        structure = structure_of(mask) if mask.shape[-2:] == (queries, keys) else None
        if structure is not None and dropout and (offsets is not None or structure.cu_seqlens is not None):
            # A checkpoint may recompute from a copy of the mask, with no note, and packed calls drop other scores.
            structure = None
        elif structure is not None and structure.cu_seqlens is not None:
            if offsets is None:
                offsets = structure.cu_seqlens, structure.cu_seqlens
            elif len(offsets[0]) != len(structure.cu_seqlens):  # the position ids tell of another packing
                structure = None
        window, mask, _ = structure or Structure((None, None), mask)

    options: dict[str, Any] = {
        "dropout_p": dropout,
        "scale": scaling,
        "window": window,
        "causal_align": align,
        "enable_gqa": key.shape[1] < query.shape[1],
        "softcap": softcap or None,
        "sinks": s_aux,
        "deterministic": kwargs.get("deterministic"),
    }
    if offsets is not None:
        if mask is None and position_bias is None and sinks is None:
            return _packed(query, key, value, offsets, **options).contiguous(), None
        if queries == keys:
            query_ids, key_ids = (_sequence_ids(each, query.shape[0], keys) for each in offsets)
            mask = _restrict(mask, query_ids.unsqueeze(-1) == key_ids.unsqueeze(-2))
        elif attention_mask is None:
            raise NotImplementedError("packed sequences with a position bias or row sinks need as many keys as queries")
    if position_bias is not None:
        mask = _add_bias(mask, position_bias)
    if mask is not None and mask.is_floating_point() and mask.dtype not in (query.dtype, torch.float32):
        mask = mask.float()

    if sinks is None:
        out = attnmux.scaled_dot_product_attention(query, key, value, mask, **options)
    else:
        out, lse = attnmux.scaled_dot_product_attention(query, key, value, mask, return_lse=True, **options)
        out = (out * torch.sigmoid(lse.unsqueeze(-1) - sinks)).to(out.dtype)
    return out.transpose(1, 2).contiguous(), None
