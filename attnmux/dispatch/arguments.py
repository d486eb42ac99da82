"""Argument handling that the public functions share. All of it can be traced by `torch.compile`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attnmux.backends import _registry
from attnmux.backends._interface import Saved
from attnmux.problem import (
    DTYPES,
    Extras,
    Geometry,
    Options,
    check_exactly,
    check_tensor,
    check_tensors,
    lse_shape,
    parse_options,
    stats_dtype,
)

# The tensor types whose memory a kernel may use directly. Any other must see the registered op.
PLAIN = frozenset({Tensor, torch.nn.Parameter})
PLAIN_OR_NONE = PLAIN | {type(None)}
AUTOCAST_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def must_use_op(*tensors: Tensor | None) -> bool:
    """Whether something traces or intercepts the ops on these tensors, so that it must see a registered one."""
    return (
        torch.compiler.is_dynamo_compiling()
        or not PLAIN_OR_NONE.issuperset(map(type, tensors))
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._is_tracing()
    )


def is_autocast(tensor: Any) -> bool:
    """Whether autocast is on for this tensor's device."""
    if not isinstance(tensor, Tensor) or tensor.is_meta:
        return False
    return torch.is_autocast_enabled("cuda" if tensor.is_cuda else tensor.device.type)


def autocast(query: Any, key: Any, value: Any, attn_mask: Any) -> tuple[Any, Any, Any, Any]:
    """Casts as torch's own attention does, but leaves an fp32 mask alone: 16 bits would turn its minimum into -inf."""
    if not is_autocast(query):
        return query, key, value, attn_mask
    dtype = torch.get_autocast_dtype("cuda" if query.is_cuda else query.device.type)

    def cast(tensor: Any, to: torch.dtype) -> Any:
        eligible = isinstance(tensor, Tensor) and tensor.dtype != dtype and tensor.dtype in AUTOCAST_DTYPES
        return tensor.to(to) if eligible else tensor

    return cast(query, dtype), cast(key, dtype), cast(value, dtype), cast(attn_mask, torch.float32)


def is_causal_bias(attn_mask: Any) -> bool:
    # By name, because importing torch.nn.attention.bias imports the whole compiler.
    return attn_mask is not None and "CausalBias" in [cls.__name__ for cls in type(attn_mask).__mro__]


def causal_bias_alignment(bias: Any, query: Any, key: Any, is_causal: Any, causal_align: Any, follows: bool) -> str:
    """The `causal_align` that one of torch's `CausalBias` objects stands for. Its tensor data is meaningless.

    `follows` says that the call has a window or ALiBi, which follow `causal_align` too.
    """
    if not hasattr(bias, "variant"):
        raise TypeError("attn_mask was computed from a CausalBias, which holds no data; pass the CausalBias itself")
    if is_causal:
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


def join_backend(backend: str | Sequence[str] | None) -> str | None:
    if backend is not None:
        return _registry.join_names(backend)
    return _registry.traced_scopes[-1] if _registry.traced_scopes else None


def parse(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    causal_align: str,
    window: Sequence[int | None] | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
    return_lse: bool,
    deterministic: bool | None,
    backend: str | Sequence[str] | None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Extras, Options, Geometry]:
    """Checks the arguments of a call, after autocast. The dropout state is left for the caller to add."""
    if cu_seqlens_q is None and is_causal_bias(attn_mask):
        follows = window is not None or alibi_slopes is not None
        causal_align = causal_bias_alignment(attn_mask, query, key, is_causal, causal_align, follows)
        attn_mask, is_causal = None, True
    if torch._C._is_any_autocast_enabled():
        query, key, value, attn_mask = autocast(query, key, value, attn_mask)
    names = join_backend(backend)
    options = parse_options(
        dropout_p, is_causal, scale, enable_gqa, causal_align, window, softcap, return_lse, deterministic, names
    )
    extras = Extras(attn_mask, alibi_slopes, sinks, None, cu_seqlens_q, cu_seqlens_k)
    return query, key, value, extras, options, check_tensors(query, key, value, extras, options.enable_gqa)


def with_rng_state(extras: Extras, rng_state: Tensor) -> Extras:
    return Extras(
        extras.attn_mask, extras.alibi_slopes, extras.sinks, rng_state, extras.cu_seqlens_q, extras.cu_seqlens_k
    )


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
