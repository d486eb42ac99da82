"""One forward pass's batch, as attnmux takes it."""

from typing import Any, NamedTuple

import torch
from sglang.kernels.ops.speculative.spec_tree import TreeMaskMode
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.speculative.eagle_utils import default_tree_mask_mode
from torch import Tensor
from torch.nn import functional

from attnmux.integrations.sglang._refusals import verifies_trees


class Step(NamedTuple):
    queries: int  # of each request; with offsets, the most of any
    offsets: Tensor | None
    has_prefix: bool
    seq_lens: Tensor  # with the new tokens
    table: Tensor
    window_table: Tensor | None  # a pool that keeps only the layers' windows numbers its slots anew
    window_slots: Tensor | None
    tree: Tensor | None  # (requests, drafts, drafts)


class StepBuilder:
    def __init__(self, runner: Any) -> None:
        self._requests, self._ids, self._page_size = runner.req_to_token_pool, runner.runner_ids, runner.page_size
        self.has_window_pool = runner.token_to_kv_pool.layer_router.routes_to(IdSpaceKind.SLIDING_WINDOW)
        self._verifies_trees = verifies_trees(runner)
        self._kept: dict[str, Tensor] = {}

    def build(self, batch: Any) -> Step:
        """`batch` may be a graph's padded view, which has only the fields that decoding and verifying need."""
        mode, seq_lens, queries, drafts, offsets, has_prefix = batch.forward_mode, batch.seq_lens, 1, 0, None, True
        if mode.is_target_verify():  # where the lengths leave the new tokens out
            queries = drafts = batch.spec_info.draft_token_num
        elif not mode.is_decode_or_idle():
            if batch.bidir_blocks is not None:
                raise ValueError("the attnmux attention backend does not support bidirectional blocks in a prompt")
            queries, has_prefix = max(batch.extend_seq_lens_cpu), any(batch.extend_prefix_lens_cpu)
            offsets = functional.pad(batch.extend_seq_lens.cumsum(0, dtype=torch.int32), (1, 0))

        lengths = batch.seq_lens_cpu
        longest = None if lengths is None else max(lengths.tolist(), default=0) + drafts
        first_slots = self._requests.req_to_token[:, : longest : self._page_size][batch.req_pool_indices]
        window_table = window_slots = None
        if self.has_window_pool:
            window_table = self._pages(self._ids.ids_in(IdSpaceKind.SLIDING_WINDOW, first_slots))
            window_slots = self._ids.ids_in(IdSpaceKind.SLIDING_WINDOW, batch.out_cache_loc)
        tree = _trees(batch.spec_info.custom_mask, seq_lens, drafts) if drafts and self._verifies_trees else None
        seq_lens = seq_lens + drafts if drafts else seq_lens
        return Step(queries, offsets, has_prefix, seq_lens, self._pages(first_slots), window_table, window_slots, tree)

    def _pages(self, slots: Tensor) -> Tensor:
        return slots if self._page_size == 1 else slots // self._page_size

    def reserve(self, requests: int, tokens: int) -> None:
        """Allocates the buffers that graphs read."""
        slots, drafts = self._requests.req_to_token, tokens // requests
        table = requests, -(-slots.shape[1] // self._page_size)
        shapes = {"seq_lens": (requests,), "table": table}
        if self.has_window_pool:
            shapes |= {"window_table": table, "window_slots": (tokens,)}
        self._kept = {name: slots.new_zeros(shape, dtype=torch.int32) for name, shape in shapes.items()}
        if self._verifies_trees:
            self._kept["tree"] = slots.new_zeros(requests, drafts, drafts, dtype=torch.bool)

    def keep(self, step: Step) -> Step:
        """The same step in those buffers. A table is refilled only as far as the lengths reach."""
        requests, fields = len(step.seq_lens), {}
        for name, buffer in self._kept.items():
            if (fresh := getattr(step, name)) is None:
                continue
            if name == "window_slots":  # these come unpadded
                fields[name] = buffer[: requests * step.queries].fill_(-1)
            else:
                fields[name] = (
                    buffer[:requests, : step.queries, : step.queries] if name == "tree" else buffer[:requests]
                )
            buffer[tuple(map(slice, fresh.shape))].copy_(fresh)
        return step._replace(**fields)  # type: ignore[arg-type]


def _trees(mask: Tensor, seq_lens: Tensor, drafts: int) -> Tensor:
    """SGLang's mask has each request's rows end to end. In its full form, a row starts with the earlier keys."""
    earlier = seq_lens.long() if default_tree_mask_mode() == TreeMaskMode.FULL_MASK else torch.zeros_like(seq_lens)
    widths, steps = earlier + drafts, torch.arange(drafts, device=mask.device)
    corners = (widths.cumsum(0) - widths) * drafts + earlier
    entries = corners[:, None, None] + steps[:, None] * widths[:, None, None] + steps
    return mask[entries.clamp(max=len(mask) - 1)].bool()  # the requests that pad a graph have no rows
