"""The backend: it describes each pass's batch once, and then writes and attends for each layer."""

from typing import Any

from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.radix_attention import AttentionType
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from torch import Tensor

import attnmux
from attnmux.integrations.sglang import _refusals
from attnmux.integrations.sglang._step import Step, StepBuilder


class AttnmuxBackend(AttentionBackend):
    forward_metadata: Step
    requires_eager_metadata = True  # the host's lengths say how much of the table to refill, so no graph may do that

    def __init__(self, runner: Any) -> None:
        super().__init__()
        _refusals.check(runner)
        self.req_to_token_pool, self.token_to_kv_pool = runner.req_to_token_pool, runner.token_to_kv_pool
        self.runner_ids, self._steps = runner.runner_ids, StepBuilder(runner)
        self._page_size, self._is_latent = runner.page_size, runner.use_mla_backend
        window_pool = self.kv_layers.sub_pool(IdSpaceKind.SLIDING_WINDOW)
        self._window_layers = frozenset(() if window_pool is None else window_pool.layer_ids)
        self._first_layers = [pool.layer_ids[0] for pool in self.kv_layers.sub_pools() if pool.layer_ids]
        self._memory: list[Any] = []
        self._views: dict[int, tuple[Tensor, Tensor]] = {}

    def _start(self, step: Step) -> None:
        """Making views takes as long as the rest of a layer's call, so they are kept while the pools stay put."""
        keys = [self.kv_layers.layer(layer_id).key() for layer_id in self._first_layers]
        if (memory := [(each.data_ptr(), each.shape) for each in keys]) != self._memory:
            self._memory, self._views = memory, {}
        self.forward_metadata = step

    def _make_views(self, layer_id: int, cache: Any) -> tuple[Tensor, Tensor]:
        keys, values = (each.unflatten(0, (-1, self._page_size)) for each in (cache.key(), cache.value()))
        self._views[layer_id] = keys, values  # MLA's values are a view of its keys' first columns
        return keys, values

    def init_forward_metadata(self, forward_batch: Any) -> None:
        self._start(self._steps.build(forward_batch))

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        self._steps.reserve(max_bs, max_num_tokens)

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        if not forward_batch.forward_mode.is_cuda_graph():
            raise ValueError("the attnmux attention backend supports breakable and piecewise prefill graphs, not full")
        self._start(self._steps.keep(self._steps.build(forward_batch)))

    def update_verify_buffers_to_fill_after_draft(self, spec_info: Any, cuda_graph_bs: int | None) -> None:
        """Nothing is left to do: SGLang plans a verification only once the draft has made its tree."""

    def forward_extend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> Tensor:
        if others and (unknown := [name for name, given in others.items() if given is not None]):
            raise ValueError(f"the attnmux attention backend does not support {', '.join(unknown)}")
        step, heads, width = self.forward_metadata, layer.tp_q_head_num, layer.qk_head_dim
        cache = self.kv_layers.read(layer.layer_id)  # which waits for a layer that is coming back from the host
        keys, values = self._views.get(layer.layer_id) or self._make_views(layer.layer_id, cache)
        if self._is_latent and width != keys.shape[-1]:
            return _with_expanded_keys(q.reshape(-1, heads, width), k, v, layer, step)
        k_scale, v_scale = (layer.k_scale_float, layer.v_scale_float) if keys.itemsize == 1 else (None, None)
        table, slots = step.table, forward_batch.out_cache_loc
        if layer.layer_id in self._window_layers:
            table, slots = step.window_table, step.window_slots  # type: ignore[assignment]

        if save_kv_cache and k is not None:
            if slots.shape[0] != k.shape[0]:  # between a prefill's graphs, SGLang cuts the tokens' padding off
                slots = slots[: k.shape[0]]
            if self._is_latent:
                attnmux.write_kv(k, None, keys, None, slots)
            else:
                attnmux.write_kv(k, v, keys, values, slots, k_scale=k_scale, v_scale=v_scale)
        is_packed, reach = step.offsets is not None, layer.sliding_window_size
        return attnmux.paged_attention(
            q.reshape(-1, heads, width) if is_packed else q.reshape(-1, step.queries, heads, width), keys, values,
            table, step.seq_lens, is_causal=layer.attn_type is not AttentionType.ENCODER_ONLY,
            cu_seqlens_q=step.offsets, max_seqlen_q=step.queries if is_packed else None, k_scale=k_scale,
            v_scale=k_scale if self._is_latent else v_scale, tree_mask=step.tree, scale=layer.scaling,
            window=(reach, 0) if reach > 0 else None, softcap=layer.logit_cap or None, sinks=sinks,
        ).reshape(-1, heads * layer.v_head_dim)  # fmt: skip

    forward_decode = forward_extend


def _with_expanded_keys(query: Tensor, key: Any, value: Any, layer: Any, step: Step) -> Tensor:
    """MLA's cheaper form for prompts. The model has written the cache, and chooses this only if none has a prefix."""
    if step.has_prefix or step.offsets is None:
        raise ValueError("the attnmux attention backend does not support expanded MLA keys after a cached prefix")
    offsets, longest = step.offsets, step.queries
    return attnmux.varlen_attention(
        query, key, value, offsets, offsets, longest, longest, is_causal=True, scale=layer.scaling
    ).flatten(1)
