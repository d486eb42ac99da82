"""Attention over a sequence that is sharded among the ranks of a torch.distributed group."""

from attnmux.dispatch.inputs import context_parallel as _hook
from attnmux.distributed import _context_parallel
from attnmux.distributed._layouts import gather_sequence, shard_sequence
from attnmux.distributed._ring import ring_attention
from attnmux.distributed._ulysses import ulysses_attention

_hook.attend = _context_parallel.attend

__all__ = ["gather_sequence", "ring_attention", "shard_sequence", "ulysses_attention"]
