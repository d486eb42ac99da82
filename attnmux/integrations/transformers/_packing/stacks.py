"""Hooks on the models that take tokens, since some keep packing from both their mask and their layers."""

import functools
import inspect
import threading
from typing import Any

import torch
from transformers import PreTrainedModel

from attnmux._private import has_forward_hook
from attnmux.integrations.transformers._lazy import LazyMask
from attnmux.integrations.transformers._models import reads_tokens
from attnmux.integrations.transformers._packing.arguments import packing_keywords
from attnmux.integrations.transformers._packing.positions import cuts_a_row, refuse_if

_thread = threading.local()
_told_in_a_graph: set[type] = set()  # a graph cannot say so each time that it runs


@torch.compiler.assume_constant_result
def _note_while_tracing(kind: type) -> None:
    _told_in_a_graph.add(kind)


def note_offsets_arrived(receiver: Any) -> None:
    """This layer, or the mask of this configuration, has been told of the packing."""
    if torch.compiler.is_compiling():
        _note_while_tracing(type(receiver))
    else:
        _thread.arrived = True


def counts_its_positions(config: Any) -> bool:
    """Whether the running stack was given no position ids. Under Dynamo, `known_to_rise` answers instead."""
    return not torch.compiler.is_dynamo_compiling() and getattr(_thread, "counting", None) is config


def _is_packed(kwargs: dict[str, Any]) -> bool:
    return kwargs.get("cu_seq_lens_q") is not None or "attnmux_packing" in kwargs


def _forget_packing(mask: Any) -> None:
    """A mask that the caller made may serve many passes, beside tensors that were refilled in between."""
    for each in mask.values() if isinstance(mask, dict) else (mask,):
        if isinstance(each, LazyMask):
            each.memo = None


def _stacks(model: Any) -> list[Any]:
    return [each for each in model.modules() if isinstance(each, PreTrainedModel) and reads_tokens(each.config)]


def _before(names: tuple[str, ...], model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if model.config._attn_implementation != "attnmux":
        return None
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    if "decoder_input_ids" not in names:
        kwargs = {**kwargs, **packing_keywords(model, given)}
    if not torch.compiler.is_dynamo_compiling():
        counts = "position_ids" in names and "decoder_input_ids" not in names and given.get("position_ids") is None
        _thread.counting = model.config if counts else None
    if not torch.compiler.is_compiling():
        _forget_packing(given.get("attention_mask"))
        if _is_packed(kwargs):
            _thread.arrived = False
    return args, kwargs


def _after(model: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
    if not torch.compiler.is_dynamo_compiling():
        _thread.counting = None
    if torch.compiler.is_compiling() or output is None or not _is_packed(kwargs) or getattr(_thread, "arrived", True):
        return
    if any({type(each), type(getattr(each, "config", each))} & _told_in_a_graph for each in model.modules()):
        return
    served = all(each.config._attn_implementation == "attnmux" for each in _stacks(model))
    if not served or not any("Attention" in type(each).__name__ for each in model.modules()):
        return
    message = (
        f"{type(model).__name__} hides the packing of its input from its attention, so that "
        "attn_implementation='attnmux' cannot keep the sequences apart. Give it a padded batch, or use 'eager' if they "
        "may see each other"
    )
    if "attnmux_packing" not in kwargs:
        raise NotImplementedError(message)
    offsets, _, length = kwargs["attnmux_packing"]
    refuse_if(cuts_a_row(offsets, length), NotImplementedError, message)


def watch_packing(model: Any) -> None:
    parameters = inspect.signature(model.forward).parameters
    if "input_ids" not in parameters or has_forward_hook(model, _after):
        return
    if model._can_set_attn_implementation() and any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        model.register_forward_pre_hook(functools.partial(_before, tuple(parameters)), with_kwargs=True)
        model.register_forward_hook(_after, with_kwargs=True, always_call=True)
