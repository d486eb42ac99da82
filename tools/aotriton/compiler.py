"""Compiles images with Triton, which needs no GPU. It runs as a worker of images.py, and takes one job a line."""

import hashlib
import json
import sys
import zlib
from contextlib import redirect_stdout
from dataclasses import astuple
from pathlib import Path
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tools import BuildError
from tools.aotriton.kernels import backward, forward, mask_gradient, masks, offsets
from tools.aotriton.tiles import SHARED_LIMITS, Tile

_FUNCTIONS = {
    "forward": forward.forward,
    "query_gradient": backward.query_gradient,
    **dict.fromkeys(("key_value_gradients", "key_gradient", "value_gradient"), backward.key_value_gradients),
    "mask_gradient": mask_gradient.mask_gradient,
    "survey_mask": masks.survey_mask,
    **dict.fromkeys(("list_by_queries", "list_by_keys"), masks.list_cells),
    "bound_sequences": offsets.bound_sequences,
}
_ELEMENTS = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_TENSOR_MEMORY_COLUMNS = 512

# The fields of each argument, as "type" or "type/what divides it". Loads are vectorised and pipelined only on the
# strength of those divisors, which cuda/aotriton/launch.cpp and the binding's Operand guarantee.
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
    "handover": {"deltas": "*fp32/16", "biases": "*fp32/16", "is_huge": "*i32", "stride": "i64/4"},
    "grid": {"first_program": "i64", "tiles": "i32", "parts": "i32", "heads_together": "i32"},
    "stretch": {"carry": "*fp32/16", **dict.fromkeys(("index", "begin", "end", "first_head", "end_head"), "i32")},
}
_MASK = {
    **{"bools": "*i8", "elements": "*element", "floats": "*fp32"},
    **dict.fromkeys(("batch_stride", "head_stride", "query_stride"), "i64"),
    "key_stride": "i32",
}
_VARIED_GROUPS: dict[str, Any] = {
    "varied": {
        "mask": _MASK,
        "table": {
            **{
                "covers": "*i32",
                "lists": "*i32",
                "has_zero": "*i8",
                "squares": "*i32",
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
_HIDDEN = ("global_scratch", "profile_scratch")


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


def _source(tile: Tile, dtype: str) -> tuple[ASTSource, list[str]]:
    """The kernel with its signature, and the flat list of its arguments as "name:type"."""
    function = _FUNCTIONS[tile.kernel]
    constants: dict[str, Any] = {"tile": Tile(*map(tl.constexpr, astuple(tile)))}
    if not tile.varied:
        constants["varied"] = None
    groups = _GROUPS | _VARIED_GROUPS if tile.varied else _GROUPS
    leaves: list[_Leaf] = []
    signature = {
        name: "constexpr" if name in constants else _describe(name, groups.get(name, _TENSOR), (index,), dtype, leaves)
        for index, name in enumerate(function.arg_names)
    }
    attributes = {leaf.path: [["tt.divisibility", leaf.divisor]] for leaf in leaves if leaf.divisor > 1}
    arguments = [f"{leaf.name}:{'pointer' if leaf.kind.startswith('*') else leaf.kind}" for leaf in leaves]
    return ASTSource(function, signature, constants, attributes), arguments + [f"{name}:pointer" for name in _HIDDEN]


def compile_image(architecture: str, dtype: str, tile: Tile) -> tuple[bytes, dict[str, Any]]:
    """The code object or cubin, and its entry in the manifest."""
    options: dict[str, Any] = {"num_warps": tile.warps, "num_stages": tile.stages, "enable_fp_fusion": False}
    if architecture.startswith("sm_"):
        target = GPUTarget("cuda", int(architecture.removeprefix("sm_")), 32)
        options["maxnreg"] = tile.registers
    else:
        target = GPUTarget("hip", architecture, 64 if architecture.startswith("gfx9") else 32)
        options["matrix_instr_nonkdim"] = 16  # one instruction everywhere, so that all kernels round scores alike
    source, arguments = _source(tile, dtype)
    compiled = triton.compile(source, target, options)
    facts = compiled.metadata
    scratch = {name: getattr(facts, f"{name}_size", 0) for name in _HIDDEN}
    needs = {
        "bytes of shared memory": (facts.shared, SHARED_LIMITS[architecture]),
        "columns of tensor memory": (getattr(facts, "tmem_size", 0) or 0, _TENSOR_MEMORY_COLUMNS),
        "bytes of Triton's scratch memory": (sum(scratch.values()), 0),  # the launcher passes null
    }
    for what, (needed, limit) in needs.items():
        if needed > limit:
            raise BuildError(f"{dtype} {tile} needs {needed} {what}, and may have {limit} on {architecture}")
    return compiled.kernel, {
        "kernel": tile.kernel,
        "symbol": facts.name,
        "rows": tile.rows,
        "step": tile.step,
        "columns": tile.columns,
        "threads": facts.num_warps * target.warp_size,
        "shared_bytes": facts.shared,
        "scratch_bytes": scratch,
        "arguments": arguments,
    }


def _write_image(job: dict[str, Any]) -> None:
    path = Path(job["path"])
    code, entry = compile_image(job["architecture"], job["dtype"], Tile(**job["tile"]))
    entry["file"] = path.name
    # As attnmux/backends/_aotriton.py checks it.
    entry["sha256"] = hashlib.sha256(json.dumps(entry, sort_keys=True).encode() + code).hexdigest()
    # The note vouches for the image, so it goes first and comes back last.
    note = path.with_suffix(".json")
    note.unlink(missing_ok=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(zlib.compress(code, 9))
    note.write_text(json.dumps({"origin": job["origin"], "entry": entry}))


if __name__ == "__main__":
    try:
        for line in sys.stdin:
            with redirect_stdout(sys.stderr):
                _write_image(json.loads(line))
            print("done", flush=True)
    except BuildError as error:
        sys.exit(f"attnmux: {error}")
