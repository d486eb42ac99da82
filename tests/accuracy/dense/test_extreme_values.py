"""Values at the ends of their dtype's range: an average of finite values is finite, and of tiny ones accurate."""

import math

import pytest
import torch
from caches import READERS, Paged, Server
from checks import check, check_forward
from inputs import make_qkv, normal
from targets import in_half_dtypes, on_every_target, on_own_targets

import attnmux

DTYPES = torch.bfloat16, torch.float16, torch.float32
in_every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=["bf16", "fp16", "fp32"])


def at_the_limit(value, fraction=1.0):
    """Every key gets one row: the dtype's largest value, with alternating signs."""
    signs = 1 - 2 * (torch.arange(value.shape[-1], device=value.device) % 2)
    return (signs * torch.finfo(value.dtype).max * fraction).to(value.dtype).expand_as(value).contiguous()


def assert_is_that_row(out, value):
    __tracebackhide__ = True
    row, tolerance = value.flatten()[: out.shape[-1]].double(), max(torch.finfo(out.dtype).eps, 2**-18)
    torch.testing.assert_close(out.double(), row.expand_as(out), rtol=tolerance, atol=0)


def check_largest_values(target, shape, keys, dtype, score_std=4, fraction=1.0, **arguments):
    __tracebackhide__ = True
    query, key, value = make_qkv(target, shape, keys=keys, dtype=dtype, score_std=score_std)
    value = at_the_limit(value, fraction)
    assert_is_that_row(target.attend(query, key, value, **arguments), value)


@on_every_target
@in_every_dtype
@pytest.mark.parametrize("fraction", [1.0, 0.003])
@pytest.mark.parametrize(("head_dim", "keys", "score_std"), [(64, 50, 1), (64, 700, 4), (128, 700, 1), (256, 700, 16)])
def test_the_average_of_the_largest_values_is_that_value(target, dtype, fraction, head_dim, keys, score_std):
    check_largest_values(target, (1, 2, 200, head_dim), keys, dtype, score_std, fraction)


@on_every_target
@pytest.mark.parametrize("keys", [30000, 300000])
def test_the_largest_values_over_many_equal_scores(target, keys):
    check_largest_values(target, (1, 1, 20, 64), keys, torch.bfloat16, score_std=0)


@on_every_target
@pytest.mark.parametrize("is_rising", [False, True])
def test_the_largest_values_under_scores_that_step_up(target, is_rising):
    # Most keys score 8.9 above those at one end, which a kernel may have taken for its reference.
    query, key, value = (torch.zeros(1, 1, 4000, 64, dtype=torch.bfloat16, device=target.device) for _ in range(3))
    query[..., 0], key[..., 0], value = 8, 8.9, at_the_limit(value)
    key[:, :, slice(300) if is_rising else slice(-300, None)] = 0
    assert_is_that_row(target.attend(query[:, :, :20], key, value), value)


@on_own_targets
@in_half_dtypes
def test_the_largest_values_with_features(target, dtype):
    mask, offsets = (
        normal(1, 1, 200, 200, dtype=dtype, device=target.device),
        torch.tensor([0, 70, 200]).to(target.device),
    )
    check_largest_values(target, (1, 2, 200, 64), 200, dtype, attn_mask=mask, softcap=20.0)
    check_largest_values(
        target, (1, 2, 200, 64), 200, dtype, cu_seqlens_q=offsets, cu_seqlens_k=offsets, is_causal=True
    )


@on_own_targets
def test_dropout_may_truly_overflow(target):
    query, key, value = make_qkv(target, (1, 2, 200, 64), keys=1, dtype=torch.float16)
    out = target.attend(query, key, at_the_limit(value), dropout_p=0.5)
    assert set(out.abs().unique().tolist()) == {0, math.inf}


@on_every_target
@in_half_dtypes
def test_an_infinite_value_comes_out(target, dtype):
    query, key, value = make_qkv(target, (1, 2, 100, 64), dtype=dtype)
    value[:, :, 7, 3] = math.inf
    is_finite = target.attend(query, key, value).isfinite()
    assert not is_finite[..., 3].any()
    assert is_finite[..., 4:].all()


@on_own_targets
@pytest.mark.parametrize("score_std", [1, 16])
def test_tiny_values_keep_their_precision(target, score_std):
    query, key, value = make_qkv(target, (1, 2, 200, 64), keys=700, score_std=score_std)
    check_forward(target, query, key, value * 2.0**-116)


def check_lowest_fp16_mask(target):
    """The second key outscores the first by more than the mask takes from it."""
    query, key, value = make_qkv(target, (1, 1, 40, 64), keys=200, dtype=torch.float16)
    query[..., 0], key[..., 0] = 800, 0
    key[:, :, 150, 0] = 800
    mask = query.new_zeros(1, 1, 40, 200)
    mask[..., 100:] = torch.finfo(torch.float16).min
    out = target.attend(query, key, value, attn_mask=mask)
    assert torch.equal(out, value[:, :, 150:151].expand_as(out))


@on_own_targets
def test_the_lowest_fp16_mask_hides_no_score_that_makes_up_for_it(target):
    check_lowest_fp16_mask(target)
    query, key, value = make_qkv(target, (1, 2, 300, 64), dtype=torch.float16)
    mask = query.new_full((300, 300), torch.finfo(torch.float16).min).triu(1)
    check(target, query, key, value, attn_mask=mask, frozen=("attn_mask",))


@pytest.fixture(params=READERS)
def server(request, monkeypatch):
    return Server.named(request.param, monkeypatch)


@in_half_dtypes
@pytest.mark.parametrize(("queries", "num_splits", "std"), [(1, None, 0), (1, 3, 4), (9, 1, 1), (70, None, 4)])
def test_the_largest_values_in_a_cache(server, dtype, queries, num_splits, std):
    cache = Paged(server.device, [700, max(queries, 40)], dtype=dtype)
    query, value_cache = (
        normal(2, queries, 4, 64, dtype=dtype, device=server.device, std=std),
        at_the_limit(cache.value_cache),
    )
    out = server.attend(query, cache.key_cache, value_cache, *cache.arguments[2:], num_splits=num_splits)
    assert_is_that_row(out, value_cache)


@in_every_dtype
def test_merging_the_largest_values(server, dtype):
    part = at_the_limit(torch.empty(50, 16, dtype=dtype, device=server.device))
    lses = normal(16, 50, dtype=torch.float32, device=server.device, std=0.3).unbind()
    assert_is_that_row(attnmux.merge_attn_states([part] * 16, lses)[0], part)
