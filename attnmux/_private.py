"""Every private name of torch's that attnmux uses, and what is lost on a torch that lacks it.

`from attnmux._private import is_fake` looks the name up once and gives torch's own object, so it costs nothing in a
call and `torch.compile` knows it. For a name that is gone it gives the stand-in, whose answers keep results right, and
logs the loss. Where there is no stand-in, it gives a function that raises NotImplementedError.
"""

import contextlib
import enum
import functools
import inspect
import logging
import operator
import pkgutil
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

_NOTHING: Any = object()


class Name(NamedTuple):
    path: str  # module:attribute
    loss: str
    stand_in: Any = _NOTHING
    take: Callable[[Any, str], Any] = getattr  # from the attribute's owner and its name


def _place(owner: Any, name: str) -> tuple[Any, str]:
    return owner, name


def _getter(owner: Any, name: str) -> Any:
    return getattr(owner, name).__get__


def _direct(packet: Any, name: str) -> Any:
    return find("direct")(getattr(packet, name))


def _autocast_devices() -> list[str]:
    accelerator = torch.accelerator.current_accelerator()
    kinds = ["cpu", "cuda"] if accelerator is None else ["cpu", "cuda", accelerator.type]
    return [kind for kind in kinds if torch.is_autocast_enabled(kind)]


@contextlib.contextmanager
def _no_autocast() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for kind in _autocast_devices():
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


class _Untransformable(torch.autograd.Function):
    """Torch documents that transforms refuse a function with no `setup_context`."""

    @staticmethod
    def forward(ctx: Any) -> None:
        return None


def _transforms_refuse() -> bool:
    try:
        _Untransformable.apply()
    except RuntimeError:
        return True
    return False


def _has_no_storage(tensor: Tensor) -> bool:
    try:
        tensor.untyped_storage()
    except RuntimeError:
        return True
    return False


def _alias(tensor: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], offset: int = 0) -> Tensor:
    """A tensor's memory with another layout, of which autograd knows nothing. Torch's own checks no bound."""
    return tensor.data.as_strided(shape, strides, tensor.storage_offset() + offset).data


def _may_be_fake(value: Any) -> bool:
    return isinstance(value, Tensor) and (type(value) not in (Tensor, torch.nn.Parameter) or _has_no_storage(value))


_HOST_TIME = "takes more host time for each call"
_OPS = "cannot run under torch.compile, a mode or a tensor subclass"
_TRANSFORMS = "cannot take torch.func.grad, forward-mode AD, or second derivatives of packed sequences"
_POLICIES = "may be recomputed by a selective checkpoint that saves torch's attention"
_JAGGED = "takes no jagged tensors"
_ACTIVATE = "cannot activate()"
_REWRITER = "has no torch.compile backend"
_RING = "cannot compile a model inside context_parallel"
_KERNEL = "cannot borrow that kernel"
_TRACER = "copies masks through an op, and a compiled selective checkpoint with dropout may fail"
_BUILT_MASK = "may build the whole mask of a transformers model"
_FLEX = "leaves compiled calls of flex_attention to torch"

DUAL_LEVEL = "_current_level"  # the key in `forward_ad_state`, which is read faster than a function is called
_ATEN = "torch:ops.aten."
_SDPA = f"{_ATEN}scaled_dot_product_attention.default."
_FAKE = "torch._subclasses.fake_tensor:"

NAMES: dict[str, Name] = {
    # What intercepts a call. Where torch has a public twin, that is too slow for a hit, and serves as the stand-in.
    "count_modes": Name("torch._C:_len_torch_dispatch_stack", _HOST_TIME, lambda: 1),
    "transforms_active": Name("torch._C:_are_functorch_transforms_active", _HOST_TIME, _transforms_refuse),
    "transform_stack": Name(
        "torch._C._functorch:get_interpreter_stack", "cannot compile forward-mode AD of torch.func.grad", list
    ),
    "is_jit_tracing": Name("torch._C:_is_tracing", _HOST_TIME, torch.jit.is_tracing),
    "forward_ad_state": Name(
        f"torch.autograd.forward_ad:{DUAL_LEVEL}", _HOST_TIME, {DUAL_LEVEL: 0}, lambda module, _: vars(module)
    ),
    "is_legacy_batched": Name("torch._C._functorch:is_legacy_batchedtensor", _HOST_TIME, _has_no_storage),
    "any_autocast": Name("torch._C:_is_any_autocast_enabled", _HOST_TIME, lambda: bool(_autocast_devices())),
    "no_autocast": Name("torch._C:_DisableAutocast", _HOST_TIME, _no_autocast),
    "TORCH_SDPA": Name("torch._C._nn:scaled_dot_product_attention", _HOST_TIME, None),
    "direct": Name(f"{_SDPA}_op", _HOST_TIME, lambda op: op, lambda _, name: operator.attrgetter(name)),
    "is_fake": Name(f"{_FAKE}is_fake", "takes every tensor subclass for a fake one", _may_be_fake),
    "current_modes": Name("torch.utils._python_dispatch:_get_current_dispatch_mode_stack", _POLICIES, list),
    "no_modes": Name(
        "torch.utils._python_dispatch:_disable_current_modes", "declines a call without a self-test first", None
    ),
    "get_mode": Name("torch._C:_get_dispatch_mode", _TRACER, None),
    "TRACER_KEY": Name("torch._C:_TorchDispatchModeKey.PROXY", _TRACER, None),
    # Registered ops and autograd.
    "check_at_run_time": Name("torch:_check", "cannot compile sizes that depend on data"),
    "below_autograd": Name("torch._C:_AutoDispatchBelowAutograd", _OPS),
    "without_keys": Name("torch._C:_ExcludeDispatchKeyGuard", f"{_OPS} while autocast is on"),
    "SingleLevelFunction": Name("torch.autograd.function:_SingleLevelFunction", _TRANSFORMS, object),
    "allow_single_level": Name("torch._functorch.utils:enable_single_level_autograd_function", _TRANSFORMS),
    "set_forward_grad": Name("torch.autograd.forward_ad:_set_fwd_grad_enabled", _TRANSFORMS),
    "backward_task": Name(
        "torch._C:_current_graph_task_id", "applies sdpa_kernel blocks to all threads that C++ started", lambda: 0
    ),
    "alias": Name("torch._C:_dynamo.guards._reinterpret_tensor", _HOST_TIME, _alias),
    "SavingMode": Name("torch.utils.checkpoint:_CachingTorchDispatchMode", _POLICIES, None),
    "ReplayingMode": Name("torch.utils.checkpoint:_CachedTorchDispatchMode", _POLICIES, None),
    "sdpa_flash": Name(f"{_ATEN}_scaled_dot_product_flash_attention.default", _POLICIES, None),
    "sdpa_cudnn": Name(f"{_ATEN}_scaled_dot_product_cudnn_attention.default", _KERNEL),
    "sdpa_efficient": Name(f"{_ATEN}_scaled_dot_product_efficient_attention.default", _POLICIES, None),
    "sdpa_cpu": Name(f"{_ATEN}_scaled_dot_product_flash_attention_for_cpu.default", _POLICIES, None),
    "sdpa_other": Name(f"{_ATEN}_scaled_dot_product_fused_attention_overrideable.default", _POLICIES, None),
    "sdpa_math": Name(f"{_ATEN}_scaled_dot_product_attention_math.default", _POLICIES, None),
    "nested_view": Name("torch.nested._internal.nested_tensor:nested_view_from_values_offsets_lengths", _JAGGED),
    # Backends.
    "cpu_forward": Name("torch:_scaled_dot_product_flash_attention_for_cpu", _KERNEL),
    "cpu_backward": Name(
        f"{_ATEN}_scaled_dot_product_flash_attention_for_cpu_backward.default",
        _KERNEL,
        take=_direct,
    ),
    "flash_forward": Name(f"{_ATEN}_flash_attention_forward.default", _KERNEL),
    "flash_backward": Name(f"{_ATEN}_flash_attention_backward.default", _KERNEL),
    "efficient_forward": Name(f"{_ATEN}_efficient_attention_forward.default", _KERNEL),
    "efficient_backward": Name(f"{_ATEN}_efficient_attention_backward.default", _KERNEL),
    "sdpa_cudnn_backward": Name(f"{_ATEN}_scaled_dot_product_cudnn_attention_backward.default", _KERNEL),
    "RocmLibrary": Name(
        "torch._C:_ROCmFABackend",
        "has an enum of its own for preferred_rocm_fa_library",
        enum.Enum("RocmLibrary", "Default AOTriton Ck"),
    ),
    "storage_at": Name("torch._C:_construct_storage_from_data_pointer", "cannot serve packed or paged calls on a GPU"),
    "EXTENSION_FILE": Name("torch._C:__file__", "cannot start a backend while an AMD GPU captures a graph"),
    # `activate`.
    "sdpa_at_key": Name(f"{_SDPA}_op_dk", _ACTIVATE),
    "sdpa_python_kernels": Name(f"{_SDPA}py_kernels", _ACTIVATE),
    "sdpa_dispatch_cache": Name(f"{_SDPA}_dispatch_cache", _ACTIVATE),
    "destroy_library": Name("torch.library:Library._destroy", _ACTIVATE),
    "clear_fake_cache": Name(f"{_FAKE}FakeTensorMode.cache_clear", _ACTIVATE),
    "compiler_settings": Name("torch.compiler.config:_config", _ACTIVATE),
    "forget_compiled": Name(
        "torch._dynamo:reset_code_caches", "resets all of torch.compile in activate()", torch.compiler.reset
    ),
    "causal_bias_detour": Name(
        "torch.nn.attention.bias:CausalBias._dispatch", "leaves causal_lower_right to torch", None, _place
    ),
    "jagged_detour": Name(
        "torch.nested._internal.ops:jagged_scaled_dot_product_attention", "leaves jagged tensors to torch", None, _place
    ),
    # Compiling inside `context_parallel`.
    "set_frame_strategy": Name("torch._dynamo.eval_frame:set_code_exec_strategy", _RING),
    "FrameStrategy": Name("torch._dynamo.types:FrameExecStrategy", _RING),
    "SKIP_FRAME": Name("torch._dynamo.types:FrameAction.SKIP", _RING),
    # Compiled `flex_attention`.
    "flex_operator": Name("torch._higher_order_ops.flex_attention:flex_attention", _FLEX),
    "flex_layout": Name("torch._higher_order_ops.flex_attention:_permute_strides", _FLEX),
    "compilation": Name("torch._guards:CompileContext.try_get", _FLEX),
    "FunctionalTensor": Name("torch._subclasses.functional_tensor:FunctionalTensor", _FLEX),
    # The rewriter.
    "register_compiler": Name(
        "torch._dynamo:register_backend", "has a torch.compile backend only once installed", lambda *given: None
    ),
    "find_compiler": Name("torch._dynamo.backends.registry:lookup_backend", _REWRITER),
    "inductor": Name("torch._inductor:compile", _REWRITER),
    "inductor_options": Name("torch._inductor:list_mode_options", _REWRITER),
    "FakeTensor": Name(f"{_FAKE}FakeTensor", _REWRITER),
    "FakeTensorMode": Name(f"{_FAKE}FakeTensorMode", _REWRITER),
    "no_fake_mode": Name(f"{_FAKE}unset_fake_temporarily", _REWRITER),
    "Operator": Name("torch._ops:OperatorBase", _REWRITER),
    "OperatorPacket": Name("torch._ops:OpOverloadPacket", _REWRITER),
    # transformers.
    "no_subclass_hooks": Name("torch._C:DisableTorchFunctionSubclass", "cannot make the masks of transformers"),
    "count_writes": Name("torch:Tensor._version", _BUILT_MASK, lambda tensor: 1, _getter),
    "view_base": Name("torch:Tensor._base", _BUILT_MASK, None, _getter),
    "is_view": Name("torch:Tensor._is_view", _BUILT_MASK, None),
    "traced_checkpoint": Name("torch._higher_order_ops.wrap:tag_activation_checkpoint", _BUILT_MASK, None),
    "comptime": Name("torch._dynamo.comptime:comptime", "takes all compiled position_ids for packed ones", None),
    "assert_on_device": Name("torch:_assert_async", "cannot trace a transformers model that may refuse packing"),
    # `attnmux bench`.
    "spin_gpu": Name("torch.cuda:_sleep", "cannot measure device time"),
    "patch_aot_config": Name("torch._functorch.config:patch", "cannot time FlexAttention"),
}

_missing: dict[str, str] = {}


def _message(path: str, loss: str) -> str:
    return f"torch {torch.__version__} has no {path.replace(':', '.')}, so attnmux {loss}"


@functools.cache
def find(name: str) -> Any:
    path, loss, stand_in, take = NAMES[name]
    module, attributes = path.split(":")
    parents, _, last = attributes.rpartition(".")
    try:
        owner = pkgutil.resolve_name(f"{module}:{parents}")
        getattr(owner, last)
    except (AttributeError, ImportError):
        message = _missing[name] = _message(path, loss)
    else:
        return take(owner, last)

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(message)

    if stand_in is _NOTHING:
        return refuse
    logging.getLogger("attnmux").warning(message)  # a Python warning may be an error, and would stop the import
    return stand_in


def __getattr__(name: str) -> Any:
    """Names are found on demand, since some load the compiler."""
    if name not in NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return find(name)


def lacking(*names: str) -> list[str]:
    """A sentence for each of these names that torch lacks."""
    for name in names:
        find(name)
    return [_missing[name] for name in names if name in _missing]


def require(*names: str) -> None:
    """For a feature that must not start unless it can finish."""
    if reasons := lacking(*names):
        raise NotImplementedError("; ".join(reasons))


def is_traced(if_unknown: bool) -> bool:
    """Whether ops are being recorded into a graph, below Dynamo."""
    get_mode, key = find("get_mode"), find("TRACER_KEY")
    return if_unknown if get_mode is None or key is None else get_mode(key) is not None


# Attributes that only an instance has, so that their loss shows only when one is read.


def ragged_dim(jagged: Any) -> int:
    if (dim := getattr(jagged, "_ragged_idx", None)) is None:
        raise NotImplementedError(_message("NestedTensor._ragged_idx", _JAGGED))
    return dim


def known_lengths(jagged: Any) -> tuple[int | None, int | None]:
    """The shortest and the longest, if they are cached. Torch computes what is not."""
    return getattr(jagged, "_maybe_min_seqlen", None), getattr(jagged, "_maybe_max_seqlen", None)


def is_static_input(tensor: Tensor) -> bool:
    """Whether Dynamo is known to take this for part of a module."""
    return getattr(tensor, "_dynamo_static_input_type", None) is not None


def group_devices(group: Any) -> list[torch.device]:
    """A device of each type that the process group has a backend for."""
    if (devices := getattr(group, "_device_types", None)) is None:
        raise NotImplementedError(_message("ProcessGroup._device_types", "cannot compare the calls of the ranks"))
    return devices


def has_forward_hook(module: Any, hook: Callable[..., Any]) -> bool:
    """Whether it is registered to run before or after the module."""
    try:
        return hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    except AttributeError as error:
        raise NotImplementedError(_message(f"Module.{error.name}", "cannot serve transformers")) from None


_CONTEXT_PARALLEL = "torch.distributed.tensor.experimental._context_parallel._attention"


def _unknown_context(error: Exception) -> NotImplementedError:
    loss = "cannot run while F.scaled_dot_product_attention is replaced, as context_parallel does"
    return NotImplementedError(f"{_message(f'{_CONTEXT_PARALLEL} as we know it', loss)} ({error!r})")


def in_context_parallel() -> bool:
    """Ask only while `F.scaled_dot_product_attention` is replaced. It raises where it cannot tell."""
    if not hasattr(sys.modules.get("torch.distributed.tensor.experimental"), "context_parallel"):
        return False
    try:
        module = sys.modules[_CONTEXT_PARALLEL]
        has_handlers = module.custom_ops.keys() <= module.DTensor._op_dispatcher._custom_op_handlers.keys()
        return bool(
            has_handlers and module._replaced_functions and module._dispatch_mode is module._DispatchMode.MONKEY_PATCH
        )
    except (AttributeError, KeyError) as error:
        raise _unknown_context(error) from None


def context_parallel_state() -> tuple[Any, bool, Any]:
    """Inside the context: its mesh, whether it balances the load, and its wrapper."""
    try:
        module = sys.modules[_CONTEXT_PARALLEL]
        wrapper = next(reversed(module._replaced_functions))
        return inspect.getclosurevars(wrapper).nonlocals["device_mesh"], module._cp_options.enable_load_balance, wrapper
    except (AttributeError, KeyError) as error:
        raise _unknown_context(error) from None
