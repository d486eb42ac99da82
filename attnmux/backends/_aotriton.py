"""The `aotriton` backend: our Triton kernels, compiled at build time. Triton itself is never imported.

Python reads, checks and unpacks the images of a variant when a call first asks for it, so that a bad one is a refusal.
The library then loads each on its first launch on a device.
"""

import ctypes
import hashlib
import json
import zlib
from pathlib import Path
from typing import Any

import torch

from attnmux.backends import _driver, _native, _variations
from attnmux.backends._native import LIBRARY_DIR, NativeBackend
from attnmux.problem import Problem

_AMD = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201")
_NVIDIA = ("sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_103", "sm_120", "sm_121")
# Triton brings its own ptxas, whatever toolkit builds the rest. That of Triton 3.6 is from CUDA 12.8 or 12.9.
_CUBIN_TOOLKIT = "12"


class _Record(ctypes.Structure):
    """Mirrors ImageRecord in cuda/aotriton/images.h."""

    _fields_ = (
        *((name, ctypes.c_char_p) for name in ("name", "kernel", "symbol", "arguments", "code")),
        ("code_bytes", ctypes.c_int64),
        *((name, ctypes.c_int) for name in ("rows", "step", "columns", "threads", "shared_bytes")),
    )


class _Unusable(Exception):
    """Why a variant cannot be used."""


def _digest(entry: dict[str, Any], code: bytes) -> str:
    """Covers an image and what the manifest says of it, since a wrong launch shape does as much harm as wrong code."""
    facts = {name: value for name, value in entry.items() if name != "sha256"}
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode() + code).hexdigest()


def _read_image(folder: Path, entry: dict[str, Any]) -> _Record:
    path = folder / entry["file"]
    try:
        code = zlib.decompress(path.read_bytes())
    except FileNotFoundError:
        raise _Unusable(f"its image {path} is missing") from None
    except (OSError, zlib.error) as error:
        raise _Unusable(f"its image {path} is damaged ({error})") from None
    if _digest(entry, code) != entry["sha256"]:
        raise _Unusable(f"its image {path} is damaged (it does not match the manifest)")
    words = str(path), entry["kernel"], entry["symbol"], " ".join(entry["arguments"])
    shape = (entry[name] for name in ("rows", "step", "columns", "threads", "shared_bytes"))
    return _Record(*(word.encode(errors="replace") for word in words), code, len(code), *shape)


class Aotriton(NativeBackend):
    name = "aotriton"
    hardware = f"an AMD GPU ({', '.join(_AMD)}) or an NVIDIA GPU ({', '.join(_NVIDIA)})"
    build_flag = "PYTORCH_ROCM_ARCH or TORCH_CUDA_ARCH_LIST set to this GPU's architecture"
    default_dtypes = ("bfloat16", "float16", "float32")
    default_max_head_dim = 512

    def __init__(self, directory: Path = LIBRARY_DIR) -> None:
        super().__init__(directory)
        self._added: set[tuple[str, str, int, bool]] = set()

    def runs_on(self, arch: str) -> bool:
        return arch in _AMD + _NVIDIA

    def code_runs_on(self, code: str, arch: str) -> bool:
        # From sm_90 on, Triton uses instructions that no other architecture has.
        return code == arch or (code, arch) == ("sm_86", "sm_89")

    def runtime_conflict(self) -> str | None:
        return None if torch.version.hip else _driver.too_old_for(_CUBIN_TOOLKIT, can_rebuild=False)

    def refusals(self, problem: Problem) -> list[str]:
        if reasons := super().refusals(problem):
            return reasons
        dtype = str(problem.dtype).removeprefix("torch.")
        arch, head_dim = _native.architecture(problem.device), max(problem.head_dim, problem.value_dim)
        try:
            # A varied call may turn out plain, as backward does when it has nothing but frozen sinks.
            self._add_variant(arch, dtype, head_dim, False)
            if _variations.unserved(problem, self.flavours) != problem:
                self._add_variant(arch, dtype, head_dim, True)
        except _Unusable as cause:
            return [f"{cause}; reinstall attnmux"]
        return []

    def _add_variant(self, arch: str, dtype: str, head_dim: int, varied: bool) -> None:
        if (arch, dtype, head_dim, varied) in self._added:
            return
        built = self._build_info["backends"][self.name]
        code = next(code for code in built["architectures"] if self.code_runs_on(code, arch))
        path = self._directory / self.name / code / "manifest.json"
        try:
            variants = json.loads(path.read_text(encoding="utf-8"))["variants"]
            alike = [each for each in variants if (each["dtype"], each["varied"]) == (dtype, varied)]
            variant = min((each for each in alike if each["head_dim"] >= head_dim), key=lambda each: each["head_dim"])
            widest = int(variant["head_dim"])
            if (arch, dtype, widest, varied) not in self._added:
                if not variant["images"]:
                    raise _Unusable(f"its variant {code}/{variant['name']} was left out by ATTNMUX_AOTRITON_VARIANTS")
                records = [_read_image(path.parent, entry) for entry in variant["images"]]
                if failure := self._hand_over(arch, dtype, widest, varied, records):
                    raise _Unusable(f"its manifest {path} does not fit its library: {failure.decode()}")
        except FileNotFoundError:
            raise _Unusable(f"its manifest {path} is missing") from None
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise _Unusable(f"its manifest {path} is damaged ({error!r})") from None
        self._added |= {(arch, dtype, head_dim, varied), (arch, dtype, widest, varied)}

    def _hand_over(self, arch: str, dtype: str, head_dim: int, varied: bool, records: list[_Record]) -> bytes | None:
        library = ctypes.CDLL(str(self._directory / self._build_info["backends"][self.name]["library"]))
        add = library.attnmux_aotriton_add_variant
        add.restype = ctypes.c_char_p
        return add(arch.encode(), dtype.encode(), head_dim, varied, (_Record * len(records))(*records), len(records))
