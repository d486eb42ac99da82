"""`TileMask`, and how an `attn_mask` argument becomes part of a call."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from attnmux._checks import check_count, check_tensor, is_known, shapes_differ
from attnmux.backends import _tile_mask
from attnmux.problem import INDEX_DTYPES, Extras, all_extras

_MOST_KEYS = 2**31 - 1


@dataclass(frozen=True, eq=False, repr=False)
class TileMask:
    """A bool mask in little memory, to pass as `attn_mask` to any number of calls. It never changes.

    Make one with `attnmux.prepare_mask` or `TileMask.from_intervals`.
    """

    # Private, and as backends/_tile_mask.py has them. A mask of one row or column is small, and stays a bool tensor.
    # They are never made in inference mode, whose tensors autograd cannot save.
    table: Tensor
    bits: Tensor | None
    queries: int
    keys: int

    @staticmethod
    def from_intervals(starts: Tensor, ends: Tensor, num_keys: int) -> "TileMask":
        """The mask in which each query sees one or two runs of keys. It takes 16 bytes a query, and never waits.

        Args:
            starts: int32 or int64 (..., Sq, n), with n 1 or 2. The leading sizes broadcast to (..., H).
            ends: of the same shape. Query i sees the keys from `starts[..., i, j]` up to, and not including,
                `ends[..., i, j]`. Runs may overlap, be empty, or reach outside the keys.
            num_keys: Sk.

        Example:
            >>> positions = torch.tensor([0, 1, 2, 0, 1])  # two packed documents
            >>> index = torch.arange(5)[:, None]
            >>> attnmux.TileMask.from_intervals(index - positions[:, None], index + 1, 5).to_dense()[-1]
            tensor([False, False, False,  True,  True])
        """
        check_tensor("starts", starts, None, INDEX_DTYPES)
        check_tensor("ends", ends, None, INDEX_DTYPES)
        if ends.device != starts.device:
            raise ValueError(f"ends must be on the device of starts, {starts.device}, got {ends.device}")
        if starts.dim() < 2 or starts.shape[-1] not in (1, 2):
            raise ValueError(f"starts must have shape (..., queries, 1 or 2), got {tuple(starts.shape)}")
        if shapes_differ(ends.shape, starts.shape):
            raise ValueError(f"ends must have the shape of starts, {tuple(starts.shape)}, got {tuple(ends.shape)}")
        keys = check_count("num_keys", num_keys, 0)
        if keys > _MOST_KEYS:
            raise ValueError(f"num_keys must be below 2^31, got {keys}")
        with torch.inference_mode(False):
            edges = torch.stack((starts, ends), -1).clamp(0, keys).to(torch.int32)
            table = edges.expand(*edges.shape[:-2], 2, 2).flatten(-2).contiguous()
            return of_tables(table, None, starts.shape[-2], keys)

    @property
    def shape(self) -> torch.Size:
        """That of the bool mask that it stands for."""
        return torch.Size((*self.table.shape[:-2], self.queries, self.keys))

    @property
    def device(self) -> torch.device:
        return self.table.device

    @property
    def nbytes(self) -> int:
        return self.table.nbytes + (0 if self.bits is None else self.bits.nbytes)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "TileMask":
        if not isinstance(device, (torch.device, str, int)):
            raise TypeError(f"device must be a torch.device, a name or an index, got {type(device).__name__}")
        device = torch.device(device)
        with torch.inference_mode(False):
            bits = None if self.bits is None else self.bits.to(device, non_blocking=non_blocking)
            return replace(self, table=self.table.to(device, non_blocking=non_blocking), bits=bits)

    def to_dense(self) -> Tensor:
        """The bool mask, with an entry for each score."""
        if self.table.dtype == torch.bool:
            return self.table.clone()
        return _tile_mask.keeps(self.table, self.bits, slice(0, self.queries), slice(0, self.keys))

    def __repr__(self) -> str:
        return f"TileMask(shape={tuple(self.shape)}, nbytes={self.nbytes}, device='{self.device}')"


torch.export.register_dataclass(TileMask, serialized_type_name="attnmux.TileMask")
torch.serialization.add_safe_globals([TileMask])


def of_tables(table: Tensor, bits: Tensor | None, queries: int, keys: int) -> TileMask:
    """One row or column broadcasts as a bool mask's does, and kernels for few queries read a bool mask."""
    mask = TileMask(table, bits, queries, keys)
    return TileMask(mask.to_dense(), None, queries, keys) if is_known(queries == 1) or is_known(keys == 1) else mask


def of_entries(places: Tensor, parts: list[Tensor], queries: int, keys: int) -> TileMask:
    """`places` names each tile's entry among those of `parts`, end to end."""
    uniform = -torch.arange(2, dtype=torch.int32, device=places.device)  # the words of EMPTY and of WHOLE
    bits = torch.cat((uniform[:, None, None].expand(2, _tile_mask.WORDS, _tile_mask.SIDE), *parts))
    return TileMask((places + 2).to(torch.int32).contiguous(), bits.contiguous(), queries, keys)


def _check_lengths(mask: TileMask, query: Any, key: Any) -> None:
    """The tables alone do not tell them. What is no dense tensor fails a later check."""
    if all(isinstance(each, Tensor) and not each.is_nested and each.dim() > 1 for each in (query, key)):
        own, lengths = (mask.queries, mask.keys), (query.shape[-2], key.shape[-2])
        if shapes_differ(own, lengths):
            raise ValueError(f"attn_mask is a TileMask for lengths {own}, but the call has {lengths}")


def dense_extras(
    query: Tensor,
    key: Tensor,
    mask: Tensor | TileMask | None,
    slopes: Tensor | None,
    sinks: Tensor | None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
) -> Extras:
    """The extras of a call that takes an `attn_mask`."""
    table = bits = None
    if isinstance(mask, TileMask):
        if mask.table.dtype == torch.bool:
            mask = mask.table
        else:
            if cu_seqlens_q is None:
                _check_lengths(mask, query, key)
            table, bits, mask = mask.table, mask.bits, None
    return all_extras((
        mask, slopes, sinks, None, cu_seqlens_q, cu_seqlens_k, None, None, None, None, None, None, None, table, bits
    ))  # fmt: skip
