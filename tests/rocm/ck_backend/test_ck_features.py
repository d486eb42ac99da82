"""Masks, score changes, dropout and packed sequences on the `ck` library, under emulation."""

import itertools
import random
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from caches import stop_checking_values
from checks import assert_meets_rule, check, run
from index_faults import OFFSETS
from inputs import PEAKED, in_layout, make_grad_out, make_qkv, normal
from masks import Mask
from targets import HALF_DTYPES
from test_ck import CK, launched
from variants import FEATURES, Packing, Variant, check_draw, check_variants, shared_by_a_large_batch

from tests.accuracy.bad_indices.test_bad_packed_offsets import check_packed_offsets
from tests.accuracy.dense import test_max_logit as max_logit

exhaustive = pytest.mark.exhaustive
on_one_target = pytest.mark.parametrize("architecture", ["gfx942"])

ALWAYS_BUILT = (torch.bfloat16, 64), (torch.float16, 128)  # see EMULATED_CK_PATTERNS
EVERY_CHANGE = Variant(
    batch=1,
    heads=2,
    kv_heads=1,
    queries=90,
    keys=150,
    dropout_p=0.2,
    softcap=20.0,
    alibi="bh",
    sinks="frozen",
    window=(100, 20),
    causal_align="bottom_right",
    score_std=PEAKED,
    return_lse=True,
)


@pytest.mark.parametrize(
    ("dtype", "head_dim"),
    [
        pytest.param(*each, marks=() if each in ALWAYS_BUILT else exhaustive, id=f"{each[0]}-{each[1]}")
        for each in itertools.product(HALF_DTYPES, (64, 128, 256))
    ],
)
def test_every_feature_at_once(gpu, dtype, head_dim):
    variant = replace(EVERY_CHANGE, dtype=dtype, head_dim=head_dim)
    check_variants(
        CK,
        replace(variant, mask=Mask("tiles", "bias", "qk", grad=True)),
        replace(variant, mask=Mask("specks")),
        replace(variant, packing=Packing((40, 0, 9, 35), (70, 5, 0, 33), before=1, after=2)),
    )


def test_a_draw_of_the_combinations_that_real_gpus_get(gpu, architecture):
    check_draw(CK, architecture, count=3, longest=120, dtypes=[torch.bfloat16], widest=64)


@exhaustive
def test_a_larger_draw(gpu, architecture):
    check_draw(CK, architecture, count=30, longest=300)


@exhaustive
@pytest.mark.parametrize("name", FEATURES)
def test_feature(gpu, name):
    variant = FEATURES[name]
    if variant.sinks:
        variant = replace(variant, queries=90, keys=min(variant.keys, 100))
    else:
        variant = replace(variant, heads=2, kv_heads=variant.kv_heads and 1, batch=1 + (variant.queries < 400))
    check_variants(CK, variant)


@pytest.mark.parametrize(
    ("dtype", "head_dim", "count"), [(torch.bfloat16, 32, 1), pytest.param(torch.float16, 128, 5, marks=exhaustive)]
)
def test_a_bias_that_a_large_batch_shares(gpu, dtype, head_dim, count):
    check_variants(CK, *shared_by_a_large_batch(dtype=dtype, head_dim=head_dim)[:count])
    assert "mask_gradient_parts_kernel" in launched(gpu) and "mask_gradient_kernel" not in launched(gpu)


@on_one_target
def test_other_biases_that_a_large_batch_shares(gpu):
    check_variants(CK, *shared_by_a_large_batch()[1:5])
    assert launched(gpu).count("mask_gradient_parts_kernel") == 5


@on_one_target
@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_a_bias_that_the_caller_expands_gets_a_whole_gradient(gpu, layout):
    qkv = make_qkv(CK, (16, 1, 20, 32))
    check(CK, *qkv, attn_mask=in_layout(normal(1, 1, 20, 20, seed=7), layout).expand(16, 1, 20, 20))
    assert launched(gpu)[-1] == "mask_gradient_kernel"


@on_one_target
@pytest.mark.parametrize("is_wrong", [False, True])
def test_the_self_test_withdraws_only_the_parts(gpu, own_self_tests, monkeypatch, is_wrong):
    if is_wrong:  # one of the self-test's parts goes missing
        add = torch.Tensor.sum
        monkeypatch.setattr(
            torch.Tensor, "sum", lambda x, *a, **k: add(x[1:] if x.shape == (8, 2, 75, 75) else x, *a, **k)
        )
    with pytest.warns(UserWarning, match="gradient of a shared mask turned off") if is_wrong else nullcontext():
        check_variants(CK, shared_by_a_large_batch(batch=16, heads=1)[0])
    assert launched(gpu).count("mask_gradient_parts_kernel") == (1 if is_wrong else 3)
    assert launched(gpu).count("mask_gradient_kernel") == is_wrong


@on_one_target
def test_empty_tiles_are_never_read(gpu):
    query, key, value = make_qkv(CK, (1, 1, 130, 64), keys=768)
    mask = (torch.arange(768) // 256 % 2 == 1).expand(130, 768)
    arguments = {"query": query, "attn_mask": mask, "grad_out": make_grad_out(query, value)}
    spoilt = [tensor.masked_fill(~mask[0, :, None], torch.nan) for tensor in (key, value)]
    assert_meets_rule(run(CK, key=spoilt[0], value=spoilt[1], **arguments), key=key, value=value, **arguments)


@on_one_target
@pytest.mark.parametrize("compute_units", [1, 16], ids=["whole", "in-parts"])
def test_deterministic_turns_pass_over_empty_tiles(open_gpu, compute_units):
    # The emulator always repeats its bits. A wrong turn shows as a deadlock.
    variant = Variant(batch=1, heads=2, kv_heads=1, queries=200, keys=600, mask=Mask("tiles"), deterministic=True)
    with open_gpu(compute_units=compute_units) as device:
        check_variants(CK, variant)
    assert launched(device).count("backward_finish_kernel") == (2 if compute_units == 1 else 6)


@on_one_target
def test_packed_key_tiles_take_turns_inside_their_sequence(gpu):
    check_variants(CK, replace(EVERY_CHANGE, window=None, packing=Packing((40, 33), (270, 140)), deterministic=True))


@on_one_target
@pytest.mark.parametrize(("case", "name"), list(zip(OFFSETS, ["cu_seqlens_q", "cu_seqlens_k"] * 3, strict=True)))
def test_bad_offsets(gpu, monkeypatch, case, name):
    stop_checking_values(monkeypatch)
    check_packed_offsets(CK, case, name, scale=8)


@exhaustive
@on_one_target
def test_more_sequences_than_the_plan_has_threads(gpu):
    lengths = tuple(random.Random(0).choices([0, 0, 0, 1, 7], k=300))
    check_variants(CK, Variant(heads=1, packing=Packing(lengths, lengths), is_causal=True))


@exhaustive
@on_one_target
@pytest.mark.parametrize("head_dim", [8, 72])
def test_sums_longer_than_an_accumulator_may_hold(gpu, head_dim):
    long = Variant(batch=1, heads=1, queries=5, keys=2**14 + 3000, dtype=torch.float16, mode="inference")
    long = replace(long, head_dim=head_dim)
    check_variants(
        CK,
        replace(long, mask=Mask("left padding", axes="k"), dropout_p=0.1),
        replace(long, packing=Packing((3, 5), (40, 2**14 + 70))),
        replace(long, heads=2, kv_heads=1, packing=Packing((30, 2**13 + 70), (140, 5)), mode="training"),
    )
    assert launched(gpu).count("backward_finish_kernel") == 3


@pytest.mark.parametrize("architecture", ["gfx942", "gfx1100"])
@pytest.mark.parametrize("case", ["plain", "rows with no key", "all score changes"])
def test_largest_scores(gpu, case):
    max_logit.test_largest_scores(CK, case)


@on_one_target
def test_largest_scores_of_packed_sequences_and_of_a_nan(gpu):
    max_logit.test_packed_sequences_and_the_rows_outside_them(CK)
    max_logit.test_a_nan_comes_out_in_its_row_alone(CK)
