"""What the backend can serve. vLLM refuses anything else at start-up, since every answer is no unless given here."""

from typing import Any, ClassVar

import torch
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import AttentionBackend, AttentionType, MultipleOf

from attnmux.integrations.vllm import NAME
from attnmux.integrations.vllm._attention import AttnmuxImpl
from attnmux.integrations.vllm._step import StepBuilder


class CommonAnswers:
    """Those that hold with and without MLA. Each layer also checks that a kernel takes its dtype and head size."""

    supported_dtypes: ClassVar = [torch.bfloat16, torch.float16, torch.float32]

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]  # any size is right, but Hopper copies these with TMA

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


class AttnmuxBackend(CommonAnswers, AttentionBackend):
    supported_kv_cache_dtypes: ClassVar = ["auto", "bfloat16", "float16", "fp8", "fp8_e4m3", "fp8_e5m2"]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_impl_cls() -> type[AttnmuxImpl]:
        return AttnmuxImpl

    @staticmethod
    def get_builder_cls() -> type[StepBuilder]:
        return StepBuilder

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (
            AttentionType.DECODER,
            AttentionType.ENCODER,
            AttentionType.ENCODER_ONLY,
            AttentionType.ENCODER_DECODER,
        )

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return head_size_v <= head_size  # a kernel that takes the keys takes values up to their size

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_combination(cls, *needs: Any, **named_needs: Any) -> str | None:
        model = get_current_vllm_config().model_config
        if model is not None and model.is_diffusion:
            return "causal and bidirectional requests in one batch not supported"
        return None
