"""One step's batch, which vLLM builds once for all the layers that share a block table."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.distributed.parallel_state import get_dcp_world_size_and_rank
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder, CommonAttentionMetadata
from vllm.v1.attention.backends.utils import get_dcp_local_seq_lens


@dataclass
class Step:
    """A graph keeps the step that it was captured with, so each tensor is a view of a buffer that is refilled in place.

    Rows that pad a graph's batch have no queries, and its padding tokens lie past the last offset and have slot -1.
    attnmux reads no index for them, and gives them zeros. The names are those that vLLM's wrappers expect.
    """

    query_start_loc: Tensor
    max_query_len: int  # only chooses between kernels, either of which is right on any batch
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool
    shard_lens: Tensor | None  # under decode context parallelism, this rank's share of the keys before the new ones


class StepBuilder(AttentionMetadataBuilder[Step]):
    _cudagraph_support: ClassVar = AttentionCGSupport.ALWAYS

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers, model = vllm_config.compilation_config.static_forward_context, vllm_config.model_config
        for name in layer_names:  # some models ask for these only after the backend has been chosen
            layer = layers[name]
            if getattr(layer, "doc_range_segments", False) or (model.is_mm_prefix_lm and layer.use_mm_prefix):
                raise ValueError(f"ATTNMUX has no spans of bidirectional attention, which {name} needs")
        self._ranks, self._rank = get_dcp_world_size_and_rank(kv_cache_spec.dcp_sharded)
        self._shard_lens = torch.zeros(vllm_config.scheduler_config.max_num_seqs, dtype=torch.int32, device=device)
        self.supports_draft_decode_metadata_update = self._ranks == 1

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Step:
        batch, rows = common_attn_metadata, common_attn_metadata.num_reqs
        if isinstance(batch.causal, Tensor):
            raise ValueError("ATTNMUX cannot mix causal and bidirectional requests in a batch, as this model does")
        offsets, seq_lens, shard_lens = batch.query_start_loc[: rows + 1], batch.seq_lens[:rows], None
        if self._ranks > 1:
            interleave = self.vllm_config.parallel_config.cp_kv_cache_interleave_size
            lengths = get_dcp_local_seq_lens(seq_lens - offsets.diff(), self._ranks, self._rank, interleave)
            shard_lens = self._shard_lens[:rows].copy_(lengths)
        table = batch.block_table_tensor[:rows]
        return Step(offsets, batch.max_query_len, seq_lens, table, batch.slot_mapping, batch.causal, shard_lens)

    def update_draft_decode_metadata(self, metadata: Step) -> None:
        """A step holds nothing but vLLM's own buffers, so a drafter may run all its steps in one graph."""
