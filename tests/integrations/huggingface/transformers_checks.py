"""What the tests of `attn_implementation="attnmux"` share."""

import inspect

import torch
from model_checks import check_model, served
from tiny_models import LAYERS, use
from torch.utils._python_dispatch import TorchDispatchMode

import attnmux


def watch_calls(monkeypatch):
    """The arguments of each call that reaches attnmux, by name."""
    seen = []

    def watch(name):
        function = getattr(attnmux, name)

        def watched(*args, **kwargs):
            seen.append({"function": name, **inspect.signature(function).bind(*args, **kwargs).arguments})
            return function(*args, **kwargs)

        monkeypatch.setattr(attnmux, name, watched)

    watch("scaled_dot_product_attention")
    watch("varlen_attention")
    watch("paged_attention")
    return seen


def check(model, run, device, count=LAYERS, ours=None):
    def under_attnmux(model):
        with served(count, device):
            return (ours or run)(use(model, "attnmux"))

    check_model(model, lambda model: run(use(model, "eager")), under_attnmux, device)


class Squares(TorchDispatchMode):
    """Lists the ops outside attnmux's own that make a tensor with two dimensions of `length`."""

    def __init__(self, length):
        super().__init__()
        self.length, self.ops = length, []

    def note(self, op, result):
        if isinstance(result, torch.Tensor):
            sizes = zip(result.shape, result.stride(), strict=True)
            if sum(size == self.length and stride != 0 for size, stride in sizes) > 1:
                self.ops.append(op)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.note(op, result)
        return result
