"""A row's bits depend on its own query and on the keys that it sees, and on no other values."""

import pytest
import torch
from caches import Paged, Server
from checks import assert_same_bits, check, run
from inputs import make_grad_out, make_qkv, normal
from targets import in_half_dtypes, on_every_target, on_fused_targets, on_own_targets

# The first moves the softmax's references, and the second takes the path for huge scores.
in_two_spreads = pytest.mark.parametrize("std", [16, 200])


def check_rows_stay(target, qkv, queries, keys, std, **arguments):
    """Replaces these queries and keys. The other queries, which see none of those keys, must not notice."""
    __tracebackhide__ = True
    changed = [tensor.clone() for tensor in qkv]
    for seed, (tensor, rows) in enumerate(zip(changed, (queries, keys, keys), strict=True)):
        tensor[:, :, rows] = normal(*tensor.shape, dtype=tensor.dtype, device=tensor.device, seed=seed, std=std)[
            :, :, rows
        ]
    grad_out, grad_lse = make_grad_out(qkv[0], qkv[2]), qkv[0].new_ones(qkv[0].shape[:3], dtype=torch.float32)
    is_kept = torch.ones(qkv[0].shape[2], dtype=torch.bool)
    is_kept[queries] = False

    def kept_rows(query, key, value):
        torch.manual_seed(0)
        options = {"return_lse": True, "deterministic": True, "frozen": ("attn_mask", "sinks"), **arguments}
        results = run(target, grad_out, grad_lse, query=query, key=key, value=value, **options)
        return {name: results[name][:, :, is_kept] for name in ("out", "lse", "grad_query")}

    assert_same_bits(kept_rows(*qkv), kept_rows(*changed))


@on_every_target
@in_half_dtypes
@in_two_spreads
@pytest.mark.parametrize(("head_dim", "score_std"), [(64, 16), (128, 1), (128, 16), (256, 4)])
def test_later_tokens_change_no_earlier_row(target, dtype, std, head_dim, score_std):
    qkv = make_qkv(target, (1, 2, 512, head_dim), dtype=dtype, score_std=score_std)
    check_rows_stay(target, qkv, slice(203, None), slice(203, None), std, is_causal=True)


@on_every_target
@in_two_spreads
@pytest.mark.parametrize("keys", [70, 700])
def test_other_queries_change_no_row(target, std, keys):
    qkv = make_qkv(target, (1, 2, 150, 64), keys=keys, score_std=8)
    check_rows_stay(target, qkv, slice(1, None, 3), slice(0), std)


@on_own_targets
@in_half_dtypes
@in_two_spreads
@pytest.mark.parametrize("feature", ["bool", "float", "softcap", "dropout", "alibi", "window"])
def test_padding_changes_no_row(target, dtype, std, feature):
    qkv = make_qkv(target, (1, 2, 400, 64), dtype=dtype, score_std=8)
    is_token = (torch.arange(400, device=target.device) >= 37).view(1, 1, 1, 400)
    lowest = qkv[0].new_zeros(1, 1, 1, 400).masked_fill(~is_token, torch.finfo(dtype).min)
    arguments = {
        "bool": {},
        # Scores that can make up for fp16's lowest value are not hidden by it.
        "float": {"attn_mask": lowest if dtype == torch.bfloat16 else lowest * 2},
        "softcap": {"softcap": 30.0},
        "dropout": {"dropout_p": 0.2},
        "alibi": {"alibi_slopes": torch.tensor([0.5, 0.01], device=target.device)},
        "window": {"window": (100, 0)},
    }[feature]
    check_rows_stay(target, qkv, slice(37), slice(37), std, is_causal=True, **{"attn_mask": is_token, **arguments})


@on_own_targets
@in_two_spreads
def test_other_sequences_change_no_row(target, std):
    qkv = make_qkv(target, (1, 2, 500, 64), score_std=8)
    offsets = torch.tensor([0, 203, 270, 500], device=target.device)
    check_rows_stay(target, qkv, slice(203, 270), slice(203, 270), std, cu_seqlens_q=offsets, cu_seqlens_k=offsets)


@on_fused_targets
def test_rows_whose_sums_grow_at_different_rates(target):
    # A flat row's reference moves with its sum, after some ten thousand keys.
    query, key, value = make_qkv(target, (1, 1, 40, 64), keys=40000)
    query[:, :, ::4] = 0
    check_rows_stay(target, (query, key, value), slice(1, None, 2), slice(0), 16)


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [4, 600])
@pytest.mark.parametrize("name", ["gpu", "gpu-hopper"])
def test_later_tokens_in_a_cache_change_no_earlier_row(monkeypatch, name, queries):
    server, cache = Server.named(name, monkeypatch), Paged("cuda", [900])
    query = normal(1, queries, 4, 64, device="cuda", std=4)
    before = server.attend(query, *cache.arguments)
    query[:, -2:] *= 16
    for tensor in cache.arguments[:2]:
        tensor[cache.block_table[0, 56], 2:4] *= 16
    assert torch.equal(server.attend(query, *cache.arguments)[:, :-2], before[:, :-2])


@on_fused_targets
@in_half_dtypes
@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("arguments", [{}, {"softcap": 50.0}], ids=["plain", "softcap"])
def test_a_row_whose_sums_outgrow_its_first_scores(target, dtype, head_dim, arguments):
    """The last keys come first and score low: by enough for a later block's sum to raise row_max, but no one score."""
    query, key, value = make_qkv(target, (1, 2, 150, head_dim), keys=6000, dtype=dtype, score_std=0.25)
    query[..., 0], key[..., 0], key[:, :, -300:, 0] = 5, 0, -(head_dim**0.5)
    check(target, query, key, value, return_lse=True, **arguments)
    check_rows_stay(target, (query, key, value), slice(1, None, 3), slice(0), 16, **arguments)
