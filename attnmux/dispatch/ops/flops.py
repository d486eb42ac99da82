"""What `FlopCounterMode` counts for our ops. As for torch's, no mask or band lowers the count."""

import functools
import importlib
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnmux._private import current_modes, is_fake, lacking
from attnmux.dispatch.inputs.shapes import check_tensors
from attnmux.problem import Extras, Options

_COUNTER = "torch.utils.flop_counter"
if lacking("current_modes"):  # a running counter cannot be reached, so every one must be made with our formulas
    importlib.import_module(_COUNTER)

argument_names: dict[Any, list[str]] = {}  # of each op, which adds its own


def _is_readable(*tensors: Tensor) -> bool:
    return not any(tensor.is_meta or is_fake(tensor) for tensor in tensors)


def _sum_of_products(queries: Tensor, keys: Tensor) -> int:
    return sum(rows * columns for rows, columns in zip(queries.tolist(), keys.tolist(), strict=True))


def _count_scores(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    enable_gqa: bool,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    **others: Any,
) -> int:
    offsets = Extras(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    sizes = check_tensors(query, key, value, offsets, Options(enable_gqa=enable_gqa))
    if cu_seqlens_q is None:
        return math.prod(sizes.batch) * sizes.heads * sizes.queries * sizes.keys
    if _is_readable(cu_seqlens_q, cu_seqlens_k):
        return sizes.heads * _sum_of_products(cu_seqlens_q.diff(), cu_seqlens_k.diff())
    sequences = torch.sym_max(cu_seqlens_q.shape[0] - 1, 1)  # taken to be of one length
    return sizes.heads * sizes.queries * sizes.keys // sequences


def _forward(query: Tensor, value: Tensor, **others: Any) -> int:
    """Q K^T, and P V."""
    return 2 * _count_scores(query=query, value=value, **others) * (query.shape[-1] + value.shape[-1])


def _backward(query: Tensor, value: Tensor, **others: Any) -> int:
    """Q K^T again, dQ and dK; then dP and dV."""
    return 2 * _count_scores(query=query, value=value, **others) * (3 * query.shape[-1] + 2 * value.shape[-1])


def _jvp(**arguments: Any) -> int:
    """Each of forward's products, and again with the tangent of each factor."""
    return 3 * _forward(**arguments)


def _paged_forward(
    query: Tensor, value_cache: Tensor, block_table: Any, seq_lens: Tensor, cu_seqlens_q: Any, **others: Any
) -> int:
    """Each query with all its sequence's keys: where the lengths are unknown, with all that there is room for."""
    if not _is_readable(seq_lens):
        scores = query.shape[:-2].numel() * value_cache.shape[1] * (1 if block_table is None else block_table.shape[1])
    elif cu_seqlens_q is None:
        scores = query.shape[1] * sum(seq_lens.tolist())
    else:
        scores = _sum_of_products(cu_seqlens_q.diff(), seq_lens)
    return 2 * scores * query.shape[-2] * (query.shape[-1] + value_cache.shape[-1])


def _by_name(op: Any, formula: Callable[..., int]) -> Callable[..., int]:
    names = argument_names[op.default]
    return lambda *args, **kwargs: formula(**dict(zip(names, args, strict=False)), **kwargs)


@functools.cache
def _formulas() -> dict[Any, Callable[..., int]]:
    ours = torch.ops.attnmux
    pairs = (ours.forward, _forward), (ours.backward, _backward), (ours.jvp, _jvp), (ours.paged_forward, _paged_forward)
    return {op: _by_name(op, formula) for op, formula in pairs}


def add_formulas() -> None:
    """Call before an op. Importing torch's counter would load Triton, so it learns of our ops only once it is in use.

    A counter copies the formulas when it is made, so those that are running get them too.
    """
    if torch.compiler.is_dynamo_compiling() or (module := sys.modules.get(_COUNTER)) is None:
        return
    counters = [getattr(mode, "counter", None) for mode in current_modes()]
    for owner in (module, *counters):
        if (registry := getattr(owner, "flop_registry", None)) is not None:
            for op, formula in _formulas().items():
                registry.setdefault(op, formula)
