"""The ops' rule for vmap: the mapped dimension becomes the first of the batch, so that one call serves every entry.

Entries take a call each where a longer batch would change their meaning: with dropout, which counts the batch's index,
packed sequences and a TileMask, and with sinks that differ or have a gradient, which the batch shares.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from attnmux.dispatch.ops import flops
from attnmux.dispatch.ops.library import AttentionOp, library
from attnmux.problem import Extras

_INPUTS = "query", "key", "value"
_FEWER_DIMENSIONS = {"grad_lse": 1, "alibi_slopes": 2}  # than the output has
_OF_ONE_ENTRY = set(Extras._fields) - {"attn_mask", "alibi_slopes", "sinks"}

_Results = tuple[tuple[Tensor, ...], tuple[int | None, ...]]  # and the mapped dimension of each


def _can_fold(given: dict[str, Any], mapped: dict[str, Tensor]) -> bool:
    has_own_sinks = "sinks" in mapped or given.get("sinks_grad")
    return not has_own_sinks and all(given.get(name) is None for name in _OF_ONE_ENTRY)


def _entry_shape(name: str, given: dict[str, Any], mapped: dict[str, Tensor]) -> torch.Size:
    return mapped[name].shape[1:] if name in mapped else given[name].shape


def _one_at_a_time(op: AttentionOp, size: int, given: dict[str, Any], mapped: dict[str, Tensor]) -> _Results:
    # With no entry, one of zeros tells the results' shapes.
    entries = {name: each.unbind() if size else [each.new_zeros(each.shape[1:])] for name, each in mapped.items()}
    calls = [given | dict(zip(entries, entry, strict=True)) for entry in zip(*entries.values(), strict=True)]
    results = [op.call_packed([*call.values()]) for call in calls]
    stacked = tuple(torch.stack(parts)[:size] for parts in zip(*results, strict=True))
    return stacked, (0,) * len(stacked)


def _folded(op: AttentionOp, size: int, given: dict[str, Any], mapped: dict[str, Tensor]) -> _Results:
    entry_rank = max(len(_entry_shape(name, given, mapped)) for name in _INPUTS)
    rank = max(entry_rank, 3)  # or the mapped dimension would be taken for the heads
    # What an op takes broadcast is left so. A gradient or a tangent needs its tensor to have every entry.
    broadcast = {"alibi_slopes", *(() if given.get("mask_grad") else ("attn_mask",))}
    broadcast |= {"key", "value"} if op.name == "forward" else set()

    folded = dict(given)
    for name, tensor in given.items():
        if isinstance(tensor, Tensor) and name != "sinks":
            tensor = mapped[name] if name in mapped else tensor[None]
            missing = rank - _FEWER_DIMENSIONS.get(name, 0) + 1 - tensor.dim()
            tensor = tensor[(slice(None), *[None] * missing)]
            folded[name] = tensor if name in broadcast else tensor.expand(size, *tensor.shape[1:])
    results = op.call_packed([*folded.values()])

    if op.name == "backward":
        names = (*_INPUTS, "attn_mask") if given["mask_grad"] else _INPUTS
        grads = [
            grad.reshape(size, *_entry_shape(name, given, mapped)) for name, grad in zip(names, results, strict=False)
        ]
        return (*grads, *results[len(grads) :]), (0,) * len(grads) + (None,) * (len(results) - len(grads))
    results = tuple(result if rank == entry_rank else result.squeeze(1) for result in results)
    if op.name == "jvp" and size and not mapped.keys() & _INPUTS:  # as in jacfwd
        return (results[0][0], results[1][0], *results[2:]), (None, None, 0, 0)
    return results, (0,) * len(results)


def _rule(op: AttentionOp, info: Any, axes: tuple[int | None, ...], *arguments: Any) -> _Results:
    given = dict(zip(flops.argument_names[op.overload], arguments, strict=False))
    mapped = {name: given[name].movedim(axis, 0) for name, axis in zip(given, axes, strict=True) if axis is not None}
    if axes[[*given].index("query")]:  # the output follows its memory order, and each entry's must have no gaps
        mapped["query"] = mapped["query"].contiguous()
    return (_folded if _can_fold(given, mapped) else _one_at_a_time)(op, info.batch_size, given, mapped)


def register(*ops: AttentionOp) -> None:
    for op in ops:
        torch.library.register_vmap(op.overload, functools.partial(_rule, op), lib=library)
