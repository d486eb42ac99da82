"""The type of each kernel's arguments. launcher/arguments.h has the same fields, which it fills by name."""

from dataclasses import astuple
from typing import Any, NamedTuple

import triton.language as tl
from triton.compiler import ASTSource

from aotriton.kernels import backward, forward, jvp, mask_gradient, masks, offsets, staged
from aotriton.tiles import Tile

_FUNCTIONS = {
    **dict.fromkeys(("forward", "staged_forward"), forward.forward),
    "merge_splits": forward.merge_splits,
    "jvp": jvp.jvp,
    "query_gradient": backward.query_gradient,
    **dict.fromkeys(("key_value_gradients", "key_gradient", "value_gradient"), backward.key_value_gradients),
    "mask_gradient": mask_gradient.mask_gradient,
    "row_deltas": staged.row_deltas,
    "stage_scores": staged.stage_scores,
    "stage_products": staged.stage_products,
    "classify_tiles": masks.classify_tiles,
    **dict.fromkeys(("list_by_queries", "list_by_keys"), masks.list_cells),
    "bound_sequences": offsets.bound_sequences,
}
_ELEMENTS = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}

# The fields of each argument, as "type" or "type/what divides it". Loads are vectorised and pipelined only on the
# strength of those divisors, which launcher/launch.cpp and the binding's Operand guarantee.
_TENSOR = {
    "data": "*element/16",
    "batch_stride": "i64/8",
    "head_stride": "i64/8",
    "row_stride": "i64/8",
    "width": "i32/8",
}
_GROUPS: dict[str, Any] = {
    "call": {
        "stats": "*fp32/8",
        "grad_lse": "*fp32",
        **dict.fromkeys(("heads", "group", "queries", "keys", "lowest", "highest"), "i32"),
        "scale": "fp32",
    },
    "tangents": {**dict.fromkeys(("query", "key", "value", "out"), _TENSOR), "lse": "*fp32"},
    "handover": {"deltas": "*fp32/16", "biases": "*fp32/16", "is_huge": "*i32", "stride": "i64/4"},
    "grid": {
        "first_program": "i64",
        **dict.fromkeys(("tiles", "parts", "heads_together", "first_head", "first_tile"), "i32"),
    },
    "chunk": {"carry": "*fp32/16", **dict.fromkeys(("index", "begin", "end", "first_head", "end_head"), "i32")},
    "splits": {**dict.fromkeys(("count", "length", "runs", "heads", "gathered"), "i32"), "carry_stride": "i64/4"},
    "stage": {
        **dict.fromkeys(("scores", "grad_scores", "grad_biases"), "*fp32/16"),
        "is_written": "*i8",
        **dict.fromkeys(
            ("first_head", "heads", "first_query_tile", "query_tiles", "first_key_tile", "key_tiles"), "i32"
        ),
        "keep_scale": "fp32",
    },
}
_MASK = {
    **{"bools": "*i8", "elements": "*element", "floats": "*fp32"},
    **dict.fromkeys(("batch_stride", "head_stride", "query_stride"), "i64"),
    "key_stride": "i32",
}
_FEATURE_GROUPS: dict[str, Any] = {
    "features": {
        "mask": _MASK,
        "table": {
            **{
                "covers": "*i32",
                "lists": "*i32",
                "has_zero": "*i8",
                "findings": "*i32",
                "lowest": "fp32",
                "cells": "i64",
            },
            **dict.fromkeys(("heads", "query_cells", "key_cells"), "i32"),
        },
        "packing": {
            **dict.fromkeys(("query_offsets", "key_offsets"), "*i64"),
            **dict.fromkeys(("query_bounds", "key_bounds"), "*i32"),
            "mailbox": "*i64/16",
            **dict.fromkeys(("is_int64", "sequences", "left", "right", "bottom_right"), "i32"),
        },
        "slopes": {"data": "*fp32", "batch_stride": "i32", "head_stride": "i32"},
        "dropout": {"state": "*i64", "threshold": "i32", "keep_scale": "fp32"},
        **{"sinks": "*fp32", "softcap": "fp32", "inverse_softcap": "fp32", "batch": "i32", "diagonal": "i32"},
    },
    "grad_mask": _MASK,
    # The deltas may be the caller's, which have no padding.
    "handover": _GROUPS["handover"] | {"deltas": "*fp32", "stride": "i64"},
}
# Triton appends these pointers to every kernel's arguments.
HIDDEN = ("global_scratch", "profile_scratch")


class _Leaf(NamedTuple):
    name: str
    path: tuple[int, ...]
    kind: str
    divisor: int


def _describe(name: str, description: Any, path: tuple[int, ...], dtype: str, leaves: list[_Leaf]) -> Any:
    """An argument's type, as Triton wants it. Its fields, however nested, are appended to `leaves`."""
    if isinstance(description, str):
        kind, _, divisor = description.replace("element", _ELEMENTS[dtype]).partition("/")
        leaves.append(_Leaf(name, path, kind, int(divisor or 1)))
        return kind
    kinds = [
        _describe(f"{name}.{field}", each, (*path, position), dtype, leaves)
        for position, (field, each) in enumerate(description.items())
    ]
    return NamedTuple(name.replace(".", "_"), [(field, str) for field in description])(*kinds)  # type: ignore[operator]


def source_of(tile: Tile, dtype: str) -> tuple[ASTSource, list[str]]:
    """The kernel with its signature, and the flat list of its arguments as "name:type"."""
    function = _FUNCTIONS[tile.kernel]
    constants: dict[str, Any] = {"tile": Tile(*map(tl.constexpr, astuple(tile)))}
    if not tile.has_features:
        constants["features"] = constants["grad_mask"] = None
    if not tile.stage_side:
        constants["stage"] = None
    constants = {name: constants[name] for name in function.arg_names if name in constants}
    groups = _GROUPS | _FEATURE_GROUPS if tile.has_features else _GROUPS
    leaves: list[_Leaf] = []
    signature = {
        name: "constexpr" if name in constants else _describe(name, groups.get(name, _TENSOR), (index,), dtype, leaves)
        for index, name in enumerate(function.arg_names)
    }
    attributes = {leaf.path: [["tt.divisibility", leaf.divisor]] for leaf in leaves if leaf.divisor > 1}
    arguments = [f"{leaf.name}:{'pointer' if leaf.kind.startswith('*') else leaf.kind}" for leaf in leaves]
    return ASTSource(function, signature, constants, attributes), arguments + [f"{name}:pointer" for name in HIDDEN]
