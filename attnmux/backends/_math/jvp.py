"""Plain attention with its tangents, in one pass. aotriton/kernels/jvp.py derives the sums."""

import torch
from torch import Tensor

from attnmux._private import no_autocast
from attnmux.backends._interface import Call, Tangents, new_stats
from attnmux.backends._math.tiles import Rows, Tiles, WeightedSum
from attnmux.problem import NO_EXTRAS, stats_dtype


def _score_tangents(tiles: Tiles, rows: Rows, keys: slice, query: Tensor, key: Tensor, tangents: Tangents) -> Tensor:
    """T, unscaled and unmasked, for one block of queries and one of keys."""
    total = query.new_zeros(())
    if tangents.query is not None:
        total = total + tiles.times_shared(tangents.query[rows.query_index], key.mT)
    if tangents.key is not None:
        total = total + tiles.times_shared(query, tangents.key[rows.key_index(keys)].mT)
    return total


def _attend(
    tiles: Tiles, rows: Rows, query: Tensor, key: Tensor, value: Tensor, tangents: Tangents, can_read: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The results of a block of queries. Each step leaves those for the keys so far. Differentiable to any order."""
    out_dtype, query, scale = query.dtype, query[rows.query_index].to(tiles.dtype), tiles.call.scale
    out = tangent = query.new_zeros(*query.shape[:3], value.shape[3])
    weighted = WeightedSum(out, tiles.times_shared, out_dtype, can_read)
    total = offset = mean = query.new_zeros(*query.shape[:3], 1)
    peak, divisor = total - torch.inf, total + 1
    for keys in tiles.key_blocks(rows):
        index = rows.key_index(keys)
        capped = tiles.capped_scores(query, key[index])
        scores = tiles.masked(capped, rows, keys)
        slopes = _score_tangents(tiles, rows, keys, query, key[index], tangents)
        if scores is not capped:  # a hidden one may have overflowed
            slopes = torch.where(scores == -torch.inf, 0.0, slopes)

        old_peak, peak = peak, torch.maximum(peak, scores.detach().amax(-1, keepdim=True))
        offset = torch.where(peak == -torch.inf, 0.0, peak)
        weights, decay = (scores - offset).exp_(), torch.exp(old_peak - offset)
        kept = total * decay
        total = kept + weights.sum(-1, keepdim=True)
        divisor = torch.where(total == 0, 1.0, total)

        share, probs = kept / divisor, weights / divisor
        old_mean, mean = mean, mean * share + (probs * slopes).sum(-1, keepdim=True)
        tangent = tangent * share + (old_mean - mean) * share * scale * out
        tangent = tangent + tiles.times_shared((slopes - mean) * scale * probs, value[index])
        if tangents.value is not None:
            tangent = tangent + tiles.times_shared(probs, tangents.value[index])
        weighted.add(weights, value[index], decay)
        out = weighted.average(divisor)
    stats = torch.cat((offset, torch.where(total == 0, -torch.inf, divisor.log())), -1)
    return out, stats, tangent, mean.squeeze(-1) * scale


def differentiable_jvp(
    call: Call, query: Tensor, key: Tensor, value: Tensor, tangents: Tangents
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`Kernels.jvp` in a form that autograd and torch.func can see through."""
    tiles = Tiles(call, query, key, value, NO_EXTRAS)
    with no_autocast():
        widened = key.to(tiles.dtype), value.to(tiles.dtype)
        out, stats, tangent_out, tangent_lse = _attend(tiles, tiles.all_rows(), query, *widened, tangents, False)
    return out.to(query.dtype), stats, tangent_out.to(query.dtype), tangent_lse


def tiled_jvp(
    call: Call, query: Tensor, key: Tensor, value: Tensor, tangents: Tangents
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    tiles = Tiles(call, query, key, value, NO_EXTRAS)
    out, stats = call.new_output(query), new_stats(query, stats_dtype(query.dtype))
    results = out, stats, torch.empty_like(out), stats.new_empty(stats.shape[:3])
    with torch.no_grad(), no_autocast():
        for rows in tiles.row_blocks():
            parts = _attend(tiles, rows, query, key, value, tangents, query.is_cpu)
            for result, part in zip(results, parts, strict=True):
                result[rows.query_index].copy_(part)
    return results
