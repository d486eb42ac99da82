"""What a backend is given, and what it must provide."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnmux.backends._layout import by_head, real_dense_strides
from attnmux.problem import OPEN, Extras, Feature, Problem

_WIDEST_SIDE = 2**30  # beyond any length that a native kernel takes


@dataclass(slots=True)
class Call:
    """The numbers of a validated call. Shared between threads and between lengths: never changed, and holds none."""

    scale: float
    value_dim: int
    left: int = OPEN  # the inclusive band around the diagonal; a side that is known to exclude no key is OPEN
    right: int = OPEN
    bottom_right: bool = False
    dropout_p: float = 0.0
    softcap: float | None = None
    return_lse: bool = False  # the user will see the LSE, so it needs full fp32 precision
    deterministic: bool = False
    num_splits: int = 0
    k_factor: float = 1.0
    v_factor: float = 1.0
    finds_max_logit: bool = False  # see `Saved`
    by_distance: bool = False  # see `Options`
    out_like_query: bool = False  # the same shape and strides, which allows a cheaper allocation
    skips_outside: bool = False  # rows outside every packed sequence may be left unwritten
    band: int = field(default=0, init=False, compare=False, repr=False)  # for the native ops: see cuda/binding/window.h

    def __post_init__(self) -> None:
        if type(self.left) is not int or type(self.right) is not int:  # a traced call, which launches nothing
            return
        left, right = (0 if side == OPEN else min(side, _WIDEST_SIDE) + 1 for side in (self.left, self.right))
        self.band = left | right << 31 | self.bottom_right << 62

    def is_laid_out(self, out: Tensor, query: Tensor) -> bool:
        """Whether a result has the strides of `new_output`."""
        strides = query.stride()
        return out.stride() == (strides if self.out_like_query else real_dense_strides(out.shape, strides))

    def new_output(self, query: Tensor) -> Tensor:
        if self.out_like_query:
            return torch.empty_like(query)
        sizes, strides = query.shape, query.stride()
        if len(strides) == 3 and strides[0] >= strides[1]:  # an engine's slice of fused QKV: a cheaper allocation
            return query.new_empty(sizes[0], sizes[1], self.value_dim)
        *rows, _ = sizes
        shape = (*rows, self.value_dim)
        return query.new_empty_strided(shape, real_dense_strides(shape, strides))


def new_stats(query: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Uninitialised row statistics for a 4-D query, or for a packed one as it was given."""
    if query.dim() == 3:
        return query.new_empty(query.shape[1], query.shape[0], 2, dtype=dtype)
    batch, heads, queries, _ = query.shape
    return query.new_empty(batch, heads, queries, 2, dtype=dtype)  # torch parses a tuple of sizes more slowly


def new_paged_lse(query: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    *batch, tokens, heads, _ = query.shape
    return query.new_empty(*batch, heads, tokens, dtype=dtype)


class Saved(NamedTuple):
    """What forward leaves for backward: the same on every backend, so that they can be mixed.

    `stats[..., 0]` is an offset near the row's largest score, and `stats[..., 1]` is log(sum(exp(score - offset))).
    A row with no key holds (0, -inf). The two stay apart because their sum loses the second under a huge bias.
    With `Call.finds_max_logit`, the offset is exactly the largest score, or the sink if that is larger.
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


class Tangents(NamedTuple):
    """Each has the shape and dtype of its tensor. None stands for zeros."""

    query: Tensor | None
    key: Tensor | None
    value: Tensor | None


class Kernels:
    """A set of kernels that serves some problems, and says which. Results are laid out as `_layout` says.

    Dense tensors are (batch, heads, length, head dim), with any strides. The batch sizes are equal, and key and value
    have one head count, which divides query's. The mask is 4-D and the ALiBi slopes are 2-D; in those two any dimension
    may be 1.

    Packed sequences come as a batch of one, with two contiguous offset tensors of one dtype, and no mask. The band and
    ALiBi apply inside each sequence; the sequence's index stands for the batch in the slopes and in dropout, where
    positions count from its start. A bad offset is reported, and its rows are NaN. Rows outside every sequence give
    output 0, statistics (0, -inf) and gradient 0, and no value in them or in another sequence reaches a sequence's
    results.

    A paged call comes as `paged_attention` takes it. No kernel follows a bad index value: it gives that sequence NaN,
    and leaves the entry in the device's mailbox (see `_index_errors`).
    """

    supports: frozenset[Feature] = frozenset()
    is_specialised = False  # made for just the problems that it is offered for, so tried before general kernels
    splits_keys = False  # of a call with few queries, with no other `Kernels` for it
    # What they do, in words, if they have a self-test of their own, whose failure turns off only them. Their backend
    # must offer other kernels, or refuse, once `_selftest.is_withdrawn`.
    own_test: str | None = None

    def limits(self, problem: Problem) -> list[str]:
        """Every reason against `problem` that is not a missing feature, such as its dtype or size."""
        return []

    def variant(self, problem: Problem) -> Hashable:
        """Problems that differ in this each get a self-test of their own."""
        return None

    def lack(self, feature: Feature) -> str:
        return f"does not support {feature.words}"

    def why_not(self, problem: Problem) -> list[str]:
        missing = sorted(problem.features - self.supports, key=lambda feature: feature.rank)
        return self.limits(problem) + [self.lack(feature) for feature in missing]

    def forward(
        self, call: Call, query: Tensor, key: Tensor, value: Tensor, extras: Extras, out: Tensor | None, stats: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the output, which is `out` if that is given, and contiguous row statistics if `stats` is set.

        A paged call has no backward, so its statistics are just the LSE.
        """
        raise NotImplementedError

    def forward_packed(
        self, call: Call, query: Tensor, key: Tensor, value: Tensor, extras: Extras, out: Tensor | None, stats: bool
    ) -> tuple[Tensor, Tensor | None]:
        """`forward` on (tokens, heads, head dim). Kernels that read those directly can spare the host the views."""
        if out is None:
            out = call.new_output(query)
        _, row_stats = self.forward(call, by_head(query), by_head(key), by_head(value), extras, by_head(out), stats)
        return out, None if row_stats is None else row_stats[0]

    def backward(
        self, call: Call, saved: Saved, grad_out: Tensor, grad_lse: Tensor | None, mask_grad: bool, sinks_grad: bool
    ) -> Gradients:
        """Returns the gradients: the mask's and the sinks' only when asked for."""
        raise NotImplementedError

    def backward_into(
        self, into: Gradients, call: Call, saved: Saved, grad_out: Tensor, grad_lse: Tensor | None
    ) -> None:
        """Writes the gradients of query, key and value, with any strides. Our own kernels need no copy for it."""
        grads = self.backward(call, saved, grad_out, grad_lse, False, False)
        for target, grad in zip(into[:3], grads[:3], strict=True):
            target.copy_(grad)

    def jvp(
        self, call: Call, query: Tensor, key: Tensor, value: Tensor, tangents: Tangents
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For a plain dense call: the output and the statistics, then the tangents of the output and of the LSE.

        Each row's offset is exactly its largest score.
        """
        raise NotImplementedError


class Backend(Kernels):
    """A name that users choose by. It is its own general set of kernels, and may have others for some problems."""

    name: str
    compiles_each_shape = False  # which makes the first call of a shape slow
    eight_bit: Kernels | None = None  # which quantise 16-bit inputs themselves, where a call permits that

    def unavailable(self, device: torch.device) -> list[str]:
        """Every reason why no call on `device` can be served."""
        return []

    def kernels(self, problem: Problem) -> Kernels:
        """The set that would serve `problem`, or whose reasons say best why none does."""
        return self

    def refusals(self, problem: Problem) -> list[str]:
        """Every reason why `problem` cannot be served."""
        return list(dict.fromkeys(self.unavailable(problem.device) + self.kernels(problem).why_not(problem)))

    def why_not_8bit(self, problem: Problem) -> list[str]:
        """Why a problem that this backend serves keeps its own precision, although 8 bits are permitted."""
        if self.eight_bit is None:
            return [f"{self.name} has no 8-bit kernels"]
        return [f"{self.name} in 8 bits {reason}" for reason in self.eight_bit.why_not(problem)]


class WithOwnTest(Kernels):
    """A backend's general kernels, on calls that take them through code which needs a self-test of its own."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self.supports = backend, backend.supports

    def why_not(self, problem: Problem) -> list[str]:
        return self.backend.why_not(problem)

    def forward(self, *arguments: Any) -> tuple[Tensor, Tensor | None]:
        return self.backend.forward(*arguments)

    def backward(self, *arguments: Any) -> Gradients:
        return self.backend.backward(*arguments)
