"""From the arguments as the user gave them to checked ones. All of it can be traced by `torch.compile`."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnmux._checks import check_count, check_flag, check_number, check_tensor, is_known, python_scalar
from attnmux._private import any_autocast
from attnmux.backends import _registry
from attnmux.dispatch.inputs.autocast import cast_call
from attnmux.dispatch.inputs.interception import must_use_op
from attnmux.dispatch.inputs.shapes import check_tensors
from attnmux.problem import DTYPES, FP8_OPERAND, OPEN, Extras, Geometry, Options

_WIDEST_WINDOW = 2**62  # beyond any length, and within what the ops take


class Scales(NamedTuple):
    """The arguments that go with fp8 operands, unchecked."""

    query: Any = None
    key: Any = None
    value: Any = None
    out_dtype: Any = None


class Scalars(NamedTuple):
    """The scalar arguments, unchecked. Where host time counts, a plain tuple in this order stands in."""

    window: Any = None
    dropout_p: Any = 0.0
    is_causal: Any = False
    scale: Any = None
    enable_gqa: Any = False
    causal_align: Any = "top_left"
    softcap: Any = None
    return_lse: Any = False
    deterministic: Any = None
    backend: Any = None
    num_splits: Any = None
    k_factor: float = 1.0  # these two come checked, from `split_scale`
    v_factor: float = 1.0
    declines_math: bool = False  # a call that only `math` would serve returns `Declined`
    return_max_logit: Any = False
    precision: Any = None
    scales: Scales | None = None  # which `fp8.check` takes out
    by_distance: bool = False  # only `flex_attention` sets it


def with_rare(scalars: tuple[Any, ...], return_max_logit: Any, precision: Any, *scales: Any) -> tuple[Any, ...]:
    """Adds the arguments that few calls have, and that the plain tuple of the others leaves out."""
    given = Scales(*scales) if any(each is not None for each in scales) else None
    return (*Scalars(*scalars)._replace(return_max_logit=return_max_logit, precision=precision, scales=given),)


def _check_window_side(side: Any) -> int:
    if side is None:
        return OPEN
    side = python_scalar("window", side)
    if isinstance(side, bool) or not isinstance(side, (int, torch.SymInt, numbers.Integral)):
        raise TypeError(f"each side of window must be an int or None, got {type(side).__name__}")
    if is_known(side < OPEN):
        raise ValueError(f"each side of window must be at least 0, or -1 or None for no limit, got {side}")
    return side if isinstance(side, torch.SymInt) else min(int(side), _WIDEST_WINDOW)  # type: ignore[return-value]


def _check_window(window: Any) -> tuple[int, int]:
    if window is None:
        return OPEN, OPEN
    if not isinstance(window, (tuple, list)):
        raise TypeError(f"window must be a pair (left, right), got {type(window).__name__}")
    if len(window) != 2:
        raise ValueError(f"window must be a pair (left, right), got {len(window)} values")
    return _check_window_side(window[0]), _check_window_side(window[1])


def _join_backend(backend: str | Sequence[str] | None) -> str | None:
    if backend is not None:
        return _registry.join_names(backend)
    # A traced block is not that of an eager call, which is on another thread.
    return _registry.traced_scopes[-1] if _registry.traced_scopes and must_use_op() else None


def check_precision(precision: Any) -> str | None:
    if precision is not None and not (isinstance(precision, str) and precision == "8bit"):
        raise ValueError(f"precision must be '8bit' or None, got {precision!r}")
    return precision


def parse_options(given: Scalars) -> Options:
    names = _join_backend(given.backend)
    # False is what `training and p` gives.
    dropout_p = 0.0 if given.dropout_p is False else check_number("dropout_p", given.dropout_p)
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p must be between 0 and 1, got {dropout_p}")
    softcap = None if given.softcap is None else check_number("softcap", given.softcap)
    if softcap is not None and softcap <= 0:
        raise ValueError(f"softcap must be positive, or None for no cap, got {softcap}")
    if not isinstance(given.causal_align, str) or given.causal_align not in ("top_left", "bottom_right"):
        raise ValueError(f"causal_align must be 'top_left' or 'bottom_right', got {given.causal_align!r}")
    left, right = _check_window(given.window)
    return Options(
        dropout_p=dropout_p,
        scale=None if given.scale is None else check_number("scale", given.scale),
        enable_gqa=check_flag("enable_gqa", given.enable_gqa),
        left=left,
        right=0 if check_flag("is_causal", given.is_causal) else right,
        bottom_right=given.causal_align == "bottom_right",
        softcap=softcap,
        return_lse=check_flag("return_lse", given.return_lse),
        deterministic=given.deterministic is not None and check_flag("deterministic", given.deterministic),
        backend=names,
        num_splits=0 if given.num_splits is None else check_count("num_splits", given.num_splits, 1),
        k_factor=given.k_factor,
        v_factor=given.v_factor,
        return_max_logit=check_flag("return_max_logit", given.return_max_logit),
        precision=check_precision(given.precision),
        by_distance=given.by_distance,
    )


def _is_causal_bias(attn_mask: Any) -> bool:
    # By name, because importing torch.nn.attention.bias imports the whole compiler.
    return attn_mask is not None and "CausalBias" in [cls.__name__ for cls in type(attn_mask).__mro__]


def _causal_bias_alignment(bias: Any, query: Any, key: Any, given: Scalars, has_alibi: bool) -> str:
    """The `causal_align` that one of torch's `CausalBias` objects stands for. Its tensor data is meaningless."""
    causal_align, follows = given.causal_align, given.window is not None or has_alibi  # those follow the alignment too
    if not hasattr(bias, "variant"):
        raise TypeError("attn_mask was computed from a CausalBias, which holds no data; pass the CausalBias itself")
    if given.is_causal:
        raise ValueError("attn_mask is a CausalBias, so is_causal must be False")
    check_tensor("query", query, None, DTYPES)
    check_tensor("key", key, None, DTYPES)
    lengths = (*query.shape[-2:-1], *key.shape[-2:-1])
    if (bias.seq_len_q, bias.seq_len_kv) != lengths:
        raise ValueError(
            f"attn_mask is a CausalBias for lengths {(bias.seq_len_q, bias.seq_len_kv)}, but the call has {lengths}"
        )
    align = "bottom_right" if bias.variant.name == "LOWER_RIGHT" else "top_left"
    if causal_align != align and (follows or causal_align != "top_left"):
        raise ValueError(f"attn_mask is a CausalBias aligned {align!r}, but causal_align is {causal_align!r}")
    return align


def parse(
    query: Tensor, key: Tensor, value: Tensor, extras: Extras, given: Scalars, out: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, Extras, Options, Geometry]:
    """Checks the arguments of a call, after autocast. The dropout state is left for the caller to add."""
    if extras.cu_seqlens_q is None and _is_causal_bias(extras.attn_mask):
        align = _causal_bias_alignment(extras.attn_mask, query, key, given, extras.alibi_slopes is not None)
        extras, given = extras._replace(attn_mask=None), given._replace(is_causal=True, causal_align=align)
    if given.scales is not None:
        names = "q_scale, k_scale, v_scale and out_dtype" if extras.seq_lens is None else "q_scale and out_dtype"
        raise TypeError(f"{names} go with a query of dtype {FP8_OPERAND}, got {getattr(query, 'dtype', type(query))}")
    if any_autocast():
        query, key, value, extras = cast_call(query, key, value, extras, out)
    options = parse_options(given)
    if extras.tree_mask is not None and not options.bottom_right:
        raise ValueError("tree_mask is about a sequence's last tokens, so causal_align must be 'bottom_right'")
    return query, key, value, extras, options, check_tensors(query, key, value, extras, options)
