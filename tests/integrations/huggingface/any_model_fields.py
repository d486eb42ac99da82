"""Fields of configurations that no general rule can shrink, or that have no usable default."""

_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 8, "mamba_n_groups": 1, "mamba_chunk_size": 8}
_SERIES = {"prediction_length": 4, "context_length": 8, "lags_sequence": [1]}
_MUSIC = {"num_codebooks": 1, "pad_token_id": 1, "bos_token_id": 1}

# To make the default configuration at all.
NEEDED = {
    "autoformer": _SERIES,
    "informer": _SERIES,
    "time_series_transformer": _SERIES,
}

# After shrinking, also where the type is a part of another.
CHANGES = {
    "bamba": _MAMBA | {"attn_layer_indices": [1, 3]},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"] * 2},
    "mamba2": {"num_heads": 8, "head_dim": 16, "n_groups": 1, "chunk_size": 8},
    "chameleon": {"vocabulary_map": {"<image>": 120}},
    "emu3": {"vocabulary_map": {"<image>": 120}},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mimi": {"upsample_groups": 64},
    "esm": {"vocab_size": 64, "pad_token_id": 1},
    "dbrx": {"d_model": 64, "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "kolibri1_1": {"index_layers": None, "index_num_heads": 2},
    "musicgen_decoder": _MUSIC,
    "musicgen_melody_decoder": _MUSIC,
    "nemotron_h": {"n_groups": 1, "mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 8, "chunk_size": 8},
    "pop2piano": {"use_cache": False},
    "swin": {"embed_dim": 48, "hidden_size": 384, "image_size": 224, "num_heads": [2] * 4},
    "glm5_next_text": {"num_key_value_heads": 4},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["hybrid", "mamba"] * 2, "attention_hidden_size": 128, "use_mamba_kernels": False},
    "dots1": {"n_shared_experts": 1},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense"] * 4},
}
