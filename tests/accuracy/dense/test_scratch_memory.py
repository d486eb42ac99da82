"""Scratch memory is linear in the inputs, is never trusted, and raises torch's own error when it does not fit."""

import contextlib
import math

import pytest
import torch
from caches import Paged, Server, check_paged
from checks import assert_meets_rule, check, run
from inputs import in_layout, make_grad_out, make_qkv, normal
from targets import in_half_dtypes, on_fused_targets

import attnmux
from attnmux._accuracy import Sample


@contextlib.contextmanager
def at_most(times, *inputs):
    """Limits the peak memory of a block, results included, by the bytes of its inputs."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    yield
    assert torch.cuda.max_memory_allocated() - before <= times * sum(tensor.nbytes for tensor in inputs)


def train(target, qkv, grad_out, **arguments):
    leaves = [tensor.detach().requires_grad_() for tensor in qkv]
    out = target.attend(*leaves, **arguments)
    return out.detach(), *torch.autograd.grad(out, leaves, grad_out)


@on_fused_targets
@pytest.mark.parametrize("is_float", [False, True], ids=["bool", "float"])
@pytest.mark.parametrize("axis", [2, 3], ids=["queries", "keys"])
def test_a_padding_mask_beside_a_window_at_a_million_tokens(target, is_float, axis):
    qkv = make_qkv(target, (1, 1, 2**20, 64))
    grad_out = make_grad_out(qkv[0], qkv[2])
    mask = (torch.arange(2**20, device="cuda") % 1000 < 900).view(1, 1, *((-1, 1) if axis == 2 else (1, -1)))
    if is_float:
        mask = mask.log().bfloat16()
    with at_most(4, *qkv):
        results = train(target, qkv, grad_out, attn_mask=mask, window=(300, 0))
    # The last rows, with all the queries and keys that they meet, are a call of their own.
    *tails, grad_out, mask = (tensor[:, :, -2000:] for tensor in (*qkv, grad_out, mask))
    results = dict(zip(("out", "grad_query", "grad_key", "grad_value"), results, strict=True))
    expected = run(
        target,
        grad_out,
        frozen=("attn_mask",),
        query=tails[0],
        key=tails[1],
        value=tails[2],
        attn_mask=mask[..., -2000:],
        window=(300, 0),
    )
    for name, result in results.items():
        torch.testing.assert_close(result[:, :, -1500:], expected[name][:, :, -1500:], rtol=2**-5, atol=2**-5)


@on_fused_targets
@pytest.mark.parametrize("head_dim", [64, 128])
def test_a_padding_mask_with_too_many_tiles_to_list(target, head_dim):
    query, key, value = make_qkv(target, (1, 1, 2**17 + 5, head_dim))
    mask = (torch.arange(key.shape[2], device="cuda") % 500 < 300).view(1, 1, 1, -1)
    rows = [0, 777, 70000, 2**17 + 4]
    check(
        target,
        query,
        key,
        value,
        attn_mask=mask,
        window=(200, 70),
        deterministic=True,
        sample=Sample([0], [0], rows, rows),
    )


@on_fused_targets
@in_half_dtypes
@pytest.mark.parametrize("head_dim", [64, 256])
def test_a_hundred_thousand_tiny_sequences(target, dtype, head_dim):
    lengths = torch.arange(100_000) % 9
    lengths[-1] = 700
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).cuda()
    qkv = make_qkv(target, (1, 2, int(lengths.sum()), head_dim), dtype=dtype)
    grad_out = make_grad_out(qkv[0], qkv[2])
    with at_most(7, *qkv):
        results = train(target, qkv, grad_out, cu_seqlens_q=offsets, cu_seqlens_k=offsets, is_causal=True)
    first, tail = int(offsets[-40]), offsets[-40:] - offsets[-40]
    query, key, value, grad_out, *results = (tensor[:, :, first:] for tensor in (*qkv, grad_out, *results))
    results = dict(zip(("out", "grad_query", "grad_key", "grad_value"), results, strict=True))
    packing = {"cu_seqlens_q": tail, "cu_seqlens_k": tail, "is_causal": True}
    assert_meets_rule(results, query=query, key=key, value=value, grad_out=grad_out, **packing)


@on_fused_targets
def test_a_long_sum_among_many_short_sequences(target):
    # 64 heads on one make the long sequence's dK and dV too long a sum for fp16's accumulators.
    lengths = torch.tensor([3] * 150 + [400] + [2] * 150)
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).cuda()
    qkv = make_qkv(target, (1, 64, int(lengths.sum()), 64), kv_heads=1, dtype=torch.float16)
    check(target, *qkv, cu_seqlens_q=offsets, cu_seqlens_k=offsets, enable_gqa=True, deterministic=True)


@contextlib.contextmanager
def room_for(size):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / torch.cuda.mem_get_info()[1])
    try:
        held = []  # a segment that an earlier test still uses may have large free blocks
        with contextlib.suppress(torch.OutOfMemoryError):
            while True:
                held.append(torch.empty(2**23, dtype=torch.uint8, device="cuda"))
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@on_fused_targets
@pytest.mark.parametrize("what", ["output", "copy", "workspace"])
def test_running_out_of_memory_raises_torchs_error_quietly(target, what, capfd):
    query, key, value = make_qkv(target, (1024, 32, 64, 64))
    arguments = {"backend": target.backend}
    if what == "copy":
        key = in_layout(key, "offset_1")
    elif what == "workspace":
        query, key, value = make_qkv(target, (1, 1, 2**18, 64))
        arguments["attn_mask"] = torch.ones(2**18 + 2**22, dtype=torch.bool, device="cuda").as_strided(
            (2**18, 2**18), (16, 1)
        )
    out = None if what == "output" else torch.empty_like(query)
    with room_for(2**21), pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        attnmux.scaled_dot_product_attention(query, key, value, out=out, **arguments)
    assert capfd.readouterr() == ("", "")
    check(target, *make_qkv(target, (1, 2, 100, 64)))


def litter_free_memory(word):
    """Fills the allocator's free blocks of up to 1 MiB, which is where a small workspace comes from."""
    litter = []
    for size in reversed(range(9, 18)):
        reserved = torch.cuda.memory_reserved()
        while torch.cuda.memory_reserved() == reserved:
            litter.append(torch.full((2**size,), word, device="cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 30, 60000])
def test_decode_takes_no_state_from_freed_memory(monkeypatch, count):
    server, cache = Server.named("gpu", monkeypatch), Paged("cuda", [5000, 3000])
    query = normal(2, 1, 8, 64, device="cuda", std=4)
    expected, _ = check_paged(server, query, cache)
    out = torch.full_like(query, math.nan)
    litter_free_memory(0xFFF5FFA9FFD30000 + count - 2**64)  # NaNs with odd payloads, and a count in the low bits
    assert torch.equal(server.attend(query, *cache.arguments, out=out), expected)
