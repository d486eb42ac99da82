"""Bad pages, lengths, slots and positions in vLLM's calls."""

import pytest
import torch
from caches import Paged
from index_faults import HUGE, INT32, INT64, assert_lost, assert_raised_once, half, indices, is_cut_alike, rotary_tables

from attnmux.compat import vllm
from tests.accuracy.serving.test_vllm import in_vllm_layout


def vllm_attention(server, query, cache, max_seq_len, is_v2):
    out, block_size = torch.full_like(query, 7), cache.key_cache.shape[1]
    shape = (*query.shape[:2], -(-max_seq_len // 512))
    workspaces = (*torch.zeros(2, *shape, device=server.device), query.new_zeros(*shape, 64)) if is_v2 else ()
    with server.scope():
        (vllm.paged_attention_v2 if is_v2 else vllm.paged_attention_v1)(
            out, *workspaces, query, *in_vllm_layout(cache), 1, 0.2, *cache.arguments[2:], block_size, max_seq_len,
            None, "auto", 1.0, 1.0,
        )  # fmt: skip
    return out


@pytest.mark.parametrize("is_v2", [False, True], ids=["v1", "v2"])
def test_vllm_attention_on_a_page_that_does_not_exist(unchecked, is_v2):
    cache, query = Paged(unchecked.device, [40, 20], kv_heads=1, unused=1), half(unchecked, 2, 2, 64)
    expected = vllm_attention(unchecked, query, cache, 40, is_v2)
    cache.block_table[0, 2] = -1
    assert_lost(vllm_attention(unchecked, query, cache, 40, is_v2), expected, [0])
    assert_raised_once(unchecked, r"block_table\[0, 2\] is -1")


@pytest.mark.parametrize(
    ("is_v2", "block_size", "max_seq_len"),
    [(False, 16, 32), (True, 16, 512), (True, 24, 512)],
    ids=["max_seq_len", "partitions", "a block across the last partition's end"],
)
def test_vllm_attention_on_more_keys_than_it_was_told(unchecked, is_v2, block_size, max_seq_len):
    cache = Paged(unchecked.device, [20, 9], page=block_size, kv_heads=1, unused=1, room=520)
    query = half(unchecked, 2, 2, 64)
    expected = vllm_attention(unchecked, query, cache, max_seq_len, is_v2)
    cache.seq_lens[1] = max_seq_len + 1
    assert_lost(vllm_attention(unchecked, query, cache, max_seq_len, is_v2), expected, [1], is_cut_alike(unchecked, {}))
    assert_raised_once(unchecked, rf"seq_lens\[1\] is {max_seq_len + 1}, but must be between 0 and {max_seq_len}")


@pytest.mark.memcheck
@pytest.mark.parametrize(("index_dtype", "slot"), [(INT32, 48), (INT64, HUGE)], ids=str)
def test_a_slot_past_the_cache(unchecked, index_dtype, slot):
    cache, key = Paged(unchecked.device, [5], kv_heads=1, unused=1), half(unchecked, 3, 1, 64)
    caches = in_vllm_layout(cache)
    with unchecked.scope():
        vllm.reshape_and_cache(key, key, *caches, indices(unchecked, [-1, slot, 47], index_dtype), "auto", 1.0, 1.0)
    cache.key_cache[2, 15] = cache.value_cache[2, 15] = key[2]
    assert all(map(torch.equal, caches, in_vllm_layout(cache)))
    assert_raised_once(unchecked, rf"slots\[1\] is {slot}, but must be below the cache's 48 slots")


@pytest.mark.memcheck
@pytest.mark.parametrize(("position", "offset"), [(32, None), (-1, None), (HUGE, None), (20, 12), (3, -4)])
def test_a_position_beyond_vllms_rotary_table(unchecked, position, offset):
    table = torch.cat(rotary_tables(unchecked, 32, pairs=16), 1)

    def rotated(position, offset):
        fused, positions = half(unchecked, 3, 3, 64), indices(unchecked, [31, position, 0], INT64)
        arguments = positions, fused[:, :2], fused[:, 2:], 64, table, True
        with unchecked.scope():
            if offset is None:
                vllm.rotary_embedding(*arguments)
            else:
                vllm.batched_rotary_embedding(*arguments, 32, indices(unchecked, [0, offset, 5], INT64))
        return fused

    expected, actual = rotated(1, offset and 0), rotated(position, offset)
    assert_lost(actual[..., :32], expected[..., :32], [1])
    assert torch.equal(actual[..., 32:], expected[..., 32:])
    assert_raised_once(unchecked, rf"positions\[1\] is {position + (offset or 0)}, but must be a row .* 0 to 31")
