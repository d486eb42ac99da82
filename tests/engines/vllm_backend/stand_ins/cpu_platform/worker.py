"""The platform's worker. It captures graphs as a GPU's does, and counts what attnmux serves."""

import contextlib
import types

import torch
import triton_interpreter  # noqa: F401
from recorded_graph import RecordedGraph, as_one_op
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu import cudagraph_utils
from vllm.v1.worker.workspace import init_workspace_manager

import attnmux

torch.cuda.CUDAGraph, torch.cuda.graph = RecordedGraph, RecordedGraph.capture
cudagraph_utils.graph_capture = lambda *_: contextlib.nullcontext(types.SimpleNamespace(stream=None))
cudagraph_utils.capture_pool = lambda *_: contextlib.nullcontext()


class Communicator(DeviceCommunicatorBase):
    """Plain torch.distributed. Gloo finishes a reduce-scatter in ops of its own, which a graph must not keep."""

    reduce_scatter = as_one_op(DeviceCommunicatorBase.reduce_scatter)


class Worker(CPUWorker):
    def init_device(self):
        super().init_device()
        init_workspace_manager(self.device)

    def compile_or_warm_up_model(self):
        times = super().compile_or_warm_up_model()
        self.model_runner.capture_model()
        RecordedGraph.replays = 0
        self._recording = contextlib.ExitStack()
        self._calls = self._recording.enter_context(attnmux.record())
        return times

    def served(self):
        """Ends the count: attnmux's calls by backend, and the graphs that were replayed."""
        self._recording.close()
        return {"calls": dict(self._calls), "replays": RecordedGraph.replays}
