"""What a backend is given, and what it must provide."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from attnmux.backends._layout import real_dense_strides
from attnmux.problem import Extras, Problem


@dataclass(slots=True)
class Call:
    """The numbers of a validated call. Shared between threads and between lengths: never changed, and holds none."""

    scale: float
    left: int  # the inclusive band around the diagonal; a side that excludes no key is OPEN
    right: int
    bottom_right: bool
    dropout_p: float
    softcap: float | None
    return_lse: bool  # the user will see the LSE, so it needs full fp32 precision
    deterministic: bool
    value_dim: int
    out_like_query: bool = False  # the same shape and strides, which allows a cheaper allocation
    skips_outside: bool = False  # rows outside every packed sequence may be left unwritten

    def is_laid_out(self, out: Tensor, query: Tensor) -> bool:
        """Whether a result has the strides of `new_output`."""
        strides = query.stride()
        return out.stride() == (strides if self.out_like_query else real_dense_strides(out.shape, strides))

    def new_output(self, query: Tensor) -> Tensor:
        """For a 4-D query."""
        if self.out_like_query:
            return torch.empty_like(query)
        batch, heads, queries, _ = query.shape
        shape = batch, heads, queries, self.value_dim
        return query.new_empty_strided(shape, real_dense_strides(shape, query.stride()))


def new_stats(query: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Uninitialised row statistics for a 4-D query."""
    batch, heads, queries, _ = query.shape
    return query.new_empty(batch, heads, queries, 2, dtype=dtype)  # torch parses a tuple of sizes more slowly


class Saved(NamedTuple):
    """What forward leaves for backward: the same on every backend, so that they can be mixed.

    `stats[..., 0]` is an offset near the row's largest score, and `stats[..., 1]` is log(sum(exp(score - offset))).
    A row with no key holds (0, -inf). The two stay apart because their sum loses the second under a huge bias.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    out: Tensor
    stats: Tensor
    extras: Extras


class Gradients(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    sinks: Tensor | None = None


class Kernels(Protocol):
    """A forward and a backward. Results are laid out as `_layout` says."""

    def forward(
        self, call: Call, query: Tensor, key: Tensor, value: Tensor, extras: Extras, out: Tensor | None, stats: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the output, which is `out` if that is given, and contiguous row statistics if `stats` is set."""

    def backward(
        self, call: Call, saved: Saved, grad_out: Tensor, grad_lse: Tensor | None, mask_grad: bool, sinks_grad: bool
    ) -> Gradients:
        """Returns the gradients: the mask's and the sinks' only when asked for."""


class Backend(Kernels, Protocol):
    """Kernels for tensors of shape (batch, heads, length, head dim), with any strides.

    The batch sizes are equal, and key and value have one head count, which divides query's. The mask is 4-D and the
    ALiBi slopes are 2-D; in those two any dimension may be 1.

    Packed sequences come as a batch of one, with two contiguous offset tensors of one dtype, and no mask. The band and
    ALiBi apply inside each sequence; the sequence's index stands for the batch in the slopes and in dropout, where
    positions count from its start. A bad offset is reported, and its rows are NaN. Rows outside every sequence give
    output 0, statistics (0, -inf) and gradient 0, and no value in them or in another sequence reaches a sequence's
    results.
    """

    name: str

    def unavailable(self, device: torch.device) -> list[str]:
        """Every reason why no call on `device` can be served."""

    def refusals(self, problem: Problem) -> list[str]:
        """Every reason why `problem` cannot be served, those of `unavailable` included."""


def refuse_extras(problem: Problem) -> list[str]:
    """The refusals of kernels that compute plain attention only."""
    features = {
        "attn_mask": problem.mask_dtype is not None,
        "dropout": problem.dropout,
        "softcap": problem.softcap,
        "alibi_slopes": problem.alibi,
        "sinks": problem.sinks,
        "packed sequences": problem.varlen,
        "torch.func transforms, forward-mode AD or double backward": problem.transformed,
    }
    return [f"does not support {feature}" for feature, used in features.items() if used]
