"""Backends that compute on the CPU under a GPU backend's name, for tests of the choice among them."""

from collections import Counter

from attnmux.backends._math import Math


class StandIn(Math):
    """Right unless `spoil` changes a result: it is given each one's name and value."""

    def __init__(self, name, refuses=lambda problem: False, spoil=lambda name, result: None):
        self.name, self.refuses, self.spoil = name, refuses, spoil
        self.runs = Counter()

    def refusals(self, problem):
        return ["cannot"] if self.refuses(problem) else []

    def forward(self, *arguments):
        self.runs["forward"] += 1
        out, stats = super().forward(*arguments)
        self.spoil("out", out)
        if stats is not None:
            self.spoil("stats", stats)
        return out, stats

    def backward(self, *arguments):
        self.runs["backward"] += 1
        grads = super().backward(*arguments)
        for name in ("query", "key", "value"):
            self.spoil(name, getattr(grads, name))
        return grads
