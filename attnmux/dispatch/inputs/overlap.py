"""Whether `out=` may be written. It must share no memory with itself or an input; interleaved slices share none."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from attnmux.problem import Extras

_SEARCH_LIMIT = 10_000
_NAMES, _PAGED_NAMES = (("query", f"key{suffix}", f"value{suffix}", *Extras._fields) for suffix in ("", "_cache"))


def _byte_steps(tensor: Tensor) -> list[tuple[int, int]]:
    """(step in bytes, largest index) for each dimension that moves, the bytes within an element included."""
    item = tensor.element_size()
    dims = zip(tensor.stride(), tensor.shape, strict=True)
    return [(1, item - 1), *((stride * item, size - 1) for stride, size in dims if size > 1)]


def _overlaps_itself(tensor: Tensor) -> bool:
    reach = 0
    for step, last in sorted(_byte_steps(tensor)):
        if step <= reach:
            return True
        reach += step * last
    return False


def _share_memory(a: Tensor, b: Tensor) -> bool:
    """Searches for indices into `a` and `b` that give one address. Gives up, with True, on absurd strides."""
    bounds: defaultdict[int, list[int]] = defaultdict(lambda: [0, 0])  # of (index into a) - (index into b), by step
    for step, last in _byte_steps(a):
        bounds[step][1] += last
    for step, last in _byte_steps(b):
        bounds[step][0] -= last
    bounds.pop(0, None)
    lowest = sum(step * low for step, (low, _) in bounds.items())
    highest = sum(step * high for step, (_, high) in bounds.items())
    gaps = {b.data_ptr() - a.data_ptr()}
    for step, (low, high) in sorted(bounds.items(), reverse=True):
        lowest, highest = lowest - step * low, highest - step * high
        # Only the counts of this step that leave a gap which the smaller steps can still close.
        counts = {
            gap: range(max(low, -((highest - gap) // step)), min(high, (gap - lowest) // step) + 1) for gap in gaps
        }
        if sum(map(len, counts.values())) > _SEARCH_LIMIT:
            return True
        gaps = {gap - step * count for gap in gaps for count in counts[gap]}
    return bool(gaps)


def check_apart(name: str, out: Tensor, inputs: Iterable[tuple[str, Tensor | None]]) -> None:
    """Checks a tensor that will be written against named inputs. For plain tensors, whose addresses can be read."""
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError(f"{name} was made in inference mode, so it can be written only in inference mode")
    if out.numel() == 0 or out.is_meta:
        return
    if not out.is_contiguous() and _overlaps_itself(out):
        raise ValueError(f"{name} must not overlap itself, got shape {tuple(out.shape)} with strides {out.stride()}")
    storage = out.untyped_storage()
    start = storage.data_ptr()
    end = start + storage.nbytes()
    for input_name, tensor in inputs:
        if tensor is None:
            continue
        other = tensor.untyped_storage()
        first = other.data_ptr()
        if first < end and start < first + other.nbytes() and tensor.numel() and _share_memory(out, tensor):
            raise ValueError(f"{name} must not share memory with {input_name}")


def check_writable(out: Tensor, query: Tensor, key: Tensor, value: Tensor, extras: Extras) -> None:
    names = _NAMES if extras.seq_lens is None else _PAGED_NAMES
    inputs: tuple[Any, ...] = (query, key, value, *extras)  # `vllm`, which is no tensor, never comes with `out=`
    check_apart("out", out, zip(names, inputs, strict=True))
