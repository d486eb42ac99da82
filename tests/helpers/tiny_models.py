"""Real architectures from transformers, with two layers of random weights."""

import torch

LAYERS = 2
LENGTH = 40
WINDOW = 8

_DECODER = {
    "vocab_size": 96,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_ENCODER = {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": LAYERS, "num_attention_heads": 2}
_ENCODER |= {"initializer_range": 0.1}
_TOKENS = {"vocab_size": 96, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_GEMMA4 = {"num_kv_shared_layers": 1, "layer_types": ["full_attention"] * LAYERS, "global_head_dim": 64}
_GEMMA4 |= {"vocab_size_per_layer_input": 96, "hidden_size_per_layer_input": 16}
_BART = {"d_model": 128, "init_std": 0.1} | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in {"layers": LAYERS, "attention_heads": 2, "ffn_dim": 64}.items()
}
CONFIGS = {
    "llama": _DECODER,
    "mistral": _DECODER | {"sliding_window": WINDOW},
    "gemma2": _DECODER | {"sliding_window": WINDOW, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 64},
    # Every token takes both experts, so rounding cannot change the routing.
    "gpt_oss": _DECODER | {"sliding_window": WINDOW, "num_local_experts": 2, "num_experts_per_tok": 2},
    "gpt2": _TOKENS | {"n_embd": 128, "n_layer": LAYERS, "n_head": 2, "initializer_range": 0.1},
    "bloom": _TOKENS | {"hidden_size": 128, "n_layer": LAYERS, "n_head": 2, "initializer_range": 0.1},
    "gpt_neo": _TOKENS | {"hidden_size": 128, "num_layers": LAYERS, "attention_types": [[["global", "local"], 1]]},
    "doge": _DECODER,
    "gemma4_text": _DECODER | _GEMMA4,
    "llama4_text": _DECODER | {"attention_chunk_size": WINDOW, "moe_layers": [], "intermediate_size_mlp": 64},
    "qwen2_vl_text": _DECODER
    | {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 6, 6]}, "head_dim": 32},
    "distilbert": _TOKENS | {"dim": 128, "hidden_dim": 64, "n_layers": LAYERS, "n_heads": 2, "initializer_range": 0.1},
    "bart": _TOKENS | _BART,
    "bert": _ENCODER | _TOKENS,
    "modernbert": _ENCODER | _TOKENS | {"local_attention": WINDOW, "cls_token_id": 1, "sep_token_id": 2},
    "vit": _ENCODER | {"image_size": 48, "patch_size": 8},
    "t5": _TOKENS | {"d_model": 128, "d_kv": 64, "d_ff": 64, "num_layers": LAYERS, "num_heads": 2},
}


def build(name, generates=False, implementation="eager", **changes):
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **CONFIGS[name] | changes)
    kind = transformers.AutoModelForCausalLM if generates else transformers.AutoModel
    experts = {"experts_implementation": "eager"} if name == "gpt_oss" else {}
    return kind.from_config(config, attn_implementation=implementation, **experts).eval()


def use(model, implementation):
    """As `attn_implementation=` at load does. T5's stacks hold copies of the configuration."""
    for module in model.modules():
        if hasattr(module, "config"):
            module.config._attn_implementation = implementation
    return model


def tokens(device, padding="left"):
    """Three rows, with 0, 5 and 23 tokens of padding."""
    ids = torch.randint(3, 96, (3, LENGTH), generator=torch.Generator().manual_seed(1))
    mask = torch.arange(LENGTH) >= torch.tensor([[0], [5], [23]]) * (padding is not None)
    return {
        "input_ids": ids.to(device),
        "attention_mask": (mask.flip(1) if padding == "right" else mask).long().to(device),
    }


def hidden_states(model, inputs):
    """Without those of padding, which mean nothing."""
    hidden = model(**inputs).last_hidden_state
    mask = inputs.get("decoder_attention_mask", inputs.get("attention_mask"))
    return hidden if mask is None or mask.dim() != 2 else hidden * mask[..., None]
