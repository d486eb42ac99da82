"""What a model's classes say about its attention."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedModel

_NO_FORWARD = torch.nn.Module.forward


def _descendants(cls: Any) -> Iterator[Any]:
    for child in cls.__subclasses__():
        yield child
        yield from _descendants(child)


def _runs_fused(model: Any) -> bool:
    return bool(model._supports_sdpa or model._supports_flash_attn) and model._can_set_attn_implementation()


@functools.cache
def _traits(config_class: Any) -> frozenset[str]:
    models = [model for model in _descendants(PreTrainedModel) if model.config_class is config_class]
    forwards = [
        set(inspect.signature(model.forward).parameters) for model in models if model.forward is not _NO_FORWARD
    ]
    traits = {
        "has a model": bool(forwards),
        "takes tokens": any(names & {"input_ids", "decoder_input_ids"} for names in forwards),
        "takes two runs of tokens": any(names >= {"input_ids", "decoder_input_ids"} for names in forwards),
        # Other models were written for "eager" alone, which never looks at `is_causal`.
        "keeps its flags": not models or any(map(_runs_fused, models)),
    }
    return frozenset(name for name, holds in traits.items() if holds)


@torch.compiler.assume_constant_result
def _has(config_class: Any, trait: str) -> bool:
    return trait in _traits(config_class)


def reads_tokens(config: Any) -> bool:
    """Whether this configures a stack over the caller's tokens, and not a tower over images or sound."""
    if config is None:
        return True
    return _has(type(config), "takes tokens") if _has(type(config), "has a model") else hasattr(config, "vocab_size")


def trusts_flags(config: Any) -> bool:
    """Whether this configuration's layers may be causal with no mask. Such a stack always gets one when it asks."""
    return reads_tokens(config) and _has(type(config), "keeps its flags")


def selects_blocks(config: Any) -> bool:
    """Whether some layer picks blocks of keys, as MiniMax-M3's do. Under our name it would hand over no mask."""
    kinds = set(getattr(config, "layer_types", None) or ())
    return hasattr(config, "index_topk_blocks") and not kinds <= {"full_attention", "sliding_attention"}


def causal_without_mask(module: Any, is_causal: bool | None) -> bool:
    """For a layer that was run apart from its model, or whose mask a hook took away, as context parallelism does."""
    config = getattr(module, "config", None)
    if not trusts_flags(config):
        return False
    return bool(getattr(module, "is_causal", config is None and is_causal)) and is_causal is not False


def _crosses(module: Any) -> bool:
    """For attention that is not causal: models say it in three ways."""
    flagged = getattr(module, "is_cross_attention", False) or getattr(module, "is_decoder", False)
    return bool(flagged) or "Cross" in type(module).__name__


def attends_to_own_tokens(module: Any, causal: bool) -> bool:
    """Whether the queries and the keys are both the caller's tokens, which are what packing describes."""
    config = getattr(module, "config", None)
    if not reads_tokens(config):
        return False
    return causal or not (_crosses(module) or getattr(config, "is_encoder_decoder", False))


def encodes_for_a_decoder(module: Any, causal: bool) -> bool:
    """Whether this is the self-attention of a text encoder whose model has a second run of tokens."""
    config = getattr(module, "config", None)
    if causal or _crosses(module) or not getattr(config, "is_encoder_decoder", False):
        return False
    return _has(type(config), "takes two runs of tokens")
