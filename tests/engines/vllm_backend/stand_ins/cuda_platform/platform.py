"""vLLM's CUDA platform without its compiled ops. The model runner, the graphs and the Triton kernels are vLLM's own."""

import torch
from vllm.platforms.cuda import NonNvmlCudaPlatform


def gather_latents(cache, rows, table, offsets, requests, tokens, cache_dtype, scale, starts):
    assert cache_dtype == "auto"
    requests = requests[:tokens].long()
    positions = torch.arange(tokens, device=cache.device) - offsets[requests] + starts[requests]
    rows[:tokens] = cache[table[requests, positions // cache.shape[1]], positions % cache.shape[1]]


def merge(output, lse, first, first_lse, second, second_lse, tokens_with_first, output_scale):
    assert output_scale is None and tokens_with_first in (None, len(output))
    total = torch.logaddexp(first_lse, second_lse)
    first_share, second_share = ((each - total).exp().T[..., None] for each in (first_lse, second_lse))
    output.copy_(first_share * first + second_share * second)
    if lse is not None:
        lse.copy_(total)


def choose_experts(shares, experts, rows, scores, is_normalised, bias, is_padding):
    assert is_normalised and bias is None
    best = scores.float().topk(shares.shape[1])
    shares.copy_(best.values.softmax(-1))
    experts.copy_(best.indices)


class UncompiledPlatform(NonNvmlCudaPlatform):
    dist_backend = "gloo"  # one rank exchanges nothing

    @classmethod
    def import_kernels(cls):
        torch.ops._C_cache_ops.gather_and_maybe_dequant_cache = gather_latents
        torch.ops._C.merge_attn_states = merge
        torch.ops._moe_C.topk_softmax = choose_experts
        for kind in ("fp8", "block_fp8"):
            setattr(torch.ops._C, f"cutlass_scaled_mm_supports_{kind}", lambda capability: False)
        for name in ("silu_and_mul", "gelu_tanh_and_mul"):  # layers look these up even if they never call them
            setattr(torch.ops._C, name, None)

    @classmethod
    def is_pin_memory_available(cls):
        return False  # the GPU's view of pinned memory is a compiled op, and without it vLLM copies

    @classmethod
    def get_default_ir_op_priority(cls, vllm_config):
        from vllm.config.kernel import IrOpPriorityConfig

        return IrOpPriorityConfig.with_default(["native"])

    @classmethod
    def check_and_update_config(cls, vllm_config):
        from vllm.config import CompilationMode

        vllm_config.parallel_config.worker_cls = "cuda_platform.worker.Worker"
        super().check_and_update_config(vllm_config)
        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.custom_ops = ["none"]

    @classmethod
    def pre_register_and_update(cls, parser=None):
        from vllm.model_executor.models import registry

        registry._run_in_subprocess = lambda inspect: inspect()  # which would import vLLM again for each model
