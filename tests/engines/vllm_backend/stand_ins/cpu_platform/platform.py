"""Runs vLLM's GPU model runner on the CPU: its Triton kernels in Triton's interpreter, and its layers in PyTorch."""

import torch
from experts import gpt_oss_experts
from vllm.platforms.cpu import CpuPlatform


def fused_experts(output, *inputs):
    *tensors, is_weighted, activation, _ = inputs
    assert activation == "swigluoai" and not is_weighted
    output.copy_(sum(gpt_oss_experts(*tensors)))


def gather_latents(cache, rows, table, offsets, requests, starts):
    for request in range(requests):
        own = rows[offsets[request] : offsets[request + 1]]
        own.copy_(cache[table[request]].flatten(0, 1)[starts[request] :][: len(own)])


class InterpretedPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
        torch.ops._C.prepack_moe_weight = lambda weight, packed, isa: packed.copy_(weight)
        torch.ops._C.cpu_fused_moe = fused_experts
        torch.ops._C_cache_ops.cp_gather_cache = gather_latents
        for name in ("gelu_new", "gelu_fast", "gelu_quick"):  # layers look these up even if they never call them
            setattr(torch.ops._C, name, None)

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """In place of the CPU's own, which turns off graphs, and for MLA chunked prefill and prefix caching too."""
        from vllm.config import CompilationMode

        vllm_config.parallel_config.worker_cls = "cpu_platform.worker.Worker"
        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.custom_ops = ["none"]

    @classmethod
    def pre_register_and_update(cls, parser=None):
        from vllm.model_executor.models import registry

        registry._run_in_subprocess = lambda inspect: inspect()  # which would import vLLM again for each model

    @classmethod
    def support_static_graph_mode(cls):
        return True

    @classmethod
    def opaque_attention_op(cls):
        return False  # a graph must record the backend's calls, and not one op that would run its Python again

    def get_global_graph_pool(self):
        return None

    @classmethod
    def get_device_communicator_cls(cls):
        return "cpu_platform.worker.Communicator"

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, **_):
        """Honours the user's choice, as a GPU's platform does and the CPU's does not."""
        if selected_backend is None:
            raise ValueError("this platform has no attention backend of its own")
        backend = selected_backend.get_class()
        if refusals := backend.validate_configuration(device_capability=None, **attn_selector_config._asdict()):
            raise ValueError(f"{selected_backend.name} is not valid for this configuration: {refusals}")
        return ".".join(backend.full_cls_name())

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config):
        """The same."""
        from vllm.config import get_current_vllm_config

        backend = get_current_vllm_config().attention_config.mla_prefill_backend.get_class()
        assert not backend.validate_configuration(None, mla_selector_config)
        return backend
