"""The host time that the flash-attn and transformers layers add, with attnmux's kernels left out.

python -m tools.host_time [--device cuda]
"""

import argparse
import timeit
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import transformers

import attnmux
import attnmux.integrations.transformers
from attnmux.compat import flash_attn
from attnmux.compat.flash_attn import cute, hopper
from attnmux.dispatch.inputs import values
from attnmux.dispatch.planning import plan, writes

Calls = dict[Any, Callable[[], object]]
LAYERS = 28  # of Qwen3-0.6B, which also has these 16 and 8 heads


def best_microseconds(calls: Calls, number: int, rounds: int) -> dict[Any, float]:
    """Short runs in turn, so that some of each escape whatever else the machine is doing. The first warms up."""
    timers = {name: timeit.Timer(call) for name, call in calls.items()}
    times = [{name: min(timer.repeat(3, number)) for name, timer in timers.items()} for _ in range(rounds)]
    return {name: min(each[name] for each in times) / number * 1e6 for name in calls}


def _flash_calls(dtype: torch.dtype) -> dict[str, tuple[Callable[[], object], Callable[[], object]]]:
    """Each of the layer's calls, and attnmux's own on tensors that are already laid out for it."""
    qkv, (k_cache, v_cache) = torch.randn(2, 16, 3, 4, 64, dtype=dtype), torch.zeros(2, 2, 16, 4, 64, dtype=dtype)
    q, k, v = qkv.unbind(2)
    kv, learnt = qkv[:, :, 1:], qkv.clone().requires_grad_()
    query, key, value = by_head = [each.transpose(1, 2) for each in (q, k, v)]
    a, b, c = (each.detach().requires_grad_() for each in by_head)
    x, y, z = (each.detach().requires_grad_() for each in (q, k, v))
    offsets, lengths = torch.tensor([0, 16, 32], dtype=torch.int32), torch.tensor([3, 4], dtype=torch.int32)
    tokens = qkv.flatten(0, 1)
    packed: Any = *tokens.unbind(1), offsets, offsets, 16, 16
    learnt_kv, learnt_tokens = kv.clone().requires_grad_(), tokens.clone().requires_grad_()
    learnt_packed: Any = *(each.detach().requires_grad_() for each in packed[:3]), *packed[3:]
    token, ends = torch.randn(2, 1, 4, 64, dtype=dtype), lengths + 1
    one = torch.ones((), dtype=torch.int32, device="cpu")
    ours: Any = attnmux
    theirs: Any = flash_attn

    def dense() -> None:
        ours.scaled_dot_product_attention(query, key, value, is_causal=True)

    def trained() -> None:
        ours.scaled_dot_product_attention(a, b, c, is_causal=True)

    def varlen() -> None:
        ours.varlen_attention(*packed, is_causal=True)

    def trained_varlen() -> None:
        ours.varlen_attention(*learnt_packed, is_causal=True)

    def append() -> None:
        """Any caller must advance the lengths between the two calls. Adding a number would take twice as long."""
        ours.append_kv(token, token, k_cache, v_cache, None, lengths)
        ours.paged_attention(token, k_cache, v_cache, None, lengths.add(one))

    return {
        "flash_attn_varlen_func": (lambda: theirs.flash_attn_varlen_func(*packed, causal=True), varlen),
        "flash_attn_varlen_qkvpacked_func": (
            lambda: theirs.flash_attn_varlen_qkvpacked_func(tokens, offsets, 16, causal=True),
            varlen,
        ),
        "flash_attn_varlen_qkvpacked_func, with a gradient": (
            lambda: theirs.flash_attn_varlen_qkvpacked_func(learnt_tokens, offsets, 16, causal=True),
            trained_varlen,
        ),
        "flash_attn_func": (lambda: theirs.flash_attn_func(q, k, v, causal=True), dense),
        "flash_attn_func, with a gradient": (lambda: theirs.flash_attn_func(x, y, z, causal=True), trained),
        "flash_attn_func of FlashAttention-3": (lambda: hopper.flash_attn_func(q, k, v, causal=True), dense),
        "flash_attn_func of FlashAttention-4": (lambda: cute.flash_attn_func(q, k, v, causal=True), dense),
        "flash_attn_kvpacked_func": (lambda: theirs.flash_attn_kvpacked_func(q, kv, causal=True), dense),
        "flash_attn_kvpacked_func, with a gradient": (
            lambda: theirs.flash_attn_kvpacked_func(x, learnt_kv, causal=True),
            trained,
        ),
        "flash_attn_qkvpacked_func": (lambda: theirs.flash_attn_qkvpacked_func(qkv, causal=True), dense),
        "flash_attn_qkvpacked_func, with a gradient": (
            lambda: theirs.flash_attn_qkvpacked_func(learnt, causal=True),
            trained,
        ),
        "flash_attn_with_kvcache": (
            lambda: theirs.flash_attn_with_kvcache(token, k_cache, v_cache, cache_seqlens=ends, causal=True),
            lambda: ours.paged_attention(token, k_cache, v_cache, None, ends),
        ),
        "flash_attn_with_kvcache, with new keys": (
            lambda: theirs.flash_attn_with_kvcache(
                token, k_cache, v_cache, token, token, cache_seqlens=lengths, causal=True
            ),
            append,
        ),
    }


def time_flash(device: torch.device) -> None:
    """On a GPU, the torch kernels that the layer itself launches still count."""
    with device:
        pairs = _flash_calls(torch.float32 if device.type == "cpu" else torch.bfloat16)
    calls: Calls = {(name, side): pair[side] for name, pair in pairs.items() for side in (0, 1)}
    for call in calls.values():
        call()
    out, stats = torch.empty(2, 4, 16, 64, device=device), torch.empty(2, 4, 16, 2, device=device)
    inference = SimpleNamespace(forward=lambda *_: (out, None))
    writers = SimpleNamespace(append=lambda *_: None)
    training = SimpleNamespace(forward=lambda *_: (out.detach(), stats))
    for *_, each in (span for spans in plan.plans._kinds.values() for span in spans):
        each.kernels, each.is_quiet = training if each.needs_grad else inference, True  # type: ignore[assignment]
    with (
        mock.patch.object(values, "checks_values", lambda tensor: False),  # as on a GPU
        mock.patch.object(writes, "writers_of", lambda choice: writers),
    ):
        times = best_microseconds(calls, 20, 500)
    print("Microseconds beyond attnmux's own calls")
    for name in pairs:
        print(f"{times[name, 0] - times[name, 1]:7.1f}  {name}")


def _step(implementation: str, kind: str) -> Callable[[], None]:
    """What an implementation does in one step of `generate`: a mask, and then each layer's call."""
    library: Any = transformers
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 8}
    config = library.Qwen3Config(num_hidden_layers=1, hidden_size=8, intermediate_size=8, vocab_size=8, **heads)
    layer = library.AutoModel.from_config(config, attn_implementation=implementation).layers[0].self_attn
    attend = library.AttentionInterface()[implementation]
    query, key, embeddings = torch.randn(8, 1, 16, 8).transpose(1, 2), torch.randn(8, 8, 64, 8), torch.empty(8, 1, 8)
    padding = None if kind == "unpadded" else (torch.arange(64) >= torch.arange(8)[:, None]).long()
    cache = library.StaticCache(config, max_cache_len=64) if "static" in kind else library.DynamicCache(config=config)
    cache.update(key[:, :, 1:], key[:, :, 1:], 0)
    positions = torch.full((8, 1), 63)

    def step() -> None:
        mask = library.masking_utils.create_causal_mask(layer.config, embeddings, padding, cache, positions)
        for _ in range(LAYERS):
            attend(layer, query, key, key, mask, dropout=0.0, scaling=0.3, sliding_window=None, position_ids=positions)

    return step


def time_transformers() -> None:
    kinds, names = ("unpadded", "left-padded", "left-padded, static cache"), ("attnmux", "sdpa")
    calls: Calls = {(kind, name): _step(name, kind) for kind in kinds for name in names}
    with (
        mock.patch("attnmux.scaled_dot_product_attention", lambda query, *_, **__: query),
        mock.patch("torch.nn.functional.scaled_dot_product_attention", lambda query, *_, **__: query),
        torch.no_grad(),
    ):
        times = best_microseconds(calls, 1, 700)
    print(f"\nMicroseconds round the attention calls of a step with {LAYERS} layers\n{names[0]:>7}{names[1]:>7}")
    for kind in kinds:
        print(*(f"{times[kind, name]:7.0f}" for name in names), f"  {kind}", sep="")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu", help="of the flash-attn layer's tensors")
    torch.set_num_threads(1)
    time_flash(parser.parse_args().device)
    time_transformers()
