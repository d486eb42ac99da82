"""Row independence, extreme values and scratch memory on `aotriton`'s AMD machine code, under emulation."""

import functools
import math

import pytest
import torch
from checks import assert_same_bits, check, check_forward, run
from inputs import make_grad_out, make_qkv
from test_aotriton_features import AOTRITON, gpu, on_each_wave_size, on_one_target  # noqa: F401

from tests.accuracy.dense.test_extreme_values import (
    assert_is_that_row,
    at_the_limit,
    check_largest_values,
    check_lowest_fp16_mask,
    in_every_dtype,
)
from tests.accuracy.dense.test_row_independence import check_rows_stay

pytestmark = pytest.mark.usefixtures("gpu")


@on_each_wave_size
def test_huge_scores_in_other_rows_change_no_row():
    # The window puts masked steps on both sides of the unmasked ones.
    qkv = make_qkv(AOTRITON, (1, 1, 300, 64), score_std=4)
    check_rows_stay(AOTRITON, qkv, slice(1, None, 3), slice(0), 2000, window=(190, 0))


@on_one_target
@pytest.mark.parametrize("hidden_by", ["causal", "mask"])
def test_the_largest_later_tokens_change_no_earlier_row(hidden_by):
    query, key, value = make_qkv(AOTRITON, (1, 1, 100, 64))
    arguments = {"is_causal": True} if hidden_by == "causal" else {"attn_mask": torch.ones(100, 100).bool().tril()}

    def earlier_rows():
        results = run(AOTRITON, make_grad_out(query, value), query=query, key=key, value=value, **arguments)
        return {name: results[name][:, :, :77] for name in ("out", "grad_query")}

    before = earlier_rows()
    query[:, :, 77:], key[:, :, 90:], value[:, :, 77:] = 0, at_the_limit(key[:, :, 90:]), at_the_limit(value[:, :, 77:])
    assert_same_bits(before, earlier_rows())


@on_one_target
@in_every_dtype
@pytest.mark.parametrize("fraction", [1.0, 0.1])
def test_the_average_of_the_largest_values_is_that_value(dtype, fraction):
    check_largest_values(AOTRITON, (1, 1, 70, 128 if dtype == torch.float16 else 64), 150, dtype, 1, fraction)


@on_each_wave_size
def test_huge_values_leave_the_lse_and_the_sinks_right():
    query, key, value = make_qkv(AOTRITON, (1, 2, 70, 64), score_std=0.5)
    value = value.abs() * 2.0**125
    check_forward(AOTRITON, query, key, value, is_causal=True, sinks=torch.tensor([0.0, 3.0]), return_lse=True)


@on_one_target
def test_the_largest_values_over_more_keys_than_one_sum_may_hold():
    query, key, value = make_qkv(AOTRITON, (1, 1, 3, 8), keys=2**13 + 70, dtype=torch.float32, score_std=0)
    value = at_the_limit(value)
    assert_is_that_row(AOTRITON.attend(query, key, value), value)


@on_one_target
@pytest.mark.parametrize("spoilt", [math.inf, math.nan])
def test_a_value_that_is_not_finite_comes_out(spoilt):
    query, key, value = make_qkv(AOTRITON, (1, 1, 20, 64))
    value[:, :, 7, 3] = spoilt
    out = AOTRITON.attend(query, key, value)
    torch.testing.assert_close(out[..., 3], torch.full_like(out[..., 3], spoilt), equal_nan=True)
    assert out[..., 4:].isfinite().all()


@on_one_target
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_tiny_values_keep_their_precision(dtype):
    query, key, value = make_qkv(AOTRITON, (1, 1, 40, 64), keys=200, dtype=dtype)
    check_forward(AOTRITON, query, key, value * 2.0**-116)


@on_one_target
def test_the_lowest_fp16_mask_hides_no_score_that_makes_up_for_it():
    check_lowest_fp16_mask(AOTRITON)


@on_one_target
def test_the_lowest_fp16_mask_still_spares_cells_under_ordinary_scores():
    query, key, value = make_qkv(AOTRITON, (2, 2, 20, 64), keys=130, kv_heads=1, dtype=torch.float16)
    mask = query.new_zeros(1, 130)
    mask[:, 64:128], value[:, :, 64:128] = torch.finfo(torch.float16).min, math.nan
    assert AOTRITON.attend(query, key, value, attn_mask=mask, enable_gqa=True).isfinite().all()


@pytest.mark.parametrize("architecture", ["gfx90a"])
@pytest.mark.parametrize("tiny", ["query", "value", "grad_out"])
def test_fp16_denormals_count(tiny):
    query, key, value = make_qkv(AOTRITON, (1, 1, 40, 128), dtype=torch.float16)
    tensors = {"query": query, "key": key, "value": value, "grad_out": make_grad_out(query, value)}
    tensors[tiny] *= 2.0**-15
    check(AOTRITON, **tensors, scale=2.0**11 if tiny == "query" else None)


@on_one_target
@pytest.mark.parametrize("kind", ["packed", "by queries", "by keys"])
def test_a_rehearsal_launches_nothing_and_asks_for_linear_scratch(request, monkeypatch, kind):
    tokens, needs = 2**18, []
    query = torch.empty(1, 1, tokens, 64, dtype=torch.bfloat16, requires_grad=True)
    offsets, mask = torch.arange(0, tokens + 1, 2), torch.ones(tokens, dtype=torch.bool)
    arguments = {
        "packed": {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets},
        "by queries": {"attn_mask": mask[:, None]},
        "by keys": {"attn_mask": mask[None, :]},
    }[kind]

    def rehearse(self, *operands):
        needs.append(self._op(*operands, None))
        self._op(*operands, torch.empty(needs[-1] - 1, dtype=torch.uint8))

    backend = request.getfixturevalue("aotriton_backend")
    AOTRITON.attend(*make_qkv(AOTRITON, (1, 1, 1, 64)))  # loads the ops
    for name in ("_forward_packed", "_forward_with_features", "_backward_with_features"):
        monkeypatch.setattr(backend, name, functools.partial(rehearse, getattr(backend, name).__self__))
    out = AOTRITON.attend(query, query, query, **arguments)
    torch.autograd.grad(out, query, out)
    assert len(needs) == 2 and max(needs) < 5 * query.nbytes
    assert len(request.getfixturevalue("gpu").launches) == 1
