"""Serving torch's own `scaled_dot_product_attention`.

The aten op is overridden, not the Python function, so it makes no difference how or when a caller imported it.
"""

import contextlib
import functools
import threading
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.backends.cuda import cudnn_sdp_enabled, flash_sdp_enabled, mem_efficient_sdp_enabled
from torch.nn import attention as torch_attention

from attnmux._private import find, is_fake, require, sdpa_at_key, transforms_active
from attnmux.dispatch import route
from attnmux.dispatch.api.sdpa import scaled_dot_product_attention
from attnmux.dispatch.inputs import context_parallel
from attnmux.dispatch.inputs.arguments import check_precision
from attnmux.dispatch.inputs.interception import PLAIN, PLAIN_OR_NONE
from attnmux.dispatch.ops.sharded import is_dtensor, sharding_refusal
from attnmux.dispatch.planning.declining import Declined
from attnmux.dispatch.planning.select import is_strict
from attnmux.integrations import flex
from attnmux.integrations._fingerprint import fingerprint
from attnmux.problem import NO_EXTRAS, Extras

NAME = "attnmux"

_OP = torch.ops.aten.scaled_dot_product_attention.default
_COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd
# Inference mode skips the autograd keys; a device key alone would leave autograd without a formula.
_KEYS = ("CPU", "CUDA", "AutogradCPU", "AutogradCUDA")
# The subclasses that pass on any op. Another may know only torch's own.
_TRANSPARENT = ("FakeTensor", "FunctionalTensor", "AsyncCollectiveTensor")

left_to_torch: Counter[str] = Counter()  # calls, by reason

_lock = threading.RLock()
_undo: contextlib.ExitStack | None = None  # None while inactive
_precision: str | None = None


def _why_torch(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, dropout_p: float) -> str | None:
    """The reason to leave a call to torch, if there is one."""
    if context_parallel.is_active() and (query.is_cuda or query.is_cpu):
        is_traced_ring = query.is_cuda and is_dtensor(query) and is_fake(query)
        return "only torch's own ring attention can be compiled into a graph" if is_traced_ring else None
    if not (flash_sdp_enabled() or mem_efficient_sdp_enabled() or cudnn_sdp_enabled()):
        return "torch's fused kernels are turned off, as by sdpa_kernel(SDPBackend.MATH)"
    if transforms_active() and (dropout_p or query.is_nested):
        return "torch.func transforms are over dropout or jagged tensors, which attnmux would take one entry at a time"
    if not (query.is_cuda or query.is_cpu):
        return f"the tensors are on {query.device.type}"
    if query.is_nested or key.is_nested or value.is_nested:
        return None if query.layout == key.layout == value.layout == torch.jagged else "the tensors are not all jagged"
    if {type(query), type(key), type(value), type(attn_mask)} <= PLAIN_OR_NONE:
        return None
    if is_dtensor(query):
        return sharding_refusal(query, key, value)
    for kind in (type(query), type(key), type(value), Tensor if attn_mask is None else type(attn_mask)):
        if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ and kind.__name__ not in _TRANSPARENT:
            return f"the tensor subclass {kind.__name__} has its own kernels"
    return None


def _is_foreign_to_torch(query: Tensor) -> bool:
    """On the CPU, torch refuses many calls on jagged tensors and DTensors."""
    return query.is_cpu and (query.is_nested or is_dtensor(query))


def _serve(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor | str:
    """The output, or the reason to leave the call to torch after all."""
    declines = attn_mask is None or not is_causal  # torch may refuse the two together
    if type(query) not in PLAIN:
        declines = declines and not _is_foreign_to_torch(query)
        if is_fake(query):
            _tag_disk_caches()
    extras = NO_EXTRAS if attn_mask is None else Extras(attn_mask)
    scalars = None, dropout_p, is_causal, scale, enable_gqa, "top_left", None, False, None, None, None, 1.0, 1.0
    out = route.attend(query, key, value, extras, (*scalars, declines, False, _precision), None)
    if type(out) is not Declined:
        return out
    return route.attend(query, key, value, extras, scalars, None) if out.is_fallback and is_strict() else out.reason


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    out = _why_torch(query, key, value, attn_mask, dropout_p) or _serve(
        query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
    )
    if isinstance(out, str):
        left_to_torch[out] += type(query) in PLAIN or not is_fake(query)
        return sdpa_at_key(
            _COMPOSITE, query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    # For other ranks torch's result is contiguous on every device, so callers may `view` it.
    return out if out.dim() == 4 else out.contiguous()


def _override_op(undo: contextlib.ExitStack) -> None:
    kernel = torch.compiler.disable(_attend)  # a kernel is no frame for the compiler to pick up
    library = torch.library.Library("aten", "IMPL")
    undo.callback(find("destroy_library"), library)
    for key in _KEYS:
        library.impl(_OP, kernel, key)
    # Under vmap, torch decomposes the op before any of those keys. Its kernel for that comes back with `undo`.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl(_OP, kernel, "FuncTorchVmapMode")
    # Below autograd, tracers decompose the op through this table and never reach a device key.
    python_kernels = find("sdpa_python_kernels")
    if _COMPOSITE not in python_kernels:
        python_kernels[_COMPOSITE] = kernel
        undo.callback(python_kernels.pop, _COMPOSITE, None)


def _unless_left(original: Callable[..., Any]) -> Callable[..., Any]:
    def attend(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        arguments = query, key, value, attn_mask, dropout_p, is_causal
        if torch.compiler.is_dynamo_compiling():  # which cannot trace the choice of a backend
            return scaled_dot_product_attention(*arguments, scale=scale, enable_gqa=enable_gqa, precision=_precision)
        out = _why_torch(query, key, value, None, dropout_p) or _serve(*arguments, scale, enable_gqa)
        return original(*arguments, scale=scale, enable_gqa=enable_gqa) if isinstance(out, str) else out

    return attend


def _override_detours(undo: contextlib.ExitStack) -> None:
    """`causal_lower_right` and jagged tensors catch the Python function and go to torch's kernels, past the op."""
    for detour in filter(None, (find("causal_bias_detour"), find("jagged_detour"))):
        owner, name = detour
        attend = _unless_left(getattr(owner, name))
        _replace(undo, owner, name, staticmethod(attend) if isinstance(owner, type) else attend)


def _override_flex(undo: contextlib.ExitStack) -> None:
    """Flex is no op until it is compiled, so an eager call gets ours only if the function is looked up from now on."""
    from torch.nn.attention import flex_attention as torch_flex

    original = torch_flex.flex_attention

    @functools.wraps(original)
    def flex_attention(*arguments: Any, **keywords: Any) -> Any:
        if not torch.compiler.is_compiling() and _undo is not None:
            result = flex.serve_for_torch(flex.FlexCall(*arguments, **keywords))
            if not isinstance(result, str):
                return result
            left_to_torch[result] += 1
        return original(*arguments, **keywords)

    _replace(undo, torch_flex, "flex_attention", flex_attention)
    undo.enter_context(flex.serving_compiled(_tag_disk_caches))


def _separate_disk_caches(undo: contextlib.ExitStack) -> None:
    """Compiled graphs are stored under a key that names the op, not its kernel, so they need a tag of their own."""
    config: Any = torch.compiler.config
    # An ordinary assignment would reach only this thread.
    _replace(undo, find("compiler_settings")["cache_key_tag"], "env_value_force", f"{config.cache_key_tag}+{NAME}:")


def _tag_disk_caches() -> None:
    """While a call is traced, adds to the tag all that decides whether it stays with torch, and in what precision."""
    config: Any = torch.compiler.config
    digest = fingerprint(is_strict(), _precision)
    find("compiler_settings")["cache_key_tag"].env_value_force = f"{config.cache_key_tag.rpartition(':')[0]}:{digest}"


def _replace(undo: contextlib.ExitStack, owner: Any, name: str, value: Any) -> None:
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, value)


def _forget_traces() -> None:
    """Nothing that torch has traced is guarded on which kernel the op has."""
    find("sdpa_dispatch_cache").clear()
    find("clear_fake_cache")()
    find("forget_compiled")()


def _set_active(active: bool, precision: str | None = None) -> None:
    global _undo, _precision
    with _lock:
        is_changed, _precision = precision != _precision, precision
        if active and _undo is not None and is_changed:
            _forget_traces()
        elif active and _undo is None:
            require("sdpa_at_key", "sdpa_python_kernels", "sdpa_dispatch_cache")
            require("destroy_library", "clear_fake_cache", "compiler_settings")
            with contextlib.ExitStack() as undo:
                undo.callback(_forget_traces)
                _override_op(undo)
                _override_detours(undo)
                _override_flex(undo)
                _separate_disk_caches(undo)
                # The inference fast path of nn.MultiheadAttention and nn.TransformerEncoder never calls the op.
                undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
                torch.backends.mha.set_fastpath_enabled(False)
                _forget_traces()
                _undo = undo.pop_all()
        elif not active and _undo is not None:
            undo, _undo = _undo, None
            undo.close()


class Activation:
    """What `activate` returns. Leaving its block, or `remove`, restores the state from before that call."""

    def __init__(self, precision: str | None) -> None:
        self._before, self._precision = (_undo is not None, _precision), precision

    def remove(self) -> None:
        _set_active(*self._before)

    def __enter__(self) -> "Activation":
        _set_active(True, self._precision)
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def activate(*, precision: str | None = None) -> Activation:
    """Makes attnmux serve torch's own `scaled_dot_product_attention`, in every thread. Also a context manager.

    Calls of torch's `flex_attention` come to attnmux too, but not uncompiled ones by a name imported before this call.
    Compiled models compile again after each switch. Do not switch while another thread runs attention.

    Args:
        precision: given to each `scaled_dot_product_attention` call; see that function.

    Example:
        >>> with attnmux.activate(), attnmux.record() as calls:
        ...     out = torch.nn.functional.scaled_dot_product_attention(*torch.randn(3, 2, 8, 16, 64))
        >>> calls.total()
        1
    """
    with _lock:
        return Activation(check_precision(precision)).__enter__()


def deactivate() -> None:
    """Gives `scaled_dot_product_attention` back to torch. Does nothing if attnmux is not active."""
    with _lock:
        restore = getattr(torch_attention, "restore_flash_attention_impl", None)
        if restore is not None and torch_attention.current_flash_attention_impl() == NAME:
            restore()
        _set_active(False)


# This only lists the name, for `torch.nn.attention.activate_flash_attention_impl`.
if hasattr(torch_attention, "register_flash_attention_impl"):
    torch_attention.register_flash_attention_impl(NAME, register_fn=activate)
