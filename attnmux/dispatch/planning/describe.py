"""A checked call as a `Problem`, for the choice of backend, and as a `Call`, for the kernels."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnmux.backends import _device, _order
from attnmux.backends._interface import Call
from attnmux.backends._kvcache import Cache, cache_of
from attnmux.dispatch.planning import few_queries, grids, timing
from attnmux.dispatch.planning.cache import Limits
from attnmux.problem import (
    FP8_DTYPES,
    MOST_PACKED_DECODING_ROWS,
    OPEN,
    TINY_LENGTH,
    WIDEST_DECODING_HEAD,
    Extras,
    Feature,
    Geometry,
    Options,
    Problem,
    any_mask,
    band_features,
    default_scale,
)

_HUGE = 2**30
HUGE_IN_CACHE = 2**29
_LARGE_MASK = 2**31
_SMALLEST_FP32 = torch.finfo(torch.float32).tiny
_MANY_HEADS = 2048  # in the whole batch, from which tiny ones pay for the launches of `aotriton`
_LARGEST_SOFTCAP = 2.0**100
# That an average query must see, for 8-bit products to make up for the passes that prepare their operands.
_QUANTISED_KEYS, _FP8_KEYS = 12288, 128
_QUANTISED_ROWS = 2**18  # with fewer, the last wave of its larger tiles may waste what quantising gains


class Request(NamedTuple):
    """All that a plan is made from."""

    query: Tensor
    key: Tensor
    value: Tensor
    extras: Extras
    options: Options
    needs_grad: bool = False
    mask_grad: bool = False
    max_seqlen_q: int | None = None  # only a paged call's plan takes the hint
    fp8_operands: bool = False  # the tensors only stand for those, in the output's dtype


def size_hint(size: Any) -> int:
    """While tracing, the size in this call, or an ordinary one if that depends on data. Adds no guard."""
    return size if isinstance(size, int) else size.node.hint or 2


def _longest_ordinary(geometry: Geometry) -> int:
    """The greatest length at which a call is not `Problem.large`."""
    batch, heads = math.prod(geometry.batch), geometry.heads
    if batch >= 2**16 or heads >= 2**16:
        return 0
    per_token = batch * heads * (max(geometry.head_dim, geometry.value_dim) + 16)  # rows may be padded
    return min(2**15, (2**31 - 1) // max(per_token, 1))


def _offset_count(extras: Extras) -> int:
    return 0 if extras.cu_seqlens_q is None else size_hint(extras.cu_seqlens_q.shape[0])


def _shortest_huge(geometry: Geometry, extras: Extras) -> int:
    """The least length at which a call is `Problem.huge`. Our kernels count tiles of 16 tokens or more in 32 bits."""
    lines = grids.lines(geometry)
    return 0 if lines * max(_offset_count(extras), 1) >= _HUGE else min(_HUGE, 16 * _HUGE // lines)


def _shortest_not_tiny(geometry: Geometry, extras: Extras) -> int:
    is_many = grids.lines(geometry) >= _MANY_HEADS and extras.cu_seqlens_q is None
    return TINY_LENGTH + 1 if is_many else 0


def _shortest_with_many_threads(geometry: Geometry, extras: Extras) -> int:
    return grids.shortest(geometry, _offset_count(extras), any_mask(extras) is not None)


def _many_threads_in_decoding(geometry: Geometry, extras: Extras) -> tuple[int, int]:
    """The least number of queries, and for vLLM of keys, at which the decode kernel on a cache may take that many."""
    assert extras.seq_lens is not None
    sequences = size_hint(extras.seq_lens.shape[0])
    return grids.fewest_decoded_queries(geometry, sequences), grids.fewest_partitioned_keys(geometry, sequences)


def _is_large_mask(extras: Extras, queries: int, keys: int, banded: bool) -> bool:
    if (mask := any_mask(extras)) is None:
        return False
    shape = [*map(size_hint, mask.shape)]
    rows = queries if banded or mask is extras.tile_mask else math.prod(shape[-2:-1])
    return bool(math.prod(shape[:-2]) * rows * keys >= _LARGE_MASK)


def _few_queries(request: Request, geometry: Geometry) -> few_queries.Bounds:
    query, extras = request.query, request.extras
    multiprocessors = 0 if request.needs_grad else _device.multiprocessors(query.device)
    return few_queries.bounds(geometry, _offset_count(extras) - 1, extras.attn_mask is not None, multiprocessors)


def _most_paged_decoding_queries(request: Request, geometry: Geometry) -> int:
    """Up to this many queries, over all sequences if they are packed, a paged call prefers the decode kernel."""
    offsets, longest = request.extras.cu_seqlens_q, request.max_seqlen_q
    group = max(geometry.heads // max(geometry.key_heads, 1), 1)
    if request.extras.tree_mask is not None or max(geometry.head_dim, geometry.value_dim) > WIDEST_DECODING_HEAD:
        return 0
    if request.options.num_splits:  # which promises the same bits in any batch, and so the same kernel
        return 0
    if offsets is None:
        return (64 if request.key.dtype in FP8_DTYPES else 128) // group
    if longest is None:
        return len(offsets) - 1
    return HUGE_IN_CACHE if longest * group <= MOST_PACKED_DECODING_ROWS else 0


def _shortest_for_8_bits(request: Request, geometry: Geometry) -> int:
    """The least length of both kinds at which a call is `Problem.long`. Packed sequences are taken to be equal."""
    options = request.options
    keys = _FP8_KEYS if request.fp8_operands else _QUANTISED_KEYS
    sides = [side for side in (options.left, options.right) if side != OPEN]
    if options.precision is None or (len(sides) == 2 and sum(sides) < keys):
        return _HUGE
    shortest = keys * (2 if sides else 1) * max(_offset_count(request.extras) - 1, 1)
    return shortest if request.fp8_operands else max(shortest, _QUANTISED_ROWS // grids.lines(geometry))


def _band(queries: int, keys: int, extras: Extras, options: Options) -> tuple[int, int, bool]:
    """Drops a side that excludes nothing, so that more backends accept the call and no side exceeds the lengths."""
    if extras.seq_lens is not None:  # whose lengths only the device knows
        return options.left, options.right if extras.tree_mask is None else OPEN, options.bottom_right
    if extras.cu_seqlens_q is None:
        diagonal = keys - queries if options.bottom_right else 0
        reach_left, reach_right, corners_differ = queries - 1 + diagonal, keys - 1 - diagonal, diagonal != 0
    else:
        reach_left = reach_right = torch.sym_max(queries, keys) - 1
        corners_differ = options.bottom_right
    left = OPEN if options.left >= reach_left else options.left
    right = OPEN if options.right >= reach_right else options.right
    return left, right, bool(corners_differ and (left != OPEN or right != OPEN or extras.alibi_slopes is not None))


def _features(request: Request, call: Call) -> list[Feature]:
    extras, mask = request.extras, request.extras.attn_mask
    used = {
        Feature.PACKED: extras.cu_seqlens_k is not None,
        Feature.GRADIENTS: request.needs_grad,
        Feature.BOOL_MASK: mask is not None and mask.dtype == torch.bool,
        Feature.TILE_MASK: extras.tile_mask is not None,
        Feature.FLOAT_MASK: mask is not None and mask.dtype != torch.bool,
        Feature.DISTANCE_BIAS: call.by_distance,
        Feature.MASK_GRADIENT: request.mask_grad,
        Feature.DROPOUT: call.dropout_p > 0,
        Feature.SOFTCAP: call.softcap is not None,
        Feature.ALIBI: extras.alibi_slopes is not None,
        Feature.SINKS: extras.sinks is not None,
        Feature.MAX_LOGIT: request.options.return_max_logit,
        Feature.SCALED_CACHE: not (extras.k_scale is extras.v_scale is None and call.k_factor == call.v_factor == 1),
        Feature.LEFT_PADDING: extras.seq_starts is not None,
        Feature.FIXED_SPLITS: call.num_splits > 0,
        Feature.TREE: extras.tree_mask is not None,
        Feature.VLLM: extras.vllm is not None,
    }
    return band_features(call.left, call.right, call.bottom_right) + [each for each in used if used[each]]


def make_call(request: Request, geometry: Geometry) -> Call:
    options = request.options
    left, right, bottom_right = _band(geometry.queries, geometry.keys, request.extras, options)
    # In fp32 a cap beyond these limits would be 0 or infinite, and give NaN. The nearest one gives the same softmax.
    softcap = options.softcap
    if softcap is not None and request.query.dtype != torch.float64:
        softcap = min(max(softcap, _SMALLEST_FP32), _LARGEST_SOFTCAP)
    return Call(
        scale=default_scale(geometry.head_dim) if options.scale is None else options.scale,
        value_dim=geometry.value_dim,
        left=left,
        right=right,
        bottom_right=bottom_right,
        dropout_p=options.dropout_p,
        softcap=softcap,
        return_lse=options.return_lse,
        deterministic=options.deterministic,
        num_splits=options.num_splits,
        k_factor=options.k_factor,
        v_factor=options.v_factor,
        finds_max_logit=options.return_max_logit,
        by_distance=options.by_distance,
    )


def cache_problem(tokens: Tensor, cache: Cache) -> Problem:
    """What reading a cache has in common with writing one."""
    return Problem(
        tokens.device,
        tokens.dtype,
        int(tokens.shape[-1]),
        int(cache.value.shape[-1]),
        huge=bool(max(cache.capacity, len(cache.key), len(cache.seq_lens), tokens.shape[:-1].numel()) >= HUGE_IN_CACHE),
        many_threads=bool(tokens.shape[:-2].numel() >= grids.fewest_written_tokens()),
        empty=0 in (*tokens.shape, *cache.value.shape, len(cache.seq_lens), cache.capacity),
    ).on_cache(cache.key.dtype)


def cache_limits(tokens: Tensor) -> set[int]:
    """The numbers of tokens, and of a sequence's slots, at which `cache_problem` may change."""
    batch = math.prod(tokens.shape[:-3])
    many_threads = -(-grids.fewest_written_tokens() // max(batch, 1))
    return {1, HUGE_IN_CACHE, -(-HUGE_IN_CACHE // max(batch * tokens.shape[-2], 1)), many_threads}


def make_problem(request: Request, geometry: Geometry, call: Call) -> Problem:
    """Whatever a length is compared with, here or in `make_call`, must be among `length_limits`."""
    query, extras = request.query, request.extras
    batch, heads, _, _, queries, keys, head_dim, value_dim, _ = geometry
    if extras.seq_lens is not None:
        problem = cache_problem(query, cache_of(request.key, request.value, extras))
        problem = problem._replace(decoding=bool(queries <= _most_paged_decoding_queries(request, geometry)))
        if problem.decoding or extras.vllm is not None:
            of_queries, of_keys = _many_threads_in_decoding(geometry, extras)
            is_past = queries >= of_queries or (extras.vllm is not None and keys >= of_keys)
            problem = problem._replace(many_threads=bool(problem.many_threads or is_past))
    else:
        sequences = math.prod(batch) if extras.cu_seqlens_q is None else _offset_count(extras) - 1
        decoding, splitting = few_queries.facts(geometry, call, _few_queries(request, geometry))
        wide_queries, wide_keys = few_queries.short_and_wide(geometry, extras.cu_seqlens_q is not None)
        problem = Problem(
            query.device,
            query.dtype,
            int(head_dim),
            int(value_dim),
            empty=0 in (sequences, heads, queries, keys, head_dim, value_dim),
            single=bool(queries == 1 or keys == 1),
            unequal=bool(queries != keys),
            large=bool(max(queries, keys) > _longest_ordinary(geometry)),
            large_mask=_is_large_mask(extras, queries, keys, call.left != OPEN or call.right != OPEN),
            wide_mask=extras.attn_mask is not None and extras.attn_mask.element_size() > query.element_size(),
            huge=bool(max(queries, keys) >= _shortest_huge(geometry, extras)),
            many_threads=bool(max(queries, keys) >= _shortest_with_many_threads(geometry, extras)),
            decoding=decoding,
            splitting=splitting,
            short_and_wide=bool(queries >= wide_queries and 0 < keys < wide_keys),
            tiny=bool(max(queries, keys) < _shortest_not_tiny(geometry, extras)),
            long=bool(min(queries, keys) >= _shortest_for_8_bits(request, geometry)),
            fp8_operands=request.fp8_operands,
        )
        if (
            request.mask_grad
            and not call.by_distance
            and problem.large_mask
            and max(queries, keys) >= grids.shortest_for_mask_gradient(geometry)
        ):
            problem = problem._replace(many_threads=True)
    allowed, positive_scale = _order.allowed_names(request.options.backend), bool(call.scale >= _SMALLEST_FP32)
    return problem.needing(*_features(request, call))._replace(allowed=allowed, positive_scale=positive_scale)


def length_limits(request: Request, geometry: Geometry, timed: frozenset[int] = frozenset()) -> Limits:
    """The lengths at which the plan for this kind of call may change. `timed` are those that a race adds."""
    extras, options = request.extras, request.options
    lengths = set(timed)
    if extras.seq_lens is not None:
        lengths |= {*_many_threads_in_decoding(geometry, extras)}
        return Limits({*lengths, *cache_limits(request.query), _most_paged_decoding_queries(request, geometry) + 1})
    lengths |= {1, 2, _longest_ordinary(geometry) + 1, _shortest_huge(geometry, extras)}  # not empty, not single, ...
    lengths |= {_shortest_with_many_threads(geometry, extras), _shortest_not_tiny(geometry, extras)}
    lengths |= {grids.shortest_for_mask_gradient(geometry)} if request.mask_grad else set()
    lengths |= {options.left + 2, options.right + 2}  # a side of the band starts to exclude keys
    lengths |= {*_few_queries(request, geometry), _shortest_for_8_bits(request, geometry)}
    lengths |= {*few_queries.short_and_wide(geometry, extras.cu_seqlens_q is not None)}
    if (mask := any_mask(extras)) is None:
        return Limits(lengths)
    large_mask = -(-_LARGE_MASK // max(math.prod(mask.shape[:-2]), 1))  # for one row, or for all
    return Limits({*lengths, large_mask}, large_mask)


def trial_for(request: Request, geometry: Geometry, call: Call, problem: Problem) -> timing.Trial | None:
    """What to time the backends on, if the call has work for them and promises no particular bits."""
    if problem.empty or problem.device.type == "meta" or call.deterministic or problem.fp8_operands:
        return None
    if call.num_splits:  # another batch might find another backend faster, and so change a sequence's bits
        return None
    return timing.Trial(problem, call, geometry, (request.query, request.key, request.value), request.extras)
