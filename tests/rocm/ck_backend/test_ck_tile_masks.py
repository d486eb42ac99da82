"""A TileMask and a bias by distance on the `ck` library, under emulation."""

import pytest
import torch
from inputs import make_qkv
from test_ck import CK

import attnmux
from tests.accuracy.masks.test_distance_bias import MASK_MODS, check_distances, check_hidden_nans
from tests.accuracy.masks.test_tile_masks import (
    check_drawn_mask,
    check_hidden_tiles_are_not_read,
    check_intervals_with_no_room_for_bits,
    check_longest_first,
    in_every_form,
)

pytestmark = pytest.mark.parametrize("architecture", ["gfx942", "gfx1100"])


@in_every_form
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(1, 8))])
def test_a_drawn_mask(gpu, form, seed):
    check_drawn_mask(CK, form, seed, 300, head_dims=(64,), batch=1 + seed % 2)


def test_hidden_tiles_are_not_read(gpu):
    check_hidden_tiles_are_not_read(CK, 40_000)  # more tiles than a block has threads


def test_intervals_with_no_room_for_bits(gpu):
    check_intervals_with_no_room_for_bits(CK)


def test_a_table_that_points_outside_its_bits_is_not_followed(gpu):
    qkv = make_qkv(CK, (1, 1, 100, 64), keys=200)
    mask = attnmux.prepare_mask(torch.ones(100, 200, dtype=torch.bool).triu(130))
    expected = CK.attend(*qkv, attn_mask=mask)
    assert mask.table.tolist() == [[0, 2]]
    mask.table.copy_(torch.tensor([[-(2**31), 2**31 - 1]]))
    assert torch.equal(CK.attend(*qkv, attn_mask=mask), expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("queries", "keys"), [(66_000, 200), (100, 66_000)])
def test_longest_first(gpu, queries, keys):
    check_longest_first(CK, (1, 1, queries, 64), keys)


@pytest.mark.parametrize("mask", ["no mask", "documents"])
def test_a_bias_by_distance(gpu, monkeypatch, mask):
    check_distances(CK, monkeypatch, (1, 2, 140, 64), 230, MASK_MODS[mask])


def test_a_hidden_nan_among_the_distances_reaches_nothing(gpu, monkeypatch):
    check_hidden_nans(CK, monkeypatch)
