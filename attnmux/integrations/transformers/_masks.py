"""The mask function.

Models slice, join and move their masks, so each mask is the whole, ordinary tensor. Where it is only a band with
padding or packing, a note on the tensor says so, and attention reads the note instead. Any op on the mask drops it.
"""

import functools
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel, masking_utils

_NOTE = "_attnmux_structure"


class Structure(NamedTuple):
    """A mask as attnmux's arguments. The band is aligned to the bottom right."""

    window: tuple[int | None, int | None]
    key_padding: Tensor | None = None  # (B, 1, 1, S)
    cu_seqlens: Tensor | None = None  # over the flattened batch


def _descendants(cls: Any) -> Iterator[Any]:
    for child in cls.__subclasses__():
        yield child
        yield from _descendants(child)


@functools.cache
def _needs_eager_masks(config_module: str) -> bool:
    models = [
        model
        for model in _descendants(PreTrainedModel)
        if getattr(model.config_class, "__module__", None) == config_module
    ]
    if not models:
        return False
    if not any(model._can_set_attn_implementation() for model in models):
        warnings.warn(
            f"{models[0].__module__} does not use transformers' attention interface, so attn_implementation='attnmux' "
            "leaves its attention as it is; try attnmux.activate() or torch.compile(backend='attnmux')",
            stacklevel=2,
        )
        return True
    return not any(model._supports_sdpa or model._supports_flash_attn for model in models)


@torch.compiler.assume_constant_result
def needs_eager_masks(config_module: str) -> bool:
    """Whether the models of this configuration were written for eager attention only.

    They add the mask to their scores, and their `is_causal` flags mean nothing: a bool mask or None would go wrong.
    """
    return _needs_eager_masks(config_module)


def _made_by(function: Any, factory: str) -> dict[str, Any] | None:
    """What `function` captured, if the named factory of `masking_utils` made it."""
    code = getattr(function, "__code__", None)
    if code is None or not hasattr(masking_utils, factory):
        return None
    if not any(code is constant for constant in getattr(masking_utils, factory).__code__.co_consts):
        return None
    return {name: cell.cell_contents for name, cell in zip(code.co_freevars, function.__closure__, strict=True)}


def _conjuncts(function: Any, packed: bool = False) -> list[Any]:
    """The functions that must all hold for `function` to hold."""
    if captured := _made_by(function, "and_masks"):
        parts = captured["mask_functions"]
        packed = packed or any(_made_by(part, "packed_sequence_mask_function") for part in parts)
        return [each for part in parts for each in _conjuncts(part, packed)]
    # Inside one packed sequence, position ids differ as indices do, and a band depends on nothing else.
    if packed and (captured := _made_by(function, "remap_positions_for_packed_sequence")):
        return _conjuncts(captured["mask_function"])
    return [function]


def _offsets(sequence_ids: Tensor) -> Tensor:
    starts = torch.ones_like(sequence_ids, dtype=torch.bool)
    starts[:, 1:] = sequence_ids[:, 1:] != sequence_ids[:, :-1]
    return torch.cat((starts.flatten(), starts.new_ones(1))).nonzero().flatten().int()


def _find_structure(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: Any = 0,
    mask_function: Any = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    **_: Any,
) -> Structure | None:
    lefts, rights, packings = [], [], []
    for part in _conjuncts(mask_function):
        if part is masking_utils.causal_mask_function:
            rights.append(0)
        elif captured := _made_by(part, "sliding_window_overlay"):
            lefts.append(captured["sliding_window"] - 1)
        elif captured := _made_by(part, "sliding_window_bidirectional_overlay"):
            lefts.append(captured["sliding_window"])
            rights.append(captured["sliding_window"])
        elif captured := _made_by(part, "packed_sequence_mask_function"):
            packings.append(captured["packed_sequence_mask"])
        elif part is not masking_utils.bidirectional_mask_function:
            return None
    if not all(type(number) is int and number >= 0 for number in (q_offset, kv_offset, *lefts, *rights)):
        return None  # a static cache keeps its position on the device
    if (lefts or rights) and q_offset + q_length != kv_offset + kv_length:
        return None
    window = (min(lefts, default=None), min(rights, default=None))
    if packings:
        ids = packings[0]
        if len(packings) > 1 or attention_mask is not None or ids.shape != (batch_size, q_length):
            return None
        in_runs = q_length == kv_length and bool((ids.diff() >= 0).all())
        return Structure(window, cu_seqlens=_offsets(ids)) if in_runs else None
    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if padding is None:
        return Structure(window)
    if padding.dim() != 2:
        return None
    return Structure(window, padding[:, None, None, kv_offset : kv_offset + kv_length].to(torch.bool, copy=True))


def make_mask(**arguments: Any) -> Tensor | None:
    """What transformers' own `sdpa` would get, with a note of its structure."""
    if needs_eager_masks(type(arguments.get("config")).__module__):
        return masking_utils.eager_mask(**arguments)
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return masking_utils.sdpa_mask(**arguments)
    # Outside inference mode a tensor counts the writes to it, and a write must void the note.
    with torch.inference_mode(False):
        mask = masking_utils.sdpa_mask(**arguments)
        if mask is not None and type(mask) is Tensor and not (mask.is_meta or mask.is_inference()):
            setattr(mask, _NOTE, (mask._version, _find_structure(**arguments)))
    return mask


def structure_of(mask: Tensor) -> Structure | None:
    if torch.compiler.is_compiling() or not hasattr(mask, _NOTE):
        return None
    version, structure = getattr(mask, _NOTE)
    return structure if version == mask._version else None
