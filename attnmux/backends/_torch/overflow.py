"""Keeps a finite V from overflowing in torch's kernels, which sum weighted values first and divide last.

Their rounded weights may also add up to a little over 1, which carries the largest finite value to infinity.
"""

from collections.abc import Callable

import torch
from torch import Tensor

Results = tuple[Tensor, Tensor | None]

_WEIGHT_BITS = 10  # a kernel that moves its running maximum lazily lets a weight grow to 2^8


def with_headroom(attend: Callable[[Tensor], Results], value: Tensor) -> Results:
    """`attend(value)`, with the huge columns of V scaled down on the way in. A power of two changes no other bits."""
    largest = torch.finfo(value.dtype).max
    peak = torch.linalg.vector_norm(value, torch.inf, 2, keepdim=True)
    # A column that holds an infinity has no limit.
    limit = torch.full_like(peak, torch.inf).masked_fill_(peak <= largest, largest)
    factor = None
    if value.dtype != torch.float16:  # whose sums fit in fp32
        shrink = 2.0 ** -(value.shape[2].bit_length() + _WEIGHT_BITS)
        factor = torch.full_like(peak, shrink).masked_fill_(peak < largest * shrink, 1.0)
        value, limit = value * factor, limit * factor
    out, stats = attend(value)
    by_group, limit = out.unflatten(1, (value.shape[1], -1)), limit.unsqueeze(2)
    by_group.clamp_(-limit, limit)
    if factor is not None:
        by_group.div_(factor.unsqueeze(2))
    return out, stats
