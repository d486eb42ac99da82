"""What the backend cannot serve. SGLang asks a backend nothing, so it looks at the model and the settings itself."""

from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.runtime_context import get_exec, get_parallel, get_spec

from attnmux.integrations._engines import kernel_refusal

_SPECULATION = ("NONE", "NGRAM", "EAGLE", "EAGLE3", "STANDALONE")


def verifies_trees(runner: Any) -> bool:
    """Otherwise the drafts are a chain, which the causal limit serves."""
    return runner.spec_algorithm.is_ngram() or (get_spec().speculative_eagle_topk or 1) > 1


def check(runner: Any) -> None:
    layers = [module for module in runner.model.modules() if isinstance(module, RadixAttention)]
    needs = [*_of_settings(runner), *_of_caches(runner), *(need for each in layers for need in _of_layer(runner, each))]
    if refused := dict.fromkeys(name for name, is_needed in needs if is_needed):
        raise ValueError(f"the attnmux attention backend does not support {'; '.join(refused)}")
    kinds = {
        (each.qk_head_dim, each.v_head_dim, each.logit_cap or None, each.sliding_window_size > 0) for each in layers
    }
    for head_dim, value_dim, softcap, has_window in kinds:
        sizes = runner.dtype, runner.token_to_kv_pool.dtype, head_dim, value_dim
        window = (1, 0) if has_window else None
        if refusal := kernel_refusal(torch.device(runner.device), *sizes, softcap=softcap, window=window):
            raise ValueError(refusal)


def _of_settings(runner: Any) -> Iterator[tuple[str, bool]]:
    settings, parallel, algorithm = get_exec(), get_parallel(), runner.spec_algorithm.name
    yield f"speculation by {algorithm}", algorithm not in _SPECULATION
    yield "a draft model: name another backend with --speculative-draft-attention-backend", runner.is_draft_worker
    yield "context parallelism", parallel.attn_cp_size > 1 or parallel.attn_dcp_size > 1
    yield "data-parallel attention", parallel.attn_dp_size > 1
    yield "two-batch overlap", settings.overlap.enable_two_batch_overlap
    yield "deterministic inference", settings.deterministic.enable_deterministic_inference
    yield "diffusion language models", settings.dllm.dllm_algorithm is not None
    yield "multi-item scoring", settings.features.enable_mis
    yield "a window that keeps the whole prompt", runner.prefill_aware_swa
    # These models hand their masks to SGLang's Triton backend alone, and run causally on any other.
    yield "bidirectional images", runner.model_config.is_multimodal and hasattr(runner.model, "prepare_attn_masks")
    yield "unified memory", runner.runner_ids.is_translating


def _of_caches(runner: Any) -> Iterator[tuple[str, bool]]:
    router = runner.token_to_kv_pool.layer_router
    for cache in (router.view(each.name) for each in router.sub_pools()):
        kind = type(cache)  # the subclasses are sparse, sharded or block-scaled
        yield f"a KV cache of type {kind.__name__}", kind not in (MHATokenToKVPool, MLATokenToKVPool)
        if kind is MHATokenToKVPool:
            yield f"the KV cache layout {cache.kv_cache_layout}", cache.kv_cache_layout != "nhd"
            yield "a block-scaled KV cache", cache.is_quantized_kv_cache


def _of_layer(runner: Any, layer: Any) -> Iterator[tuple[str, bool]]:
    has_window = layer.sliding_window_size > 0
    yield "cross attention", layer.is_cross_attention
    yield "bidirectional prompts in a decoder", layer.attn_type == AttentionType.DECODER_BIDIRECTIONAL
    yield "a sliding window in an encoder", has_window and layer.attn_type == AttentionType.ENCODER_ONLY
    # attnmux's window goes by a draft's slot, and not by its depth in the tree.
    yield "trees of drafts with a sliding window", has_window and verifies_trees(runner)
    yield "an anchored window", layer.window_anchor_at_start
    yield "chunked local attention", layer.use_irope
    yield "attention temperature", layer.xai_temperature_len > 0
    yield f"capping logits by {layer.logit_capping_method}", layer.logit_capping_method != "tanh"
    yield f"positions encoded by {layer.pos_encoding_mode}", layer.pos_encoding_mode != "NONE"
    yield f"an output in {layer.out_dtype}", layer.out_dtype not in (None, runner.dtype)
    # Where the model expands its keys, it writes the cache itself, with no scale.
    yield "a scaled MLA cache", runner.use_mla_backend and layer.k_scale_float not in (None, 1.0)
