"""Bad index values to plant, and their outcome: NaN where one was needed, right results elsewhere, one error."""

import functools
from typing import NamedTuple

import pytest
import torch
from caches import normal

from attnmux.compat import vllm

INT32, INT64, HUGE = torch.int32, torch.int64, 2**40


def half(where, *shape, seed=0):
    return normal(*shape, dtype=torch.bfloat16, device=where.device, seed=seed)


def indices(where, values, dtype=INT32):
    return torch.tensor(values, dtype=dtype).to(where.device)


def finish(where):
    if where.device == "cuda":
        torch.cuda.synchronize()


def idle_call(where):
    """A public call that launches nothing."""
    new = functools.partial(torch.empty, device=where.device)
    vllm.rotary_embedding(new(0, dtype=INT64), new(0, 2), None, 2, new(1, 2), True)


def assert_no_error(where):
    finish(where)
    idle_call(where)


def assert_raised_once(where, message):
    finish(where)
    with pytest.raises(ValueError, match=f"in an earlier call on {where.device}.*, {message}"):
        idle_call(where)
    assert_no_error(where)


def assert_lost(actual, expected, rows, exact=True):
    """NaN throughout these rows of the first dimension, and `expected` in the others."""
    is_lost = torch.zeros(len(actual), dtype=torch.bool)
    is_lost[list(rows)] = True
    actual, expected = actual.detach().cpu(), expected.detach().cpu()
    assert actual[is_lost].isnan().all() and not expected.isnan().any()
    tolerance = 0 if exact else 2**-7
    torch.testing.assert_close(actual[~is_lost], expected[~is_lost], rtol=tolerance, atol=tolerance)


def attend(server, query, cache, **keywords):
    """The output, over a filling that shows a row left unwritten, and the LSE. Both have their rows first."""
    out, lse = server.attend(query, *cache.arguments, out=torch.full_like(query, 7), return_lse=True, **keywords)
    return out, lse.T if query.dim() == 3 else lse


def is_cut_alike(server, keywords):
    """Left to itself a kernel cuts every sequence by all the lengths, and a bad length has no right value."""
    return server.backend == "math" or "num_splits" in keywords


class Offsets(NamedTuple):
    """Four sequences in 11 tokens."""

    bad: tuple
    entry: int
    lost: range
    sound: tuple = (1, 4, 6, 7, 9)

    def tensors(self, where, scale=1):
        dtype = INT64 if HUGE in self.bad else INT32
        return [indices(where, [scale * each for each in offsets], dtype) for offsets in (self.sound, self.bad)]

    def lost_rows(self, scale=1, is_bad=True):
        """Under the sound offsets, the rows outside every sequence are never lost."""
        first, end = (0, 11) if is_bad else (self.sound[0], self.sound[-1])
        return range(scale * max(self.lost.start, first), scale * min(self.lost.stop, end))

    def message(self, name, scale=1):
        entry = rf"{name}\[{self.entry}\] is {scale * self.bad[self.entry]}"
        return f"{entry}, but must be between 0 and the {11 * scale} tokens, and not below"


OFFSETS = {
    "falls": Offsets((1, 4, 2, 7, 9), 2, range(4, 7)),
    "huge": Offsets((1, 4, HUGE, 7, 9), 2, range(4, 7)),
    "overlaps": Offsets((1, 4, 8, 7, 9), 3, range(8, 9), (1, 4, 8, 8, 9)),
    "negative first": Offsets((-1, 4, 6, 7, 9), 0, range(4)),
    "last past the end": Offsets((1, 4, 6, 7, 12), 4, range(7, 11)),
    "last falls": Offsets((1, 4, 6, 7, 0), 4, range(7, 11)),
}


def rotary_tables(where, positions, pairs=32):
    angles = normal(48, pairs, dtype=torch.float32, device=where.device, std=3)
    return angles.cos()[:positions], angles.sin()[:positions]
