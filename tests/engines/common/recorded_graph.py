"""A stand-in for a CUDA graph on the CPU. A replay runs the captured ops on the captured memory, and no Python between.

So whatever a backend decides on the host, or puts in a new tensor outside the graph, is frozen as it is on a GPU. And
since attnmux checks every index on the CPU, a padding row that a GPU would report as bad raises at once.
"""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves


class RecordedGraph(TorchDispatchMode):
    _capturing = None
    replays = 0

    def __init__(self):
        super().__init__()
        self._calls = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        return self.add(function, arguments, keywords or {})

    def add(self, function, arguments, keywords):
        with _disable_current_modes():
            result = function(*arguments, **keywords)
        self._calls.append((function, arguments, keywords, result))
        return result

    @contextlib.contextmanager
    def capture(self, *pool, **stream):
        RecordedGraph._capturing = self
        try:
            with self:
                yield
        finally:
            RecordedGraph._capturing = None

    @torch.inference_mode()
    def replay(self):
        RecordedGraph.replays += 1
        for function, arguments, keywords, captured in self._calls:
            for old, new in zip(tree_leaves(captured), tree_leaves(function(*arguments, **keywords)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
                elif isinstance(new, torch.ScriptObject):  # a collective
                    new.wait()


def as_one_op(function):
    """Has a graph record the function whole, as it would a kernel."""

    def call(*arguments, **keywords):
        graph = RecordedGraph._capturing
        return function(*arguments, **keywords) if graph is None else graph.add(function, arguments, keywords)

    return call


def capture(device, function):
    """The graph of `function` on either device, and the result that its replays fill."""
    function()  # engines warm up too
    graph = torch.cuda.CUDAGraph() if device.type == "cuda" else RecordedGraph()
    with torch.cuda.graph(graph) if device.type == "cuda" else graph.capture():
        return graph, function()
