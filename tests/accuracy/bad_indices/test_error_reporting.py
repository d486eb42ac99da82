"""When the error of a bad index value is raised: by the next call, after a graph replay, or at once on request."""

import math
import subprocess
import sys

import pytest
import torch
from caches import Paged
from index_faults import (
    assert_lost,
    assert_no_error,
    assert_raised_once,
    attend,
    finish,
    half,
    idle_call,
    indices,
    rotary_tables,
)

import attnmux
from attnmux.compat import flash_attn, vllm
from tests.accuracy.serving.test_vllm import in_vllm_layout
from tools.native import ROOT


def test_any_next_call_raises_before_it_writes(unchecked):
    cache, token = Paged(unchecked.device, [5], kv_heads=1, unused=1), half(unchecked, 1, 1, 1, 64)
    out, caches, zero = torch.ones_like(token), in_vllm_layout(cache), indices(unchecked, [0])
    lse, offsets = torch.zeros(1, 1, device=unchecked.device), indices(unchecked, [0, 1])
    pages, table = cache.arguments[:2], {"cache_seqlens": cache.seq_lens, "block_table": cache.block_table}
    v1_tail = 1, 1.0, *cache.arguments[2:], 16, 5, None, "auto", 1.0, 1.0
    calls = [
        lambda: attnmux.paged_attention(token, *cache.arguments, out=out),
        lambda: attnmux.append_kv(token, token, *cache.arguments),
        lambda: attnmux.scaled_dot_product_attention(token, token, token, out=out),
        lambda: attnmux.varlen_attention(*[token[0]] * 3, offsets, offsets, 1, 1, out=out[0]),
        lambda: attnmux.merge_attn_states([token[0]], [lse]),
        lambda: flash_attn.flash_attn_with_kvcache(token, *pages, **table),
        lambda: flash_attn.flash_attn_with_kvcache(token, *pages, token, token, **table),
        lambda: vllm.paged_attention_v1(out[0], token[0], *caches, *v1_tail),
        lambda: vllm.reshape_and_cache(token[0], token[0], *caches, zero, "auto", 1.0, 1.0),
        lambda: vllm.rotary_embedding(zero, out[0], None, 64, token[0, 0], True),
        lambda: vllm.merge_attn_states(out[0], token[0], lse, token[0], lse),
    ]
    writable = out, *pages, *caches
    before = [each.clone() for each in writable]
    for call in calls:
        with unchecked.scope():
            attnmux.append_kv(token, token, *pages, cache.block_table, zero - 1)
        finish(unchecked)
        with pytest.raises(ValueError, match=r"in an earlier call .*, seq_lens\[0\] is -1"):
            call()
        assert_no_error(unchecked)
    assert all(map(torch.equal, writable, before))


def steps_and_faults(server):
    """Each is a function of no arguments, an index tensor that it reads, an entry, a bad value and the message."""
    cache, offsets = Paged("cuda", [40, 20], kv_heads=1, unused=1, room=1), indices(server, [0, 1, 2])
    key, (cos, sin) = half(server, 2, 1, 64), rotary_tables(server, 48)
    packed_offsets = offsets.clone()

    def append_and_attend():
        with server.scope():
            attnmux.append_kv(key, key, *cache.arguments, cu_seqlens=offsets, rotary_cos=cos, rotary_sin=sin)
            return attnmux.paged_attention(key, *cache.arguments, cu_seqlens_q=offsets, num_splits=1)

    def attend_packed():
        with server.scope():
            return attnmux.varlen_attention(key, key, key, packed_offsets, packed_offsets, 1, 1)

    return [
        (append_and_attend, cache.block_table, (1, 0), -1, r"block_table\[1, 0\] is -1"),
        (append_and_attend, cache.seq_lens, 1, -3, r"seq_lens\[1\] is -3"),
        (append_and_attend, offsets, 2, 0, r"cu_seqlens(_q)?\[2\] is 0"),
        (attend_packed, packed_offsets, 2, 3, r"cu_seqlens_[qk]\[2\] is 3"),
    ]


@pytest.mark.parametrize("fault", range(4), ids=["page", "length", "offset", "packed offset"])
def test_a_replayed_graph_reports_what_went_bad_after_its_capture(real_gpu, fault):
    step, tensor, index, value, message = steps_and_faults(real_gpu)[fault]
    expected, good = step(), tensor.clone()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = step()
    tensor[index] = value
    graph.replay()
    assert_lost(out, expected, [1])
    torch.cuda._sleep(20_000_000)
    graph.replay()  # still to come when the error is raised, and no cause for a second one
    with pytest.raises(ValueError, match=message):
        idle_call(real_gpu)
    assert_no_error(real_gpu)
    tensor.copy_(good)
    graph.replay()
    assert torch.equal(out, expected)
    assert_no_error(real_gpu)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("fault", [0, 3], ids=["page", "packed offset"])
def test_a_bad_call_does_not_make_the_host_wait(real_gpu, fault):
    step, tensor, index, value, message = steps_and_faults(real_gpu)[fault]
    expected = step()
    tensor[index] = value
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_lost(out, expected, [1])
    assert_raised_once(real_gpu, message)


def test_a_check_on_request_raises_at_once_in_the_same_words(real_gpu, monkeypatch):
    cache, query = Paged("cuda", [40, 20], kv_heads=1, unused=1), half(real_gpu, 2, 1, 2, 64)
    cache.block_table[1, 1] = -1
    monkeypatch.setenv("ATTNMUX_CHECK", "1")
    message = r"block_table\[1, 1\] is -1, but must be a page from 0 to 6"
    with pytest.raises(ValueError, match=f"^{message}"):
        attend(real_gpu, query, cache)
    assert_no_error(real_gpu)
    monkeypatch.delenv("ATTNMUX_CHECK")
    attend(real_gpu, query, cache)
    assert_raised_once(real_gpu, message)


_FIRST_CALL_IN_A_CAPTURE = """
import torch, attnmux

cache = torch.ones(2, 16, 1, 64, dtype=torch.bfloat16, device="cuda")
table, lengths = torch.tensor([[0], [1]], device="cuda"), torch.tensor([9, 9], device="cuda")
arguments = cache[:, :1].clone(), cache, cache, table, lengths
with torch.inference_mode(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    out = attnmux.paged_attention(*arguments)
table[1, 0] = 2
graph.replay()
print(out[:, 0, 0, 0].tolist())
try:
    attnmux.paged_attention(*arguments)
except ValueError as error:
    print(error)
"""


@pytest.mark.gpu
def test_the_first_call_of_a_process_may_be_captured():
    result = subprocess.run([sys.executable, "-c", _FIRST_CALL_IN_A_CAPTURE], cwd=ROOT, capture_output=True, text=True)
    assert result.stdout.startswith(f"{[1.0, math.nan]}\nin an earlier call on cuda:0, block_table[1, 0] is 2"), result
