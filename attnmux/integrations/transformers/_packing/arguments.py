"""Reads packing from the arguments of a stack, once for all its layers."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from attnmux.integrations.transformers._packing.positions import cuts_a_row, packed_by_positions, refuse_if
from attnmux.integrations.transformers._structure import host_may_read

_OFFSETS = ("cu_seq_lens_q", "cu_seq_lens_k")


def _with_padding(offsets: Tensor, padding: Tensor) -> Tensor:
    """Offsets that end at the number of real tokens count only those, as flash-attn's `unpad_input` makes them."""
    real = padding.to(offsets.device, torch.bool)
    counts, length = real.flatten().cumsum(0), real.shape[1]
    firsts = torch.searchsorted(counts, offsets.long(), right=True)
    rows = firsts // length
    before_row = torch.nn.functional.pad(real.sum(1).cumsum(0), (1, 0))[rows]
    firsts = torch.where(offsets == before_row, rows * length, firsts)  # left padding joins the document after it
    return torch.where(offsets[-1] == counts[-1], firsts.to(offsets.dtype) * (offsets > 0), offsets)


def _for_the_indexer(model: Any, given: dict[str, Any], cache: Any, packing: tuple[Tensor, int, int]) -> dict[str, Any]:
    """A sparse model's indexer must choose among the keys of one document, and reads only these keywords.

    Given them, it takes its input for one row with no padding, and leaves a cache that no step can go on from.
    """
    (offsets, batch, length), padding = packing, given.get("attention_mask")
    if host_may_read(offsets):
        fits = (padding is None or bool(padding.all())) and not getattr(cache, "is_compileable", False)
    else:  # the same graph serves input that is not packed
        asked = given.get("use_cache")
        makes_cache = getattr(model.config, "use_cache", False) and not model.training if asked is None else asked
        fits = padding is None and cache is None and not makes_cache
    if fits and batch == 1:
        return dict.fromkeys(_OFFSETS, offsets)
    message = (
        f"{type(model).__name__} can choose its keys inside packed documents only in a single row, so under "
        "attn_implementation='attnmux' pack them into one, with no attention_mask and with use_cache=False"
    )
    refuse_if(cuts_a_row(offsets, length), NotImplementedError, message)
    return {}


def packing_keywords(model: Any, given: dict[str, Any]) -> dict[str, Any]:
    """What a stack's layers need beside the arguments that it was `given`."""
    padding, keywords = given.get("attention_mask"), {}
    tokens = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
    if not isinstance(tokens, Tensor) or tokens.dim() < 2 or tokens.shape[1] == 1:
        return {}
    batch, length = tokens.shape[:2]
    is_padding = isinstance(padding, Tensor) and padding.shape == (batch, length)
    for name in _OFFSETS:
        if isinstance(told := given.get(name), Tensor) and told.dim() == 1 and told.numel():
            if is_padding:
                keywords[name] = _with_padding(told, given["attention_mask"])
            elif torch.is_grad_enabled():
                keywords[name] = told.clone()  # the caller may refill it before a checkpoint recomputes

    if given.get("position_ids") is None or not (is_padding or padding is None):
        return keywords
    if any(isinstance(child, PreTrainedModel) for child in model.children()):
        return keywords  # a model of models leaves it to the one that gets the ids
    cache: Any = given.get("past_key_values") if given.get("cache") is None else given["cache"]
    cached = cache.get_seq_length() if hasattr(cache, "get_seq_length") else 0
    offsets = packed_by_positions(given["position_ids"], batch, length, padding, cached)
    if offsets is None:
        return keywords
    if "indexed_attention" in (getattr(model.config, "layer_types", None) or ()) and given.get(_OFFSETS[0]) is None:
        keywords |= _for_the_indexer(model, given, cache, (offsets, batch, length))
    return keywords | {"attnmux_packing": (offsets, batch, length)}
