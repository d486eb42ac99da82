"""Why torch's GPU kernels get the gradients of huge scores wrong, and a way round it that needs no other kernels.

Their backward rebuilds a weight as exp(score - LSE). Both terms are rounded to fp32, and not as forward rounded them,
so a weight is off by a few units in the last place of the score: by a thousandth at 10^4, and to infinity at 10^10.

In 16 bits both passes do get the same raw product of a query and a key. Extra columns therefore take the row's largest
product off inside that sum, before anything else is rounded, and the kernels see small scores.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnmux.backends._interface import Saved
from attnmux.backends._torch.operands import round_up

# Below these, the errors come to a quarter of the accuracy floor or less.
LIMITS = {torch.float16: 2.0**10, torch.bfloat16: 2.0**13, torch.float32: 2.0**4}

_STEP = 16  # the columns that a tensor core takes at once; a step of its own keeps the subtraction exact
_COPIES = _STEP - 2  # of the centre's leading part, since no one product of fp16 numbers reaches a sum of many
_KEY_ENTRY = {torch.float16: 2.0**15, torch.bfloat16: 1.0}


def is_whole(stats: Tensor) -> Tensor:
    """The rows whose statistics can be computed again. A tiny log-sum marks an LSE that counts other keys too."""
    return stats[..., 1:] != torch.finfo(stats.dtype).tiny


def centred_width(head_dim: int) -> int:
    return round_up(head_dim, _STEP) + _STEP


def widened(tensor: Tensor, width: int) -> Tensor:
    return tensor if tensor.shape[3] == width else pad(tensor, (0, width - tensor.shape[3]))


def _columns(centre: Tensor, dtype: torch.dtype) -> Tensor:
    """A query's extra columns, whose products with a key's add up to exactly minus `centre`."""
    rest, largest = centre / -_KEY_ENTRY[dtype], torch.finfo(dtype).max
    parts = []
    for copies in (_COPIES, 1, 1):
        part = (rest / copies).clamp_(-largest, largest).to(dtype)
        rest = rest - part.float() * copies
        parts.append(part.expand(-1, -1, -1, copies))
    return torch.cat(parts, -1)


def centred(
    attend: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor | None]],
    saved: Saved,
    scale: float,
    shift: Tensor | None,
    value_width: int,
) -> Saved:
    """A wider call with the same softmax and no huge score. Ordinary rows keep their scores, output and statistics.

    `shift` is the part of each row's offset that its bias explains.
    """

    def offset(stats: Tensor) -> Tensor:
        return stats[..., :1] if shift is None else stats[..., :1] - shift

    query, key, value, out, stats, extras = saved
    is_huge, width = (offset(stats).abs() >= LIMITS[query.dtype]) & is_whole(stats), centred_width(query.shape[3])
    query, key, value = widened(query, width), widened(key, width), widened(value, value_width)
    key[..., -_STEP:].fill_(_KEY_ENTRY[key.dtype])
    centre, fresh_stats = torch.zeros_like(stats[..., :1]), stats
    # The saved offset is a few units off in its last place, which may still be huge. The next one is exact.
    for _ in range(2):
        centre += (offset(fresh_stats) / (scale or 1.0)).where(is_huge, 0.0)
        query[..., -_STEP:] = _columns(centre, query.dtype)
        fresh_out, row_stats = attend(query, key, value)
        assert row_stats is not None
        fresh_stats = row_stats
    out = torch.where(is_huge, fresh_out, widened(out, value_width))
    return Saved(query, key, value, out, torch.where(is_huge, fresh_stats, stats), extras)
