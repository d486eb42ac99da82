"""Tracing a `score_mod` or a `mask_mod` by calling it on symbols.

Every call is traced afresh, since a closure's numbers and tensors may have changed. So a step must cost
microseconds, which rules out `torch.fx`. Work on captured tensors alone is simply done, with autograd.
"""

# mypy: disable-error-code="override"
import functools
import inspect
import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from attnmux._private import count_modes, no_modes
from attnmux.problem import HALF_DTYPES

SCORE, BATCH, HEAD, QUERY, KEY = "score", "batch", "head", "query", "key"
AXES = BATCH, HEAD, QUERY, KEY

_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"
_OTHER_OPERATORS = "lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "invert", "getitem"
_SYNONYMS = {
    "div": "truediv", "divide": "truediv", "true_divide": "truediv", "multiply": "mul", "subtract": "sub",
    "negative": "neg", "absolute": "abs", "logical_and": "and", "bitwise_and": "and",
}  # fmt: skip
_CONSTANTS = frozenset({bool, int, float, str, torch.dtype, torch.device, type(None), type(...)})
_BLANK = torch.empty((), device="meta")
_IN_PLACE = frozenset({"__setitem__", *(f"__i{name}__" for name in _ARITHMETIC)})


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is slice:
        return slice(*_map(function, (value.start, value.stop, value.step)))
    return type(value)(_map(function, each) for each in value) if type(value) in (tuple, list) else function(value)


def leaves(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """A step's operands, with those inside tuples, lists and slices."""
    found: list[Any] = []
    _map(found.append, (args, [*kwargs.values()]))
    return found


class Tape:
    """The steps of one trace. It holds no symbol, so that no cycle keeps a captured tensor alive."""

    def __init__(self, device: torch.device, score_dtype: torch.dtype, has_gradients: bool = False) -> None:
        self.device, self.score_dtype, self.has_gradients = device, score_dtype, has_gradients
        self.steps: list[Hashable] = []  # equal for two traces that compute the same, if they read no tensor
        self.reads_tensors = False
        self.overwritten: set[int] = set()  # places left of a `+=`, which changes a tensor under its other names too

    def describe(self, value: Any, inputs: set[str]) -> Hashable:
        """An operand as `steps` has it. What it depends on is added to `inputs`."""
        kind: Any = type(value)
        if kind is Symbol:
            if value.node.place in self.overwritten:
                raise TypeError("a value is changed in place, and then read by another name")
            inputs.update(value.node.inputs)
            return value.node.place
        if kind in _CONSTANTS:
            return kind, value
        if kind in (tuple, list, slice):
            parts = (value.start, value.stop, value.step) if kind is slice else value
            return kind, *[self.describe(each, inputs) for each in parts]
        if isinstance(value, Tensor) and value.is_meta:
            raise TypeError("a step on an index or a score went unseen")
        self.reads_tensors = True  # or some other object that may change
        return None


class Node(NamedTuple):
    tape: Tape
    place: int
    name: str  # of the input, or of the operation, whether it was spelt as an operator, a method or a function
    function: Callable[..., Any] | None  # None for an input
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: frozenset[str]  # that it depends on


class Symbol(Tensor):
    """Stands for one element, and notes what is done with it. As a tensor, it hears of `autograd.Function` too."""

    def __new__(cls, *arguments: Any) -> "Symbol":
        if count_modes() and no_modes is not None:  # a compiler's modes refuse a real tensor
            with no_modes():
                return _BLANK.as_subclass(cls)
        return _BLANK.as_subclass(cls)

    def __init__(
        self, tape: Tape, name: str, function: Any = None, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> None:
        kwargs, inputs = kwargs or {}, {name} if function is None else set()
        is_told_to_write = kwargs.get("inplace") or kwargs.get("out") is not None
        if is_told_to_write or name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")):
            raise TypeError(f"{name} writes in place")
        if tape.has_gradients and not torch.is_grad_enabled():
            raise TypeError(f"{name} is under no_grad or in an autograd.Function")
        keywords = tape.describe([*kwargs.items()], inputs) if kwargs else None
        tape.steps.append((name, function, tape.describe(args, inputs), keywords))
        name = name.strip("_")
        self.node = Node(tape, len(tape.steps), _SYNONYMS.get(name, name), function, args, kwargs, frozenset(inputs))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> "Symbol":
        if function.__name__ == "__get__":
            raise AttributeError(f"a traced index or score has no {function.__self__.__name__}")
        tape = next(each for each in leaves(args, kwargs or {}) if isinstance(each, Symbol)).node.tape
        return Symbol(tape, function.__name__, function, args, kwargs)

    @property
    def device(self) -> torch.device:
        return self.node.tape.device

    @property
    def dtype(self) -> torch.dtype:
        if SCORE in self.node.inputs:
            return self.node.tape.score_dtype
        if self.node.function is not None:
            raise TypeError("the dtype of a value that is computed from indices is not known")
        return torch.int64

    def new_ones(self, size: Any, *, dtype: torch.dtype | None = None, device: Any = None) -> "Symbol":
        """How `and_masks` starts. The result does not depend on this symbol."""
        return self._constant(torch.ones, size, dtype)

    def new_zeros(self, size: Any, *, dtype: torch.dtype | None = None, device: Any = None) -> "Symbol":
        return self._constant(torch.zeros, size, dtype)

    def _constant(self, make: Any, size: Any, dtype: torch.dtype | None) -> "Symbol":
        keywords = {"dtype": dtype or self.dtype, "device": self.device}
        return Symbol(self.node.tape, make.__name__, make, (size,), keywords)

    def _refuse(self) -> NoReturn:
        raise TypeError("Python cannot branch or loop on an index or a score")

    __bool__ = __iter__ = item = tolist = _refuse


def _operator(name: str, is_reflected: bool) -> Callable[..., Symbol]:
    function = getattr(operator, f"__{name}__")
    return lambda *args: Symbol(args[0].node.tape, name, function, args[::-1] if is_reflected else args)


def _augmented(name: str) -> Callable[[Symbol, Any], Symbol]:
    plain = _operator(name, False)

    def assign(symbol: Symbol, other: Any) -> Symbol:
        result = plain(symbol, other)
        symbol.node.tape.overwritten.add(symbol.node.place)
        return result

    return assign


for _name in (*_ARITHMETIC, *_OTHER_OPERATORS):
    setattr(Symbol, f"__{_name}__", _operator(_name, False))
for _name in _ARITHMETIC:
    setattr(Symbol, f"__r{_name}__", _operator(_name, True))
    setattr(Symbol, f"__i{_name}__", _augmented(_name))


def trace(mod: Callable[..., Any], inputs: tuple[str, ...], tape: Tape) -> Symbol | str:
    """What `mod` returns, or why it cannot be traced."""
    try:
        result = mod(*[Symbol(tape, name) for name in inputs])
        if isinstance(result, Symbol):
            tape.describe(result, set())  # which refuses an overwritten one
        tape.overwritten.clear()  # steps that we add mean the value from before
    except Exception as error:  # if the fault is the mod's own, it raises again when it is run on tensors
        return f"{type(error).__name__}: {error}"
    return result if isinstance(result, Symbol) else "its result depends on none of its arguments"


def check_arity(name: str, mod: Callable[..., Any], inputs: tuple[str, ...]) -> None:
    """For a mod that could not be traced. The two kinds are easily swapped."""
    try:
        inspect.signature(mod).bind(*inputs)
    except TypeError as error:
        raise TypeError(f"{name} must be a function of ({', '.join(inputs)}): {error}") from None
    except ValueError:  # a builtin has no signature
        pass


def operands(value: Any, *names: str) -> tuple[Any, ...]:
    """Those of a symbol that one of these operations made, with no keyword. Otherwise none."""
    return value.node.args if isinstance(value, Symbol) and value.node.name in names and not value.node.kwargs else ()


def input_name(value: Any) -> str | None:
    return value.node.name if isinstance(value, Symbol) and value.node.function is None else None


def inputs_of(value: Any) -> frozenset[str]:
    return value.node.inputs if isinstance(value, Symbol) else frozenset()


def _evaluate(known: dict[int | str, Any], value: Any) -> Any:
    if not isinstance(value, Symbol):
        return value
    _, place, name, function, args, kwargs, _ = value.node
    if function is None:
        return known[name]
    if place not in known:
        args, keywords = _map(functools.partial(_evaluate, known), (args, [*kwargs.items()]))
        if name == "getitem" and torch.is_grad_enabled() and args[0].dtype in HALF_DTYPES:
            # An entry's gradient is a sum over many scores, which would stall in 16 bits.
            known[place] = function(args[0].float(), args[1]).to(args[0].dtype)
        else:
            known[place] = function(*args, **dict(keywords))
    return known[place]


def as_mod(symbol: Symbol) -> Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]:
    """The function of the four indices that a symbol stands for. It must not depend on the score."""
    return lambda batch, head, query, key: _evaluate({BATCH: batch, HEAD: head, QUERY: query, KEY: key}, symbol)


def sizes_read(inputs: frozenset[str], sizes: tuple[int, ...]) -> tuple[int, ...]:
    """The call's (B, H, Sq, Sk), with 1 for each axis that is not among `inputs`."""
    return tuple(size if axis in inputs else 1 for axis, size in zip(AXES, sizes, strict=True))
