"""Row independence, extreme values and short packed sequences on the `ck` library, under emulation."""

import pytest
import torch
from checks import check
from inputs import make_qkv
from targets import in_half_dtypes
from test_ck import CK

from tests.accuracy.dense.test_extreme_values import check_largest_values, check_lowest_fp16_mask
from tests.accuracy.dense.test_row_independence import check_rows_stay, in_two_spreads
from tests.accuracy.masks.test_deep_masks import (
    check_a_score_that_makes_up_for_its_entry,
    check_nan_behind_a_deep_entry_comes_out,
    check_rows_that_see_only_deep_entries_keep_their_meaning,
)
from tests.accuracy.masks.test_mask_pass import (
    check_a_bias_that_is_not_one_throughout,
    check_a_strip_that_is_read_in_segments,
    check_rows_at_every_alignment,
    in_every_mask_dtype,
)

pytestmark = pytest.mark.parametrize("architecture", ["gfx942", "gfx1201"])


@in_two_spreads
def test_later_tokens_change_no_earlier_row(gpu, std):
    qkv = make_qkv(CK, (1, 1, 150, 64), score_std=8)
    check_rows_stay(CK, qkv, slice(107, None), slice(107, None), std, is_causal=True)


@in_half_dtypes
def test_the_average_of_the_largest_values_is_that_value(gpu, dtype):
    check_largest_values(CK, (1, 1, 70, 64), 150, dtype)


def test_the_lowest_fp16_mask_hides_no_score_that_makes_up_for_it(gpu):
    check_lowest_fp16_mask(CK)


@pytest.mark.parametrize(
    "check_call",
    [
        check_a_score_that_makes_up_for_its_entry,
        check_nan_behind_a_deep_entry_comes_out,
        check_rows_that_see_only_deep_entries_keep_their_meaning,
    ],
)
def test_a_mask_that_hides_with_a_finite_value(gpu, check_call):
    check_call(CK, make_qkv(CK, (1, 1, 140, 128), keys=520, dtype=torch.float16))


def test_short_sequences_write_their_query_gradients_with_no_sums(gpu):
    offsets = torch.tensor([0, 3, 3, 8, 150, 151, 160, 170])
    check(CK, *make_qkv(CK, (1, 2, 170, 64)), cu_seqlens_q=offsets, cu_seqlens_k=offsets, deterministic=True)


@in_every_mask_dtype
@pytest.mark.parametrize("keys", [15, 47])
def test_mask_rows_at_every_alignment(gpu, dtype, keys):
    check_rows_at_every_alignment(CK, dtype, keys)


def test_a_strip_that_is_read_in_segments(open_gpu):
    with open_gpu(compute_units=8) as gpu:
        check_a_strip_that_is_read_in_segments(CK, torch.bfloat16, 1400)
    assert any("join_segments" in launch.name for launch in gpu.launches)


def test_a_bias_that_is_not_one_throughout(gpu):
    check_a_bias_that_is_not_one_throughout(CK)
