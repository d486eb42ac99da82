"""Marks the rows of a borrowed kernel's result that have a huge score or are not finite, and copies others over them.

With our library, rows that are sound cost one read in all. In torch ops they cost four passes.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnmux._private import direct
from attnmux.backends._native.serving import serving_on
from attnmux.backends._torch import huge_scores


def mark(result: Tensor, stats: Tensor) -> tuple[Tensor, Tensor]:
    """1 for each unsound row, as int32 (B, H, S). A row that is not `is_whole` gets 0.

    Also (0, 1) if there is any, or else (0, 0): the offsets of a sequence of one token, or of none.
    """
    limit = huge_scores.LIMITS[result.dtype]
    if (library := serving_on(result.device)) is not None:
        marks, found = stats.new_empty(stats.shape[:3], dtype=torch.int32), stats.new_zeros(2, dtype=torch.int32)
        direct(library.ops.mark_unsound.default)(result, stats, limit, marks, found[1])
        return marks, found
    nan_unless_finite = result.sum(-1, keepdim=True, dtype=torch.float32).mul_(0)
    is_sound = nan_unless_finite.add_(stats[..., :1]).abs_() < limit
    marks = (~is_sound & huge_scores.is_whole(stats)).squeeze(-1).int().contiguous()
    return marks, pad(marks.max().view(1), (1, 0))


def copy_marked(target: Tensor, marks: Tensor, source: Tensor) -> None:
    """`marks` broadcasts to the rows."""
    if (library := serving_on(target.device)) is not None:
        direct(library.ops.copy_marked.default)(target, marks, source)
    else:
        torch.where(marks.unsqueeze(-1) != 0, source, target, out=target)
