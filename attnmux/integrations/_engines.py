"""What the backends for vLLM and SGLang share: the versions that they were written for, and a check at start-up."""

import importlib.metadata
from typing import Any, NamedTuple

import torch

import attnmux

_GPUS = ("cuda",)  # ROCm's torch calls its devices that too


class Engine(NamedTuple):
    title: str
    series: str  # both engines change their backends' contract from one minor release to the next
    option: str

    def supports(self, version: str) -> bool:
        return version.split(".")[:2] == self.series.split(".")

    def mismatch(self, version: str) -> str:
        return f"attnmux {attnmux.__version__} supports {self.title} {self.series}.x, but found {version}"

    def require(self, version: str) -> None:
        if not self.supports(version):  # not an ImportError, whose message vLLM drops on ROCm
            raise RuntimeError(f"{self.mismatch(version)}. Install such a version, or choose another attention backend")


VLLM = Engine("vLLM", "0.36", "--attention-backend ATTNMUX")
SGLANG = Engine("SGLang", "1.0", "--attention-backend attnmux")


def find_engines() -> list[dict[str, Any]]:
    """The engines that are installed, for `attnmux doctor`. It imports none."""
    found = []
    for engine in (VLLM, SGLANG):
        try:
            version = importlib.metadata.version(engine.title.lower())
        except importlib.metadata.PackageNotFoundError:
            continue
        supported = engine.supports(version)
        status = f"pass {engine.option}" if supported else f"unsupported: needs {engine.series}.x"
        found.append({"name": engine.title, "version": version, "supported": supported, "status": status})
    return found


def kernel_refusal(
    device: torch.device, dtype: torch.dtype, cache_dtype: torch.dtype, head_dim: int, value_dim: int, **options: Any
) -> str | None:
    """Why no kernel can attend over such a cache. On a GPU that would leave `math`, which is too slow to serve with."""
    if device.type not in _GPUS:
        return None
    query = torch.empty(1, 1, 1, head_dim, dtype=dtype, device=device)
    keys, values = (torch.empty(1, 16, 1, width, dtype=cache_dtype, device=device) for width in (head_dim, value_dim))
    lengths = torch.ones(1, dtype=torch.int32, device=device)
    explanation = attnmux.explain_paged(query, keys, values, None, lengths, **options)
    if explanation.backend not in ("math", None):
        return None
    reasons = "; ".join(f"{name} {' and '.join(why)}" for name, why in explanation.refusals.items())
    return f"attnmux has no kernel for this model on {device} ({reasons})"
