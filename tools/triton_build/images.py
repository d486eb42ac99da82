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

from aotriton.tiles import MASK_CELL, ImageSet, Tile, image_sets
from tools import BuildError, rocm_toolchain
from tools.files import write_if_changed
from tools.instances.libraries import Library

MOST_BYTES = 10_000_000  # for one architecture
# What the emulated tests build unless asked for all: two image sets on every target, and each other kind on one or two.
EMULATED_PATTERNS = (
    "*/bfloat16_64",
    "*/float16_128",
    "gfx942/bfloat16_*",
    "gfx950/bfloat16_128",
    "gfx942/float32_*",
    "gfx942/float16_64",
    "gfx1100/float32_*",
    "gfx942/features_bfloat16_64",
    "gfx1201/features_bfloat16_64",
    "gfx942/features_float16_64",
    "gfx942/features_float32_512",
)
_BACKWARD_KERNELS = (
    "query_gradient",
    "key_value_gradients",
    "key_gradient",
    "value_gradient",
    "mask_gradient",
    "list_by_keys",
    "row_deltas",
    "stage_products",
)
# The kernels that only some features launch.
_SERVES = {
    "jvp": {"jvp"},
    "mask_gradient": {"bias"},
    "bound_sequences": {"varlen"},
    **{kernel: {"mask", "bias"} for kernel in ("classify_tiles", "list_by_queries", "list_by_keys")},
}
_ROOT = Path(__file__).resolve().parents[2]
_SOURCES = ("tools/triton_build/compiler.py", "aotriton/signatures.py", "aotriton/kernels/*.py")
_VERSION = rocm_toolchain.TRITON.partition("==")[2]


def is_chosen(image_set: ImageSet, patterns: Sequence[str]) -> bool:
    """Patterns are globs on names such as gfx942/bfloat16_128. Each may also spell `features_` as `varied_`."""
    name = f"{image_set.architecture}/{image_set.name}"
    return any(
        fnmatchcase(each, pattern) for each in (name, name.replace("features_", "varied_")) for pattern in patterns
    )


def kept_image_sets(architecture: str, library: Library | None) -> list[ImageSet]:
    """The image sets that serve a slim library, each with only the images that its features launch."""
    every = image_sets(architecture)
    if library is None:
        return every
    off = set(library.disabled)
    unused = set(_BACKWARD_KERNELS) if "backward" in off else set()
    unused |= {kernel for kernel, features in _SERVES.items() if features <= off}

    def is_needed(image_set: ImageSet) -> bool:
        if image_set.dtype not in library.dtypes or (image_set.has_features and library.feature_sets == ("plain",)):
            return False
        widths = [
            each.head_dim
            for each in every
            if (each.dtype, each.has_features) == (image_set.dtype, image_set.has_features)
        ]
        return any(image_set.head_dim == min(w for w in widths if w >= dim) for dim, _ in library.dims["forward"])

    return [
        replace(image_set, tiles=tuple(tile for tile in image_set.tiles if tile.kernel not in unused))
        for image_set in filter(is_needed, every)
    ]


def build(
    architectures: Sequence[str], patterns: Sequence[str], folder: Path, jobs: int, library: Library | None = None
) -> list[Path]:
    """Compiles the images whose sources or tiles have changed. Returns the files to install."""
    sources = b"".join(path.read_bytes() for pattern in _SOURCES for path in sorted(_ROOT.glob(pattern)))
    every = [image_set for architecture in architectures for image_set in kept_image_sets(architecture, library)]
    chosen = [image_set for image_set in every if is_chosen(image_set, patterns)]
    if not chosen:
        names = ", ".join(dict.fromkeys(image_set.name for image_set in every))
        raise BuildError(
            f"ATTNMUX_AOTRITON_VARIANTS matches nothing; expected globs on ARCHITECTURE/ and one of {names}"
        )

    def path_of(image_set: ImageSet, tile: Tile) -> Path:
        return folder / image_set.architecture / f"{image_set.name}_{tile.name}.z"

    stale = []
    for image_set in chosen:
        for tile in image_set.tiles:
            path = path_of(image_set, tile)
            origin = hashlib.sha256(f"{_VERSION} {MASK_CELL} {tile}".encode() + sources).hexdigest()
            if not path.exists() or _read_note(path).get("origin") != origin:
                target = {"architecture": image_set.architecture, "dtype": image_set.dtype, "tile": asdict(tile)}
                stale.append({**target, "path": str(path), "origin": origin})
    if stale:
        compile_all(stale, jobs)

    files = []
    for architecture in architectures:
        entries, images = [], []
        for image_set in kept_image_sets(architecture, library):
            paths = [path_of(image_set, tile) for tile in image_set.tiles] if image_set in chosen else []
            notes = [_read_note(path)["entry"] for path in paths]
            kind = {"dtype": image_set.dtype, "head_dim": image_set.head_dim, "has_features": image_set.has_features}
            entries.append({"name": image_set.name, **kind, "images": notes})
            images += paths
        if (size := sum(path.stat().st_size for path in images)) > MOST_BYTES:
            raise BuildError(f"the images for {architecture} take {size} bytes, and may take {MOST_BYTES}")
        manifest = folder / architecture / "manifest.json"
        write_if_changed(manifest, json.dumps({"triton": _VERSION, "image_sets": entries}, indent=1) + "\n")
        files += [*images, manifest]
    return files


def _read_note(image: Path) -> dict[str, Any]:
    try:
        return json.loads(image.with_suffix(".json").read_text())
    except (OSError, ValueError):
        return {}


def compile_all(images: Sequence[dict[str, Any]], jobs: int) -> None:
    """Deals the images out to processes that run compiler.py, so that this one never imports Triton."""
    waiting: SimpleQueue[tuple[int, dict[str, Any]]] = SimpleQueue()
    for each in enumerate(images, 1):
        waiting.put(each)
    failures: list[str] = []

    def work(environment: dict[str, str]) -> None:
        command = [sys.executable, "-m", "tools.triton_build.compiler"]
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
        search = [*_find_triton(), _ROOT, *filter(None, [os.environ.get("PYTHONPATH")])]
        environment |= {"PYTHONPATH": os.pathsep.join(map(str, search))}
        environment |= {"TRITON_CACHE_DIR": cache, "TRITON_DISABLE_LINE_INFO": "1", "TRITON_STORE_BINARY_ONLY": "1"}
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
