"""The dense attention call."""

from collections.abc import Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from attnmux.dispatch.api.keywords import DenseKeywords
from attnmux.dispatch.inputs.arguments import with_rare
from attnmux.dispatch.masks.tile_mask import TileMask, dense_extras
from attnmux.dispatch.route import attend
from attnmux.problem import NO_EXTRAS


# fmt: off
@overload
def scaled_dot_product_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | TileMask | None = None, dropout_p: float = 0.0,
    is_causal: bool = False, *, return_lse: Literal[False] = False, **keywords: Unpack[DenseKeywords]
) -> Tensor: ...
@overload
def scaled_dot_product_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | TileMask | None = None, dropout_p: float = 0.0,
    is_causal: bool = False, *, return_lse: Literal[True], **keywords: Unpack[DenseKeywords]
) -> tuple[Tensor, Tensor]: ...
@overload
def scaled_dot_product_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | TileMask | None = None, dropout_p: float = 0.0,
    is_causal: bool = False, *, return_lse: bool, **keywords: Unpack[DenseKeywords]
) -> Tensor | tuple[Tensor, Tensor]: ...
@overload
def scaled_dot_product_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | TileMask | None = None, dropout_p: float = 0.0,
    is_causal: bool = False, *, return_lse: bool = False, return_max_logit: Literal[True],
    **keywords: Unpack[DenseKeywords]
) -> tuple[Tensor, ...]: ...
@overload
def scaled_dot_product_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | TileMask | None = None, dropout_p: float = 0.0,
    is_causal: bool = False, *, return_lse: bool = False, return_max_logit: bool, **keywords: Unpack[DenseKeywords]
) -> Tensor | tuple[Tensor, ...]: ...
# fmt: on
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | TileMask | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    causal_align: str = "top_left",
    window: Sequence[int | None] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    return_max_logit: bool = False,
    deterministic: bool | None = None,
    out: Tensor | None = None,
    backend: str | Sequence[str] | None = None,
    q_scale: Tensor | float | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    precision: str | None = None,
) -> Any:
    """Attention on the best backend that accepts the call. Up to `enable_gqa`, the arguments are torch's.

    Args:
        query: (..., H, Sq, D). The dimensions before the last two broadcast with those of key and value.
            All three may be jagged nested tensors, (B, H, jagged, D), with no `attn_mask` or `out`.
        key: (..., Hk, Sk, D).
        value: (..., Hv, Sk, Dv).
        attn_mask: broadcasts to (..., H, Sq, Sk). True keeps a score; a float mask is added to the scores. A
            `TileMask` stands for a bool mask.
        dropout_p: the chance that a probability is dropped. It applies whenever it is above 0.
        is_causal: hides the keys after each query's diagonal. Combines with `attn_mask`.
        scale: multiplies the scores; 1 / sqrt(D) by default.
        enable_gqa: lets Hk and Hv be divisors of H.
        causal_align: "top_left" or "bottom_right": the corner that the diagonal of `is_causal`, `window` and
            `alibi_slopes` touches.
        window: (left, right), how far from the diagonal a query sees, inclusive. None or -1 opens a side.
        softcap: c, which turns a scaled score s into c * tanh(s / c).
        alibi_slopes: (H,) or (..., H). Adds -slope * |distance from the diagonal|.
        sinks: (H,). One more logit for each head, with no value.
        return_lse: also return each row's log-sum-exp, (..., H, Sq), which is differentiable.
        return_max_logit: also return each row's largest visible score, shaped like the LSE, with no gradient.
        deterministic: True makes gradients bitwise repeatable, as torch's global switch does.
        out: where to write the output, for inference only. Any strides.
        backend: a name, or several to try in order.
        q_scale: multiplies a float8_e4m3fn query, which goes with such a key and value, for inference only. A positive
            number, or a tensor that broadcasts to (..., Hk).
        k_scale: the same for the key.
        v_scale: the same for the value.
        out_dtype: of the output for fp8 operands: bfloat16, which is the default, or float16.
        precision: "8bit" permits 8-bit products on 16-bit tensors that need no gradient. `explain` says if they run.

    Returns:
        The output, (..., H, Sq, Dv), in query's memory order; or a tuple of it, the LSE and the largest scores, as
        far as those are asked for.

    Raises:
        ValueError, TypeError: an argument is wrong.
        NoBackendError: every allowed backend refuses the call.

    Example:
        >>> query, key, value = torch.randn(3, 2, 8, 128, 64)  # each (batch, heads, length, head dim)
        >>> attnmux.scaled_dot_product_attention(query, key, value, window=(31, 0), softcap=30.0).shape
        torch.Size([2, 8, 128, 64])
    """
    extras = (
        NO_EXTRAS
        if attn_mask is None and alibi_slopes is None and sinks is None
        else dense_extras(query, key, attn_mask, alibi_slopes, sinks)
    )
    scalars: tuple[Any, ...] = (
        window, dropout_p, is_causal, scale, enable_gqa, causal_align, softcap, return_lse, deterministic, backend
    )  # fmt: skip
    if return_max_logit is not False or not (q_scale is k_scale is v_scale is out_dtype is precision is None):
        scalars = with_rare(scalars, return_max_logit, precision, q_scale, k_scale, v_scale, out_dtype)
    return attend(query, key, value, extras, scalars, out)
