"""The attention function: transformers' arguments as attnmux's."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from attnmux.integrations.transformers import _calls
from attnmux.integrations.transformers._batching.probe import refusal
from attnmux.integrations.transformers._lazy import LazyMask
from attnmux.integrations.transformers._models import causal_without_mask
from attnmux.integrations.transformers._packing.keywords import Offsets, apply_packing
from attnmux.integrations.transformers._packing.stacks import note_offsets_arrived
from attnmux.integrations.transformers._structure import Structure, additive, document_ids, visible


def _without_mask(module: Any, is_causal: bool | None, sliding_window: Any, queries: int, keys: int) -> Structure:
    if not causal_without_mask(module, is_causal):
        return Structure()
    if 1 < queries < keys:  # they would be the last tokens of a dynamic cache, but the first of a static one
        raise ValueError(
            f"{type(module).__name__} is causal and got no mask, so attn_implementation='attnmux' cannot tell where "
            f"its {queries} queries stand among {keys} keys; pass an attention_mask"
        )
    left = sliding_window[0] if isinstance(sliding_window, tuple) else sliding_window - 1 if sliding_window else None
    return Structure((left, 0))


def _same_document(offsets: Offsets, batch: int, queries: int, keys: int, device: Any) -> Tensor:
    """(B, 1, L, S). Some layers keep only the last queries, and some add keys, which are left to the model's mask."""
    query_row = (offsets[0][-1].to(device) // batch).clamp_min(queries)
    key_row = keys if queries == keys else offsets[1][-1].to(device) // batch
    query_ids = document_ids(offsets[0], batch, query_row, torch.arange(-queries, 0, device=device) + query_row)
    key = torch.arange(keys, device=device)
    key_ids = document_ids(offsets[1], batch, key_row, key)
    return (query_ids[:, None, :, None] == key_ids[:, None, None, :]) | (key >= key_row)


def _selected(indices: Tensor, keys: int) -> Tensor:
    """The mask of a sparse model's choice of keys. An index out of range chooses none."""
    chosen = torch.zeros((*indices.shape[:-1], keys + 1), dtype=torch.bool, device=indices.device)
    chosen = chosen.scatter(-1, torch.where((indices >= 0) & (indices < keys), indices, keys).long(), True)
    return chosen[:, None, :, :keys] if chosen.dim() == 3 else chosen[..., :keys]


def _restrict(mask: Tensor | None, keep: Tensor, as_eager: bool = False) -> Tensor:
    """With `as_eager`, a query that is left with no key weighs them all alike."""
    if mask is None:
        return keep
    if mask.dtype == torch.bool:
        return mask & keep
    return torch.where(keep, mask, torch.finfo(mask.dtype).min if as_eager else -torch.inf)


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
    indices: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Takes (B, H, L, D) tensors and returns (B, L, H, Dv), with no weights.

    A mask is the whole truth about who sees whom, but for packing. Only without one do `is_causal` and
    `sliding_window` count. `s_aux` holds a sink for each head, and `sinks` one for each row, as (B, H, L, 1).
    """
    if kwargs.get("block_indices") is not None:
        raise NotImplementedError(
            f"attn_implementation='attnmux' does not take {type(module).__name__}'s sparse `block_indices`; "
            "use attn_implementation='sdpa' under attnmux.activate()"
        )
    if (requests := kwargs.get("attnmux_batch")) is not None:
        has_mask = attention_mask is not None and attention_mask.numel() > 0
        if has_mask or sinks is not None or position_bias is not None or indices is not None:
            raise refusal(module, "it changes its scores in a way of its own")
        note_offsets_arrived(module)
        return requests.attend(module, query, key, value, scale=scaling, softcap=softcap or None, sinks=s_aux), None

    (batch, heads, queries, _), (_, key_heads, keys, _) = query.shape, key.shape
    lazy = attention_mask if isinstance(attention_mask, LazyMask) else None
    structure = None
    if attention_mask is None:
        structure = _without_mask(module, is_causal, sliding_window, queries, keys)
    elif lazy is not None:
        structure = lazy.current_structure()
        rows, _, own_queries, own_keys = lazy.shape if is_compiling() else lazy.sizes
        if structure is not None and (own_queries != queries or own_keys != keys) and not structure.hides_nothing():
            structure = None
        elif structure is not None and structure.offsets is not None and rows != batch:
            structure = None  # the mask broadcasts, and offsets do not

    structure, offsets = apply_packing(module, attention_mask, structure, (batch, queries, keys), kwargs)

    options: dict[str, Any] = {
        "dropout_p": dropout,
        "scale": scaling,
        "enable_gqa": key_heads < heads,
        "causal_align": "bottom_right",
        "window": None if structure is None else structure.window,
        "softcap": softcap or None,
        "sinks": s_aux,
        "deterministic": kwargs.get("deterministic"),
    }
    if structure is not None and position_bias is None and indices is None:
        out = None
        if offsets is None:
            out = _calls.structured(query, key, value, structure, sinks, options)
        elif structure.keep is None and structure.end is None and sinks is None:
            out = _calls.packed(query, key, value, offsets, options)
        if dropout and lazy is not None and structure.offsets is not None and not torch.is_grad_enabled():
            lazy.replayed = True
        if out is not None:
            return out.contiguous(), None

    if structure is None:
        mask = attention_mask if lazy is None else lazy.tensor(remember=not is_compiling())
    elif structure.keep is None and structure.end is None and structure.offsets is None:
        mask = None
    else:
        options["window"] = None
        mask = additive(visible(structure, batch, queries, keys, query.device), query.dtype)
    if indices is not None:
        mask = _restrict(mask, _selected(indices, keys), as_eager=True)
    if offsets is not None:
        mask = _restrict(mask, _same_document(offsets, batch, queries, keys, query.device))
    if position_bias is not None and mask is not None:
        mask = _restrict(position_bias, mask) if mask.dtype == torch.bool else position_bias + mask
    elif position_bias is not None:
        mask = position_bias
    out = _calls.dense(query, key, value, mask, sinks, options)
    return out.transpose(1, 2).contiguous(), None
