"""The backend's classes under graph capture, held to the accuracy rule. On the CPU the graph is a stand-in."""

import itertools
import math
from collections import defaultdict

import layers
import pytest
import torch
from caches import check_sequence
from layers import (
    BLOCK,
    HEADS,
    KV_HEADS,
    LATENT,
    MOST_REQUESTS,
    ROTARY,
    Buffers,
    building,
    make_builder,
    new_cache,
    projections,
)
from recorded_graph import capture
from vllm.model_executor.layers.attention import EncoderOnlyAttention
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout

import attnmux

# Each step gives some requests that many new tokens: prompts, chunks, decodes, drafts, and requests that come and go.
STEPS = [
    {0: 37, 1: 3},
    {1: 1, 0: 40, 2: 7},
    {0: 1, 1: 1, 2: 1},
    {2: 1},
    {0: 3, 1: 3, 2: 3},
    {0: 1, 2: 1, 3: 150},
    {3: 1, 0: 1, 2: 1, 4: 1},
]
GRAPHS = [(4, 4, 1), (4, 12, 3), (MOST_REQUESTS, 64, 64)]  # requests, tokens and the longest query; the smallest first


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.inference_mode():
        yield


def stored(tokens, layer, scale):
    """Tokens as the cache holds them. The tests' scales are powers of two."""
    return (tokens / scale.view(-1, 1)).to(layer.impl.entries).float() * scale.view(-1, 1)


def serve(device, builder, inputs, run, graphs=GRAPHS, causal=True):
    """Captures as vLLM does, then yields each request of each step: the inputs so far, and the new tokens' output."""
    buffers, captured, history = Buffers(device), {}, defaultdict(lambda: [each[:0].clone() for each in inputs])
    with attnmux.record() as calls:
        for rows, tokens, longest in graphs:
            batch = buffers.fill([(None, range(tokens // rows))] * rows, rows, tokens, longest, causal)
            step = builder.build_for_cudagraph_capture(batch)
            captured[rows, tokens, longest] = capture(device, lambda step=step, tokens=tokens: run(step, tokens))
    assert calls and ("math" not in calls or device.type == "cpu")

    for counts in STEPS:
        spans = [(each, range(len(history[each][0]), len(history[each][0]) + count)) for each, count in counts.items()]
        needs = len(counts), sum(counts.values()), max(counts.values())
        for each in inputs:
            each.normal_()[needs[1] :] = math.nan
        if graph := next((each for each in graphs if all(map(int.__le__, needs, each))), None):
            builder.build(0, buffers.fill(spans, *graph[:2], causal=causal))  # built and dropped
            captured[graph][0].replay()
            output = captured[graph][1]
        else:  # between piecewise graphs, only the tokens are padded
            output = run(builder.build(0, buffers.fill(spans, *needs[:2], causal=causal)), needs[1] + 5)
        assert not output[needs[1] :].any()
        ends = itertools.accumulate(counts.values())
        for (request, count), end in zip(counts.items(), ends, strict=True):
            own = slice(end - count, end)
            history[request] = [torch.cat([old, new[own]]) for old, new in zip(history[request], inputs, strict=True)]
            yield history[request], output[own]


def runner(layer, inputs, cache):
    def run(step, tokens):
        query, key, value = (each[:tokens] for each in inputs)
        output = query.new_full((tokens, HEADS, value.shape[-1]), math.nan)
        layer.impl.do_kv_cache_update(layer, key, value, cache, step.slot_mapping)
        layer.impl.forward(layer, query, key, value, cache, step, output)
        return output

    return run


SLOPES = [2.0**-head for head in range(1, HEADS + 1)]
CASES = {
    "plain": {},
    "window and softcap": {"window": 20, "softcap": 3.0, "layout": KVCacheLayout.LBHNC},
    "ALiBi": {"slopes": SLOPES, "layout": KVCacheLayout.LHBNC},
    "sinks": {"sinks": True, "window": 33, "layout": KVCacheLayout.BLHNC},
    "bidirectional window": {"causal": False, "window": 20, "layout": KVCacheLayout.BLNHC},
    "narrow values": {"head_size": 192, "value_size": 128, "layout": KVCacheLayout.BHLNC},
    "fp8": {"cache_dtype": "fp8", "scales": (0.5, 4.0)},
    "fp8 with a scale for each head": {"cache_dtype": "fp8_e4m3", "scales": ([0.5, 2.0], [4.0, 0.25])},
    "fp8_e5m2": {"cache_dtype": "fp8_e5m2", "scales": (1.0, 2.0)},
}


def check_decoder(
    device, window=None, softcap=None, slopes=None, sinks=False, causal=True, head_size=64, value_size=64,
    cache_dtype="auto", scales=(1.0, 1.0), layout=KVCacheLayout.LBNHC,
):  # fmt: skip
    with building(device, cache_dtype=cache_dtype) as config:
        sinks = torch.nn.Parameter(torch.zeros(HEADS), requires_grad=False) if sinks else None
        layer = layers.attention(
            config, head_size, head_size_v=value_size, per_layer_sliding_window=window, logits_soft_cap=softcap,
            alibi_slopes=slopes, sinks=sinks,
        )  # fmt: skip
    if sinks is not None:  # weights and scales are loaded after the layer is built
        sinks.normal_(3.0)
    layer._k_scale, layer._v_scale = (torch.tensor(scale, device=device) for scale in scales)
    inputs = projections(device, head_size, value_size)
    run = runner(layer, inputs, new_cache(layer, device, KV_HEADS, head_size + value_size, layout))
    for (query, key, value), output in serve(device, make_builder(config, layer, device), inputs, run, causal=causal):
        check_sequence(
            query[-len(output) :], stored(key, layer, layer._k_scale), stored(value, layer, layer._v_scale), output,
            None, scale=0.2, is_causal=causal, window=window and (window - 1, window - 1), softcap=softcap, sinks=sinks,
            alibi_slopes=slopes and torch.tensor(slopes, device=device),
        )  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_decoder(device, case):
    check_decoder(device, **CASES[case])


def test_encoder(device):
    with building(device) as config:
        layer = layers.attention(config, kind=EncoderOnlyAttention, per_layer_sliding_window=9)
    spec = AttentionSpec(block_size=BLOCK, num_kv_heads=KV_HEADS, head_size=64, dtype=torch.bfloat16)
    inputs = projections(device)
    run = runner(layer, inputs, layer.kv_cache)
    for tokens, output in serve(device, make_builder(config, layer, device, spec), inputs, run):
        check_sequence(
            *(each[-len(output) :] for each in tokens), output, None, scale=0.2, is_causal=False, window=(8, 8)
        )


def test_a_layer_follows_its_cache_when_vllm_replaces_it(device):
    from vllm.v1.worker.utils import clear_layer_kv_caches

    with building(device) as config:
        layer = layers.attention(config)
    token, slot = torch.ones(1, KV_HEADS, 64, dtype=torch.bfloat16, device=device), torch.tensor([BLOCK], device=device)
    second = new_cache(layer, device, KV_HEADS, 128)
    for cache in (new_cache(layer, device, KV_HEADS, 128), second[:2], second):
        slot.fill_((len(cache) - 1) * BLOCK)
        layer.impl.do_kv_cache_update(layer, token, token, cache, slot)
        assert (cache[-1, :, 0] == 1).all()
    clear_layer_kv_caches([layer])
    assert layer.impl._kv_view_cache is None


def test_a_layer_follows_its_scales_when_weights_are_loaded_again(device):
    with building(device, cache_dtype="fp8") as config:
        layer = layers.attention(config)
    token, slot = torch.ones(1, KV_HEADS, 64, dtype=torch.bfloat16, device=device), torch.tensor([0], device=device)
    cache = new_cache(layer, device, KV_HEADS, 128)
    for scale in (0.5, 4.0):
        layer.impl.process_weights_after_loading(torch.bfloat16)
        layer._k_scale = torch.tensor(scale, device=device)
        layer.impl.do_kv_cache_update(layer, token, token, cache, slot)
        assert cache.view(layer.impl.entries)[0, 0, 0, 0].item() == 1 / scale


def latent_runner(layer, inputs, cache):
    def run(step, tokens):
        tokens = step.num_actual_tokens  # the layer cuts the padding off
        query, latent, rotary = (each[:tokens] for each in inputs)
        impl = layer.impl
        impl.do_kv_cache_update(latent[:, 0], rotary, cache, step.slot_mapping, layer.kv_cache_dtype, layer._k_scale)
        return impl.forward_mqa(query.split([LATENT, rotary.shape[-1]], -1), cache.view(impl.entries), step, layer)[0]

    return run


def latent_inputs(device, rotary):
    shapes = (HEADS, LATENT + rotary), (1, LATENT), (1, rotary)
    return [torch.zeros(layers.MOST_TOKENS, *shape, dtype=torch.bfloat16, device=device) for shape in shapes]


@pytest.mark.parametrize(("cache_dtype", "rotary"), [("auto", ROTARY), ("fp8", ROTARY), ("auto", 0)])
def test_mla_on_the_latent_cache(device, cache_dtype, rotary):
    with building(device, "deepseek", cache_dtype) as config:
        layer = layers.latent_attention(config, rotary)
        builder = make_builder(config, layer, device)
    builder.reorder_batch_threshold = layers.MOST_TOKENS
    layer._k_scale.fill_(0.25 if cache_dtype == "fp8" else 1.0)
    inputs = latent_inputs(device, rotary)
    run = latent_runner(layer, inputs, new_cache(layer, device, 1, LATENT + rotary).squeeze(1))
    for (query, *parts), output in serve(device, builder, inputs, run, GRAPHS[:2]):
        key = stored(torch.cat(parts, -1), layer, layer._k_scale)
        check_sequence(query[-len(output) :], key, key[..., :LATENT], output, None, scale=0.07)


def test_mla_on_expanded_keys(device):
    with building(device, "deepseek") as config:
        builder = make_builder(config, layers.latent_attention(config), device)
    prefill = builder.build(0, Buffers(device).fill([(0, range(40, 170)), (1, range(9, 12))], 2, 133)).prefill
    query, key, old_key = torch.randn(3, 133, HEADS, 192, dtype=torch.bfloat16, device=device)
    value, old_value = torch.randn(2, 133, HEADS, 256, dtype=torch.bfloat16, device=device)[..., 128:]
    (chunk,) = prefill.chunked_context.chunks
    new, new_lse = prefill.prefill_backend.run_prefill_new_tokens(query, key, value, True)
    old, old_lse = prefill.prefill_backend.run_prefill_context_chunk(chunk, query, old_key[:49], old_value[:49])
    assert new.stride() == old.stride() and new_lse.is_contiguous() and old_lse.is_contiguous()  # for vLLM's merge
    for own, past in ((slice(130), slice(40)), (slice(130, 133), slice(40, 49))):
        check_sequence(query[own], key[own], value[own], new[own], new_lse[:, own], scale=0.07)
        check_sequence(
            query[own], old_key[past], old_value[past], old[own], old_lse[:, own], scale=0.07, is_causal=False
        )


@pytest.mark.parametrize("is_latent", [False, True])
def test_batch_invariance(device, is_latent, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with building(device, "deepseek" if is_latent else "gpt-oss") as config:
        layer = layers.latent_attention(config) if is_latent else layers.attention(config)
        builder = make_builder(config, layer, device)
    inputs = latent_inputs(device, ROTARY) if is_latent else projections(device)
    cache = new_cache(layer, device, 1, 576).squeeze(1) if is_latent else new_cache(layer, device, KV_HEADS, 128)
    run, buffers = (latent_runner if is_latent else runner)(layer, inputs, cache), Buffers(device)
    splits, attend = [], attnmux.paged_attention
    monkeypatch.setattr(
        attnmux,
        "paged_attention",
        lambda *given, **named: splits.append(named["num_splits"]) or attend(*given, **named),
    )

    def outputs(*spans):
        tokens = sum(len(span) for _, span in spans)
        return run(builder.build(0, buffers.fill(spans, len(spans), tokens)), tokens)

    for each in inputs:
        each.normal_()
    whole = outputs((0, range(200)))
    assert torch.equal(outputs((1, range(200)), (2, range(50)))[:200], whole)
    if device.type == "cuda":  # `math` does not promise this
        for each in inputs:
            each[0] = each[199]
        assert torch.equal(outputs((0, range(199, 200))), whole[199:])
    assert set(splits) == {1}
