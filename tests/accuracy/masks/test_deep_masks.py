"""Float masks that hide with a finite value, such as -1e4. tests/rocm runs the same checks under emulation.

Their tiles are skipped only in a call that is large enough: in fp16 one with 512 keys, and otherwise 2^27 scores.
Forward also needs 256 rows for each KV head. `aotriton` needs no more.
"""

import math

import pytest
import torch
from checks import check, check_forward
from inputs import make_qkv
from targets import in_half_dtypes, on_fused_targets, on_wide_targets

from attnmux._accuracy import Sample
from tests.accuracy.dense.test_row_independence import check_rows_stay

FIRST_KEY = 390  # those before it are hidden


def hiding(qkv, hidden=-1e4):
    query, key, _ = qkv
    mask = query.new_zeros(query.shape[2], key.shape[2])
    mask[:, :FIRST_KEY] = hidden
    return mask


def large_call(target, dtype):
    return make_qkv(target, (2, 32, 2048, 64), keys=1100, dtype=dtype)


def check_rows_that_see_only_deep_entries_keep_their_meaning(target, qkv, hidden=-1e4, sample=None):
    mask = hiding(qkv, hidden)
    mask[3] = hidden
    check(target, *qkv, attn_mask=mask, frozen=("attn_mask",), sample=sample)


def check_a_score_that_makes_up_for_its_entry(target, qkv):
    query, key, value = qkv
    query[..., 0], key[..., 0] = 384, 0
    key[-1, -1, 150, 0] = 384
    out = target.attend(query, key, value, attn_mask=hiding(qkv))[-1, -1]
    assert torch.equal(out, value[-1, -1, 150].expand_as(out))


def check_nan_behind_a_deep_entry_comes_out(target, qkv):
    for spoilt in (1, 2):
        tensors = [tensor.clone() for tensor in qkv]
        tensors[spoilt][-1, -1, 5] = math.nan
        assert target.attend(*tensors, attn_mask=hiding(qkv))[-1, -1].isnan().all()


@on_fused_targets
@in_half_dtypes
@pytest.mark.parametrize("hidden", [-1e4, -6e4])
def test_rows_that_see_only_deep_entries_keep_their_meaning(target, dtype, hidden):
    qkv = large_call(target, dtype)
    check_rows_that_see_only_deep_entries_keep_their_meaning(target, qkv, hidden, Sample.spread(*qkv[:2], rows=2048))


@on_fused_targets
@pytest.mark.memcheck
@pytest.mark.parametrize("mask_dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("rows", [1, 2048])
def test_the_sample_stays_inside_the_mask(target, mask_dtype, rows):
    qkv = large_call(target, torch.float16)
    mask = hiding(qkv)[:rows].to(mask_dtype, copy=True)
    check(target, *qkv, attn_mask=mask, frozen=("attn_mask",), sample=Sample.spread(*qkv[:2]))


@on_fused_targets
@in_half_dtypes
def test_a_score_that_makes_up_for_its_entry(target, dtype):
    check_a_score_that_makes_up_for_its_entry(target, large_call(target, dtype))


@on_fused_targets
@in_half_dtypes
def test_nan_behind_a_deep_entry_comes_out(target, dtype):
    check_nan_behind_a_deep_entry_comes_out(target, large_call(target, dtype))


@on_fused_targets
@in_half_dtypes
def test_entries_that_fall_step_by_step(target, dtype):
    qkv = large_call(target, dtype)
    mask = hiding(qkv)
    mask[:, FIRST_KEY:] = torch.linspace(-8192, 0, 1100 - FIRST_KEY)
    check_forward(target, *qkv, attn_mask=mask, sample=Sample.spread(*qkv[:2]))


@on_fused_targets
@in_half_dtypes
@pytest.mark.parametrize("score_std", [1, 16])
def test_skipping_changes_no_bit(target, dtype, score_std):
    """A huge last query takes the bound away, so that no tile is skipped."""
    qkv = make_qkv(target, (2, 32, 2048, 64), keys=1100, dtype=dtype, score_std=score_std)
    check_rows_stay(target, qkv, slice(2047, None), slice(0), 1000, attn_mask=hiding(qkv))


@on_fused_targets
def test_skipping_changes_no_bit_of_a_row_whose_sum_is_full(target):
    """Scores that step up just short of moving row_max fill a row's sum, which then moves it."""
    qkv = query, key, _ = large_call(target, torch.bfloat16)
    query[..., 0], key[..., 0] = 8, 6.7
    query[..., 1:] *= 0.01
    key[:, :, :128, 0] = key[:, :, 1024:, 0] = 0
    mask = hiding(qkv).roll(128, 1)
    check_rows_stay(target, qkv, slice(2047, None), slice(0), 1000, attn_mask=mask)


@on_wide_targets
@pytest.mark.parametrize("head_dim", [64, 128])
def test_deep_entries_in_fp32(target, head_dim):
    def qkv(**keywords):
        return make_qkv(target, (1, 8, 1024, head_dim), keys=1100, dtype=torch.float32, **keywords)

    check_rows_that_see_only_deep_entries_keep_their_meaning(target, qkv())
    check_nan_behind_a_deep_entry_comes_out(target, qkv())
    check_a_score_that_makes_up_for_its_entry(target, qkv())
    check_rows_stay(target, qkv(score_std=16), slice(1023, None), slice(0), 1000, attn_mask=hiding(qkv()))
