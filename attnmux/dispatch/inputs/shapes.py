"""The checks of an attention call's tensors: types, devices and shapes. They can be traced by `torch.compile`."""

from typing import Any

import torch
from torch import Tensor

from attnmux._checks import (
    broadcasts_to,
    check_broadcasts_to,
    check_exactly,
    check_shape,
    check_tensor,
    differ,
    is_known,
    shapes_differ,
)
from attnmux.backends import _tile_mask
from attnmux.backends._interface import Saved
from attnmux.backends._kvcache import cache_of
from attnmux.dispatch.inputs.kvcache import check_cache, check_tokens
from attnmux.problem import DTYPES, INDEX_DTYPES, Extras, Geometry, Options, lse_shape, stats_dtype


def _broadcast(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...] | None:
    rank = max(len(first), len(second))
    result = []
    for a, b in zip((1,) * (rank - len(first)) + first, (1,) * (rank - len(second)) + second, strict=True):
        if is_known(a == b) or is_known(b == 1):
            result.append(a)
        elif is_known(a == 1) or not differ(a, b):
            result.append(b)
        else:
            return None
    return tuple(result)


def _divides(divisor: int, size: int) -> bool:
    return not (is_known(divisor == 0) or differ(size % divisor, 0))


def _count_heads(query_heads: int, key_heads: int, value_heads: int, enable_gqa: bool) -> int:
    if is_known(query_heads == key_heads) and is_known(query_heads == value_heads):
        return query_heads
    if enable_gqa:
        if not (_divides(key_heads, query_heads) and _divides(value_heads, query_heads)):
            raise ValueError(
                f"with enable_gqa, the heads of key ({key_heads}) and value ({value_heads}) "
                f"must divide the heads of query ({query_heads})"
            )
        return query_heads
    heads = _broadcast((query_heads,), (key_heads,))
    heads = None if heads is None else _broadcast(heads, (value_heads,))
    if heads is None:
        raise ValueError(
            f"the heads of query ({query_heads}), key ({key_heads}) and value ({value_heads}) must be equal or 1; "
            "pass enable_gqa=True for grouped-query attention"
        )
    return heads[0]


def _check_per_head(extras: Extras, device: torch.device, shape: tuple[int, ...], meaning: str) -> None:
    if extras.alibi_slopes is not None:
        check_tensor("alibi_slopes", extras.alibi_slopes, device, DTYPES)
        check_broadcasts_to("alibi_slopes", extras.alibi_slopes, shape, meaning)
    if extras.sinks is not None:
        check_tensor("sinks", extras.sinks, device, DTYPES)
        if shapes_differ(extras.sinks.shape, shape[-1:]):
            raise ValueError(f"sinks must have shape (heads,) = ({shape[-1]},), got {tuple(extras.sinks.shape)}")


def _check_tile_mask(extras: Extras, device: torch.device, rows: tuple[int, ...], keys: int) -> None:
    tiles: Any = extras.tile_mask
    check_tensor("attn_mask", tiles, device, (torch.int32,))
    if (bits := extras.tile_bits) is not None:
        check_tensor("tile_bits", bits, device, (torch.int32,))
        check_shape("tile_bits", bits, "(tiles, words, queries)", None, _tile_mask.WORDS, _tile_mask.SIDE)
        if is_known(bits.shape[0] == 0):
            raise ValueError("tile_bits must hold at least one tile")
    plane = _tile_mask.plane_shape(rows[-1], keys, bits is not None)
    if shapes_differ(tiles.shape[-2:], plane):
        raise ValueError(f"for these lengths, tile_mask must end in the sizes {plane}, got {tuple(tiles.shape)}")
    if not broadcasts_to(tiles.shape[:-2], rows[:-1]):
        raise ValueError(
            f"attn_mask must broadcast to (..., heads, queries, keys) = {(*rows, keys)}, "
            f"got shape {(*tiles.shape[:-2], rows[-1], keys)}"
        )


def _check_distances(bias: Any, query: Tensor, rows: tuple[int, ...], keys: int) -> None:
    check_tensor("attn_mask", bias, query.device, (torch.float32, query.dtype))
    shape = (*rows[:-1], 1, rows[-1] + keys - 1)
    if shapes_differ(bias.shape[-2:], shape[-2:]) or not broadcasts_to(bias.shape, shape):
        raise ValueError(f"a bias by distance must be (..., heads, 1, diagonals) = {shape}, got {tuple(bias.shape)}")


def _count_sequences(name: str, offsets: Any, device: torch.device) -> int:
    check_tensor(name, offsets, device, INDEX_DTYPES)
    if offsets.dim() != 1 or is_known(offsets.shape[0] == 0):
        raise ValueError(f"{name} must have shape (sequences + 1,), got {tuple(offsets.shape)}")
    return offsets.shape[0] - 1


def _check_packed(
    q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...], device: torch.device, extras: Extras, enable_gqa: bool
) -> Geometry:
    if len(q) != 3 or len(k) != 3 or len(v) != 3:
        raise ValueError(f"packed query, key and value must be (tokens, heads, head dim), got {q}, {k} and {v}")
    if differ(k[2], q[2]):
        raise ValueError(f"key must have query's head dim, {q[2]}, got {k[2]}")
    if differ(v[0], k[0]):
        raise ValueError(f"value must have key's number of tokens, {k[0]}, got {v[0]}")
    if extras.attn_mask is not None or extras.tile_mask is not None:
        raise ValueError("packed sequences take no attn_mask")
    heads = _count_heads(q[1], k[1], v[1], enable_gqa)
    sequences = _count_sequences("cu_seqlens_q", extras.cu_seqlens_q, device)
    key_sequences = _count_sequences("cu_seqlens_k", extras.cu_seqlens_k, device)
    if differ(key_sequences, sequences):
        raise ValueError(f"cu_seqlens_k must have cu_seqlens_q's {sequences + 1} entries, got {key_sequences + 1}")
    _check_per_head(extras, device, (sequences, heads), "(sequences, heads)")
    return Geometry((), heads, k[1], v[1], q[0], k[0], q[2], v[2], (q[0], heads, v[2]))


def _check_tree(tree: Tensor, query: Tensor) -> None:
    check_tensor("tree_mask", tree, query.device, (torch.bool,))
    if query.dim() == 4:
        check_shape("tree_mask", tree, "(sequences, queries, queries)", *query.shape[:2], query.shape[1])
        return
    check_shape("tree_mask", tree, "(tokens, max_seqlen_q)", query.shape[0], None)
    if is_known(tree.shape[1] == 0) and not is_known(tree.shape[0] == 0):
        raise ValueError(f"tree_mask must have a column for each of a sequence's queries, got {tuple(tree.shape)}")


def _check_paged(query: Tensor, key: Tensor, value: Tensor, extras: Extras, enable_gqa: bool) -> Geometry:
    sequences = check_tokens("query", query, "cu_seqlens_q", extras.cu_seqlens_q)
    if extras.vllm is None:  # whose layout is checked in its own words
        check_cache(cache_of(key, value, extras), query, sequences)
    *batch, queries, heads, head_dim = query.shape
    _, page_size, kv_heads, value_dim = value.shape
    if heads != kv_heads and kv_heads != 1:
        if not enable_gqa:
            raise ValueError(f"without enable_gqa, the cache needs query's {heads} heads or 1, got {kv_heads}")
        if kv_heads == 0 or heads % kv_heads != 0:
            raise ValueError(f"the heads of the cache ({kv_heads}) must divide the heads of query ({heads})")
    if extras.alibi_slopes is not None:
        check_tensor("alibi_slopes", extras.alibi_slopes, query.device, DTYPES)
        check_broadcasts_to("alibi_slopes", extras.alibi_slopes, (sequences, heads), "(sequences, heads)")
    if extras.sinks is not None:
        check_tensor("sinks", extras.sinks, query.device, DTYPES)
        check_shape("sinks", extras.sinks, "(heads,)", heads)
    if extras.seq_starts is not None:
        check_tensor("seq_starts", extras.seq_starts, query.device, INDEX_DTYPES)
        check_shape("seq_starts", extras.seq_starts, "(sequences,)", sequences)
    if extras.tree_mask is not None:
        _check_tree(extras.tree_mask, query)
    keys = page_size * (1 if extras.block_table is None else extras.block_table.shape[1])
    out_shape = (*batch, queries, heads, value_dim)
    return Geometry(tuple(batch), heads, kv_heads, kv_heads, queries, keys, head_dim, value_dim, out_shape)


def check_tensors(query: Tensor, key: Tensor, value: Tensor, extras: Extras, options: Options) -> Geometry:
    """Checks every tensor argument's type, device and shape."""
    enable_gqa = options.enable_gqa
    if extras.seq_lens is not None:
        return _check_paged(query, key, value, extras, enable_gqa)
    check_tensor("query", query, None, DTYPES)
    device, dtypes = query.device, (query.dtype,)
    check_tensor("key", key, device, dtypes)
    check_tensor("value", value, device, dtypes)
    q, k, v = tuple(query.shape), tuple(key.shape), tuple(value.shape)
    if extras.cu_seqlens_q is not None or extras.cu_seqlens_k is not None:
        return _check_packed(q, k, v, device, extras, enable_gqa)
    if len(q) < 2 or len(k) < 2 or len(v) < 2:
        raise ValueError(f"query, key and value need at least 2 dimensions (length, head dim), got {q}, {k} and {v}")
    if differ(k[-1], q[-1]):
        raise ValueError(f"key must have query's head dim, {q[-1]}, got {k[-1]}")
    if differ(v[-2], k[-2]):
        raise ValueError(f"value must have key's length, {k[-2]}, got {v[-2]}")
    batch = _broadcast(q[:-3], k[:-3])
    batch = None if batch is None else _broadcast(batch, v[:-3])
    if batch is None:
        raise ValueError(
            f"the batch dimensions of query {q[:-3]}, key {k[:-3]} and value {v[:-3]} must be equal or broadcast"
        )
    key_heads, value_heads = k[-3] if len(k) > 2 else 1, v[-3] if len(v) > 2 else 1
    heads = _count_heads(q[-3] if len(q) > 2 else 1, key_heads, value_heads, enable_gqa)
    rows = (*batch, heads, q[-2]) if len(q) > 2 or len(k) > 2 or len(v) > 2 else (q[-2],)

    if options.by_distance:
        _check_distances(extras.attn_mask, query, rows, k[-2])
    elif extras.attn_mask is not None:
        if extras.tile_mask is not None:
            raise ValueError("tile_mask takes the place of attn_mask, but both were given")
        check_tensor("attn_mask", extras.attn_mask, device, (torch.bool, torch.float32, query.dtype))
        check_broadcasts_to("attn_mask", extras.attn_mask, (*rows, k[-2]), "(..., heads, queries, keys)")
    if extras.tile_mask is not None:
        _check_tile_mask(extras, device, rows, k[-2])
    _check_per_head(extras, device, (*batch, heads), "(..., heads)")
    return Geometry(batch, heads, key_heads, value_heads, q[-2], k[-2], q[-1], v[-1], (*rows, v[-1]))


def check_rng_state(rng_state: Tensor | None, dropout_p: float, device: torch.device) -> None:
    if dropout_p > 0:
        check_exactly("rng_state", rng_state, device, torch.int64, (2,))


def check_out(out: Any, query: Tensor, shape: tuple[int, ...], needs_grad: bool) -> None:
    check_exactly("out", out, query.device, query.dtype, shape)
    if needs_grad or (out.requires_grad and torch.is_grad_enabled()):
        raise ValueError("out= is for inference only, but an argument requires a gradient; use torch.no_grad()")


def check_backward_tensors(
    saved: Saved, shape: tuple[int, ...], grad_out: Any, grad_lse: Any, mask_grad: bool, sinks_grad: bool
) -> None:
    device, dtype, mask = saved.query.device, saved.query.dtype, saved.extras.attn_mask
    check_exactly("grad_out", grad_out, device, dtype, shape)
    check_exactly("out", saved.out, device, dtype, shape)
    rows = lse_shape(shape, saved.extras)
    check_exactly("state.stats", saved.stats, device, stats_dtype(dtype), (*rows, 2))
    if grad_lse is not None:
        check_exactly("grad_lse", grad_lse, device, stats_dtype(dtype), rows)
    if mask_grad and (mask is None or mask.dtype == torch.bool):
        raise ValueError("the gradient of attn_mask was asked for, but the call has no floating-point attn_mask")
    if sinks_grad and saved.extras.sinks is None:
        raise ValueError("the gradient of sinks was asked for, but the call has no sinks")
