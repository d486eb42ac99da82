"""Keeps a folder of compressed images, with a manifest for each architecture, up to date."""

import hashlib
import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from fnmatch import fnmatchcase
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from tools import BuildError, rocm_toolchain
from tools.aotriton.tiles import MASK_CELL, Tile, Variant, variants
from tools.files import write_if_changed
from tools.variants import Library

MOST_BYTES = 10_000_000  # for one architecture
# What the emulated tests build unless asked for all: two variants on every target, and each other kind on one or two.
EMULATED_PATTERNS = (
    "*/bfloat16_64",
    "*/float16_128",
    "gfx942/bfloat16_*",
    "gfx942/float32_*",
    "gfx942/float16_64",
    "gfx1100/float32_*",
    "gfx942/varied_bfloat16_64",
    "gfx1201/varied_bfloat16_64",
    "gfx942/varied_float16_64",
)
_BACKWARD_KERNELS = (
    "query_gradient",
    "key_value_gradients",
    "key_gradient",
    "value_gradient",
    "mask_gradient",
    "list_by_keys",
)
# The kernels that only some features launch.
_SERVES = {
    "mask_gradient": {"bias"},
    "bound_sequences": {"varlen"},
    **{kernel: {"mask", "bias"} for kernel in ("survey_mask", "list_by_queries", "list_by_keys")},
}
_HERE = Path(__file__).resolve().parent
_VERSION = rocm_toolchain.TRITON.partition("==")[2]


def is_chosen(variant: Variant, patterns: Sequence[str]) -> bool:
    """Patterns are globs on names such as gfx942/bfloat16_128."""
    return any(fnmatchcase(f"{variant.architecture}/{variant.name}", pattern) for pattern in patterns)


def kept_variants(architecture: str, library: Library | None) -> list[Variant]:
    """The variants that serve a slim library, each with only the images that its features launch."""
    every = variants(architecture)
    if library is None:
        return every
    off = set(library.disabled)
    unused = set(_BACKWARD_KERNELS) if "backward" in off else set()
    unused |= {kernel for kernel, features in _SERVES.items() if features <= off}

    def is_needed(variant: Variant) -> bool:
        if variant.dtype not in library.dtypes or (variant.varied and library.flavours == ("plain",)):
            return False
        widths = [each.head_dim for each in every if (each.dtype, each.varied) == (variant.dtype, variant.varied)]
        return any(variant.head_dim == min(w for w in widths if w >= dim) for dim, _ in library.dims["forward"])

    return [
        replace(variant, tiles=tuple(tile for tile in variant.tiles if tile.kernel not in unused))
        for variant in filter(is_needed, every)
    ]


def build(
    architectures: Sequence[str], patterns: Sequence[str], folder: Path, jobs: int, library: Library | None = None
) -> list[Path]:
    """Compiles the images whose sources or tiles have changed. Returns the files to install."""
    sources = b"".join(path.read_bytes() for path in [_HERE / "compiler.py", *sorted(_HERE.glob("kernels/*.py"))])
    every = [variant for architecture in architectures for variant in kept_variants(architecture, library)]
    chosen = [variant for variant in every if is_chosen(variant, patterns)]
    if not chosen:
        names = ", ".join(dict.fromkeys(variant.name for variant in every))
        raise BuildError(
            f"ATTNMUX_AOTRITON_VARIANTS matches nothing; expected globs on ARCHITECTURE/ and one of {names}"
        )

    def path_of(variant: Variant, tile: Tile) -> Path:
        return folder / variant.architecture / f"{variant.name}_{tile.kernel}.z"

    stale = []
    for variant in chosen:
        for tile in variant.tiles:
            path = path_of(variant, tile)
            origin = hashlib.sha256(f"{_VERSION} {MASK_CELL} {tile}".encode() + sources).hexdigest()
            if not path.exists() or _read_note(path).get("origin") != origin:
                target = {"architecture": variant.architecture, "dtype": variant.dtype, "tile": asdict(tile)}
                stale.append({**target, "path": str(path), "origin": origin})
    if stale:
        compile_all(stale, jobs)

    files = []
    for architecture in architectures:
        entries, images = [], []
        for variant in kept_variants(architecture, library):
            paths = [path_of(variant, tile) for tile in variant.tiles] if variant in chosen else []
            notes = [_read_note(path)["entry"] for path in paths]
            kind = {"dtype": variant.dtype, "head_dim": variant.head_dim, "varied": variant.varied}
            entries.append({"name": variant.name, **kind, "images": notes})
            images += paths
        if (size := sum(path.stat().st_size for path in images)) > MOST_BYTES:
            raise BuildError(f"the images for {architecture} take {size} bytes, and may take {MOST_BYTES}")
        manifest = folder / architecture / "manifest.json"
        write_if_changed(manifest, json.dumps({"triton": _VERSION, "variants": entries}, indent=1) + "\n")
        files += [*images, manifest]
    return files


def _read_note(image: Path) -> dict[str, Any]:
    try:
        return json.loads(image.with_suffix(".json").read_text())
    except (OSError, ValueError):
        return {}


def compile_all(images: Sequence[dict[str, Any]], jobs: int) -> None:
    """Deals the images out to `python -m tools.aotriton.compiler` processes, so that this one never imports Triton."""
    waiting: SimpleQueue[tuple[int, dict[str, Any]]] = SimpleQueue()
    for each in enumerate(images, 1):
        waiting.put(each)
    failures: list[str] = []

    def work(environment: dict[str, str]) -> None:
        command = [sys.executable, "-m", "tools.aotriton.compiler"]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment) as worker:
            assert worker.stdin and worker.stdout
            while not failures:
                try:
                    number, image = waiting.get_nowait()
                except Empty:
                    return
                name = f"{image['architecture']}/{Path(image['path']).stem}"
                print(f"[{number}/{len(images)}] Compiling Triton image {name}", file=sys.stderr, flush=True)
                print(json.dumps(image), file=worker.stdin, flush=True)
                if worker.stdout.readline() != "done\n":
                    failures.append(name)

    with tempfile.TemporaryDirectory() as cache:
        # Triton reads many variables that change its code. Line tables would also put this machine's paths in it.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("TRITON_")}
        search = [*_find_triton(), _HERE.parents[1], *filter(None, [os.environ.get("PYTHONPATH")])]
        environment |= {"PYTHONPATH": os.pathsep.join(map(str, search))}
        environment |= {"TRITON_CACHE_DIR": cache, "TRITON_DISABLE_LINE_INFO": "1"}
        with ThreadPoolExecutor(jobs) as pool:
            list(pool.map(work, [environment] * min(jobs, len(images))))
    if failures:
        raise BuildError(f"compiling {', '.join(failures)} failed; Triton's output is above")


def _find_triton() -> list[Path]:
    """The folders to search first. Without isolation the Triton at hand is torch's, so ours may need a place apart."""
    if any(found.version == _VERSION for found in importlib.metadata.distributions(name="triton")):
        return []
    try:
        return [rocm_toolchain.install_triton(rocm_toolchain.default_prefix())]
    except (rocm_toolchain.ToolchainError, OSError) as error:
        advice = f"`pip install {rocm_toolchain.TRITON}` and build without isolation, or set USE_AOTRITON=0"
        raise BuildError(f"cannot install Triton ({error}): {advice}") from None
