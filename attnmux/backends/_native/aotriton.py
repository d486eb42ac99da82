"""The `aotriton` backend: our Triton kernels, compiled at build time. Triton itself is never imported.

Python reads, checks and unpacks the images of a set when a call first asks for it, so that a bad one is a refusal.
The library then loads each on its first launch on a device.
"""

import ctypes
import functools
import hashlib
import json
import zlib
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from attnmux.backends import _device
from attnmux.backends._interface import Call, Kernels, Saved
from attnmux.backends._native import mask_gradient
from attnmux.backends._native.jvp import Jvp
from attnmux.backends._native.library import LIBRARY_DIR, NativeBackend
from attnmux.problem import UNMASKED, Feature, Problem

# Triton brings its own ptxas, whatever toolkit builds the rest. That of Triton 3.6 is from CUDA 12.8 or 12.9.
_CUBIN_TOOLKIT = "12"
_SHAPE = "rows", "step", "columns", "most_width", "most_queries", "most_keys", "threads", "shared_bytes"


class _Record(ctypes.Structure):
    """Mirrors ImageRecord in aotriton/launcher/images.h."""

    _fields_ = (
        *((name, ctypes.c_char_p) for name in ("name", "kernel", "symbol", "arguments", "code")),
        ("code_bytes", ctypes.c_int64),
        *((name, ctypes.c_int) for name in _SHAPE),
    )


class _Unusable(Exception):
    """Why an image set cannot be used."""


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
    shape = (entry[name] for name in _SHAPE)
    return _Record(*(word.encode(errors="replace") for word in words), code, len(code), *shape)


class Aotriton(NativeBackend):
    name = "aotriton"
    hardware = "an AMD or NVIDIA GPU that docs/backends.md lists"
    build_flag = "PYTORCH_ROCM_ARCH or TORCH_CUDA_ARCH_LIST set to this GPU's architecture"
    default_dtypes = ("bfloat16", "float16", "float32")
    default_max_head_dim = 512
    splits_keys = True
    own_tests = ()

    def __init__(self, directory: Path = LIBRARY_DIR) -> None:
        super().__init__(directory)
        self._added: set[tuple[str, str, int, bool]] = set()

    @property
    def claims(self) -> frozenset[Feature]:
        """Every instance has the largest score, because its `row_max` never lags."""
        return super().claims - {Feature.TILE_MASK, Feature.DISTANCE_BIAS} | {Feature.MAX_LOGIT}

    def runs_on(self, arch: str) -> bool:
        return self.has_source_for(arch, "gfx", "sm_")

    def code_runs_on(self, code: str, arch: str) -> bool:
        # From sm_90 on, Triton uses instructions that no other architecture has.
        return code == arch or (code, arch) == ("sm_86", "sm_89")

    def runtime_conflict(self) -> str | None:
        return None if torch.version.hip else _device.too_old_for(_CUBIN_TOOLKIT, can_rebuild=False)

    @functools.cached_property
    def _jvp(self) -> Jvp:
        return Jvp(self)

    def kernels(self, problem: Problem) -> Kernels:
        return self._jvp if Feature.JVP in problem.features else super().kernels(problem)

    def variant(self, problem: Problem) -> Hashable:
        return problem.splitting or None

    def refusals(self, problem: Problem) -> list[str]:
        if reasons := super().refusals(problem):
            return reasons
        dtype = str(problem.dtype).removeprefix("torch.")
        arch, head_dim = _device.architecture(problem.device), max(problem.head_dim, problem.value_dim)
        try:
            # A call with features may turn out plain, as backward does when it has nothing but frozen sinks.
            self._add_image_set(arch, dtype, head_dim, False)
            if not problem.features <= UNMASKED:
                self._add_image_set(arch, dtype, head_dim, True)
        except _Unusable as cause:
            return [f"{cause}; reinstall attnmux"]
        return []

    def mask_gradient_parts(self, call: Call, saved: Saved, mask: Tensor) -> int:
        return mask_gradient.a_part_for_each_entry(saved.query, mask)

    def _add_image_set(self, arch: str, dtype: str, head_dim: int, has_features: bool) -> None:
        if (arch, dtype, head_dim, has_features) in self._added:
            return
        built = self._build_info["backends"][self.name]
        code = next(code for code in built["architectures"] if self.code_runs_on(code, arch))
        path = self._directory / self.name / code / "manifest.json"
        try:
            image_sets = json.loads(path.read_text(encoding="utf-8"))["image_sets"]
            alike = [each for each in image_sets if (each["dtype"], each["has_features"]) == (dtype, has_features)]
            image_set = min((each for each in alike if each["head_dim"] >= head_dim), key=lambda each: each["head_dim"])
            widest = int(image_set["head_dim"])
            if (arch, dtype, widest, has_features) not in self._added:
                if not image_set["images"]:
                    raise _Unusable(
                        f"its image set {code}/{image_set['name']} was left out by ATTNMUX_AOTRITON_VARIANTS"
                    )
                records = [_read_image(path.parent, entry) for entry in image_set["images"]]
                if failure := self._hand_over(arch, dtype, widest, has_features, records):
                    raise _Unusable(f"its manifest {path} does not fit its library: {failure.decode()}")
        except FileNotFoundError:
            raise _Unusable(f"its manifest {path} is missing") from None
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise _Unusable(f"its manifest {path} is damaged ({error!r})") from None
        self._added |= {(arch, dtype, head_dim, has_features), (arch, dtype, widest, has_features)}

    def _hand_over(
        self, arch: str, dtype: str, head_dim: int, has_features: bool, records: list[_Record]
    ) -> bytes | None:
        library = ctypes.CDLL(str(self._directory / self._build_info["backends"][self.name]["library"]))
        add = library.attnmux_aotriton_add_image_set
        add.restype = ctypes.c_char_p
        return add(
            arch.encode(), dtype.encode(), head_dim, has_features, (_Record * len(records))(*records), len(records)
        )
