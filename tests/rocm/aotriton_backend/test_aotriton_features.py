"""Masks, packed sequences, dropout, softcap, ALiBi and sinks on `aotriton`'s AMD machine code, under emulation."""

import math
import random
from dataclasses import replace

import pytest
import torch
from caches import stop_checking_values
from checks import assert_meets_rule, check, run
from index_faults import OFFSETS
from inputs import PEAKED, make_grad_out, make_qkv
from mask_mods import DRAWS
from masks import Mask
from targets import Target, wide_fused_call
from variants import FEATURES, Packing, Variant, check_draw, check_variants, shared_by_a_large_batch

import attnmux
from aotriton import tiles
from tests import emulator
from tests.accuracy.bad_indices.test_bad_packed_offsets import check_packed_offsets
from tests.accuracy.dense import test_few_keys as few_keys
from tests.accuracy.dense import test_long_calls as long_calls
from tests.accuracy.dense import test_max_logit as max_logit
from tests.accuracy.dense import test_staged_fp32 as staged
from tests.accuracy.masks import test_deep_masks as deep_masks
from tools.triton_build import images

AOTRITON = Target("cpu", "aotriton", wide_fused_call, is_default=True)
on_one_target = pytest.mark.parametrize("architecture", ["gfx942"])
on_each_wave_size = pytest.mark.parametrize("architecture", ["gfx942", "gfx1201"])


@pytest.fixture
def gpu(pretend, architecture, aotriton_backend):
    pretend(architecture, aotriton_backend)
    with emulator.Device(f"{architecture}:xnack-") as device:
        yield device


def every_image_set():
    for architecture in emulator.TARGETS:
        for image_set in filter(lambda each: each.has_features, tiles.image_sets(architecture)):
            marks = [] if images.is_chosen(image_set, images.EMULATED_PATTERNS) else [pytest.mark.exhaustive]
            yield pytest.param(architecture, image_set, id=f"{architecture}-{image_set.name}", marks=marks)


@pytest.mark.parametrize(("architecture", "image_set"), list(every_image_set()))
def test_every_feature_at_once(gpu, image_set):
    changes = {"dropout_p": 0.2, "softcap": 20.0, "alibi": "bh", "sinks": "frozen", "window": (60, 30)}
    sizes = {"batch": 1, "heads": 2, "kv_heads": 1, "queries": 70, "keys": 135, "head_dim": image_set.head_dim}
    dtype = getattr(torch, image_set.dtype)
    call = Variant(**sizes, **changes, dtype=dtype, causal_align="bottom_right", return_lse=True, score_std=PEAKED)
    check_variants(
        AOTRITON,
        replace(call, mask=Mask("random", "bias", "qk", grad=True)),
        replace(call, packing=Packing((70, 0, 9), (66, 5, 20), before=1, after=2)),
    )


@on_one_target
@pytest.mark.parametrize(
    ("dtype", "count"), [(torch.bfloat16, 3), pytest.param(torch.float32, 5, marks=pytest.mark.exhaustive)], ids=str
)
def test_a_bias_that_a_large_batch_shares(gpu, dtype, count):
    for variant in shared_by_a_large_batch(dtype=dtype)[:count]:
        before = len(gpu.launches)
        check_variants(AOTRITON, variant)
        grids = [launch.grid[0] for launch in gpu.launches[before:] if "mask_gradient" in launch.name]
        if variant.softcap or "q" not in variant.mask.axes:
            assert grids[-1] % variant.batch == 0
        else:  # each part is then just dS, which the kernel for dQ stores
            assert grids == []


@on_each_wave_size
def test_a_few_random_combinations(gpu):
    check_draw(AOTRITON, seed=0, count=6, dtypes=[torch.bfloat16], widest=64)


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(1, 5))
def test_random_combinations(gpu, seed):
    check_draw(AOTRITON, seed, count=10, dtypes=[torch.bfloat16, torch.float16, torch.float32])


@pytest.mark.exhaustive
@on_each_wave_size
@pytest.mark.parametrize("feature", FEATURES)
def test_feature(gpu, feature):
    check_variants(AOTRITON, FEATURES[feature])


@on_one_target
def test_sinks_alone(gpu):
    small = Variant(
        batch=1, heads=16, queries=20, keys=12, is_causal=True, causal_align="bottom_right", return_lse=True
    )
    check_variants(AOTRITON, replace(small, sinks="trained"), replace(small, sinks="frozen"))


@on_one_target
@pytest.mark.parametrize("hidden", [False, -math.inf, torch.finfo(torch.bfloat16).min])
@pytest.mark.parametrize("rows", [1, 70])
def test_hidden_cells_are_never_read(gpu, hidden, rows):
    query, key, value = make_qkv(AOTRITON, (1, 1, 70, 64), keys=200)
    mask = torch.ones(rows, 200, dtype=torch.bool) if hidden is False else torch.zeros(rows, 200, dtype=query.dtype)
    mask[:, 64:128] = hidden
    grad_out, spoilt = make_grad_out(query, value), value.clone()
    spoilt[:, :, 64:128] = math.nan
    results = run(AOTRITON, grad_out, None, ["attn_mask"], query=query, key=key, value=spoilt, attn_mask=mask)
    assert_meets_rule(results, query=query, key=key, value=value, attn_mask=mask, grad_out=grad_out)


@on_one_target
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("rows", [1, 140])
def test_the_lowest_bias_counts_in_a_row_that_sees_no_zero(gpu, dtype, rows):
    mask = torch.zeros(rows, 140, dtype=dtype)
    mask[:, :70] = torch.finfo(dtype).min
    check(AOTRITON, *make_qkv(AOTRITON, (1, 1, 140, 64)), attn_mask=mask, is_causal=True)


@on_one_target
@pytest.mark.parametrize(
    "check_call",
    [
        deep_masks.check_a_score_that_makes_up_for_its_entry,
        deep_masks.check_nan_behind_a_deep_entry_comes_out,
        deep_masks.check_rows_that_see_only_deep_entries_keep_their_meaning,
    ],
)
def test_a_mask_that_hides_with_a_finite_value(gpu, check_call):
    check_call(AOTRITON, make_qkv(AOTRITON, (1, 1, 140, 64), keys=520, dtype=torch.float16))


@on_one_target
def test_one_query_of_a_group_with_a_mask(gpu):
    few_keys.check_one_query_of_a_group_with_a_mask(AOTRITON, 64, torch.bfloat16)


@on_one_target
@pytest.mark.parametrize("softcap", [1e-30, 0.5, 1e4, 1e30])
def test_any_softcap(gpu, softcap):
    check(AOTRITON, *make_qkv(AOTRITON, (1, 2, 64, 64), score_std=PEAKED), softcap=softcap, return_lse=True)


@on_one_target
@pytest.mark.parametrize(("case", "name"), list(zip(OFFSETS, ["cu_seqlens_q", "cu_seqlens_k"] * 3, strict=True)))
def test_bad_offsets(gpu, monkeypatch, case, name):
    stop_checking_values(monkeypatch)
    check_packed_offsets(AOTRITON, case, name, scale=8)


@on_one_target
def test_more_sequences_than_the_pre_pass_reads_at_once(gpu):
    lengths = (3, *[0] * 252, 5, 1, 0, 70, 2)
    check_variants(AOTRITON, Variant(heads=1, packing=Packing(lengths, lengths), return_lse=True))


@pytest.mark.exhaustive
@on_one_target
def test_more_terms_than_one_sum_may_hold(gpu):
    long, call = 2**14 + 70, Variant(batch=1, heads=1, head_dim=8, dtype=torch.float16, return_lse=True)
    check_variants(
        AOTRITON,
        replace(call, queries=5, keys=long, mask=Mask("tiles"), sinks="frozen", dropout_p=0.1),
        replace(call, queries=long, keys=5, mask=Mask("tiles"), dropout_p=0.1),
        replace(call, packing=Packing((5, 9, long), (long, 20, 3))),
    )


@on_each_wave_size
def test_few_tiles_split_their_keys(pretend, architecture, aotriton_backend):
    pretend(architecture, aotriton_backend)
    with emulator.Device(f"{architecture}:xnack-", compute_units=16) as gpu:
        check_variants(AOTRITON, *long_calls.few_tiles_with_features(torch.bfloat16, 64, 1100))
    assert sum(launch.name == "merge_splits" for launch in gpu.launches) == 2


@on_one_target
def test_few_tiles_of_keys_split_their_queries(gpu):
    check_variants(AOTRITON, long_calls.few_tiles_of_keys_with_features(torch.bfloat16, 64, 1100))
    assert gpu.launches[-2].grid[1] > gpu.launches[-1].grid[1] == 1


@on_one_target
@pytest.mark.parametrize("case", max_logit.CASES)
def test_largest_scores(gpu, case):
    max_logit.test_largest_scores(AOTRITON, case)


@on_each_wave_size
def test_largest_scores_of_packed_sequences_and_of_nan(gpu):
    max_logit.test_packed_sequences_and_the_rows_outside_them(AOTRITON)
    max_logit.test_a_nan_comes_out_in_its_row_alone(AOTRITON)


@on_one_target
@pytest.mark.parametrize("form", DRAWS)
def test_a_tile_mask_that_no_kernel_takes_comes_as_its_bool_mask(gpu, form):
    mask, dense = DRAWS[form](random.Random(1), (1, 2, 140, 150), "cpu")
    qkv = make_qkv(AOTRITON, (1, 2, 140, 64), keys=150)
    results = run(AOTRITON, make_grad_out(qkv[0], qkv[2]), query=qkv[0], key=qkv[1], value=qkv[2], attn_mask=dense)
    out = attnmux.scaled_dot_product_attention(*[each.requires_grad_() for each in qkv], mask)
    grads = torch.autograd.grad(out, qkv, make_grad_out(qkv[0], qkv[2]))
    assert all(map(torch.equal, (out, *grads), results.values()))


@pytest.mark.parametrize(
    ("architecture", "name"),
    [
        pytest.param(architecture, name, marks=[] if architecture == "gfx942" else [pytest.mark.exhaustive])
        for architecture in ("gfx942", "gfx1100")
        for name in staged.THIN_CALLS
    ],
)
def test_wide_fp32_calls_that_take_several_boxes(gpu, name):
    check_variants(AOTRITON, staged.THIN_CALLS[name])
    assert sum(launch.name == "stage_products" for launch in gpu.launches) > 1


@on_one_target
def test_a_key_that_only_padding_queries_would_see_changes_no_value_gradient(gpu):
    staged.test_a_key_that_only_padding_queries_would_see_changes_no_value_gradient(AOTRITON)
