"""Query, key and value as another library lays them out: with the tokens before the heads, or stacked in one tensor.

Kernels still get their usual tensors. But where nothing watches, those are aliases, which take less host time than
views and leave autograd with one node.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from attnmux._private import alias, count_modes, is_jit_tracing, is_traced
from attnmux.backends._interface import Gradients
from attnmux.backends._layout import new_gradient
from attnmux.dispatch.inputs import context_parallel, fp8
from attnmux.dispatch.inputs.interception import PLAIN_OR_NONE, is_transformed
from attnmux.problem import Extras

Inputs = tuple[Any, Any, Any]  # query, key and value, with None for any that is stacked in an earlier one
Reading = tuple[Hashable, int, int, Tensor, Tensor, Tensor]


class Form:
    """A call has `count` tensors. If that is fewer than three, the last is a stack, on its third axis from the end.

    Dense ones, and their output, are (batch, tokens, heads, width). Packed ones have the route's own order.
    """

    def __init__(self, count: int, is_dense: bool) -> None:
        self.count, self.is_dense = count, is_dense

    def check(self, query: Any, key: Any, value: Any, /) -> None:
        """Raises for inputs that do not have this form."""
        raise NotImplementedError

    def read(self, query: Tensor, key: Any, value: Any, /) -> Reading:
        """As `dense_kind`, then aliases with the layout of `views`. No kind is that of tensors which fail `check`."""
        raise NotImplementedError

    def turn(self, tensor: Tensor) -> Tensor:
        """From the caller's order to the route's, or back."""
        return torch.transpose(tensor, 1, 2) if self.is_dense else tensor

    def output(self, out: Tensor) -> Tensor:
        """`turn`, for what a kernel has just made."""
        if not self.is_dense:
            return out
        batch, heads, tokens, width = out.shape
        by_batch, by_heads, by_tokens, by_width = out.stride()
        return alias(out, (batch, tokens, heads, width), (by_batch, by_tokens, by_heads, by_width))

    def _parts(self, stack: Tensor) -> tuple[Tensor, ...]:
        """One view before the cut spares one of each part after it."""
        return torch.unbind(torch.permute(stack, (2, 0, 3, 1, 4))) if self.is_dense else torch.unbind(stack, 1)

    def views(self, query: Tensor, key: Any, value: Any) -> tuple[Tensor, ...]:
        """Query, key and value, from checked inputs, by ops that anything can follow."""
        if self.count == 3:
            return self.turn(query), self.turn(key), self.turn(value)
        return self._parts(query) if self.count == 1 else (self.turn(query), *self._parts(key))

    def gather(self, grads: Gradients) -> Inputs:
        """From the gradients of `views` to those of the inputs."""
        query, key, value = self.turn(grads.query), self.turn(grads.key), self.turn(grads.value)
        if self.count == 3:
            return query, key, value
        if self.count == 2:
            return query, torch.stack((key, value), -3), None
        return torch.stack((query, key, value), -3), None, None

    def new_gradients(self, query: Tensor, stack: Tensor) -> tuple[Inputs, Gradients]:
        """Those of inputs with a stack, and views for kernels to fill, which spares the copy in `gather`."""
        whole = stack.new_empty(stack.shape)
        if self.count == 1:
            return (whole, None, None), Gradients(*self._parts(whole))
        of_query = new_gradient(query)
        return (self.turn(of_query), whole, None), Gradients(of_query, *self._parts(whole))


def keeps_form(inputs: Inputs, extras: Extras) -> bool:
    """Whether nothing, unless it is a mode, needs to see the views of a call's tensors."""
    query, tensors = inputs[0], (*inputs, *extras)
    if torch.compiler.is_dynamo_compiling() or not PLAIN_OR_NONE.issuperset(map(type, tensors)):
        return False
    if fp8.is_operand(query) or not (query.is_cuda or query.is_cpu):  # other devices may have no storage
        return False
    is_recorded = is_jit_tracing() or is_traced(if_unknown=count_modes() > 0)
    return not (is_recorded or is_transformed(*tensors) or context_parallel.is_active())
