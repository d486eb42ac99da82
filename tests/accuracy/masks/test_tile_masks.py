"""A call with a TileMask meets the rule, and has the bits of a call with the bool mask that it stands for."""

import random

import pytest
import torch
from checks import assert_meets_rule, assert_same_bits
from inputs import make_grad_lse, make_grad_out, make_qkv, normal
from mask_mods import DRAWS
from targets import on_fused_targets, on_tile_mask_targets

import attnmux

in_every_form = pytest.mark.parametrize("form", DRAWS)


def _train(target, qkv, mask, arguments):
    leaves = [tensor.detach().requires_grad_() for tensor in qkv]
    torch.manual_seed(0)
    out, lse = target.attend(*leaves, attn_mask=mask, return_lse=True, deterministic=True, **arguments)
    grad_out = make_grad_out(qkv[0], qkv[2])
    grads = torch.autograd.grad((out, lse), leaves, (grad_out, make_grad_lse(grad_out)))
    return dict(zip(("out", "lse", "grad_query", "grad_key", "grad_value"), (out, lse, *grads), strict=True))


def check_mask(target, qkv, mask, dense, **arguments):
    __tracebackhide__ = True
    results = {name: result.detach() for name, result in _train(target, qkv, mask, arguments).items()}
    assert_same_bits(results, _train(target, qkv, dense, arguments))
    if "dropout_p" not in arguments:
        grad_out, inputs = make_grad_out(qkv[0], qkv[2]), dict(zip(("query", "key", "value"), qkv, strict=True))
        grads = {"grad_out": grad_out, "grad_lse": make_grad_lse(grad_out)}
        assert_meets_rule(results, attn_mask=dense, **grads, **inputs, **arguments)


def check_drawn_mask(target, form, seed, longest, head_dims=(64, 128, 256, 80), batch=2):
    __tracebackhide__ = True
    generator = random.Random(f"{form}{seed}")
    heads, kv_heads = generator.choice([(2, 2), (2, 1), (4, 2)][: 2 + (batch > 1)])
    queries, keys = (generator.randint(longest // 2, longest) for _ in range(2))
    qkv = make_qkv(target, (batch, heads, queries, generator.choice(head_dims)), keys=keys, kv_heads=kv_heads)
    arguments = generator.choice(
        [
            {},
            {},
            {"is_causal": True, "causal_align": "bottom_right"},
            {"window": (150, 40), "softcap": 20.0},
            {"alibi_slopes": normal(heads, dtype=torch.float32, device=target.device, seed=1).abs() / 16},
            {"dropout_p": 0.2},
        ]
    )
    masks = DRAWS[form](generator, (batch, heads, queries, keys), target.device)
    check_mask(target, qkv, *masks, enable_gqa=True, **arguments)


@on_tile_mask_targets
@in_every_form
@pytest.mark.parametrize("seed", range(6))
def test_a_drawn_mask(target, form, seed):
    check_drawn_mask(target, form, seed, 700 if target.device == "cpu" else 1500)


def _lopsided_mask(target, batch, queries, keys):
    """Most lists are short, but a few queries see all keys, and all see a few."""
    query = torch.arange(queries, device=target.device)
    middle = (keys // 2 + 300 * torch.arange(batch, device=target.device)).view(batch, 1, 1).expand(-1, -1, queries)
    is_global, near = (query - queries // 3).abs() < 3, query * keys // queries
    first, last = torch.where(is_global, 0, near), torch.where(is_global, keys, near + 9)
    starts, ends = (torch.stack(torch.broadcast_tensors(*runs), -1) for runs in ((first, middle), (last, middle + 5)))
    return attnmux.TileMask.from_intervals(starts, ends, keys)


def check_longest_first(target, shape, keys):
    """A long axis has its tiles ranked."""
    __tracebackhide__ = True
    qkv = [each.requires_grad_() for each in make_qkv(target, shape, keys=keys, kv_heads=1)]
    mask, grad_out = _lopsided_mask(target, shape[0], shape[2], keys), make_grad_out(qkv[0], qkv[2])
    out = target.attend(*qkv, attn_mask=mask, enable_gqa=True)
    results = dict(zip(("grad_query", "grad_key", "grad_value"), torch.autograd.grad(out, qkv, grad_out), strict=True))
    inputs = dict(zip(("query", "key", "value"), (each.detach() for each in qkv), strict=True))
    assert_meets_rule(results | {"out": out.detach()}, attn_mask=mask.to_dense(), grad_out=grad_out, **inputs)


@on_fused_targets
@pytest.mark.parametrize("head_dim", [64, 128, 192, 256])
@pytest.mark.parametrize(("queries", "keys"), [(66_000, 700), (700, 66_000)])
def test_longest_first(target, head_dim, queries, keys):
    if target.backend == "aotriton":
        pytest.skip("it takes no TileMask")
    check_longest_first(target, (3, 2, queries, head_dim), keys)


@on_fused_targets
@pytest.mark.parametrize("head_dim", [64, 128, 192, 256])
@pytest.mark.parametrize(("queries", "keys"), [(66_000, 700), (700, 66_000)])
@pytest.mark.memcheck
def test_longest_first_meets_every_row(target, head_dim, queries, keys):
    """With no reference, whose scores would exhaust memcheck's memory."""
    if target.backend == "aotriton":
        pytest.skip("it takes no TileMask")
    query, key, value = make_qkv(target, (2, 1, queries, head_dim), keys=keys)
    out = target.attend(query, key, value.fill_(1).requires_grad_(), attn_mask=_lopsided_mask(target, 2, queries, keys))
    out.backward(out)
    assert 0.99 < out.min() <= out.max() < 1.01
    assert value.grad[..., 0].float().sum(-1).flatten().tolist() == pytest.approx([queries] * 2, rel=0.01)


def check_hidden_tiles_are_not_read(target, length):
    """Keys that no query sees hold NaN. They lie far enough from the others to share no tile of any kernel."""
    query, key, value = make_qkv(target, (1, 1, 40, 64), keys=length)
    starts = torch.tensor([0, length - 30], device=target.device).expand(40, 2)
    intervals = attnmux.TileMask.from_intervals(starts, starts + 25, length)
    expected = target.attend(query, key, value, attn_mask=intervals)
    value[:, :, length // 2 - 8 : length // 2 + 8] = torch.nan
    for mask in (intervals, attnmux.prepare_mask(intervals.to_dense())):
        assert torch.equal(target.attend(query, key, value, attn_mask=mask), expected)


@on_tile_mask_targets
def test_hidden_tiles_are_not_read(target):
    if target.backend == "math" and target.device != "cpu":
        pytest.skip("the host would have to read the mask")
    check_hidden_tiles_are_not_read(target, 40_000)


def check_intervals_with_no_room_for_bits(target, head_dim=64):
    """A bit for each score would take 18 MB. Only a corner is seen, which a short call serves with bits."""
    length, queries, keys = 12_000, 150, 300
    qkv = make_qkv(target, (1, 1, length, head_dim))
    ends = torch.randint(keys + 1, (length, 4), generator=torch.Generator().manual_seed(0)).sort().values
    ends[queries:] = 0
    starts, ends = ends[:, ::2].to(target.device), ends[:, 1::2].to(target.device)
    results = _train(target, qkv, attnmux.TileMask.from_intervals(starts, ends, length), {})
    seen = {name: keys if name in ("grad_key", "grad_value") else queries for name in results}
    assert not any(results[name][:, :, rows:].any() for name, rows in seen.items() if name != "lse")
    grad_out = make_grad_out(qkv[0], qkv[2])
    assert_meets_rule(
        {name: results[name][:, :, :rows].detach() for name, rows in seen.items()},
        attn_mask=attnmux.TileMask.from_intervals(starts[:queries], ends[:queries], keys).to_dense(),
        grad_out=grad_out[:, :, :queries],
        grad_lse=make_grad_lse(grad_out)[:, :, :queries],
        query=qkv[0][:, :, :queries],
        key=qkv[1][:, :, :keys],
        value=qkv[2][:, :, :keys],
    )


@on_tile_mask_targets
@pytest.mark.parametrize("head_dim", [64, pytest.param(128, marks=pytest.mark.memcheck), 256])
def test_intervals_with_no_room_for_bits(target, head_dim):
    if target.backend == "math":
        pytest.skip("math keeps no bits")
    check_intervals_with_no_room_for_bits(target, head_dim)


@pytest.mark.gpu
@pytest.mark.memcheck
@in_every_form
def test_a_tile_mask_is_read_within_bounds(form):
    qkv = torch.randn(3, 2, 2, 333, 64, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    mask, dense = DRAWS[form](random.Random(0), (2, 2, 333, 333), "cuda")
    out = attnmux.scaled_dot_product_attention(*qkv, mask)
    out.sum().backward()
    assert torch.equal(out, attnmux.scaled_dot_product_attention(*qkv, dense))
