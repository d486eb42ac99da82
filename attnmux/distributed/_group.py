"""A process group, and making sure that its ranks have come with the same call."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from attnmux._private import group_devices

_MESSAGE_BYTES = 1024
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Group(NamedTuple):
    handle: Any
    rank: int
    size: int


def find_group(group: Any) -> Group:
    """From a process group, a 1-D device mesh, or None for all ranks."""
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError("attnmux.distributed needs a process group: call torch.distributed.init_process_group()")
    handle = dist.group.WORLD if group is None else group.get_group() if hasattr(group, "get_group") else group
    if not isinstance(handle, dist.ProcessGroup):
        raise TypeError(f"group must be a process group that this rank is in, or a 1-D device mesh, got {group!r}")
    return Group(handle, dist.get_rank(handle), dist.get_world_size(handle))


def uncompiled(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Has `torch.compile` break its graph around the function, without importing the compiler until it is in use."""

    @functools.wraps(function)
    def wrapper(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        compiling = torch.compiler.is_dynamo_compiling()
        return (torch.compiler.disable(function) if compiling else function)(*args, **kwargs)

    return wrapper


def _summary(value: Any) -> str:
    if not isinstance(value, Tensor):
        return repr(value)
    gradient = " with gradient" if value.requires_grad and torch.is_grad_enabled() else ""
    return f"{tuple(value.shape)} {str(value.dtype).removeprefix('torch.')} on {value.device.type}{gradient}"


def _from_every_rank(group: Group, message: str) -> list[str]:
    encoded = bytearray(message.encode()[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES))
    types = [device.type for device in group_devices(group.handle)]
    mine = torch.frombuffer(encoded, dtype=torch.uint8).to("cpu" if "cpu" in types or not types else types[0])
    everyone = mine.new_empty(group.size, _MESSAGE_BYTES)
    dist.all_gather(list(everyone), mine, group.handle)
    return [bytes(row).decode(errors="replace").rstrip() for row in everyone.tolist()]


def agree(group: Group, check: bool, parse: Callable[[], tuple[_Result, dict[str, Any]]]) -> _Result:
    """Runs `parse`, which also names what all ranks must share. If it fails or differs anywhere, every rank raises."""
    if not check or group.size == 1:
        return parse()[0]
    try:
        result, shared = parse()
    except Exception as error:
        _from_every_rank(group, f"!{type(error).__name__}: {error}")
        raise
    messages = _from_every_rank(group, "\n".join(f"{name} is {_summary(value)}" for name, value in shared.items()))
    for rank, message in enumerate(messages):
        if message.startswith("!"):
            raise ValueError(f"the call failed on rank {rank} of the group with {message[1:]}")
    for rank, message in enumerate(messages):
        for first, other in zip(messages[0].split("\n"), message.split("\n"), strict=False):
            if first != other:
                raise ValueError(f"all ranks must make the same call, but {first} on rank 0 and {other} on rank {rank}")
    return result
