"""Multi-head latent attention. Short queries attend to the latent cache in place, and long ones to expanded keys."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import mla_attention as mla
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum

import attnmux
from attnmux.integrations.vllm import NAME
from attnmux.integrations.vllm._backend import CommonAnswers
from attnmux.integrations.vllm._cache import CacheUser, entry_dtype, require_kernel, without_padding

# For DeepSeek's sizes, a query costs a head 2176 FLOPs for each latent key. An expanded key costs 640, once 262144 have
# expanded it. The two meet at 170 queries.
_MOST_LATENT_QUERIES = 128


class AttnmuxMLAPrefill(MLAPrefillBackend):
    """vLLM expands the keys, the cached ones a chunk at a time, and merges the results."""

    supported_dtypes: ClassVar = CommonAnswers.supported_dtypes

    @staticmethod
    def get_name() -> str:
        return NAME

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Any:
        if output_scale is not None:
            raise ValueError("ATTNMUX does not quantise its output")
        offsets, longest = self._prefill_metadata.query_start_loc, self._prefill_metadata.max_query_len
        return attnmux.varlen_attention(
            q, k, v, offsets, offsets, longest, longest, is_causal=True, scale=self.scale,
            return_lse=return_softmax_lse, out=out,
        )  # fmt: skip

    def run_prefill_context_chunk(
        self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return attnmux.varlen_attention(
            q, k, v, chunk.query_start_loc, chunk.cu_seq_lens, chunk.max_query_len, chunk.max_seq_len,
            scale=self.scale, return_lse=True, out=out,
        )  # fmt: skip


@dataclass
class LatentStep(mla.MLACommonDecodeMetadata):
    """The requests with short queries, which lead the batch. As in `Step`, the tensors are views of vLLM's buffers."""

    query_start_loc: Tensor
    max_query_len: int


class AttnmuxMLABuilder(mla.MLACommonMetadataBuilder):
    query_len_support: ClassVar = mla.QueryLenSupport.VARLEN

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        # The two forms round differently, so for batch invariance all queries take one.
        most = vllm_config.scheduler_config.max_num_batched_tokens
        self.reorder_batch_threshold = most if envs.VLLM_BATCH_INVARIANT else _MOST_LATENT_QUERIES
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        # A shard's keys have lost their positions, so there vLLM sends only single queries to the latent cache.
        if vllm_config.parallel_config.decode_context_parallel_size > 1:
            return AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE
        return AttentionCGSupport.UNIFORM_BATCH

    def _build_decode(
        self,
        *,
        block_table_tensor: Tensor,
        seq_lens_device: Tensor,
        query_start_loc_device: Tensor,
        max_query_len: int,
        dcp_tot_seq_lens_device: Tensor | None,
        **unused: Any,
    ) -> LatentStep:
        return LatentStep(  # type: ignore[call-arg]
            block_table_tensor, seq_lens_device, dcp_tot_seq_lens_device, query_start_loc_device, max_query_len
        )


class AttnmuxMLAImpl(CacheUser, mla.MLACommonImpl):
    supports_dcp = can_return_lse_for_decode = True
    supports_pcp = False

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.supports_quant_query_input = False
        self.num_splits = 1 if envs.VLLM_BATCH_INVARIANT else None
        self.entries, self.left_columns = entry_dtype(self.kv_cache_dtype, torch.get_default_dtype()), self.kv_lora_rank
        self.is_scaled = self.entries.itemsize == 1
        if self.num_splits and self.dcp_world_size > 1:
            raise ValueError("ATTNMUX is not batch invariant with decode context parallelism")
        require_kernel(self.entries, self.head_size, self.kv_lora_rank, num_splits=self.num_splits)
        # The layer looks its prefill backend up next. Choosing ATTNMUX chooses ours, unless the user named another.
        attention = get_current_vllm_config().attention_config
        if attention.mla_prefill_backend is None:
            attention.mla_prefill_backend = MLAPrefillBackendEnum[NAME]

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        if not kv_cache.numel():
            return
        latent, slots = kv_c_normed.unsqueeze(1), slot_mapping
        if latent.shape[0] != slots.shape[0]:
            latent, k_pe, slots = without_padding(latent, k_pe, slots)
        _, _, latents, rotary, _ = self.views(kv_cache)
        scale = k_scale if self.is_scaled else None
        if self.qk_rope_head_dim:  # written as a key and a value, the two parts need no joining
            attnmux.write_kv(latent, k_pe, latents, rotary, slots, k_scale=scale, v_scale=scale)
        else:
            attnmux.write_kv(latent, None, latents, None, slots, k_scale=scale)

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, Tensor | None]:
        step, needs_lse = attn_metadata.decode, self.need_to_return_lse_for_decode
        _, _, latents, _, entries = self.views(kv_c_and_k_pe_cache)
        scale = layer._k_scale if self.is_scaled else None
        result: Any = attnmux.paged_attention(
            torch.cat(q, -1) if isinstance(q, tuple) else q, entries, latents, step.block_table, step.seq_lens,
            cu_seqlens_q=step.query_start_loc, max_seqlen_q=step.max_query_len, k_scale=scale, v_scale=scale,
            num_splits=self.num_splits, scale=self.scale, return_lse=needs_lse,
        )  # fmt: skip
        return (result[0], result[1].T) if needs_lse else (result, None)


class AttnmuxMLABackend(CommonAnswers, mla.MLACommonBackend):
    supported_kv_cache_dtypes: ClassVar = ["auto", "bfloat16", "float16", "fp8", "fp8_e4m3"]

    @staticmethod
    def get_impl_cls() -> type[AttnmuxMLAImpl]:
        return AttnmuxMLAImpl

    @staticmethod
    def get_builder_cls() -> type[AttnmuxMLABuilder]:
        return AttnmuxMLABuilder
