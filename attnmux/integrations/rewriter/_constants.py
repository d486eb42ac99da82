"""Masks that depend only on sizes and buffers, whose values can therefore be found before the graph runs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from attnmux._private import is_static_input, no_autocast, no_fake_mode
from attnmux.integrations.rewriter._nodes import CASTS, COPIES, example, op_name, takes_only_shape, writers

# Ops whose results depend on their arguments alone.
_PURE = (
    CASTS
    | COPIES
    | {"tensor", "scalar_tensor", "arange", "ones", "zeros", "full", "tril", "triu", "fill", "masked_fill", "where"}
    | {"ones_like", "zeros_like", "full_like", "new_ones", "new_zeros", "new_full", "bool", "int", "long", "byte"}
    | {"eq", "ne", "lt", "le", "gt", "ge", "invert", "and", "or", "logical_not", "logical_and", "logical_or"}
    | {"add", "sub", "mul", "neg", "log", "getitem", "view", "reshape", "expand", "expand_as", "repeat", "unsqueeze"}
    | {"squeeze", "transpose", "t", "T", "mT", "detach"}
)
_MOST_VERDICTS = 1024

_Reader = Callable[[Sequence[Any]], Any]  # from the graph's inputs to a value


class _Varies(Exception):
    pass


def _is_buffer(value: Any) -> bool:
    """Whether torch takes this input for part of a module, and the host can read it at every call without a wait."""
    is_static = type(value) is Tensor and is_static_input(value)
    return is_static and value.is_cpu and not value.requires_grad


class Constant:
    """The part of a graph that computes `node`, cut out so that it can run alone. Make one with `find`."""

    def __init__(self, node: Node, inputs: Sequence[Any], extra_sizes: Sequence[Any]) -> None:
        self._placeholders = list(node.graph.find_nodes(op="placeholder"))[: len(inputs)]
        self._inputs = inputs
        self._readers: list[_Reader] = []
        self.uses: set[int] = set()  # the positions of the inputs that it depends on
        self._sizes = [self._size_reader(size) for size in extra_sizes]

        members: set[Node] = set()
        self._collect(node, members)
        changes = writers(node.graph.nodes, members)
        buffers = [member for member in members if member.op == "placeholder"]
        if not members.issuperset(changes) or writers(changes, buffers):
            raise _Varies
        graph, copies = Graph(), dict[Node, Node]()
        for member in sorted(members):
            for source in [member] if member.op == "placeholder" else member.all_input_nodes:
                if source not in copies:
                    self._readers.append(self._leaf_reader(source, source in members))
                    leaves = graph.find_nodes(op="placeholder")
                    with graph.inserting_after(leaves[-1]) if leaves else graph.inserting_before():
                        copies[source] = graph.placeholder(f"leaf_{len(self._readers)}")
            if member not in copies:
                copies[member] = graph.node_copy(member, copies.__getitem__)
        graph.output(copies[node])
        self._module = GraphModule(torch.nn.Module(), graph)
        del self._placeholders, self._inputs

    def _collect(self, node: Node, members: set[Node]) -> None:
        if node in members or isinstance(example(node), (int, torch.SymInt)):
            return
        if node.op != "placeholder" and op_name(node) not in _PURE:
            raise _Varies
        members.add(node)
        for source in node.all_input_nodes:
            if not takes_only_shape(node, source):
                self._collect(source, members)

    def _size_reader(self, size: Any) -> _Reader:
        if isinstance(size, int):
            return lambda inputs: size
        expression = size.node.expr
        positions = {
            value.node.expr: position
            for position, value in enumerate(map(example, self._placeholders))
            if isinstance(value, torch.SymInt) and value.node.expr in expression.free_symbols
        }
        if len(positions) != len(expression.free_symbols):
            raise _Varies
        self.uses.update(positions.values())
        return lambda inputs: int(expression.subs({symbol: inputs[at] for symbol, at in positions.items()}))

    def _leaf_reader(self, node: Node, needs_values: bool) -> _Reader:
        value = example(node)
        if not isinstance(value, (Tensor, int, torch.SymInt)):
            raise _Varies
        if not isinstance(value, Tensor):
            return self._size_reader(value)
        if not needs_values:
            sizes, dtype, device = [*map(self._size_reader, value.shape)], value.dtype, value.device
            return lambda inputs: torch.zeros((), dtype=dtype, device=device).expand([size(inputs) for size in sizes])
        if node not in self._placeholders or not _is_buffer(self._inputs[self._placeholders.index(node)]):
            raise _Varies
        position = self._placeholders.index(node)
        self.uses.add(position)
        return lambda inputs: inputs[position]

    def test(self, inputs: Sequence[Any], function: Callable[..., Any]) -> Any:
        """What `function` says of the value and the extra sizes, for these inputs of the graph."""
        with no_fake_mode(), torch.no_grad(), no_autocast():
            value = self._module(*[reader(inputs) for reader in self._readers])
            return function(value, *[size(inputs) for size in self._sizes])


def find(node: Node, inputs: Sequence[Any] = (), extra_sizes: Sequence[Any] = ()) -> Constant | None:
    """None if `node` depends on anything but the sizes and buffers among `inputs`, the graph's own."""
    try:
        return Constant(node, inputs, extra_sizes)
    except _Varies:
        return None


class Premise:
    """A fact about a constant that compiled code relies on. It is tested again for each new size.

    With a buffer it is tested at every call, since nothing counts the writes through `.data` or NumPy.
    """

    def __init__(self, constant: Constant, is_true: Callable[..., bool]) -> None:
        self._constant, self._is_true = constant, is_true
        self._verdicts: dict[tuple[int, ...], bool] = {}

    def holds(self, inputs: Sequence[Any]) -> bool:
        used = tuple([inputs[position] for position in self._constant.uses])
        if any(isinstance(each, Tensor) for each in used):
            return bool(self._constant.test(inputs, self._is_true))
        verdict = self._verdicts.get(used)
        if verdict is None:
            if len(self._verdicts) >= _MOST_VERDICTS:
                self._verdicts.clear()
            verdict = self._verdicts[used] = self._constant.test(inputs, self._is_true)
        return verdict
