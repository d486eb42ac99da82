"""vLLM's attention and cache ops, with its signatures and its cache layout, on either vendor and on the CPU.

The key cache is (blocks, Hk, D / x, block_size, x), with x entries in 16 bytes, and the value cache is
(blocks, Hk, D, block_size). Kernels read and write both in place. Every function fills its arguments and returns None.

Current vLLM calls none of these. It runs on `attnmux.integrations.vllm`.
"""

from attnmux.compat.vllm._attention import paged_attention_v1, paged_attention_v2
from attnmux.compat.vllm._cache import reshape_and_cache
from attnmux.compat.vllm._merge import merge_attn_states
from attnmux.compat.vllm._rotary import batched_rotary_embedding, rotary_embedding

__all__ = [
    "batched_rotary_embedding",
    "merge_attn_states",
    "paged_attention_v1",
    "paged_attention_v2",
    "reshape_and_cache",
    "rotary_embedding",
]
