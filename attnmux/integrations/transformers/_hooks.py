"""Wrappers round the two steps of transformers that have no interface. Under other names they change nothing."""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from attnmux.dispatch import context_parallel
from attnmux.integrations.transformers._packing import Positions, packed_by_positions
from attnmux.integrations.transformers._traced import known_to_rise


def passing_positions(preprocess: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the first step of `create_*_mask`, which ignores position ids beside a cache or padding."""

    @functools.wraps(preprocess)
    def wrapper(config: Any, *args: Any, **kwargs: Any) -> Any:
        result = preprocess(config, *args, **kwargs)
        position_ids = args[3] if len(args) > 3 else kwargs.get("position_ids")
        if config._attn_implementation != "attnmux" or result[0] or position_ids is None:
            return result
        early_exit, padding, documents, q_length, kv_length, q_offset, kv_offset = result
        # transformers takes any gap for a new document, and a rank's share of one sequence has gaps.
        if documents is not None and (context_parallel.is_active() or known_to_rise(position_ids)):
            documents = None
        return early_exit, padding, None, q_length, kv_length, Positions(q_offset, position_ids, documents), kv_offset

    return wrapper


def _find_packing(names: tuple[str, ...], model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs before a stack's forward, as some stacks show their position ids to neither the mask nor the layers."""
    if model.config._attn_implementation != "attnmux":
        return None
    given = {**dict(zip(names, args)), **kwargs}  # noqa: B905
    position_ids, padding = given.get("position_ids"), given.get("attention_mask")
    tokens = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
    if position_ids is None or not isinstance(tokens, Tensor) or tokens.dim() < 2:
        return None
    batch, length = tokens.shape[:2]
    if length == 1 or any(isinstance(child, PreTrainedModel) for child in model.children()):
        return None
    if padding is not None and not (isinstance(padding, Tensor) and padding.shape == (batch, length)):
        return None
    cache = given.get("past_key_values") if given.get("cache") is None else given["cache"]
    cached = cache.get_seq_length() if hasattr(cache, "get_seq_length") else 0  # type: ignore[union-attr]
    offsets = packed_by_positions(position_ids, batch, length, padding, cached)
    return None if offsets is None else (args, {**kwargs, "attnmux_packing": (offsets, length)})


def _watch_positions(model: Any) -> None:
    parameters = inspect.signature(model.forward).parameters
    if not {"input_ids", "position_ids"} <= parameters.keys() or "decoder_input_ids" in parameters:
        return
    watched = any(getattr(hook, "func", None) is _find_packing for hook in model._forward_pre_hooks.values())
    if not watched and any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        model.register_forward_pre_hook(functools.partial(_find_packing, tuple(parameters)), with_kwargs=True)


def _admit_own_attention(model: Any) -> None:
    """Some models look their layers' class up by the implementation's name, and some have only one."""
    tables = [
        each
        for cls in type(model).__mro__
        if issubclass(cls, PreTrainedModel) and cls.__module__ in sys.modules
        for each in vars(sys.modules[cls.__module__]).values()
        if isinstance(each, dict) and isinstance(each.get("eager"), type)
    ]
    for table in tables:
        table.setdefault("attnmux", table["eager"])
    if tables or not model._can_set_attn_implementation():
        warnings.warn(
            f"{type(model).__module__} does not use transformers' attention interface in some or all layers, and "
            "attn_implementation='attnmux' leaves those as under 'eager'. To serve them, use "
            "attn_implementation='sdpa' under attnmux.activate(), or torch.compile(model, backend='attnmux')",
            stacklevel=2,
        )


def preparing_models(choose: Callable[..., str]) -> Callable[..., str]:
    """Wraps the check that a model makes of its implementation's name, before it builds its layers."""

    @functools.wraps(choose)
    def wrapper(model: Any, *args: Any, **kwargs: Any) -> str:
        name = choose(model, *args, **kwargs)
        if name == "attnmux":
            _admit_own_attention(model)
            _watch_positions(model)
        return name

    return wrapper
