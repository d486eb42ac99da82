"""How much may be built for a call. Compiled, torch's Flex builds nothing, so past a limit it is the better choice."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_LEAST = 2**20  # elements that are always worth building
_BITS_PER_FLOAT = 4  # an estimate: mask_mod then costs about a third of attending to 1024 keys


class Unserved(Exception):
    """Says why a call goes to torch's Flex."""


class Room:
    """A compiled call may build as many floats as its query has, and so stays linear in length."""

    def __init__(self, query: Tensor, is_compiled: bool) -> None:
        self.is_compiled = is_compiled
        self._floats = torch.sym_max(query.numel(), _LEAST)

    def holds_floats(self, shape: Sequence[int]) -> bool:
        return bool(math.prod(shape) <= self._floats)

    def check_floats(self, *shapes: Sequence[int]) -> None:
        """For a tensor to which these shapes broadcast."""
        if self.is_compiled and not self.holds_floats(torch.broadcast_shapes(*shapes)):
            raise Unserved("compiled, score_mod would need a float mask that is larger than the query")

    def check_bits(self, shape: Sequence[int]) -> None:
        if self.is_compiled and math.prod(shape) > _BITS_PER_FLOAT * self._floats:
            raise Unserved("compiled, mask_mod would be evaluated for too many scores")
