"""`attnmux.compat.vllm` against its contract. tests/rocm runs the same functions under emulation."""

import math

import pytest
import torch
from caches import SERVERS, Paged, Server, bits, check_sequence, normal

import attnmux
from attnmux.backends import _device
from attnmux.compat import vllm


@pytest.fixture(params=SERVERS)
def server(request, monkeypatch):
    return Server.named(request.param, monkeypatch)


def in_vllm_layout(cache):
    """fp8 comes as bytes, as vLLM keeps it."""
    key, value = (each if each.element_size() > 1 else bits(each) for each in cache.arguments[:2])
    key = key.unflatten(3, (-1, 16 // key.element_size()))
    return key.permute(0, 2, 3, 1, 4).contiguous(), value.permute(0, 2, 3, 1).contiguous()


def cache_dtype(server, name):
    fnuz = _device.architecture(torch.device(server.device)) == "gfx942"
    return {
        "auto": torch.bfloat16,
        "fp8": torch.float8_e4m3fnuz if fnuz else torch.float8_e4m3fn,
        "fp8_e5m2": torch.float8_e5m2fnuz if fnuz else torch.float8_e5m2,
    }[name]


def attend(server, function, workspaces, query, cache, slopes, kind, *sparsity):
    out, block_size, longest = torch.full_like(query, math.nan), cache.key_cache.shape[1], int(cache.seq_lens.max())
    scales = torch.tensor(0.5).to(server.device), 2.0
    with attnmux.record() as calls, server.scope():
        function(
            out, *workspaces, query, *in_vllm_layout(cache), 2, 0.2, cache.block_table, cache.seq_lens, block_size,
            longest, slopes, kind, *scales, *sparsity,
        )  # fmt: skip
    assert calls == {server.backend: 1}
    return out


@pytest.mark.parametrize(
    ("block_size", "head_dim", "kind"),
    [(8, 80, "auto"), (16, 128, "auto"), (32, 256, "auto"), (16, 120, "auto"), (16, 128, "fp8"), (8, 32, "fp8"),
     (32, 64, "fp8_e5m2")],
)  # fmt: skip
def test_v1(server, block_size, head_dim, kind):
    cache = Paged(server.device, [141, 0, 7], page=block_size, head_dim=head_dim, dtype=cache_dtype(server, kind))
    query = normal(3, 8, head_dim, dtype=torch.bfloat16, device=server.device)[:, :4]  # as from a fused projection
    slopes = torch.tensor([0.5, 0.1, 0.01, 0.0]).to(server.device)
    out = attend(server, vllm.paged_attention_v1, (), query, cache, slopes, kind)
    scales = {} if kind == "auto" else {"k_scale": 0.5, "v_scale": 2.0}
    for one in zip(query[:, None], cache.keys, cache.values, out[:, None], strict=True):
        check_sequence(*one, None, scale=0.2, alibi_slopes=slopes, **scales)


@pytest.mark.parametrize(("step", "block"), [(1, 16), (-1, 48), (0, 8)])
def test_block_sparse_patterns(server, step, block):
    cache, query = Paged(server.device, [270], page=8), normal(1, 4, 64, dtype=torch.bfloat16, device=server.device)
    rank, local_blocks, stride = 1, 2, 3
    out = attend(
        server, vllm.paged_attention_v1, (), query, cache, None, "auto", rank, local_blocks, stride, block, step
    )
    offsets = [(rank * 4 + h) * step + 1 if step >= 0 else (rank * 2 + h // 2) * -step + 1 for h in range(4)]
    kept = [
        [[(t // block + offset) % stride == 0 or t // block > 269 // block - local_blocks for t in range(270)]]
        for offset in offsets
    ]
    mask = torch.tensor(kept).to(server.device)
    check_sequence(query, cache.keys[0], cache.values[0], out, None, scale=0.2, attn_mask=mask)


def test_v2_fills_the_partitions_that_a_sequence_reaches(server):
    cache = Paged(server.device, [1030, 512, 0])
    query = normal(3, 4, 64, dtype=torch.bfloat16, device=server.device)
    exp_sums, max_logits = torch.full((2, 3, 4, 3), 7.0).to(server.device)
    tmp_out = torch.full((3, 4, 3, 64), 7.0, dtype=torch.bfloat16).to(server.device)
    out = attend(server, vllm.paged_attention_v2, (exp_sums, max_logits, tmp_out), query, cache, None, "auto")
    for index, (keys, values) in enumerate(zip(cache.keys, cache.values, strict=True)):
        check_sequence(query[index, None], keys, values, out[index, None], None, scale=0.2)
        for part in range(3):
            key, value = keys[512 * part :][:512], values[512 * part :][:512]
            written = exp_sums[index, :, part], max_logits[index, :, part], tmp_out[index, :, part]
            if len(key) == 0:
                assert all((each == 7).all() for each in written)
                continue
            logits = torch.einsum("hd,thd->ht", query[index].double(), key.double().repeat_interleave(2, 1)) * 0.2
            largest = logits.amax(1)
            expected = (logits - largest[:, None]).exp().sum(1).float(), largest.float()
            torch.testing.assert_close(written[:2], expected, rtol=1e-5, atol=1e-5)
            check_sequence(query[index, None], key, value, written[2][None], None, scale=0.2)


@pytest.mark.parametrize(("kind", "dtype"), [("auto", torch.bfloat16), ("auto", torch.float32), ("fp8", torch.float16)])
def test_reshape_and_cache(server, kind, dtype):
    stored = dtype if kind == "auto" else cache_dtype(server, kind)
    cache = Paged(server.device, [20], page=8, head_dim=32, dtype=stored, unused=1.0)
    key, value = normal(4, 2, 2, 32, dtype=dtype, device=server.device).unbind(1)
    caches, slots = in_vllm_layout(cache), torch.tensor([39, -1, 0, 13]).to(server.device)
    with server.scope():
        vllm.reshape_and_cache(key, value, *caches, slots, kind, 0.5, torch.tensor(2.0).to(server.device))
    for tensor, tokens, scale in ((cache.key_cache, key, 0.5), (cache.value_cache, value, 2.0)):
        encoded = tokens if kind == "auto" else (tokens.float() / scale).to(stored)
        bits(tensor).flatten(0, 1)[[39, 0, 13]] = bits(encoded)[[0, 2, 3]]
    assert all(map(torch.equal, caches, in_vllm_layout(cache)))


@pytest.mark.parametrize(("is_neox", "rot_dim", "batched"), [(True, 64, False), (False, 20, True), (True, 20, True)])
def test_rotary_embedding(server, is_neox, rot_dim, batched):
    fused = normal(2, 4, 7 * 64, dtype=torch.float16, device=server.device)
    positions, offsets = torch.tensor([[[0, 5, 9], [3, 3, 1]], [[10, 0, 10], [0, 0, 10]]]).to(server.device)
    angles = normal(20, rot_dim // 2, dtype=torch.float32, device=server.device, std=3)
    first = torch.arange(rot_dim // 2) * (1 if is_neox else 2)
    second = first + (rot_dim // 2 if is_neox else 1)
    expected = fused.double()
    heads = expected.view(2, 4, 7, 64)[:, :3, :6]
    turns = (1j * angles[positions + offsets * batched, None].double()).exp()
    product = torch.complex(heads[..., first], heads[..., second]) * turns
    heads[..., first], heads[..., second] = product.real, product.imag

    query, key = fused[:, :3, :256], fused[:, :3, 256:384].unflatten(2, (2, 64))
    table = torch.cat([angles.cos(), angles.sin()], 1)
    with server.scope():
        if batched:
            vllm.batched_rotary_embedding(positions, query, key, 64, table, is_neox, rot_dim, offsets.flatten())
        else:
            vllm.rotary_embedding(positions[0], query[0], key[0], 64, table, is_neox)
            vllm.rotary_embedding(positions[1], query[1], None, 64, table, is_neox)
            vllm.rotary_embedding(positions[1], key[1], None, 64, table, is_neox)
    torch.testing.assert_close(fused, expected.half(), rtol=2**-10, atol=2**-20)


def test_merge_in_both_orders_and_in_place(server):
    prefix, suffix = normal(2, 5, 2, 24, dtype=torch.float32, device=server.device)
    prefix_lse, suffix_lse = normal(2, 2, 5, dtype=torch.float32, device=server.device)
    expected_lse = prefix_lse.logaddexp(suffix_lse)
    expected = prefix.lerp(suffix, (suffix_lse - expected_lse).exp().T[..., None])
    prefix[0], prefix_lse[:, 0], expected[0], expected_lse[:, 0] = math.nan, math.inf, suffix[0], suffix_lse[:, 0]
    out, lse = torch.empty_like(prefix), torch.empty_like(prefix_lse)
    torch.ops.attnmux.merge_attn_states(out, lse, prefix, prefix_lse, suffix, suffix_lse)
    torch.testing.assert_close((out, lse), (expected, expected_lse))

    small, scale = torch.empty_like(prefix, dtype=torch.float8_e4m3fn), torch.tensor([0.004]).to(server.device)
    vllm.merge_attn_states(small, prefix, prefix_lse, suffix, suffix_lse, output_scale=scale)
    torch.testing.assert_close(small.float(), (expected / scale).clamp(-448, 448), rtol=2**-4, atol=2**-9)

    vllm.merge_attn_states(prefix, prefix, prefix_lse, suffix, suffix_lse, lse, prefill_tokens_with_context=3)
    expected[3:], expected_lse[:, 3:] = suffix[3:], suffix_lse[:, 3:]
    torch.testing.assert_close((prefix, lse), (expected, expected_lse))
