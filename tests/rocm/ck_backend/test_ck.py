"""The `ck` library as it ships, from the public call through its host code to AMD machine code, under emulation."""

import itertools
import math
import re

import pytest
import torch
from checks import check, check_forward, check_out
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st
from inputs import PEAKED, in_layout, make_grad_out, make_qkv
from targets import HALF_DTYPES, Target, fused_call

from tests.accuracy.dense.test_random_calls import cases

CK = Target("cpu", "ck", fused_call, is_default=True)


def launched(device):
    return [re.findall(r"\d([a-z_]+_kernel)", launch.name)[0] for launch in device.launches]


def training_cases():
    """Every run has each instance, and each head dim and dtype both causal and not."""
    for (row, dtype), (column, head_dim) in itertools.product(enumerate(HALF_DTYPES), enumerate([40, 64, 128, 256])):
        for is_causal in (False, True):
            marks = () if (row + column) % 2 == is_causal else pytest.mark.exhaustive
            name = f"{'causal' if is_causal else 'full'}-{head_dim}-{dtype}"
            yield pytest.param(dtype, head_dim, is_causal, marks=marks, id=name)


@pytest.mark.parametrize(("dtype", "head_dim", "is_causal"), list(training_cases()))
def test_training_with_ragged_lengths_and_grouped_heads(gpu, dtype, head_dim, is_causal):
    queries, keys = (70, 77) if head_dim == 256 else (75, 141)
    qkv = make_qkv(CK, (1, 2, queries, head_dim), keys=keys, kv_heads=1, dtype=dtype, score_std=1 + 15 * is_causal)
    check(CK, *qkv, is_causal=is_causal, causal_align="bottom_right", enable_gqa=True, return_lse=True)
    assert launched(gpu) == ["forward_kernel", "backward_prepare_kernel", "backward_kernel", "backward_finish_kernel"]


@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_a_window_across_several_tiles_of_queries_and_keys(gpu, head_dim):
    qkv = make_qkv(CK, (1, 1, 290, head_dim), keys=270, score_std=PEAKED)
    results = check(CK, *qkv, window=(40, 9), causal_align="bottom_right", return_lse=True)
    assert results["lse"][..., :11].isneginf().all()


@pytest.mark.parametrize("layout", ["aligned_rows", "odd_rows"])
def test_views_among_nan_with_unequal_head_dims(gpu, layout):
    qkv = make_qkv(CK, (2, 2, 37, 24), keys=35, value_dim=56, dtype=torch.float16)
    views = [in_layout(tensor, layout) for tensor in qkv]
    check(CK, *views, grad_out=in_layout(make_grad_out(qkv[0], qkv[2]), layout))
    check_out(CK, *views, layout)


def test_few_key_tiles_are_cut_into_parts(open_gpu):
    with open_gpu(compute_units=16) as device:
        check(CK, *make_qkv(CK, (1, 3, 150, 64), keys=40, kv_heads=1), enable_gqa=True, deterministic=True)
    assert launched(device).count("backward_finish_kernel") == 3


@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_deterministic_backward_lets_every_key_tile_take_its_turn(gpu, head_dim):
    # The emulator always repeats its bits. A wrong turn shows as a deadlock.
    qkv = make_qkv(CK, (1, 1, 70, head_dim), keys=270 if head_dim == 256 else 530)
    check(CK, *qkv, window=(240, 0), causal_align="bottom_right", deterministic=True)


@pytest.mark.parametrize("scale", [-0.3, 0.0])
def test_a_scale_that_cannot_be_folded(gpu, scale):
    check(CK, *make_qkv(CK, (1, 2, 70, 8), keys=90), is_causal=True, scale=scale)


def test_scores_far_from_zero(gpu):
    query, key, value = make_qkv(CK, (1, 1, 130, 64))
    query[..., 0], key[..., 0] = 1, -30000
    check(CK, query, key, value)


@pytest.mark.parametrize("architecture", ["gfx942"])
@pytest.mark.parametrize("kv_heads", [8, 6])
def test_every_tile_is_served_when_heads_are_dealt_to_chiplets(open_gpu, kv_heads):
    with open_gpu(compute_units=304):
        check(CK, *make_qkv(CK, (1, kv_heads, 140, 16)), is_causal=True)


def test_one_query_packs_its_group_of_heads(gpu):
    check_forward(CK, *make_qkv(CK, (2, 6, 1, 128), keys=70, kv_heads=2), enable_gqa=True, return_lse=True)
    assert gpu.launches[0].grid[0] == 4


def test_nan_in_a_query_survives_rounding_and_spoils_that_row_alone(gpu):
    query, key, value = make_qkv(CK, (1, 1, 20, 64))
    query[0, 0, 7, 5] = math.nan
    assert CK.attend(query, key, value).isnan().sum(-1).flatten().tolist() == [64 * (row == 7) for row in range(20)]


@pytest.mark.parametrize("bits", [0x7FFFFFFF, -1], ids=["positive", "negative"])
def test_a_nan_whose_every_bit_is_set_survives_the_rounding_of_ds(gpu, bits):
    query, key, value = (each.requires_grad_() for each in make_qkv(CK, (1, 1, 20, 64)))
    out, lse = CK.attend(query, key, value, return_lse=True)
    grad_lse = torch.zeros(1, 1, 20, dtype=torch.int32)
    grad_lse[..., 7] = bits
    (grad_query,) = torch.autograd.grad((out, lse), query, (torch.zeros_like(out), grad_lse.view(torch.float32)))
    assert grad_query.isnan().sum(-1).flatten().tolist() == [64 * (row == 7) for row in range(20)]


@pytest.mark.parametrize("examples", [5, pytest.param(40, marks=pytest.mark.exhaustive)])
def test_a_draw_of_the_random_calls_that_real_gpus_get(open_gpu, architecture, examples):
    def is_small(case):
        batch, heads, queries, _ = case.shape
        return batch * heads * (queries + 64) * (case.sizes["keys"] + 64) < 300_000

    @seed(f"{architecture}-{examples}")
    @settings(max_examples=examples, phases=[Phase.generate])
    @given(cases(CK).filter(is_small), st.sampled_from(HALF_DTYPES), st.sampled_from([1, PEAKED]))
    def check_case(case, dtype, score_std):
        with open_gpu():
            qkv, grad_out = case.tensors(CK, dtype, score_std)
            check(CK, *qkv, grad_out=grad_out, **case.arguments)

    check_case()


def test_forward_over_more_keys_than_one_sum_may_hold(gpu):
    query, key, value = make_qkv(CK, (1, 1, 17, 8), keys=2**14 + 70, dtype=torch.float16)
    query[..., 0], key[..., 0] = 1, torch.linspace(-30, 30, key.shape[2])  # the softmax's reference moves meanwhile
    key[..., -70:, 0] += 12
    check_forward(CK, query, key, value)
    assert "LongSums" in gpu.launches[0].name


@pytest.mark.exhaustive
@pytest.mark.parametrize("head_dim", [8, 72])
def test_backward_over_more_queries_than_one_sum_may_hold(gpu, head_dim):
    check(CK, *make_qkv(CK, (1, 2, 2**13 + 70, head_dim), keys=5, kv_heads=1, dtype=torch.float16), enable_gqa=True)
    assert launched(gpu).count("backward_finish_kernel") == 3
