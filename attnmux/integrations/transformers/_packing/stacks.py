"""Hooks on the models that take tokens, since some keep packing from both their mask and their layers."""

import functools
import inspect
import threading
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from attnmux._private import has_forward_hook
from attnmux.integrations.transformers._models import reads_tokens
from attnmux.integrations.transformers._packing.positions import packed_by_positions

_thread = threading.local()


def note_offsets_arrived() -> None:
    """A mask or a layer has been told of the packing."""
    if not torch.compiler.is_compiling():
        _thread.arrived = True


def _is_packed(kwargs: dict[str, Any]) -> bool:
    return kwargs.get("cu_seq_lens_q") is not None or "attnmux_packing" in kwargs


def _find_packing(model: Any, given: dict[str, Any]) -> tuple[Tensor, int] | None:
    """The offsets that a stack's position ids tell of, and the length of its rows."""
    position_ids, padding = given.get("position_ids"), given.get("attention_mask")
    tokens = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
    if position_ids is None or not isinstance(tokens, Tensor) or tokens.dim() < 2:
        return None
    batch, length = tokens.shape[:2]
    if length == 1 or any(isinstance(child, PreTrainedModel) for child in model.children()):
        return None  # a model of models leaves it to the one that gets the ids
    if padding is not None and not (isinstance(padding, Tensor) and padding.shape == (batch, length)):
        return None
    cache: Any = given.get("past_key_values") if given.get("cache") is None else given["cache"]
    cached = cache.get_seq_length() if hasattr(cache, "get_seq_length") else 0
    offsets = packed_by_positions(position_ids, batch, length, padding, cached)
    return None if offsets is None else (offsets, length)


def _stacks(model: Any) -> list[Any]:
    return [each for each in model.modules() if isinstance(each, PreTrainedModel) and reads_tokens(each.config)]


def _before(names: tuple[str, ...], model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if model.config._attn_implementation != "attnmux":
        return None
    if "decoder_input_ids" not in names:
        packing = _find_packing(model, {**dict(zip(names, args, strict=False)), **kwargs})
        if packing is not None:
            kwargs = {**kwargs, "attnmux_packing": packing}
            if "indexed_attention" in (getattr(model.config, "layer_types", None) or ()):
                # A sparse model's indexer must choose among the keys of one document, and reads only these.
                given = {name: each for name, each in kwargs.items() if each is not None}
                kwargs = {**kwargs, "cu_seq_lens_q": packing[0], "cu_seq_lens_k": packing[0], **given}
    if _is_packed(kwargs) and not torch.compiler.is_compiling():
        _thread.arrived = False
    return args, kwargs


def _after(model: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
    if torch.compiler.is_compiling() or not _is_packed(kwargs) or getattr(_thread, "arrived", True):
        return
    served = all(each.config._attn_implementation == "attnmux" for each in _stacks(model))
    if served and any("Attention" in type(each).__name__ for each in model.modules()):
        raise NotImplementedError(
            f"{type(model).__name__} hides the packing of its input from its attention, so that "
            "attn_implementation='attnmux' cannot keep the sequences apart. Give it a padded batch, or use 'eager' if "
            "they may see each other"
        )


def watch_packing(model: Any) -> None:
    parameters = inspect.signature(model.forward).parameters
    if "input_ids" not in parameters or has_forward_hook(model, _after):
        return
    if model._can_set_attn_implementation() and any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        model.register_forward_pre_hook(functools.partial(_before, tuple(parameters)), with_kwargs=True)
        model.register_forward_hook(_after, with_kwargs=True)
