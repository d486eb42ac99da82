"""Compiles images with Triton, which needs no GPU. It runs as a worker of images.py, and takes one job a line."""

import hashlib
import json
import sys
import zlib
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from aotriton.signatures import HIDDEN, source_of
from aotriton.tiles import Tile
from tools import BuildError
from tools.targets import GPUS

_TENSOR_MEMORY_COLUMNS = 512


def compile_image(architecture: str, dtype: str, tile: Tile) -> tuple[bytes, dict[str, Any]]:
    """The code object or cubin, and its entry in the manifest."""
    options: dict[str, Any] = {"num_warps": tile.warps, "num_stages": tile.stages, "enable_fp_fusion": False}
    gpu = GPUS[architecture]
    if gpu.platform == "cuda":
        target = GPUTarget("cuda", int(architecture.removeprefix("sm_")), gpu.warp_size)
        options["maxnreg"] = 512 // tile.waves // 8 * 8 if tile.waves > 2 else None
    else:
        target = GPUTarget("hip", architecture, gpu.warp_size)
        options["matrix_instr_nonkdim"] = 16  # one instruction everywhere, so that all kernels round scores alike
        options["waves_per_eu"] = tile.waves
    source, arguments = source_of(tile, dtype)
    compiled = triton.compile(source, target, options)
    facts = compiled.metadata
    scratch = {name: getattr(facts, f"{name}_size", 0) for name in HIDDEN}
    needs = {
        "bytes of shared memory": (facts.shared, gpu.block_shared_bytes),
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
        "most_width": tile.most_width,
        "most_queries": tile.most_queries,
        "most_keys": tile.most_keys,
        "threads": facts.num_warps * target.warp_size,
        "shared_bytes": facts.shared,
        "scratch_bytes": scratch,
        "arguments": arguments,
    }


def _write_image(job: dict[str, Any]) -> None:
    path = Path(job["path"])
    code, entry = compile_image(job["architecture"], job["dtype"], Tile(**job["tile"]))
    entry["file"] = path.name
    # As the package's backend checks it.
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
