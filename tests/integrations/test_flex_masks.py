"""How `flex_attention` reads a `BlockMask`: where the host may look at its lists, and where it may not."""

import random

import pytest
import torch
from flex_calls import HEADS, KEYS, QUERIES, SIZES, blocks_of, causal, formula, inputs, normal, window
from mask_mods import draw_mask_mod
from torch.nn.attention import flex_attention as torch_flex
from torch.nn.attention.flex_attention import BlockMask, and_masks, create_block_mask, create_mask, noop_mask
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import attnmux
from attnmux.dispatch.masks import mods
from attnmux.integrations.flex import _masks
from attnmux.integrations.flex._call import FlexCall
from attnmux.integrations.flex._room import Room
from attnmux.integrations.flex._translate import translate

pytestmark = pytest.mark.filterwarnings("ignore:.*(math|without torch.compile)")

OFFSETS, SLOPES = torch.tensor([3, 140]), normal(HEADS).abs() / 8


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(_masks, "is_on_host", lambda device: False)
    monkeypatch.setattr(mods, "_SCORES_AT_ONCE", 1)


@pytest.fixture(params=["on the host", "as on a GPU"])
def either_way(request):
    if request.param == "as on a GPU":
        request.getfixturevalue("as_on_a_gpu")


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.usefixtures("either_way")
def test_a_drawn_mask_mod(device, seed):
    generator = random.Random(seed)
    mask_mod, qkv = draw_mask_mod(generator, SIZES, device), inputs(device)
    mask = create_block_mask(mask_mod, *SIZES, device, BLOCK_SIZE=generator.choice([128, 32, (50, 256)]))
    expected = formula(*qkv, None, create_mask(mask_mod, *SIZES, device))
    for _ in range(2):
        torch.testing.assert_close(attnmux.flex_attention(*qkv, block_mask=mask, enable_gqa=True), expected)


@pytest.mark.usefixtures("either_way")
def test_a_mask_mod_may_read_an_axis_that_the_lists_share():
    def mask_mod(b, h, q, k):
        return (q + k + b) % (h + 2) == 0

    out = attnmux.flex_attention(*inputs(), block_mask=blocks_of(mask_mod), enable_gqa=True)
    torch.testing.assert_close(out, formula(*inputs(), None, create_mask(mask_mod, *SIZES, "cpu")))


@pytest.mark.parametrize("edit", ["in place", "through data", "a number"])
@pytest.mark.usefixtures("either_way")
def test_a_change_to_what_a_mask_mod_captures_is_seen(edit):
    period = [3 if edit == "a number" else torch.tensor([3])]

    def mask_mod(b, h, q, k):
        return (q + k) % (period[0] if edit == "a number" else period[0][0]) == 0

    mask = blocks_of(mask_mod)
    attnmux.flex_attention(*inputs(), block_mask=mask, enable_gqa=True)
    if edit == "a number":
        period[0] = 4
    else:
        (period[0] if edit == "in place" else period[0].data).fill_(4)
    out = attnmux.flex_attention(*inputs(), block_mask=mask, enable_gqa=True)
    torch.testing.assert_close(out, formula(*inputs(), None, create_mask(mask_mod, *SIZES, "cpu")))


@pytest.mark.usefixtures("either_way")
def test_a_checkpoint_that_saves_every_op_recomputes_alike():
    def attend(*qkv):
        return attnmux.flex_attention(*qkv, block_mask=mask, enable_gqa=True).clamp(-0.1, 0.1).square()

    def save_all():
        return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.MUST_SAVE)

    mask, qkv = blocks_of(window), [tensor.requires_grad_() for tensor in inputs()]
    grads = torch.autograd.grad(checkpoint(attend, *qkv, use_reentrant=False, context_fn=save_all).sum(), qkv)
    torch.testing.assert_close(grads, torch.autograd.grad(attend(*qkv).sum(), qkv))


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("way", ["in place", "through data", "through NumPy", "in inference mode"])
@pytest.mark.parametrize("mask_mod", [causal, lambda b, h, q, k: 2 * q >= k], ids=["causal", "steep"])
@pytest.mark.parametrize(
    "score_mod",
    [None, lambda s, b, h, q, k: s + SLOPES[h] * (k - q), lambda s, b, h, q, k: s.sin()],
    ids=["plain", "signed alibi", "torch's"],
)
def test_the_lists_decide_and_any_write_to_them_is_seen(score_mod, mask_mod, way):
    alias = {"through data": lambda tensor: tensor.data, "through NumPy": torch.Tensor.numpy}.get(way, lambda t: t)
    with torch.inference_mode(way == "in inference mode"):
        mask = blocks_of(mask_mod)
        attnmux.flex_attention(*inputs(), score_mod, mask, enable_gqa=True)
        alias(mask.kv_num_blocks)[..., 1] = 0
        alias(mask.full_kv_num_blocks)[..., 0], alias(mask.full_kv_indices)[..., 0, 0] = 1, 2
        out = attnmux.flex_attention(*inputs(), score_mod, mask, enable_gqa=True)
    kept = create_mask(mask_mod, 1, 1, QUERIES, KEYS, "cpu").clone()
    kept[..., 128:, :], kept[..., :128, 256:] = False, True
    torch.testing.assert_close(out, formula(*inputs(), score_mod, kept))


@pytest.mark.parametrize("block_size", [128, 256, (48, 128), 7])
@pytest.mark.parametrize("mask_mod", [causal, lambda b, h, q, k: (q + k) % 3 == 0])
def test_off_the_cpu_nothing_is_read_by_the_host(mask_mod, block_size):
    """A meta tensor raises if it is."""
    mask, meta = blocks_of(mask_mod, BLOCK_SIZE=block_size).to("meta"), torch.device("meta")
    masking = _masks.CallMask(mask, SIZES, meta, True, Room(inputs()[0], False))
    assert masking.with_bias(None).shape == (1, 1, QUERIES, KEYS)
    assert masking.with_bias(torch.zeros(HEADS, 1, 1, device=meta)).shape == (1, HEADS, QUERIES, KEYS)


@pytest.mark.usefixtures("as_on_a_gpu")
def test_a_mask_mod_that_captures_no_tensor_is_evaluated_once():
    mask = blocks_of(lambda b, h, q, k: (k <= q) | (k < 40))
    first, second = (translate(FlexCall(*inputs(), None, mask), reads_lists=True)["attn_mask"] for _ in range(2))
    assert first.bits is second.bits


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize(
    ("mask_mod", "planes", "follows_distance"),
    [
        (and_masks(causal, window), 1, True),
        (noop_mask, 1, True),
        (lambda b, h, q, k: q + OFFSETS[b] >= k - 2 * h, 4, True),
        (lambda b, h, q, k: OFFSETS[(q - k) % 2] > 5, 1, True),
        (lambda b, h, q, k: 100 - q > 5 - k, 1, True),
        (lambda b, h, q, k: 100 - q > k, 1, False),
        (lambda b, h, q, k: (q + k) % 3 == 0, 1, False),
        (lambda b, h, q, k: OFFSETS[q % 2] > OFFSETS[k % 2], 1, False),
        (lambda b, h, q, k: q + OFFSETS.bfloat16()[b] >= k, 2, False),
        (lambda b, h, q, k: (q >= k) | (k < 4), 1, False),
    ],
)
def test_a_mask_of_the_distance_has_an_entry_for_each_diagonal(mask_mod, planes, follows_distance):
    sizes, cpu = (2, 2, 400, 300), torch.device("cpu")
    mask = create_block_mask(mask_mod, *sizes, cpu)
    tiles = _masks.CallMask(mask, sizes, cpu, True, Room(inputs()[0], False)).with_bias(None)
    assert torch.equal(tiles.to_dense(), create_mask(mask_mod, *sizes, cpu))
    assert (len(tiles.bits) - 2) / planes == (6 if follows_distance else 12)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("size", [128, 32])
def test_a_mask_mod_need_not_be_defined_outside_the_listed_blocks(size):
    valid, rows = torch.arange(size) % 3 > 0, -(-QUERIES // size)
    counts, indices = torch.ones(1, 1, rows, dtype=torch.int32), torch.zeros(1, 1, rows, 1, dtype=torch.int32)
    mask = BlockMask.from_kv_blocks(
        counts, indices, BLOCK_SIZE=size, mask_mod=lambda b, h, q, k: valid[k], seq_lengths=(QUERIES, KEYS)
    )
    kept = torch.nn.functional.pad(valid, (0, KEYS - size)).expand(QUERIES, KEYS)
    out = attnmux.flex_attention(*inputs(), None, mask, enable_gqa=True)
    torch.testing.assert_close(out, formula(*inputs(), None, kept))
    assert torch.equal(attnmux.prepare_mask(mask).to_dense()[0, 0], kept)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize(("position", "queries"), [(0, 1), (128, 1), (269, 1), (130, 5), (128, 40)])
def test_decoding_with_a_slice_of_a_mask(position, queries):
    offset, (query, key, value) = torch.tensor(position), inputs()
    mask = create_block_mask(causal, None, None, KEYS, KEYS, "cpu")[:, :, position // 128]
    mask.mask_mod, mask.seq_lengths = (lambda b, h, q, k: q + offset >= k), (queries, KEYS)
    arguments = query[:, :, :queries], key, value, None, mask
    expected = torch_flex.flex_attention(*arguments, enable_gqa=True)
    torch.testing.assert_close(attnmux.flex_attention(*arguments, enable_gqa=True), expected)
