"""The whole engine in this process, with batches so small that prompts are cut into chunks."""

import contextlib

from vllm import LLM

STEP_TOKENS = 48
# Graphs for any batch of up to 4 and 24 tokens: most replays are padded, and longer batches run without one.
GRAPHS = {"cudagraph_mode": "FULL", "prefill_cudagraph_capture_token_sizes": [4, 24]}
GRAPHS["decode_cudagraph_capture_request_sizes"] = [4]


@contextlib.contextmanager
def running(model, **options):
    defaults = {
        "attention_backend": "ATTNMUX",
        "dtype": "float32",
        "skip_tokenizer_init": True,
        "kernel_config": {"enable_jit_warmup": False},
        "compilation_config": dict(GRAPHS),
        "block_size": 16,
        "max_num_batched_tokens": STEP_TOKENS,
        "max_num_seqs": 4,
        "max_model_len": 256,
        "kv_cache_memory_bytes": 2**23,
    }
    engine = LLM(str(model), **defaults | options)
    try:
        yield engine
    finally:
        engine.llm_engine.engine_core.shutdown()
