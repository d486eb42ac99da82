"""A `score_mod` that adds a function of `key - query` runs with one bias for each diagonal."""

import math

import pytest
import torch
from checks import assert_meets_rule
from inputs import make_grad_out, make_qkv, normal
from targets import TARGETS, in_half_dtypes, on_fused_targets, on_tile_mask_targets
from torch.nn.attention.flex_attention import create_block_mask, create_mask

import attnmux
from attnmux._accuracy import Formula, _verdict, reference, yardstick
from attnmux.integrations.flex import _room
from attnmux.integrations.flex._call import FlexCall
from attnmux.integrations.flex._translate import translate

MASK_MODS = {
    "no mask": None,
    "causal": lambda b, h, q, k: k <= q,
    "documents": lambda b, h, q, k: (q + 40 * b) // 150 == (k + h) // 170,
}


def leave_no_room(monkeypatch):
    """For a float mask, which calls as small as these would take."""
    monkeypatch.setattr(_room.Room, "holds_floats", lambda self, shape: False)


def diagonals(queries, keys, device):
    return torch.arange(keys, device=device) - torch.arange(queries, device=device)[:, None] + queries - 1


def summed_by_distance(scores, entries):
    batch, heads, queries, keys = scores.shape
    sums = scores.new_zeros(batch, heads, queries + keys - 1, dtype=torch.float64)
    sums.index_add_(2, diagonals(queries, keys, scores.device).flatten(), scores.flatten(2).double())
    return sums.sum_to_size(entries, *sums.shape[1:])


def check_distances(
    target, monkeypatch, shape, keys, mask_mod=None, dtype=torch.bfloat16, cap=None, entries=1, kv_heads=1
):
    """Beside the formula with the bias written out. `entries` is the table's batch."""
    __tracebackhide__ = True
    leave_no_room(monkeypatch)
    batch, heads, queries, _ = shape
    qkv = [each.requires_grad_() for each in make_qkv(target, shape, keys=keys, kv_heads=kv_heads, dtype=dtype)]
    table = normal(entries, heads, queries + keys - 1, dtype=torch.float32, device=target.device).requires_grad_()

    def score_mod(s, b, h, q, k):
        return (cap * torch.tanh(s / cap) if cap else s) + table[b if entries > 1 else 0, h, k - q + (queries - 1)]

    block_mask = mask_mod and create_block_mask(mask_mod, batch, heads, queries, keys, target.device)
    grad_out = make_grad_out(qkv[0], qkv[2])
    with attnmux.backends.sdpa_kernel(target.backend):
        assert translate(FlexCall(*qkv, score_mod, block_mask, enable_gqa=True), True)["distances"] is not None
        with attnmux.record() as calls:
            out = attnmux.flex_attention(*qkv, score_mod, block_mask, enable_gqa=True)
        *grads, grad_table = torch.autograd.grad(out, [*qkv, table], grad_out)
    assert calls == {target.backend: 1}

    kept = create_mask(mask_mod or (lambda b, h, q, k: k >= 0), batch, heads, queries, keys, target.device)
    bias = table.detach()[..., diagonals(queries, keys, target.device)].where(kept, -math.inf)
    inputs = dict(zip(("query", "key", "value"), (each.detach() for each in qkv), strict=True))
    results = dict(zip(("out", "grad_query", "grad_key", "grad_value"), (out.detach(), *grads), strict=True))
    assert_meets_rule(results, **inputs, attn_mask=bias, grad_out=grad_out, softcap=cap)

    formula = Formula(**inputs, attn_mask=bias, grad_out=grad_out, softcap=cap)
    exact, rounded = (summed_by_distance(each(formula)["grad_attn_mask"], entries) for each in (reference, yardstick))
    verdict = _verdict("grad_table", grad_table, exact, rounded, dtype)
    assert verdict.passed, str(verdict)


@on_tile_mask_targets
@pytest.mark.parametrize("mask", MASK_MODS)
@pytest.mark.parametrize(
    ("shape", "keys", "more"),
    [
        ((2, 2, 333, 64), 333, {}),
        ((1, 4, 129, 128), 1100, {"cap": 5.0, "kv_heads": 2, "dtype": torch.float16}),
        ((2, 2, 1100, 80), 321, {"entries": 2}),
        ((1, 2, 640, 192), 640, {}),
        ((1, 2, 400, 256), 513, {}),
    ],
    ids=str,
)
@pytest.mark.memcheck
def test_a_table_and_its_gradient(target, monkeypatch, mask, shape, keys, more):
    check_distances(target, monkeypatch, shape, keys, MASK_MODS[mask], **more)


@pytest.mark.gpu
def test_a_wide_head_keeps_a_kernel(monkeypatch):
    qkv = make_qkv(TARGETS[3], (1, 2, 700, 512))
    if (backend := attnmux.explain(*qkv, softcap=1.0).backend) == "hopper":
        return check_distances(TARGETS[3], monkeypatch, (1, 2, 700, 512), 700, MASK_MODS["documents"])
    leave_no_room(monkeypatch)
    assert attnmux.explain_flex(*qkv, lambda s, b, h, q, k: s + (q - k) / 700).backend == backend


def check_hidden_nans(target, monkeypatch, dtype=torch.bfloat16):
    """The rows that pad a tile meet distances whose bias is NaN, and which the mask hides from every real row."""
    leave_no_room(monkeypatch)
    qkv = [each.requires_grad_() for each in make_qkv(target, (1, 1, 150, 64), dtype=dtype)]
    near = create_block_mask(lambda b, h, q, k: (q - k).abs() <= 9, 1, 1, 150, 150, target.device)
    with attnmux.backends.sdpa_kernel(target.backend):
        out = attnmux.flex_attention(*qkv, lambda s, b, h, q, k: s + (9 - (q - k).abs()).sqrt(), near)
        grads = torch.autograd.grad(out, qkv, make_grad_out(qkv[0], qkv[2]))
    assert all(each.isfinite().all() for each in (out, *grads))


@on_tile_mask_targets
@in_half_dtypes
def test_a_hidden_nan_reaches_nothing(target, monkeypatch, dtype):
    check_hidden_nans(target, monkeypatch, dtype)


@on_fused_targets
def test_memory_is_linear(target):
    if target.backend == "aotriton":
        pytest.skip("it takes the bias written out")
    qkv = [each.requires_grad_() for each in make_qkv(target, (1, 4, 2**15, 64))]
    buckets = normal(33, 4, device="cuda", dtype=torch.float32).requires_grad_()

    def t5(s, b, h, q, k):
        return s + buckets[(k - q).clamp(-16, 16) + 16, h]

    def train():
        with attnmux.backends.sdpa_kernel(target.backend):
            return torch.autograd.grad(attnmux.flex_attention(*qkv, t5).float().square().sum(), [*qkv, buckets])[-1]

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert train().abs().min() > 0
    assert torch.cuda.max_memory_allocated() - before <= 4 * sum(each.nbytes for each in qkv)


@pytest.mark.gpu
def test_fp32_keeps_the_kernels_for_a_float_mask():
    qkv = make_qkv(TARGETS[3], (1, 2, 1024, 64), dtype=torch.float32)
    assert attnmux.explain_flex(*qkv, lambda s, b, h, q, k: s + (q - k) / 1024).backend != "math"
