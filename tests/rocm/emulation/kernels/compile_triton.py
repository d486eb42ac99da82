"""Compile kernels of triton_kernels.py: reads a JSON list of jobs, and writes NAME.hsaco and NAME.json for each.

It runs in a process of its own, so that the tests never import Triton.
"""

import json
import sys
from pathlib import Path

import triton
import triton_kernels
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

for job in json.load(sys.stdin):
    function = getattr(triton_kernels, job["kernel"])
    types = job["types"] + ["constexpr"] * len(job["constants"])
    # A pointer known to span under 2 GB is accessed with buffer instructions, any other with global ones.
    hints = [["tt.divisibility", 16]] + [["tt.pointer_range", 32]] * job["buffers"]
    attributes = {(index,): hints for index, kind in enumerate(types) if kind.startswith("*")}
    source = ASTSource(function, dict(zip(function.arg_names, types, strict=True)), job["constants"], attributes)
    compiled = triton.compile(source, GPUTarget("hip", job["architecture"], job["lanes"]), job["options"])
    Path(job["output"] + ".hsaco").write_bytes(compiled.asm["hsaco"])
    launch = {"threads": compiled.metadata.num_warps * job["lanes"], "lds": compiled.metadata.shared}
    Path(job["output"] + ".json").write_text(json.dumps(launch))
