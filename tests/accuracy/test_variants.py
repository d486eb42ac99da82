"""Masks, bias, dropout, score changes and packed sequences on our own backends: one at a time, then combined."""

import random
from dataclasses import replace
from functools import partial

import pytest
import torch
from checks import assert_meets_rule, run
from inputs import PEAKED, make_grad_out, make_qkv
from masks import Mask
from targets import (
    HALF_DTYPES,
    TARGETS,
    fused_call,
    on_fused_targets,
    on_math_targets,
    on_own_gpu_targets,
    on_own_targets,
    on_wide_targets,
)
from variants import FEATURES, Packing, Variant, check_draw, check_variants, shared_by_a_large_batch

from attnmux.backends._math import attention as math_attention


@on_fused_targets
@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("feature", FEATURES)
def test_feature(target, feature, head_dim):
    check_variants(target, replace(FEATURES[feature], head_dim=head_dim))


@on_fused_targets
@pytest.mark.parametrize("feature", [name for name in FEATURES if FEATURES[name].mask])
def test_a_mask_over_too_many_keys_to_read_in_place(target, feature):
    variant = FEATURES[feature]
    check_variants(target, replace(variant, keys=variant.keys + 1024, head_dim=128, mode="inference"))


@on_math_targets
@pytest.mark.parametrize("feature", FEATURES)
def test_feature_on_math(target, feature):
    check_variants(target, replace(FEATURES[feature], head_dim=16))


@on_own_targets
@pytest.mark.parametrize("seed", range(8))
def test_random_combinations(target, seed):
    dtypes = HALF_DTYPES if target.must_serve is fused_call else (*HALF_DTYPES, torch.float32)
    check_draw(target, seed, count=6 if target.backend == "math" else 16, longest=600, dtypes=dtypes)


def test_random_combinations_on_the_route_that_math_takes_on_a_gpu(monkeypatch):
    monkeypatch.setattr(math_attention, "sequence_spans", lambda *arguments: None)
    check_draw(TARGETS[0], seed=100, count=40, widest=64)


@on_fused_targets
@pytest.mark.parametrize(("head_dim", "value_dim"), [(40, 40), (96, 96), (160, 160), (192, 128), (64, 256)])
def test_every_feature_at_once(target, head_dim, value_dim):
    changes = {"dropout_p": 0.2, "softcap": 20.0, "alibi": "bh", "sinks": "trained", "window": (200, 50)}
    sizes = {"heads": 14, "kv_heads": 2, "head_dim": head_dim, "value_dim": value_dim}
    variant = Variant(**sizes, **changes, causal_align="bottom_right", return_lse=True, score_std=PEAKED)
    packing = Packing((200, 0, 131, 300), (333, 5, 0, 257), after=2)
    check_variants(
        target, replace(variant, mask=Mask("tiles", "bias", "bqk", grad=True)), replace(variant, packing=packing)
    )


@on_fused_targets
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_more_tiles_than_multiprocessors(target, head_dim):
    large = Variant(batch=3, heads=8, kv_heads=4, queries=1400, keys=1400, head_dim=head_dim)
    lengths = tuple(random.Random(0).choices([0, 1, 17, 60, 128, 200], k=40))
    check_variants(
        target,
        replace(large, mask=Mask("documents", axes="bqk"), dropout_p=0.1),
        replace(large, mask=Mask("tiles", "bias", "qk", grad=True), deterministic=True),
        replace(large, packing=Packing((*lengths, 700), (*lengths, 700)), is_causal=True),
    )


@on_fused_targets
@pytest.mark.parametrize(("head_dim", "value_dim"), [(64, 64), (128, 128), (192, 128), (256, 256)])
@pytest.mark.parametrize("fp32", [False, True], ids=["16-bit", "fp32"])
def test_a_bias_that_many_heads_share(target, head_dim, value_dim, fp32):
    bias = partial(Mask, kind="bias", fp32=fp32, grad=True)
    shared = Variant(batch=4, heads=2, head_dim=head_dim, value_dim=value_dim, mask=bias("all", axes="hqk"))
    check_variants(
        target,
        shared,
        replace(shared, mask=bias("tiles", axes="qk"), kv_heads=1, is_causal=True, dropout_p=0.2),
        replace(shared, mask=bias("tiles", axes="bqk"), heads=4, batch=2, dtype=torch.float16),
        replace(shared, mask=Mask("left padding", "min", "qk", fp32=fp32), keys=300),
        replace(shared, batch=700, queries=110, keys=110, mode="inference", mask=bias("all", axes="hqk", grad=False)),
        replace(shared, softcap=15.0),
        replace(shared, scale=2**-4, score_std=PEAKED),
        replace(shared, deterministic=True),
    )


@on_fused_targets
@pytest.mark.parametrize(("batch", "head_dim"), [(17, 32), (2500, 32), (33, 128), (16, 256)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_bias_that_a_large_batch_shares(target, batch, head_dim, dtype):
    check_variants(target, *shared_by_a_large_batch(batch=batch, head_dim=head_dim, dtype=dtype))


@on_wide_targets
def test_a_bias_that_a_large_batch_shares_in_fp32(target):
    check_variants(target, *shared_by_a_large_batch(batch=300, dtype=torch.float32))


@on_fused_targets
def test_features_on_a_large_grid(target):
    many = Variant(batch=65536, heads=1, queries=4, keys=5, dtype=torch.float16, dropout_p=0.2, alibi="bh")
    check_variants(target, replace(many, mask=Mask("random", "bias", grad=True)))


@on_wide_targets
@pytest.mark.parametrize("head_dim", [384, 512])
def test_features_on_wide_heads(target, head_dim):
    names = ("bias-grad", "dropout", "softcap", "varlen-causal")
    check_variants(target, *[replace(FEATURES[name], head_dim=head_dim) for name in names])


@on_fused_targets
def test_thousands_of_short_sequences(target):
    offsets = torch.arange(3001, device=target.device) * 5
    dense = dict(zip(("query", "key", "value"), make_qkv(target, (3000, 2, 5, 64)), strict=True))
    grad_out = make_grad_out(dense["query"], dense["value"])

    def packed(tensor):
        return tensor.transpose(0, 1).flatten(1, 2)[None]

    tensors = {name: packed(tensor) for name, tensor in dense.items()}
    results = run(target, packed(grad_out), **tensors, cu_seqlens_q=offsets, cu_seqlens_k=offsets)
    results = {name: result[0].unflatten(1, (3000, 5)).transpose(0, 1) for name, result in results.items()}
    assert_meets_rule(results, **dense, grad_out=grad_out)


@on_fused_targets
def test_a_mask_over_hundreds_of_key_tiles(target):
    long = Variant(batch=1, heads=2, queries=130, keys=40001, dtype=torch.float16)
    check_variants(
        target, replace(long, mask=Mask("tiles", axes="qk")), replace(long, queries=9001, keys=140, mask=Mask())
    )


@on_own_targets
@pytest.mark.parametrize(
    "packing",
    [Packing((0, 75, 53, 0), (158, 109, 53, 192)), Packing((500, 444), (500, 444), after=2)],
    ids=["empty-sequences", "rows-past-the-end"],
)
def test_keys_that_no_query_uses_get_zero_gradients(target, packing):
    check_variants(target, Variant(heads=2, packing=packing))
    query, key, value = make_qkv(target, (1, 2, sum(packing.queries), 64), keys=sum(packing.keys) + packing.after)
    offsets = [torch.tensor(packing.offsets(each), device=target.device) for each in (packing.queries, packing.keys)]
    packed = {"query": query, "key": key, "value": value, "cu_seqlens_q": offsets[0], "cu_seqlens_k": offsets[1]}
    results = run(target, make_grad_out(query, value), **packed)
    used = [length > 0 for length, keys in zip(packing.queries, packing.keys, strict=True) for _ in range(keys)]
    for name in ("grad_key", "grad_value"):
        assert results[name].any(-1).any(1)[0].tolist() == used + [False] * packing.after, name


@on_own_gpu_targets
@pytest.mark.parametrize("changing", ["offsets", "mask"])
def test_a_graph_follows_values_that_change_between_replays(target, changing):
    tensors = dict(zip(("query", "key", "value"), make_qkv(target, (1, 2, 400, 64)), strict=True))
    grad_out = make_grad_out(tensors["query"], tensors["value"])
    if changing == "offsets":
        values = [torch.tensor(each, device=target.device) for each in ([0, 100, 200, 400], [0, 0, 333, 390])]
        tensors["cu_seqlens_q"] = tensors["cu_seqlens_k"] = changed = values[0].clone()
    else:
        values = [Mask("tiles").tensor((1, 2, 400, 400), None, target.device, seed=0)]
        values.append(~values[0])
        tensors["attn_mask"] = changed = values[0].clone()
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run(target, grad_out, **tensors)  # libraries may set themselves up only outside a capture
    with torch.cuda.graph(graph, stream=stream):
        results = run(target, grad_out, **tensors)
    for value in values:
        changed.copy_(value)
        graph.replay()
        assert_meets_rule(results, **tensors, grad_out=grad_out)


@pytest.mark.memcheck
@on_fused_targets
@pytest.mark.parametrize("seed", range(2))
def test_tiny_combinations(target, seed):
    check_draw(target, 1000 + seed, count=6)


@pytest.mark.memcheck
@on_fused_targets
@pytest.mark.parametrize("fp32", [False, True], ids=["16-bit", "fp32"])
def test_a_tiny_shared_bias(target, fp32):
    check_variants(target, Variant(queries=131, keys=133, mask=Mask("all", "bias", "qk", fp32=fp32, grad=True)))
