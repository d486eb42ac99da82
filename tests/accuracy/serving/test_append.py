"""What `append_kv` and `write_kv` write, and nothing else. tests/rocm runs the same functions under emulation."""

import pytest
import torch
from caches import FP8, SERVERS, Paged, Server, bits, normal, relaid

import attnmux


@pytest.fixture(params=SERVERS)
def server(request, monkeypatch):
    return Server.named(request.param, monkeypatch)


def append(server, key, value, cache, **keywords):
    with server.scope():
        attnmux.append_kv(key, value, *cache.arguments, **keywords)


def written(tensor, cache, tokens):
    """A copy of a cache, on the CPU, with each sequence's tokens put at its length."""
    result, page = tensor.cpu().clone(), tensor.shape[1]
    for index, (length, rows) in enumerate(zip(cache.seq_lens.tolist(), tokens, strict=True)):
        for position, row in enumerate(rows, length):
            number = index if cache.block_table is None else int(cache.block_table[index, position // page])
            bits(result)[number, position % page] = bits(row.cpu().to(result.dtype))
    return result


def assert_same_bits(actual, expected):
    assert torch.equal(bits(actual.cpu()), bits(expected))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("page", "head_dim"), [(1, 64), (4, 13), (16, 128)])
def test_batched_and_packed_tokens(server, dtype, page, head_dim):
    cache = Paged(server.device, [0, 15, 33], page=page, head_dim=head_dim, value_dim=24, dtype=dtype, room=6)
    fused = normal(3, 3, 2, head_dim + 24, dtype=dtype, device=server.device)
    key, value = fused.split([head_dim, 24], -1)
    expected = written(cache.key_cache, cache, key), written(cache.value_cache, cache, value)
    append(server, key, value, cache)
    assert_same_bits(cache.key_cache, expected[0])
    assert_same_bits(cache.value_cache, expected[1])

    key, value = key.flatten(0, 1), value.flatten(0, 1)
    expected = written(cache.key_cache, cache, [key[1:7], key[7:7], key[7:8]])
    append(server, key, value, cache, cu_seqlens=torch.tensor([1, 7, 7, 8]).to(server.device))
    assert_same_bits(cache.key_cache, expected)


def test_a_dense_cache_stored_heads_first(server):
    cache = Paged(server.device, [5, 0], dtype=torch.float16)
    cache.block_table = None
    cache.key_cache = cache.key_cache.transpose(1, 2).contiguous().transpose(1, 2)
    key = normal(2, 4, 2, 64, dtype=torch.float16, device=server.device)
    expected = written(cache.key_cache, cache, key)
    append(server, key, key, cache)
    assert_same_bits(cache.key_cache, expected)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("pairs", [32, 16, 5])
def test_rotary_embedding_turns_keys_by_their_position(server, interleaved, pairs):
    cache = Paged(server.device, [30, 2], dtype=torch.float16, room=3, unused=0.0)
    key = normal(2, 3, 2, 64, dtype=torch.float16, device=server.device)
    angles = normal(40, pairs, dtype=torch.float32, device=server.device, std=3)
    positions = cache.seq_lens[:, None] + torch.arange(3, device=server.device)
    first = torch.arange(pairs) * (2 if interleaved else 1)
    second = first + (1 if interleaved else pairs)
    turned = key.double()
    product = torch.complex(turned[..., first], turned[..., second]) * (1j * angles[positions, None].double()).exp()
    turned[..., first], turned[..., second] = product.real, product.imag
    expected = written(cache.key_cache, cache, turned), written(cache.value_cache, cache, key)
    append(server, key, key, cache, rotary_cos=angles.cos(), rotary_sin=angles.sin(), rotary_interleaved=interleaved)
    torch.testing.assert_close(cache.key_cache.cpu(), expected[0], rtol=2**-10, atol=2**-20)
    assert_same_bits(cache.value_cache, expected[1])


@pytest.mark.parametrize("cache_dtype", FP8)
def test_fp8_is_scaled_rounded_to_even_and_saturated(server, cache_dtype):
    cache = Paged(server.device, [3], dtype=cache_dtype, room=16, unused=0.0)
    steps = torch.arange(256, dtype=torch.uint8).view(cache_dtype).float()
    ties = (steps + steps.roll(1)) / 2
    wide = normal(1021, dtype=torch.float32, device="cpu") * torch.logspace(-7, 6, 1021)
    key = torch.cat([steps, ties, ties * 1.01, ties * 0.99, wide, torch.tensor([torch.inf, -torch.inf, -0.0])])
    key = key.view(1, 16, 2, 64).to(server.device)
    k_scale, largest = torch.tensor([1.0, 0.25]).to(server.device), torch.finfo(cache_dtype).max
    expected = [
        written(tensor, cache, (key.cpu() / scale).clamp(-largest, largest))
        for tensor, scale in ((cache.key_cache, k_scale.cpu()[:, None]), (cache.value_cache, 2.0))
    ]
    append(server, key, key, cache, k_scale=k_scale, v_scale=2.0)
    for actual, wanted in zip(cache.arguments, expected, strict=False):
        torch.testing.assert_close(actual.cpu().float(), wanted.float(), rtol=0, atol=0, equal_nan=True)


SLOTS = [7, -1, 0, 14, -5, 3]  # of 3 pages of 5


def at_slots(cache, tokens, scale):
    result = cache.cpu().clone()
    for slot, row in zip(SLOTS, tokens.cpu().float() / scale, strict=True):
        if slot >= 0:
            bits(result)[slot // 5, slot % 5] = bits(row.to(result.dtype))
    return result


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize(
    ("cache_dtype", "layout"),
    [(torch.bfloat16, "gaps"), (torch.bfloat16, "misaligned"), (torch.float8_e4m3fn, "heads_first")],
)
def test_tokens_are_written_at_their_slots(server, index_dtype, cache_dtype, layout):
    caches = [relaid(normal(3, 5, 2, width, dtype=cache_dtype, device=server.device), layout) for width in (64, 21)]
    key, value = normal(6, 2, 85, dtype=torch.bfloat16, device=server.device, seed=1).split([64, 21], -1)
    k_scale, slots = torch.tensor([0.5, 4.0]), torch.tensor(SLOTS, dtype=index_dtype).to(server.device)
    expected = at_slots(caches[0], key, k_scale[:, None]), at_slots(caches[1], value, 2.0)
    with server.scope():
        attnmux.write_kv(key, value, *caches, slots, k_scale=k_scale.to(server.device), v_scale=2.0)
    assert_same_bits(caches[0], expected[0])
    assert_same_bits(caches[1], expected[1])


@pytest.mark.memcheck
@pytest.mark.parametrize(("cache_dtype", "scale"), [(torch.bfloat16, 1.0), (torch.float8_e4m3fn, 0.25)])
@pytest.mark.parametrize("is_view_given", [False, True])
def test_a_latent_cache_is_written_by_its_keys(server, cache_dtype, scale, is_view_given):
    cache = normal(3, 5, 1, 576, dtype=cache_dtype, device=server.device)
    key = normal(6, 1, 576, dtype=torch.bfloat16, device=server.device, seed=1)
    expected, slots = at_slots(cache, key, scale), torch.tensor(SLOTS).to(server.device)
    value, value_cache, v_scale = (key[..., :512], cache[..., :512], scale) if is_view_given else (None, None, None)
    with server.scope():
        attnmux.write_kv(key, value, cache, value_cache, slots, k_scale=scale, v_scale=v_scale)
    assert_same_bits(cache, expected)
