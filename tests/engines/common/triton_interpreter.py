"""Importing this brings Triton's interpreter close enough to its compiler for the engines' own kernels."""

import inspect

from recorded_graph import as_one_op
from triton.runtime.interpreter import GridExecutor, InterpretedFunction, _interpreter

_load, _store = _interpreter.load, _interpreter.store


def _constexprs(kernel):
    parameters = inspect.signature(kernel.fn).parameters
    return [name for name, each in parameters.items() if "constexpr" in str(each.annotation)]


GridExecutor.__call__ = as_one_op(GridExecutor.__call__)
InterpretedFunction.constexprs = property(_constexprs)
# The interpreter keeps some masks as integers, and then rejects them.
_interpreter.load = lambda pointers, mask, *rest: _load(pointers, mask.astype(bool), *rest)
_interpreter.store = lambda pointers, values, mask: _store(pointers, values, mask.astype(bool))
