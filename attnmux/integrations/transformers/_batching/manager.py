"""Has transformers' manager accept our name, and plan for it as for FlashAttention. Other names go as they did."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers.generation.continuous_batching import cache, continuous_api, initialization

from attnmux._private import has_forward_hook
from attnmux.integrations.transformers._batching.batch import Batch
from attnmux.integrations.transformers._batching.probe import attends_over_its_cache, stand_in


def _is_ours(config: Any) -> bool:
    return config is not None and config._attn_implementation == "attnmux"


def _before_forward(model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if not _is_ours(model.config) or not isinstance(kwargs.get("cache"), cache.PagedAttentionCache):
        return None
    return args, kwargs | stand_in(Batch(kwargs, model._attnmux_in_place), kwargs["input_ids"].device)


def _keep_name(original: Callable[..., None], manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    if not _is_ours(model.config):
        original(manager, model, *args, **kwargs)
    elif not has_forward_hook(model, _before_forward):
        model._attnmux_in_place = attends_over_its_cache(model.eval())
        model.register_forward_pre_hook(_before_forward, with_kwargs=True, prepend=True)


def _start(original: Callable[..., None], manager: Any, *args: Any, **kwargs: Any) -> None:
    original(manager, *args, **kwargs)
    if _is_ours(manager.model.config) and not manager.model._attnmux_in_place:
        manager.continuous_batching_config.max_blocks_per_request = 0  # with a block table, nothing can be gathered


def _settled(original: Callable[..., Any], manager: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers 5.17 clears its inputs on the default stream, and waits only for its own. On a busy GPU that would
    clear the first batch."""
    processor = original(manager, *args, **kwargs)
    if _is_ours(manager.model.config) and manager.model.device.type == "cuda":
        torch.cuda.synchronize(manager.model.device)
    return processor


def _needs_no_mask(original: Callable[..., bool], config: Any = None, *args: Any, **kwargs: Any) -> bool:
    """That is what "flash" means here. It turns CUDA graphs and asynchronous batching on."""
    return _is_ours(config) or original(config, *args, **kwargs)


def _allow_block_table(original: Callable[..., None], config: Any, batching: Any, *args: Any, **kwargs: Any) -> None:
    if not _is_ours(config):
        original(config, batching, *args, **kwargs)
        return
    kinds = getattr(config, "layer_types", None)
    if "sliding_attention" in kinds if kinds else getattr(config, "sliding_window", None) is not None:
        batching.max_blocks_per_request = 0  # transformers makes no table of a ring


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name, None)
    if original is not None:  # no version has all the names
        setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))


def admit() -> None:
    _wrap(continuous_api.ContinuousBatchingManager, "switch_to_cb_friendly_attn", _keep_name)
    _wrap(continuous_api.ContinuousBatchingManager, "__init__", _start)
    _wrap(continuous_api.ContinuousBatchingManager, "_create_batch_processor", _settled)
    _wrap(initialization, "ensure_block_table_is_available", _allow_block_table)
    _wrap(initialization, "ensure_decode_fast_path_is_available", _allow_block_table)
    _wrap(initialization, "is_flash_attention_requested", _needs_no_mask)
    _wrap(cache, "is_flash_attention_requested", _needs_no_mask)
