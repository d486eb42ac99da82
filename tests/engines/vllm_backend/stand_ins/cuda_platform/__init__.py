"""A vLLM platform plugin, which takes the CPU's place where an NVIDIA GPU is visible."""

import sys
import types

import torch

# These are built for one release of torch, and the tests run on whichever is installed.
_COMPILED = (
    "_C_stable_libtorch",
    "_moe_C_stable_libtorch",
    "vllm_flash_attn._vllm_fa2_C",
    "vllm_flash_attn._vllm_fa3_C",
)


def name():
    if not (torch.version.cuda and torch.cuda.is_available()):
        return None
    for module in _COMPILED:
        sys.modules.setdefault(f"vllm.{module}", types.ModuleType(f"vllm.{module}"))
    return "cuda_platform.platform.UncompiledPlatform"
