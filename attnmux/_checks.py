"""Checks of one argument, whose errors name it, what came and what was expected.

They run under `torch.compile` too, so they only ever compare lengths for equality: anything more would recompile for
each length. A size may also come from data, and then be known only at run time.
"""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import SymBool, Tensor
from torch.compiler import is_dynamo_compiling

from attnmux._private import check_at_run_time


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
    check_at_run_time(first == second)
    return False


def shapes_differ(first: Sequence[int], second: Sequence[int]) -> bool:
    return len(first) != len(second) or any(map(differ, first, second))


def python_scalar(name: str, value: Any) -> Any:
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
    value = python_scalar(name, value)
    if not isinstance(value, (bool, torch.SymBool)):
        raise TypeError(f"{name} must be a bool, got {type(value).__name__}")
    return bool(value)


def check_number(name: str, value: Any) -> float:
    value = python_scalar(name, value)
    if isinstance(value, bool) or not isinstance(value, (float, int, torch.SymFloat, torch.SymInt, numbers.Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    try:
        number = float(value)
    except OverflowError:
        raise ValueError(f"{name} must be finite, got a number too large for a float") from None
    if not -math.inf < number < math.inf:
        raise ValueError(f"{name} must be finite, got {number}")
    return number


def check_length(name: str, value: Any) -> int:
    value = python_scalar(name, value)
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt, numbers.Integral)):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    return value  # type: ignore[return-value]


def check_count(name: str, value: Any, lowest: int) -> int:
    count = check_length(name, value)
    if not lowest <= count < 2**62:
        raise ValueError(f"{name} must be at least {lowest} and below 2^62, got {count}")
    return count if isinstance(count, torch.SymInt) else int(count)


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


def check_shape(name: str, tensor: Tensor, meaning: str, *sizes: int | None) -> None:
    """None stands for any size."""
    shape = tuple(tensor.shape)
    if len(shape) != len(sizes) or any(size is not None and size != shape[axis] for axis, size in enumerate(sizes)):
        expected = ", ".join(["any" if size is None else str(size) for size in sizes])
        raise ValueError(f"{name} must have shape {meaning} = ({expected}), got {shape}")


def broadcasts_to(given: Sequence[int], shape: Sequence[int]) -> bool:
    sizes = zip(reversed(given), reversed(shape), strict=False)
    return len(given) <= len(shape) and not any(not is_known(own == 1) and differ(own, size) for own, size in sizes)


def check_broadcasts_to(name: str, tensor: Tensor, shape: tuple[int, ...], meaning: str) -> None:
    if not broadcasts_to(tensor.shape, shape):
        raise ValueError(f"{name} must broadcast to {meaning} = {shape}, got shape {tuple(tensor.shape)}")
