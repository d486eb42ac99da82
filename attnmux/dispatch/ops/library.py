"""The `attnmux` namespace of ops. Exported programs name them, so a schema may grow only by trailing defaults."""

import ast
import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from attnmux._private import without_keys
from attnmux.dispatch.ops import flops
from attnmux.problem import Extras, Options

# Results follow the inputs' memory order, so a compiler must not change it.
TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
_FIELD_DEFAULTS = Extras._field_defaults | Options._field_defaults

library = torch.library.Library("attnmux", "DEF")


class AttentionOp:
    """An op that is called and implemented as `f(extras, options, **others)`, whatever the order of its schema.

    An argument that is named like a field of `Extras` or `Options` travels in that field.
    """

    def __init__(self, name: str, arguments: str, results: str) -> None:
        library.define(f"{name}({arguments}) -> ({results})", tags=TAGS)
        self.name, self.overload = name, getattr(torch.ops.attnmux, name).default
        schema = [argument.split()[-1].partition("=") for argument in arguments.split(",")]
        names = flops.argument_names[self.overload] = [name for name, _, _ in schema]
        self._others = tuple(name for name in names if name not in _FIELD_DEFAULTS)
        self._sources = tuple(map([*_FIELD_DEFAULTS, *self._others].index, names))

        # A kernel is not given trailing arguments that have their defaults, nor the fields that the schema lacks.
        absent = {name: default for name, default in _FIELD_DEFAULTS.items() if name not in names}
        self._padding = (*[ast.literal_eval(default or "None") for _, _, default in schema], *absent.values())
        self._padded_names = [*names, *absent]

    def __call__(self, extras: Extras, options: Options, **others: Any) -> Any:
        values = (*extras, *options, *[others[name] for name in self._others])
        return self.call_packed([values[source] for source in self._sources])

    def call_packed(self, args: Sequence[Any]) -> Any:
        flops.add_formulas()
        return self.overload(*args)

    def by_name(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function` as a kernel. After `extras` and `options`, it is given the two or more arguments that it names."""
        _, _, *named = inspect.signature(function).parameters
        get_extras, get_options, get_named = (
            operator.itemgetter(*map(self._padded_names.index, names))
            for names in (Extras._fields, Options._fields, named)
        )

        def kernel(*args: Any) -> Any:
            args += self._padding[len(args) :]
            return function(Extras._make(get_extras(args)), Options._make(get_options(args)), *get_named(args))

        return kernel

    def implement(self, key: str, function: Callable[..., Any]) -> None:
        library.impl(self.name, self.by_name(function), key)

    def implement_fake(self, function: Callable[..., Any]) -> None:
        torch.library.register_fake(self.overload, self.by_name(function), lib=library)


def register_autocast(name: str, call_cast: Callable[..., Any]) -> None:
    """For exported programs under autocast. `call_cast(op, *args)` calls the op with the arguments cast."""
    op = getattr(torch.ops.attnmux, name).default

    def below(key: torch.DispatchKey, *args: Any) -> Any:
        with without_keys(torch.DispatchKeySet(key)):
            return op(*args)

    for key in (torch.DispatchKey.AutocastCPU, torch.DispatchKey.AutocastCUDA):
        library.impl(name, functools.partial(call_cast, functools.partial(below, key)), key.name)


def refuse_backward(name: str, message: str) -> None:
    def backward(ctx: Any, *grads: Any) -> None:
        raise NotImplementedError(message)

    torch.library.register_autograd(f"attnmux::{name}", backward, lib=library)
