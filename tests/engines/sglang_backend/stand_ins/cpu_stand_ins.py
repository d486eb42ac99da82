"""An SGLang plugin that runs its GPU graph runner on the CPU, and counts what attnmux serves."""

import contextlib
import json
import os
import types
from pathlib import Path

import torch
import triton_interpreter  # noqa: F401
from recorded_graph import RecordedGraph, capture
from sglang.srt.model_executor.runner_backend.base_graph_backend import BaseGraphBackend

import attnmux


class RecordedGraphs(BaseGraphBackend):
    supports_shared_read_events = False

    def __init__(self, runner):
        self._graphs = {}

    def capture_one(self, shape_key, forward_fn, capture_inputs=None, post_warmup_hook=None):
        self._graphs[shape_key] = capture(torch.device("cpu"), forward_fn)

    def can_run(self, forward_batch, shape_key):
        return shape_key in self._graphs

    def replay(self, shape_key, static_forward_batch, **keywords):
        graph, output = self._graphs[shape_key]
        graph.replay()
        return output

    def capture_session(self, stream=None):
        return contextlib.nullcontext()

    replay_session = cleanup = capture_session


def _verify_as_on_a_gpu():
    """The CPU's own ops for speculation are compiled. Intel's GPUs have Triton kernels for them, and full masks."""
    from sglang.kernels.ops.kvcache import cache_move
    from sglang.kernels.ops.speculative import cache_locs, eagle, reconstruct_tree, spec_tree
    from sglang.srt.mem_cache import allocation
    from sglang.srt.speculative import eagle_utils, ngram_worker

    for module in (cache_locs, cache_move, eagle, reconstruct_tree, spec_tree):
        module._is_cpu, module._is_xpu = False, True
    allocation._is_cpu = eagle_utils._is_cpu = ngram_worker._is_cpu = False


def install():
    from sglang.srt.distributed import bootstrap
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.model_executor.forward_mode import ForwardMode
    from sglang.srt.model_executor.model_runner_components import cuda_graph_setup
    from sglang.srt.model_executor.runner import decode_cuda_graph_runner as graphs

    recording = contextlib.ExitStack()
    calls = {}

    def capture_decode_graph(model_runner, **_):
        runner = None if model_runner.is_draft_worker else graphs.DecodeCudaGraphRunner(model_runner)
        calls["by backend"] = recording.enter_context(attnmux.record())
        return cuda_graph_setup.GraphCapture(runner=runner, memory_phase="decode", memory_usage_gb=0, capture_time=0)

    def run_batch(*arguments, run=Scheduler.run_batch, **keywords):
        result = run(*arguments, **keywords)
        served = {"calls": calls["by backend"], "replays": RecordedGraph.replays}
        Path(os.environ["ATTNMUX_TEST_SERVED"]).write_text(json.dumps(served))
        return result

    Scheduler.run_batch = run_batch
    _verify_as_on_a_gpu()
    bootstrap._init_cpu_threads_env = lambda **_: None
    cuda_graph_setup.capture_decode_graph = capture_decode_graph
    ForwardMode.is_cpu_graph = ForwardMode.is_cuda_graph
    graphs.resolve_decode_backend = RecordedGraphs
    graphs.get_or_create_global_graph_capture_stream = lambda: None
    graphs.graph_capture = lambda stream: contextlib.nullcontext(types.SimpleNamespace(stream=None))
