"""Wrappers round the two steps of transformers that have no interface. Under other names they change nothing."""

import functools
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

from transformers import PreTrainedModel

from attnmux.dispatch.inputs import context_parallel
from attnmux.integrations.transformers._models import selects_blocks
from attnmux.integrations.transformers._packing.positions import Positions
from attnmux.integrations.transformers._packing.stacks import counts_its_positions, watch_packing
from attnmux.integrations.transformers._packing.towers import admit_towers
from attnmux.integrations.transformers._packing.traced import known_to_rise
from attnmux.integrations.transformers._structure import host_may_read


def passing_positions(preprocess: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the first step of `create_*_mask`, which ignores position ids beside a cache or padding."""

    @functools.wraps(preprocess)
    def wrapper(config: Any, *args: Any, **kwargs: Any) -> Any:
        result = preprocess(config, *args, **kwargs)
        position_ids = args[3] if len(args) > 3 else kwargs.get("position_ids")
        if config._attn_implementation != "attnmux" or result[0] or position_ids is None:
            return result
        early_exit, padding, documents, q_length, kv_length, q_offset, kv_offset = result
        cache = args[2] if len(args) > 2 else kwargs.get("cache", kwargs.get("past_key_values"))
        # transformers has then found that the ids only rise, and a second look would wait for the device again.
        is_unpacked = documents is padding is cache is None
        # transformers takes any gap for a new document, and a rank's share of one sequence has gaps.
        if documents is not None and (context_parallel.is_active() or known_to_rise(position_ids)):
            documents = None
        if is_unpacked or (not host_may_read(position_ids) and counts_its_positions(config)):
            position_ids = documents = None  # or every traced call would be a packed one
        return early_exit, padding, None, q_length, kv_length, Positions(q_offset, position_ids, documents), kv_offset

    return wrapper


def _files(model: Any) -> list[ModuleType]:
    classes = [cls for cls in type(model).__mro__ if issubclass(cls, PreTrainedModel)]
    return [sys.modules[cls.__module__] for cls in classes if cls.__module__ in sys.modules]


def _admit_own_attention(model: Any) -> None:
    """Some models look their layers' class up by the implementation's name, and some have only one."""
    tables = [
        each
        for file in _files(model)
        for each in vars(file).values()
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
        if name == "attnmux" and selects_blocks(model.config):
            warnings.warn(
                f"{type(model).__name__} makes the mask of its sparse blocks only for 'eager' and 'sdpa', so "
                "attn_implementation='attnmux' leaves it under 'sdpa'. To serve it, use attnmux.activate()",
                stacklevel=2,
            )
            return "sdpa"
        if name == "attnmux":
            _admit_own_attention(model)
            watch_packing(model)
            for file in _files(model):
                admit_towers(file)
        return name

    return wrapper
