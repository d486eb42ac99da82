"""What a call asks for, validated once.

`Options` holds the scalar arguments, `Geometry` the sizes, and `Problem` the part of both that decides which
backends can serve the call. The checks run under `torch.compile` too, so they only ever compare lengths for equality:
anything more would recompile for each length. A size may also come from data, and then be known only at run time.
"""

import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import SymBool, Tensor, _check
from torch.compiler import is_dynamo_compiling

OPEN = -1  # a side of the band that has no limit
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INDEX_DTYPES = (torch.int32, torch.int64)
_WIDEST_WINDOW = 2**62  # beyond any length, and within what the ops take


class Options(NamedTuple):
    """The scalar arguments, in the order of the ops' schemas. Causal and window are folded into one band."""

    dropout_p: float
    scale: float | None
    enable_gqa: bool
    left: int
    right: int
    bottom_right: bool
    softcap: float | None
    return_lse: bool
    deterministic: bool
    backend: str | None  # names joined by commas


class Extras(NamedTuple):
    """The optional tensors."""

    attn_mask: Tensor | None = None
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    rng_state: Tensor | None = None  # int64 (seed, offset), present only with dropout
    cu_seqlens_q: Tensor | None = None  # n + 1 offsets each, present only when the tensors hold n packed sequences
    cu_seqlens_k: Tensor | None = None


NO_EXTRAS = Extras()


class Geometry(NamedTuple):
    """The sizes of a call after broadcasting. Packed sequences count as one, with no batch dimension."""

    batch: tuple[int, ...]  # the dimensions before the heads
    heads: int
    key_heads: int
    value_heads: int
    queries: int
    keys: int
    head_dim: int
    value_dim: int
    out_shape: tuple[int, ...]

    def outline(self, extras: Extras) -> "Outline":
        axis = length_axis(extras)
        return Outline(*self[:4], axis, self.out_shape[:axis], self.out_shape[axis + 1 :])


class Outline(NamedTuple):
    """What a `Geometry` has in common with those of other lengths."""

    batch: tuple[int, ...]
    heads: int
    key_heads: int
    value_heads: int
    length_axis: int
    out_before: tuple[int, ...]  # the output's sizes on each side of that axis
    out_after: tuple[int, ...]

    def out_shape(self, query: Tensor) -> tuple[int, ...]:
        return (*self.out_before, query.shape[self.length_axis], *self.out_after)


class Problem(NamedTuple):
    """All that a backend may base a refusal on. It holds no length, so one choice serves every length."""

    device: torch.device
    dtype: torch.dtype
    head_dim: int
    value_dim: int
    mask_dtype: torch.dtype | None = None
    causal: bool = False
    window: bool = False
    bottom_right: bool = False  # only when that differs from top-left
    dropout: bool = False
    softcap: bool = False
    alibi: bool = False
    sinks: bool = False
    positive_scale: bool = True
    needs_grad: bool = False
    transformed: bool = False  # under vmap, forward-mode AD or double backward
    huge: bool = False  # a length, or sequences times heads, reaches 2^30, or batch times heads times a length 2^34
    empty: bool = False  # some dimension is 0
    single: bool = False  # there is one query, or one key
    large: bool = False  # a length passes 2^15, batch or heads reach 2^16, or a tensor may reach 2^31 elements
    large_mask: bool = False  # with the band written into it, the mask reaches 2^31 elements
    cache_dtype: torch.dtype | None = None  # of the KV cache, for a call on one
    writes_cache: bool = False
    decoding: bool = False  # a dense call of few queries on many keys, with no mask, dropout or gradient
    mask_grad: bool = False  # a float mask needs its gradient
    varlen: bool = False  # packed sequences


def is_known(condition: Any) -> bool:
    """Whether a condition on sizes holds. One that depends on data, while it is being traced, counts as false."""
    if not is_dynamo_compiling() and type(condition) is not SymBool:
        return bool(condition)
    # Imported here because it is slow to import, and only a compiler has symbolic sizes.
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def differ(first: Any, second: Any) -> bool:
    """Whether two sizes differ. If that depends on data, the traced program checks that they do not."""
    if is_known(first == second):
        return False
    if is_known(first != second):
        return True
    _check(first == second)
    return False


def shapes_differ(first: Sequence[int], second: Sequence[int]) -> bool:
    return len(first) != len(second) or any(map(differ, first, second))


def length_axis(extras: Extras) -> int:
    return -2 if extras.cu_seqlens_q is None else -3


def lse_shape(out_shape: tuple[int, ...], extras: Extras) -> tuple[int, ...]:
    """The shape of the LSE that goes with an output. The row statistics have one more dimension, of 2."""
    return out_shape[:-1] if extras.cu_seqlens_q is None else (out_shape[1], out_shape[0])


def stats_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the row statistics and the LSE for inputs of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def _python_scalar(name: str, value: Any) -> Any:
    """The number in a NumPy scalar or a 0-dim tensor. Anything else comes back as it is."""
    if isinstance(value, (int, float)) or getattr(value, "ndim", None) != 0:
        return value
    if isinstance(value, Tensor):
        if value.requires_grad:
            raise TypeError(f"{name} takes no gradient, but got a tensor that requires one")
        if value.device.type != "cpu":  # reading it would make the host wait for the device
            raise TypeError(f"{name} must be a Python value or a 0-dim CPU tensor, got a tensor on {value.device}")
    return value.item()


def check_flag(name: str, value: Any) -> bool:
    value = _python_scalar(name, value)
    if not isinstance(value, (bool, torch.SymBool)):
        raise TypeError(f"{name} must be a bool, got {type(value).__name__}")
    return bool(value)


def _check_number(name: str, value: Any) -> float:
    value = _python_scalar(name, value)
    if isinstance(value, bool) or not isinstance(value, (float, int, torch.SymFloat, torch.SymInt, numbers.Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    try:
        number = float(value)
    except OverflowError:
        raise ValueError(f"{name} must be finite, got a number too large for a float") from None
    if not -math.inf < number < math.inf:
        raise ValueError(f"{name} must be finite, got {number}")
    return number


def _check_window_side(side: Any) -> int:
    if side is None:
        return OPEN
    side = _python_scalar("window", side)
    if isinstance(side, bool) or not isinstance(side, (int, torch.SymInt, numbers.Integral)):
        raise TypeError(f"each side of window must be an int or None, got {type(side).__name__}")
    if is_known(side < OPEN):
        raise ValueError(f"each side of window must be at least 0, or -1 or None for no limit, got {side}")
    return side if isinstance(side, torch.SymInt) else min(int(side), _WIDEST_WINDOW)  # type: ignore[return-value]


def parse_options(
    dropout_p: Any,
    is_causal: Any,
    scale: Any,
    enable_gqa: Any,
    causal_align: Any,
    window: Any,
    softcap: Any,
    return_lse: Any,
    deterministic: Any,
    backend: str | None,
) -> Options:
    """Checks the scalar arguments as the user gave them."""
    dropout_p = 0.0 if dropout_p is False else _check_number("dropout_p", dropout_p)  # as from `training and p`
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p must be between 0 and 1, got {dropout_p}")
    if softcap is not None:
        softcap = _check_number("softcap", softcap)
        if softcap <= 0:
            raise ValueError(f"softcap must be positive, or None for no cap, got {softcap}")
    if not isinstance(causal_align, str) or causal_align not in ("top_left", "bottom_right"):
        raise ValueError(f"causal_align must be 'top_left' or 'bottom_right', got {causal_align!r}")
    left = right = OPEN
    if window is not None:
        if not isinstance(window, (tuple, list)):
            raise TypeError(f"window must be a pair (left, right), got {type(window).__name__}")
        if len(window) != 2:
            raise ValueError(f"window must be a pair (left, right), got {len(window)} values")
        left, right = _check_window_side(window[0]), _check_window_side(window[1])
    return Options(
        dropout_p,
        None if scale is None else _check_number("scale", scale),
        check_flag("enable_gqa", enable_gqa),
        left,
        0 if check_flag("is_causal", is_causal) else right,
        causal_align == "bottom_right",
        softcap,
        check_flag("return_lse", return_lse),
        deterministic is not None and check_flag("deterministic", deterministic),
        backend,
    )


def check_tensor(name: str, tensor: Any, device: torch.device | None, dtypes: Sequence[torch.dtype]) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.is_nested or tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got a {'nested' if tensor.is_nested else tensor.layout} one")
    if tensor.dtype not in dtypes:
        expected = " or ".join(dict.fromkeys([str(dtype) for dtype in dtypes]))
        raise TypeError(f"{name} must have dtype {expected}, got {tensor.dtype}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} must be on query's device, {device}, got {tensor.device}")


def check_exactly(name: str, tensor: Any, device: torch.device, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
    check_tensor(name, tensor, device, (dtype,))
    if shapes_differ(tensor.shape, shape):
        raise ValueError(f"{name} must have shape {shape}, got {tuple(tensor.shape)}")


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


def _check_broadcasts_to(name: str, tensor: Tensor, shape: tuple[int, ...], meaning: str) -> None:
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.dim() > len(shape) or any(not is_known(own == 1) and differ(own, size) for own, size in sizes):
        raise ValueError(f"{name} must broadcast to {meaning} = {shape}, got shape {tuple(tensor.shape)}")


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
        _check_broadcasts_to("alibi_slopes", extras.alibi_slopes, shape, meaning)
    if extras.sinks is not None:
        check_tensor("sinks", extras.sinks, device, DTYPES)
        if shapes_differ(extras.sinks.shape, shape[-1:]):
            raise ValueError(f"sinks must have shape (heads,) = ({shape[-1]},), got {tuple(extras.sinks.shape)}")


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
    if extras.attn_mask is not None:
        raise ValueError("packed sequences take no attn_mask")
    heads = _count_heads(q[1], k[1], v[1], enable_gqa)
    sequences = _count_sequences("cu_seqlens_q", extras.cu_seqlens_q, device)
    key_sequences = _count_sequences("cu_seqlens_k", extras.cu_seqlens_k, device)
    if differ(key_sequences, sequences):
        raise ValueError(f"cu_seqlens_k must have cu_seqlens_q's {sequences + 1} entries, got {key_sequences + 1}")
    _check_per_head(extras, device, (sequences, heads), "(sequences, heads)")
    return Geometry((), heads, k[1], v[1], q[0], k[0], q[2], v[2], (q[0], heads, v[2]))


def check_length(name: str, value: Any) -> int:
    value = _python_scalar(name, value)
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt, numbers.Integral)):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    return value  # type: ignore[return-value]


def check_tensors(query: Tensor, key: Tensor, value: Tensor, extras: Extras, enable_gqa: bool) -> Geometry:
    """Checks every tensor argument's type, device and shape."""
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

    if extras.attn_mask is not None:
        check_tensor("attn_mask", extras.attn_mask, device, (torch.bool, torch.float32, query.dtype))
        _check_broadcasts_to("attn_mask", extras.attn_mask, (*rows, k[-2]), "(..., heads, queries, keys)")
    _check_per_head(extras, device, (*batch, heads), "(..., heads)")
    return Geometry(batch, heads, key_heads, value_heads, q[-2], k[-2], q[-1], v[-1], (*rows, v[-1]))
