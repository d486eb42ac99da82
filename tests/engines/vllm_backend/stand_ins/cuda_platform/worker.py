"""vLLM's GPU worker, with experts in PyTorch and without the warm-up of random sampling."""

import torch
from experts import gpt_oss_experts
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.v1.worker import gpu_worker

if not hasattr(torch.accelerator, "empty_host_cache"):  # vLLM's shutdown calls it, and torch 2.11 has none
    torch.accelerator.empty_host_cache = lambda: None


def run_experts(method, layer, x, topk_weights, topk_ids, shared_experts, shared_experts_input):
    assert layer.activation.value == "swigluoai" and shared_experts is None
    weights = layer.w13_weight, layer.w2_weight, layer.w13_bias, layer.w2_bias
    return sum(gpt_oss_experts(x, *weights, topk_weights, topk_ids)).to(x.dtype)


class Worker(gpu_worker.Worker):
    def init_device(self):
        super().init_device()
        UnquantizedFusedMoEMethod.apply = run_experts
        self.model_runner._dummy_sampler_run = lambda hidden_states: None  # it compiles kernels that no test uses
