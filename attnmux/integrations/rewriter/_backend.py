"""The `torch.compile` backend, and its report."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from attnmux._private import find_compiler, is_fake, require
from attnmux.integrations.rewriter._rewrite import Finding, rewrite, softmaxes


class Report(list[Finding]):
    """A finding for each softmax that was compiled. Prints as a table."""

    @property
    def fused(self) -> list[Finding]:
        return [finding for finding in self if finding.fused]

    @property
    def skipped(self) -> list[Finding]:
        return [finding for finding in self if not finding.fused]

    def __str__(self) -> str:
        lines = [f"attnmux fused {len(self.fused)} of {len(self)} softmax calls"]
        for finding in dict.fromkeys(self):
            verdict = "fused" if finding.fused else "left"
            lines.append(f"{self.count(finding):4} {verdict:5}  {finding.where}: {finding.detail}")
        return "\n".join(lines)


_reports: dict[int, Report] = {}


@contextlib.contextmanager
def report() -> Iterator[Report]:
    """Collects what the rewriter fuses during the block, and why not the rest. A model compiles at its first call."""
    findings = Report()
    _reports[id(findings)] = findings
    try:
        yield findings
    finally:
        del _reports[id(findings)]


class Backend:
    """A `torch.compile` backend that fuses attention and hands the graph to `compiler`: a name or a function."""

    def __init__(self, compiler: str | Callable[..., Any] = "inductor") -> None:
        require("FakeTensor", "FakeTensorMode", "no_fake_mode", "Operator", "OperatorPacket")
        self._compiler: Callable[..., Any] = find_compiler(compiler)
        self._is_inductor = compiler == "inductor"

    def __call__(self, module: GraphModule, inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
        return self._compile(module, inputs, settings, assume=True)

    def _compile(
        self, module: GraphModule, inputs: Sequence[Any], settings: dict[str, Any], assume: bool
    ) -> Callable[..., Any]:
        original = copy.deepcopy(module) if assume and softmaxes(module) else None
        hints = [each.node.hint if isinstance(each, torch.SymInt) else each for each in inputs]
        # DistributedDataParallel compiles its pieces, and first runs them, on fake tensors.
        is_real = not any(each is None or is_fake(each) for each in hints)
        findings, premises = rewrite(module, hints if assume and is_real else ())
        if self._is_inductor:
            from attnmux._private import inductor, inductor_options

            options = {**inductor_options(settings.get("mode") or "default"), **(settings.get("options") or {})}
            compiled = inductor(module, list(inputs), {name.replace("-", "_"): options[name] for name in options})
        else:
            compiled = self._compiler(module, inputs, **settings)
        for each in list(_reports.values()):
            each.extend(findings)
        if not premises:
            return compiled

        @functools.cache
        def without_premises() -> Any:
            assert original is not None
            backend = functools.partial(self._compile, settings=settings, assume=False)
            return torch.compile(original.forward, backend=backend)

        def run(*inputs: Any) -> Any:
            return (compiled if all(premise.holds(inputs) for premise in premises) else without_premises())(*inputs)

        return run


def inductor_backend(module: GraphModule, inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    return Backend()(module, inputs, **settings)
