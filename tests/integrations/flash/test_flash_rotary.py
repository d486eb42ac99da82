"""flash-attn's rotary layer, against products of complex numbers."""

import pytest
import torch
from flash_checks import CPU, HK, D, H, assert_near, int32, maybe_compiled, randn, rotated

from attnmux.compat.flash_attn.layers import rotary


def tables(device, pairs=12, positions=20, base=100.0):
    angles = torch.outer(torch.arange(positions).double(), base ** -(torch.arange(pairs).double() / pairs))
    return angles.cos().float().to(device), angles.sin().float().to(device)


def turned(x, angles, interleaved=False, starts=(0, 0)):
    rows = [rotated(row, torch.arange(len(row)) + at, angles, interleaved) for row, at in zip(x, starts, strict=True)]
    return torch.stack(rows)


def turned_sequences(parts, angles, starts):
    return torch.cat([turned(part[None], angles, starts=[start])[0] for part, start in zip(parts, starts, strict=True)])


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("starts, pairs", [(0, D // 2), (3, 12), ([7, 2], 12)])
def test_values_and_gradients(starts, pairs, interleaved, device):
    x, weights = randn(device, (2, 6, H, D), (2, 6, H, D))
    angles, offsets = tables(device, pairs), int32(device, starts) if isinstance(starts, list) else starts
    out = rotary.apply_rotary_emb(x.requires_grad_(), *angles, interleaved, seqlen_offsets=offsets)
    expected = turned(x, angles, interleaved, starts if isinstance(starts, list) else [starts] * 2)
    assert out.dtype == x.dtype
    assert_near(out, expected, x)
    assert_near(*[torch.autograd.grad(each, x, weights)[0] for each in (out, expected)], x)
    assert_near(rotary.apply_rotary(out, *angles, offsets, interleaved=interleaved, conjugate=True), x, x)


@pytest.mark.parametrize("compiles", [False, True])
def test_packed_sequences_start_anew(compiles, device):
    (x,), angles = randn(device, (30, H, D)), tables(device)
    where = {"seqlen_offsets": int32(device, [5, 9, 1]), "cu_seqlens": int32(device, [0, 3, 3, 10]), "max_seqlen": 7}
    out = maybe_compiled(rotary.apply_rotary_emb, compiles)(x, *angles, **where)
    assert_near(out, torch.cat((turned_sequences(x[:10].split([3, 7]), angles, (5, 1)), x[10:])), x)


@pytest.mark.parametrize("source", ["product", "leaf", "split"])
def test_in_place_whatever_made_the_tensor(source):
    (x,), angles = randn(CPU, (2, 2, 6, H, D)), tables(CPU)
    leaf = (x[0] if source == "leaf" else x).clone().requires_grad_()
    target = {"product": lambda: (leaf * 1)[0], "leaf": lambda: leaf, "split": lambda: (leaf * 1).unbind()[0]}[source]()
    out, expected = rotary.apply_rotary_emb(target, *angles, inplace=True), turned(x.requires_grad_()[0], angles)
    assert_near(target, expected, x)
    (actual,), (wanted,) = torch.autograd.grad(out.sum(), leaf), torch.autograd.grad(expected.sum(), x)
    assert_near(actual, wanted[0] if source == "leaf" else wanted, x)


@pytest.mark.parametrize("form", ["stacked", "grouped", "apart"])
@pytest.mark.parametrize("scale_base", [None, 16])
def test_the_module(form, scale_base):
    q, k, v = randn(CPU, (2, 6, H, D), *[(2, 6, H if form == "stacked" else HK, D)] * 2)
    module = rotary.RotaryEmbedding(24, 100, True, scale_base)
    module(torch.zeros(1, 2, 3, H, D))  # the tables must grow
    if form == "apart":
        query, kv = module(q.clone(), torch.stack((k, v), 2), 4)
        results = query, *kv.unbind(2)
    else:
        qkv = torch.stack((q, k, v), 2) if form == "stacked" else torch.cat((q, k, v), 2)
        assert module(qkv, seqlen_offset=4, num_heads_q=H) is qkv
        results = qkv.unbind(2) if form == "stacked" else qkv.split([H, HK, HK], 2)
    decay = (torch.arange(0, 24, 2) / 24 + 0.4) / 1.4
    factors = decay ** ((torch.arange(10)[:, None] - 5) / scale_base) if scale_base else 1
    for actual, x, scale in zip(results, (q, k), (factors, 1 / factors), strict=False):
        assert_near(actual, turned(x, [each * scale for each in tables(CPU, positions=10)], True, (4, 4)), q)
    assert torch.equal(results[2], v)


def test_a_module_in_16_bits_keeps_distant_positions():
    module, x = rotary.RotaryEmbedding(24, 100).bfloat16(), torch.ones(1, 1, 3, 1, 24, dtype=torch.bfloat16)
    expected = turned(x[:, :, 0], tables(CPU, positions=3001), starts=[3000])
    assert_near(module(x, seqlen_offset=3000)[:, :, 0], expected, x)


def test_rotate_half():
    x = torch.tensor([1, 2, 3, 4])
    assert (rotary.rotate_half(x).tolist(), rotary.rotate_half(x, True).tolist()) == ([-3, -4, 1, 2], [-2, 1, -4, 3])


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"seqlen_offsets": 15}, "20 positions, but the tokens reach position 20"),
        ({"seqlen_offsets": torch.tensor([0, -1])}, "20 positions, but a token is at -1"),
        ({"seqlen_offsets": torch.tensor([0])}, r"seqlen_offsets must have shape \(batch,\)"),
        ({"cos": torch.ones(20, 40), "sin": torch.ones(20, 40)}, "at most half of x's 64 columns"),
        ({"cu_seqlens": torch.tensor([0, 12])}, r"x must have shape \(tokens, heads, head dim\)"),
    ],
)
def test_a_bad_call_writes_nothing(changes, message):
    x, (cos, sin) = torch.ones(2, 6, H, D), tables(CPU)
    with pytest.raises(ValueError, match=message):
        rotary.apply_rotary_emb(**{"x": x, "cos": cos, "sin": sin, "inplace": True} | changes)
    assert x.eq(1).all()
