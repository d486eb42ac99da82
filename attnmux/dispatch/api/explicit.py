"""Forward and backward as two calls with no autograd, for compilers and hand-written training steps."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnmux._checks import check_exactly, check_flag
from attnmux._private import any_autocast
from attnmux.backends._index_errors import raise_pending
from attnmux.backends._interface import Saved
from attnmux.backends._math.dropout import draw_state
from attnmux.dispatch.inputs import context_parallel
from attnmux.dispatch.inputs.arguments import Scalars, parse
from attnmux.dispatch.inputs.autocast import cast_dense
from attnmux.dispatch.inputs.shapes import check_backward_tensors
from attnmux.dispatch.masks.tile_mask import TileMask, dense_extras
from attnmux.dispatch.ops.attention import call_backward, call_forward_for_backward
from attnmux.problem import Extras


class State(NamedTuple):
    """What `attention_backward` needs from `attention_forward`. The seed and offset are None without dropout."""

    stats: Tensor
    seed: Tensor | None
    offset: Tensor | None


def _detached(*tensors: Any) -> list[Any]:
    return [None if tensor is None else tensor.detach() for tensor in tensors]


def attention_forward(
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
    deterministic: bool | None = None,
    backend: str | Sequence[str] | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
) -> tuple[Tensor, Tensor, State]:
    """The forward pass of `scaled_dot_product_attention`, with the same arguments, outside autograd.

    With `cu_seqlens_q` and `cu_seqlens_k`, the tensors hold packed sequences, as for `varlen_attention`.

    Returns:
        (out, lse, state), where state is the named tuple (stats, seed, offset) for `attention_backward`.

    Example:
        >>> query, key, value = torch.randn(3, 2, 8, 128, 64)
        >>> out, lse, state = attnmux.attention_forward(query, key, value, is_causal=True)
        >>> lse.shape
        torch.Size([2, 8, 128])
    """
    context_parallel.refuse("attention_forward")
    extras = dense_extras(query, key, attn_mask, alibi_slopes, sinks, cu_seqlens_q, cu_seqlens_k)
    scalars = Scalars(
        window, dropout_p, is_causal, scale, enable_gqa, causal_align, softcap, True, deterministic, backend
    )
    query, key, value, extras, options, _ = parse(query, key, value, extras, scalars)
    if options.dropout_p > 0:
        extras = extras._replace(rng_state=draw_state(query.device))
    query, key, value, *rest = _detached(query, key, value, *extras)
    *_, out, stats, extras = call_forward_for_backward(query, key, value, Extras(*rest), options)
    seed, offset = (None, None) if extras.rng_state is None else extras.rng_state.unbind()
    return out, stats.sum(-1), State(stats, seed, offset)


def attention_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    state: Sequence[Any],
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
    deterministic: bool | None = None,
    backend: str | Sequence[str] | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    grad_lse: Tensor | None = None,
    return_mask_grad: bool = False,
    return_sinks_grad: bool = False,
) -> tuple[Tensor, ...]:
    """The gradients of an `attention_forward` call. Repeat that call's arguments; only `backend` may differ.

    Args:
        grad_out: the gradient of `out`.
        out: what `attention_forward` returned first.
        state: what `attention_forward` returned last.
        grad_lse: the gradient of the LSE, if it was used.
        return_mask_grad: also return the gradient of a floating-point `attn_mask`.
        return_sinks_grad: also return the gradient of `sinks`.

    Returns:
        The gradients of query, key and value, followed by those of the mask and the sinks if asked for.

    Example:
        >>> query, key, value, grad_out = torch.randn(4, 2, 8, 128, 64)
        >>> out, _, state = attnmux.attention_forward(query, key, value, dropout_p=0.1)
        >>> len(attnmux.attention_backward(grad_out, query, key, value, out, state, dropout_p=0.1))
        3
    """
    extras = dense_extras(query, key, attn_mask, alibi_slopes, sinks, cu_seqlens_q, cu_seqlens_k)
    scalars = Scalars(
        window, dropout_p, is_causal, scale, enable_gqa, causal_align, softcap, True, deterministic, backend
    )
    query, key, value, extras, options, geometry = parse(query, key, value, extras, scalars)
    if any_autocast():
        _, grad_out, out, _ = cast_dense(query, grad_out, out, None)
    if not isinstance(state, (tuple, list)) or len(state) != 3:
        raise TypeError(f"state must be the (stats, seed, offset) from attention_forward, got {type(state).__name__}")
    stats, seed, offset = state
    if (seed is not None) != (options.dropout_p > 0):
        made = "without" if seed is None else "with"
        raise ValueError(f"dropout_p is {dropout_p}, but state comes from a forward call {made} dropout")
    if seed is not None or offset is not None:
        check_exactly("state.seed", seed, query.device, torch.int64, ())
        check_exactly("state.offset", offset, query.device, torch.int64, ())
        extras = extras._replace(rng_state=torch.stack((seed, offset)))
    wanted = check_flag("return_mask_grad", return_mask_grad), check_flag("return_sinks_grad", return_sinks_grad)
    saved = Saved(query, key, value, out, stats, extras)
    check_backward_tensors(saved, geometry.out_shape, grad_out, grad_lse, *wanted)
    if not torch.compiler.is_compiling():
        raise_pending(query.device)
    with torch.no_grad():
        grads = call_backward(saved, options, grad_out, grad_lse, *wanted)
    return tuple([grad for grad in grads if grad is not None])
