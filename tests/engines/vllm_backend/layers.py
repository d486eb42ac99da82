"""vLLM's attention layers with no engine around them, on either device."""

import contextlib
import functools
import tempfile

import torch
from engine_models import CONFIGS
from vllm.config import CacheConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention import selector
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import KVCacheLayout

HEADS, KV_HEADS, BLOCK, MOST_REQUESTS, MOST_TOKENS, COLUMNS = 8, 2, 16, 6, 256, 32
LATENT, ROTARY, PAGES = 512, 64, 1 + MOST_REQUESTS * COLUMNS


@functools.cache
def _model_config(name):
    load_general_plugins()
    current_platform.pre_register_and_update()
    config = CONFIGS[name]()
    config.architectures = [type(config).__name__.replace("Config", "ForCausalLM")]
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        return ModelConfig(folder, dtype="bfloat16", skip_tokenizer_init=True, max_model_len=COLUMNS * BLOCK)


@contextlib.contextmanager
def building(device, model="gpt-oss", cache_dtype="auto", dtype=torch.bfloat16, backend="ATTNMUX"):
    """The setting in which vLLM builds a model."""
    config = VllmConfig(
        model_config=_model_config(model),
        cache_config=CacheConfig(block_size=BLOCK, cache_dtype=cache_dtype),
        attention_config={"backend": backend},
        kernel_config={"enable_jit_warmup": False},
    )
    selector._cached_get_attn_backend.cache_clear()
    with set_current_vllm_config(config), set_default_torch_dtype(dtype), torch.device(device):
        yield config


def attention(config, head_size=64, kind=Attention, **options):
    return kind(HEADS, head_size, 0.2, num_kv_heads=KV_HEADS, cache_config=config.cache_config, prefix="0", **options)


def latent_attention(config, rotary=ROTARY, **options):
    expansion = torch.nn.Linear(LATENT, HEADS * 256)
    sizes = 128, rotary, 128, None, LATENT
    return MLAAttention(HEADS, 0.07, *sizes, expansion, cache_config=config.cache_config, prefix="0", **options)


def make_builder(config, layer, device, spec=None):
    spec = spec or layer.get_kv_cache_config(config).spec
    return layer.attn_backend.get_builder_cls()(spec, ["0"], config, device)


def new_cache(layer, device, heads, columns, layout=KVCacheLayout.LBNHC):
    """One of two layers' caches, full of NaN."""
    sizes, order = (2, PAGES, heads, BLOCK, columns), layout.stride_order
    memory = torch.empty([sizes[axis] for axis in order], dtype=layer.impl.entries, device=device)
    memory.view(torch.uint8).fill_(255)
    cache = memory.permute([order.index(axis) for axis in range(5)])[1]
    return cache.view(torch.uint8) if cache.itemsize == 1 else cache


def projections(device, head_size=64, value_size=64):
    """Slices of one tensor, as a fused projection gives."""
    widths = HEADS * head_size, KV_HEADS * head_size, KV_HEADS * value_size
    fused = torch.zeros(MOST_TOKENS, sum(widths), dtype=torch.bfloat16, device=device)
    heads = HEADS, KV_HEADS, KV_HEADS
    return [part.unflatten(1, (count, -1)) for part, count in zip(fused.split(widths, 1), heads, strict=True)]


class Buffers:
    """The runner's buffers, filled and padded as it does. Where it leaves stale entries, these have bad ones."""

    def __init__(self, device):
        self.offsets = torch.zeros(MOST_REQUESTS + 1, dtype=torch.int32, device=device)
        self.seq_lens = torch.zeros(MOST_REQUESTS, dtype=torch.int32, device=device)
        self.table = torch.zeros(MOST_REQUESTS, COLUMNS, dtype=torch.int32, device=device)
        self.slots = torch.zeros(MOST_TOKENS, dtype=torch.int64, device=device)
        shuffled = torch.randperm(MOST_REQUESTS * COLUMNS, generator=torch.Generator().manual_seed(0))
        self.pages = 1 + shuffled.view(MOST_REQUESTS, COLUMNS)  # vLLM never hands out block 0

    def fill(self, spans, rows, tokens, longest=None, causal=True):
        """`spans` has the positions of each request's new tokens. With None for a request, its rows are a capture's."""
        counts = torch.tensor([0, *(len(span) for _, span in spans)] + [0] * (rows - len(spans)))
        lengths = torch.tensor([span.stop for _, span in spans] + [0] * (rows - len(spans)), dtype=torch.int32)
        offsets = counts.cumsum(0).int()
        self.offsets[: rows + 1], self.seq_lens[:rows] = offsets, lengths
        self.table.fill_(2**20)
        self.slots.fill_(-1)
        for row, (request, span) in enumerate(spans):
            used, positions = -(-span.stop // BLOCK), torch.tensor(span)
            self.table[row, :used] = 0 if request is None else self.pages[request, :used]
            if request is not None:
                slots = self.pages[request, positions // BLOCK] * BLOCK + positions % BLOCK
                self.slots[offsets[row] : offsets[row + 1]] = slots
        return CommonAttentionMetadata(
            self.offsets[: rows + 1], offsets, self.seq_lens[:rows], rows, tokens, longest or int(counts.max()),
            int(lengths.max()), self.table[:rows], self.slots[:tokens], causal, seq_lens_cpu_upper_bound=lengths,
        )  # fmt: skip
