"""Builds a tiny random model of any type that transformers has, by shrinking its default configuration."""

import copy
import importlib
import re

import torch
import transformers
from any_model_fields import CHANGES, NEEDED
from transformers.models.auto import configuration_auto, modeling_auto

MOST_PARAMETERS = 40_000_000
VOCABULARY = 128
LAYERS = 4  # enough for the patterns that put full attention in every fourth layer
WINDOW = 5

_DEPTH = r"(\w+_)?(num_hidden_layers|num_layers|n_layers?|num_blocks|depth)|(num_)?(en|de)coder_layers|layers"
# Each rule is a pattern for a field's name, and the most that the field may be.
_ALWAYS = {
    _DEPTH: LAYERS,
    r"\w*(intermediate_size|intermediate_dim|ffn_dim|ffn_hidden_size|mlp_dim|ff_dim|feedforward)\w*": 32,
    r"d_ff|dff|n_inner|d_inner": 32,
    r"encoder_hash_byte_group_vocab|codebook_size|base_channels|upsample_initial_channel": 64,
    r"\w*vocab_size\w*": VOCABULARY,
    r"(num|n|moe_num)_(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts|experts_per_token": 2,
    r"n_group|num_group|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"num_kv_shared_layers": 0,
    r"sliding_window(_size)?|attention_chunk_size|attention_window_size": WINDOW,
    r"local_attention|index_topk": 8,
    r"max_position_embeddings": 2048,
    r"max_source_positions|image_size": 64,
}
_WIDTH = r"(\w+_)?(hidden_size|hidden_dim|embed_dim|embedding_size|embedding_dim|d_model)|n_embd|dim|emb_dim|d_embed"
_HEADS = r"(\w+_)?(attention_heads|num_heads|n_heads?)|heads"
_KEY_HEADS = r"(\w+_)?(key_value_heads|num_kv_heads|kv_n_heads)"
# Some configurations have no default for these.
_REQUIRED = r"head_dim|num_key_value_heads|vocab_size|\w*intermediate_size|\w+_experts(_per_tok)?"
_RANKS = r"\w+_lora_rank"


def _limits(config, plan):
    """Fields depend on each other in too many ways for one set of limits, so there are several to try."""
    limits = dict(_ALWAYS)
    if "all layers" in plan:
        del limits[_DEPTH], limits[r"num_kv_shared_layers"]
    if "all tokens" in plan:
        del limits[r"\w*vocab_size\w*"]
    if "narrow" in plan:
        limits |= {_WIDTH: 64, _HEADS: 4, _KEY_HEADS: 2, _RANKS: 16, r"(\w+_)?head_dim|d_kv|d_head|kv_channels": 16}
        if "no groups" in plan:
            limits[_KEY_HEADS] = 4
    elif "few heads" in plan:
        width, heads = (_field(config, pattern) for pattern in (_WIDTH, _HEADS))
        head_dim = getattr(config, "head_dim", None) or (width // heads if width and heads else 32)
        limits |= {_WIDTH: 2 * head_dim, _HEADS: 2, _KEY_HEADS: 2, _RANKS: 16}
    elif "same widths" in plan:
        limits |= {_WIDTH: 96, _HEADS: 2, _KEY_HEADS: 2, _RANKS: 16}
    elif "one layer" in plan:
        limits[_DEPTH] = 1
    return limits


def _field(config, pattern):
    return next(
        (value for name, value in vars(config).items() if type(value) is int and re.fullmatch(pattern, name)), None
    )


def _shrink(config, plan):
    """Keywords for the configuration's class."""
    limits, fields = _limits(config, plan), {}
    depth = getattr(config, "num_hidden_layers", None) or _field(config, _DEPTH)
    for name, value in vars(config).items():
        if name.startswith("_") or name in ("transformers_version", "ignore_keys_at_rope_validation"):
            continue
        limit = next((limit for pattern, limit in limits.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            value = _shrink(value, plan) | {"model_type": value.model_type}
        elif value is None and re.fullmatch(_REQUIRED, name) and "filled" in plan:
            value = limit
        elif type(value) is int and limit is not None:
            value = min(value, limit)
        elif type(value) is int and re.search(r"token_(id|index)$|_token$|^pad_index$", name):
            value = value if value < VOCABULARY or "all tokens" in plan else VOCABULARY - 1 - value % 16
        elif (
            isinstance(value, (list, tuple))
            and _DEPTH in limits
            and type(depth) is int
            and len(value) == depth > LAYERS
        ):
            value = [*value[: LAYERS - 1], next((each for each in value if each not in value[: LAYERS - 1]), value[-1])]
            value = value[-limits[_DEPTH] :]
        elif name == "depths" and isinstance(value, (list, tuple)):
            value = [min(each, 2) for each in value]
        fields[name] = copy.deepcopy(value)
    return fields | copy.deepcopy(CHANGES.get(config.model_type, {}))


PLANS = [
    {"narrow"},
    {"narrow", "no groups", "filled"},
    {"few heads"},
    {"few heads", "filled"},
    {"same widths"},
    {"narrow", "all layers"},
    {"narrow", "all tokens"},
    {"few heads", "all layers", "all tokens"},
    set(),
    {"one layer"},
]


def model_types():
    return sorted(configuration_auto.CONFIG_MAPPING_NAMES)


def model_class(model_type):
    config_class = transformers.CONFIG_MAPPING[model_type]
    if model_type in modeling_auto.MODEL_MAPPING_NAMES:
        found = transformers.MODEL_MAPPING[config_class]
        return found[0] if isinstance(found, tuple) else found
    module = importlib.import_module(config_class.__module__.replace(".configuration_", ".modeling_"))
    for each in vars(module).values():
        if getattr(each, "config_class", None) is config_class and each.forward is not torch.nn.Module.forward:
            return each
    raise LookupError("no model takes this configuration")


def tiny_config(model_type, plan):
    config_class = transformers.CONFIG_MAPPING[model_type]
    return config_class(**_shrink(config_class(**copy.deepcopy(NEEDED.get(model_type, {}))), plan))


def build(model_type, plan, implementation):
    return (
        model_class(model_type)
        ._from_config(tiny_config(model_type, plan), attn_implementation=implementation, dtype=torch.float32)
        .eval()
    )


def build_random(model_type, plan):
    """Under "eager". The usual small weights and closed gates would hide what attention does."""
    with torch.device("meta"):
        size = sum(each.numel() for each in build(model_type, plan, "eager").parameters())
    if size > MOST_PARAMETERS:
        raise MemoryError(f"{size} parameters")
    torch.manual_seed(0)
    model = build(model_type, plan, "eager").requires_grad_(False)
    for parameter in model.parameters():
        if parameter.is_floating_point() and parameter.dim() > 1 and parameter.numel():
            parameter.normal_(0, (parameter.shape[-1] if parameter.dim() < 4 else parameter[0].numel()) ** -0.5)
        elif parameter.is_floating_point() and not parameter.any():
            parameter.normal_(0, 0.3)
    return model
