"""A layer's attention, and its writes to the cache."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.distributed.parallel_state import get_dcp_group
from vllm.v1.attention.backend import AttentionImpl, AttentionType
from vllm.v1.attention.ops import dcp

import attnmux
from attnmux.integrations.vllm._cache import CacheUser, entry_dtype, require_kernel, without_padding
from attnmux.integrations.vllm._step import Step


class AttnmuxImpl(CacheUser, AttentionImpl[Step]):
    supports_dcp = can_return_lse_for_decode = True
    _scales: tuple[Any, Any] | None = None  # kept, since a module takes 1 µs to find each attribute

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        if unknown := [name for name, given in others.items() if given is not None]:
            raise ValueError(f"ATTNMUX does not support {', '.join(unknown)}, which this model's attention needs")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads or num_heads, head_size
        self.kv_cache_dtype, self.kv_sharing_target_layer_name = kv_cache_dtype, kv_sharing_target_layer_name
        self.scale, self.sinks, self.softcap = float(scale), sinks, logits_soft_cap or None
        self.window = None if sliding_window is None else (sliding_window - 1, sliding_window - 1)
        self.alibi_slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        self.num_splits = 1 if envs.VLLM_BATCH_INVARIANT else None
        self.entries, self.left_columns = entry_dtype(kv_cache_dtype, torch.get_default_dtype()), head_size
        self.has_cache = attn_type not in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)

        if self.num_splits and (not self.has_cache or self.dcp_world_size > 1):
            raise ValueError("ATTNMUX is not batch invariant in an encoder, or with decode context parallelism")
        if self.has_cache:
            slope, sink = (None if each is None else torch.zeros(1) for each in (alibi_slopes, sinks))
            options = {"window": self.window, "softcap": self.softcap, "alibi_slopes": slope, "sinks": sink}
            require_kernel(self.entries, head_size, head_size, num_splits=self.num_splits, **options)
        if self.has_cache and self.dcp_world_size > 1:
            # A shard's keys have lost their positions, and the new keys must be the ones that this layer is given.
            needs = {
                "a sliding window": sliding_window is not None,
                "ALiBi": alibi_slopes is not None,
                "KV sharing": kv_sharing_target_layer_name is not None,
                "cross attention": attn_type == AttentionType.ENCODER_DECODER,
            }
            if refused := [name for name, is_needed in needs.items() if is_needed]:
                raise ValueError(f"ATTNMUX cannot combine decode context parallelism with {' or '.join(refused)}")
            is_all_to_all = get_current_vllm_config().parallel_config.dcp_comm_backend == "a2a"
            self._combine = dcp.dcp_a2a_lse_reduce if is_all_to_all else dcp.cp_lse_ag_out_rs

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        self._scales = None  # a checkpoint's loader may replace the tensors

    def _find_scales(self, layer: Any) -> tuple[Any, Any]:
        self._scales = (layer._k_scale, layer._v_scale) if self.entries.itemsize == 1 else (None, None)
        return self._scales

    def do_kv_cache_update(self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slots: Tensor) -> None:
        if not (self.has_cache and kv_cache.numel()):
            return
        if key.shape[0] != slots.shape[0]:
            key, value, slots = without_padding(key, value, slots)
        _, _, keys, values, _ = self.views(kv_cache)
        k_scale, v_scale = self._scales or self._find_scales(layer)
        attnmux.write_kv(key, value, keys, values, slots, k_scale=k_scale, v_scale=v_scale)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Step | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise ValueError("ATTNMUX does not quantise its output")
        step = attn_metadata
        if step is None:  # vLLM is measuring the model's memory
            return output.zero_()
        if not self.has_cache:
            return self._among_new_tokens(query, key, value, step, is_causal=False, out=output)
        _, _, keys, values, _ = self.views(kv_cache)
        k_scale, v_scale = self._scales or self._find_scales(layer)
        if step.shard_lens is None:
            return attnmux.paged_attention(
                query, keys, values, step.block_table, step.seq_lens, is_causal=step.causal,
                cu_seqlens_q=step.query_start_loc, max_seqlen_q=step.max_query_len, k_scale=k_scale, v_scale=v_scale,
                num_splits=self.num_splits, scale=self.scale, window=self.window, softcap=self.softcap,
                alibi_slopes=self.alibi_slopes, sinks=self.sinks, out=output,
            )  # fmt: skip

        # All the group's heads meet this rank's shard, and the shards' results go back to the heads' owners. The new
        # tokens are a part of their own, which alone counts the sinks.
        group = get_dcp_group()
        shard, shard_lse = attnmux.paged_attention(
            group.all_gather(query.contiguous(), dim=1), keys, values, step.block_table, step.shard_lens,
            is_causal=False, cu_seqlens_q=step.query_start_loc, max_seqlen_q=step.max_query_len, k_scale=k_scale,
            v_scale=v_scale, scale=self.scale, softcap=self.softcap, return_lse=True,
        )  # fmt: skip
        past, past_lse = self._combine(shard, shard_lse.T, group, return_lse=True)
        new, new_lse = self._among_new_tokens(query, key, value, step, is_causal=step.causal, return_lse=True)
        return output.copy_(attnmux.merge_attn_states([past, new], [past_lse, new_lse.T])[0])

    def _among_new_tokens(self, query: Tensor, key: Tensor, value: Tensor, step: Step, **options: Any) -> Any:
        offsets, longest = step.query_start_loc, step.max_query_len
        return attnmux.varlen_attention(
            query, key, value, offsets, offsets, longest, longest, scale=self.scale, window=self.window,
            softcap=self.softcap, alibi_slopes=self.alibi_slopes, sinks=self.sinks, **options,
        )  # fmt: skip
