"""What the backend cannot serve stops vLLM while it builds the model, with the reason."""

import layers
import pytest
import torch
import vllm
from layers import Buffers, building, make_builder
from vllm.distributed import parallel_state
from vllm.model_executor.layers.attention import CrossAttention, EncoderOnlyAttention

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("setting", "options", "reason"),
    [
        ({"cache_dtype": "int8_per_token_head"}, {}, "kv_cache_dtype not supported"),
        ({}, {"use_alibi_sqrt": True}, "use_alibi_sqrt is not supported by backend ATTNMUX"),
        ({}, {"dual_chunk_attention_config": {}}, "ATTNMUX does not support dual_chunk_attention_config"),
    ],
)
def test_layers(setting, options, reason):
    with building(CPU, **setting) as config, pytest.raises(ValueError, match=reason):
        layers.attention(config, **options)


@pytest.mark.parametrize(
    ("setting", "options", "reason"),
    [
        ({"cache_dtype": "fp8_e5m2"}, {}, "kv_cache_dtype not supported"),
        ({}, {"use_sparse": True}, "sparse not supported"),
        ({}, {"sliding_window": 64}, "sliding window not supported"),
    ],
)
def test_mla_layers(setting, options, reason):
    with building(CPU, "deepseek", **setting) as config, pytest.raises(ValueError, match=reason):
        layers.latent_attention(config, **options)


@pytest.mark.parametrize(
    ("trait", "reason"),
    [
        ("is_diffusion", "causal and bidirectional requests in one batch"),
        ("is_mm_prefix_lm", "partial multimodal token full attention"),
        ("rswa_window", "R-SWA"),
    ],
)
def test_models(trait, reason, monkeypatch):
    with building(CPU) as config, pytest.raises(ValueError, match=reason):
        monkeypatch.setattr(type(config.model_config), trait, property(lambda self: 1))
        layers.attention(config)


def test_needs_that_come_after_the_backend_was_chosen():
    with building(CPU) as config:
        layer = layers.attention(config)
    batch = Buffers(CPU).fill([(0, range(3))], 1, 3, causal=torch.ones(1, dtype=torch.int32))
    with pytest.raises(ValueError, match="cannot mix causal and bidirectional"):
        make_builder(config, layer, CPU).build(0, batch)
    layer.doc_range_segments = True
    with pytest.raises(ValueError, match="no spans of bidirectional attention"):
        make_builder(config, layer, CPU)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"per_layer_sliding_window": 8}, "a sliding window"),
        ({"alibi_slopes": [1.0] * layers.HEADS}, "ALiBi"),
        ({"kv_sharing_target_layer_name": "other"}, "KV sharing"),
        ({"kind": CrossAttention}, "cross attention"),
    ],
)
def test_decode_context_parallelism(options, reason, monkeypatch):
    monkeypatch.setattr(parallel_state, "get_dcp_world_size_and_rank", lambda enabled: (2, 0))
    with building(CPU) as config, pytest.raises(ValueError, match=f"decode context parallelism with {reason}"):
        layers.attention(config, **options)


def test_batch_invariance_in_an_encoder(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with building(CPU) as config, pytest.raises(ValueError, match="not batch invariant in an encoder"):
        layers.attention(config, kind=EncoderOnlyAttention)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "head_size", "reason"), [(torch.float32, 64, "float32"), (torch.half, 640, "640")])
def test_a_model_that_only_math_could_serve_on_a_gpu(dtype, head_size, reason):
    with building("cuda", dtype=dtype) as config, pytest.raises(ValueError, match=f"no kernel .*{reason}"):
        layers.attention(config, head_size)


def test_another_version_of_vllm(monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.37.0")
    with building(CPU) as config, pytest.raises(RuntimeError, match=r"supports vLLM 0\.36\.x, but found 0\.37\.0"):
        layers.attention(config)


def test_no_default_is_changed():
    with building(CPU, backend=None) as config, pytest.raises(ValueError, match="no attention backend of its own"):
        assert config.attention_config.backend is config.attention_config.mla_prefill_backend is None
        layers.attention(config)
    registry = vllm.v1.attention.backends.registry.AttentionBackendEnum
    assert [each.name for each in registry if each.is_overridden()] == ["ATTNMUX"]
