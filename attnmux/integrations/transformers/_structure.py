"""Who sees whom, in the terms that attnmux's calls take."""

from typing import NamedTuple

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from attnmux._private import transforms_active
from attnmux.integrations.transformers._band import Window


class Runs(NamedTuple):
    """With each row's padding moved to its end, a query of a packed batch sees one run of keys."""

    order: (
        Tensor | None
    )  # (B * S,): the filled keys of the flattened batch after that move. None if there is no padding.
    starts: Tensor  # (B, 1, L, 1)
    ends: Tensor


class Structure(NamedTuple):
    """A query sees the keys that all of the fields allow."""

    window: Window = (None, None)
    # The last query's diagonal meets key `end - 1`, and later keys are hidden: a static cache has not filled them.
    # None stands for the number of keys. A tensor is a number that the host may not read.
    end: int | Tensor | None = None
    keep: Tensor | None = None  # bool, (B, 1, 1, S) for padding, and (B, 1, L, S) for what is not a band
    # Where packed documents begin among the flattened batch's queries, and where the last one ends. The queries are the
    # first keys, and any others join a row's last document. So a document for each row hides nothing, whatever is
    # cached, and that is what a graph finds in input that is not packed.
    offsets: Tensor | None = None
    keyless: Tensor | None = None  # bool, (B, 1, L, 1): the queries that see no key. None if there are none.
    step_mask: Tensor | None = None  # float, (B, 1, 1, S): for a single query, all of the above as one mask
    runs: Runs | None = None  # for packing beside padding, all of the above again

    def hides_nothing(self) -> bool:
        return self.window == (None, None) and self.keep is None and self.offsets is None

    def filled(self, keys: int) -> int:
        """How many keys the host cannot rule out."""
        return keys if self.end is None or isinstance(self.end, Tensor) else self.end


def host_may_read(tensor: Tensor) -> bool:
    if is_tracing(tensor) or tensor.is_meta:
        return False
    return not transforms_active() or torch.func.debug_unwrap(tensor).dim() == tensor.dim()  # vmap hides an axis


def both(first: Tensor | None, second: Tensor) -> Tensor:
    return second if first is None else first & second


def band_mask(window: Window, end: int | Tensor | None, queries: int, keys: int, device: torch.device) -> Tensor:
    """(L, S)."""
    end = keys if end is None else end.to(device) if isinstance(end, Tensor) else end
    key = torch.arange(keys, device=device)
    diagonal = torch.arange(-queries, 0, device=device)[:, None] + end
    visible = (key < end).expand(queries, keys)
    if window[0] is not None:
        visible = visible & (key >= diagonal - window[0])
    if window[1] is not None:
        visible = visible & (key <= diagonal + window[1])
    return visible


def document_ids(offsets: Tensor, batch: int, length: int | Tensor, tokens: Tensor) -> Tensor:
    """(B, n): the document of each of these n tokens of a row, where a row has `length` of them."""
    flat = torch.arange(batch, device=tokens.device)[:, None] * length + tokens
    return torch.searchsorted(offsets.to(flat).contiguous(), flat, right=True)


def document_mask(offsets: Tensor, batch: int, queries: int, keys: int, device: torch.device, first: int = 0) -> Tensor:
    """(B, 1, L - first, S): for the queries from `first` on."""
    query_ids = document_ids(offsets, batch, queries, torch.arange(first, queries, device=device))
    key_ids = document_ids(offsets, batch, queries, torch.arange(keys, device=device).clamp_max(queries - 1))
    return query_ids[:, None, :, None] == key_ids[:, None, None, :]


def visible(structure: Structure, batch: int, queries: int, keys: int, device: torch.device) -> Tensor:
    """The whole mask, as bool (B, 1, L, S)."""
    mask = band_mask(structure.window, structure.end, queries, keys, device)
    if structure.keep is not None:
        mask = mask & structure.keep.to(device)
    if structure.offsets is not None:
        mask = mask & document_mask(structure.offsets, batch, queries, keys, device)
    return mask.expand(batch, 1, queries, keys)


def additive(keep: Tensor, dtype: torch.dtype) -> Tensor:
    """The form that "eager" gives a mask."""
    return torch.where(keep, torch.zeros((), dtype=dtype, device=keep.device), torch.finfo(dtype).min)


def key_runs(structure: Structure, offsets: Tensor, batch: int, queries: int, keys: int) -> Runs:
    """`keep` has one row."""
    keep, (left, right), filled = structure.keep, structure.window, structure.filled(keys)
    device = offsets.device if keep is None else keep.device
    tokens, rows = torch.arange(queries, device=device), torch.arange(batch, device=device)[:, None]
    offsets, documents = offsets.to(tokens), document_ids(offsets, batch, queries, tokens)
    starts, ends = offsets[documents - 1] - rows * queries, offsets[documents] - rows * queries
    ends = torch.where(ends >= queries, filled, ends)
    diagonal = tokens + ((keys if structure.end is None else structure.end) - queries)
    starts = (starts if left is None else starts.maximum(diagonal - left)).clamp(0, filled)
    ends = (ends if right is None else ends.minimum(diagonal + right + 1)).clamp(0, filled)
    order = None
    if keep is not None:
        real = keep[:, 0, 0, :filled].expand(batch, filled)
        order = ((~real).to(torch.uint8).argsort(dim=1, stable=True) + rows * filled).flatten()
        kept_before = torch.nn.functional.pad(real.cumsum(1), (1, 0))
        starts, ends = kept_before.gather(1, starts), kept_before.gather(1, ends)
    return Runs(order, starts[:, None, :, None], ends[:, None, :, None])


def step_mask(keep: Tensor) -> Tensor:
    """Kernels skip keys at -inf. A query with no key gets "eager"'s own row, so the host need not look for one."""
    hidden = ~keep
    mask = torch.zeros_like(keep, dtype=torch.float32).masked_fill_(hidden, -torch.inf)
    return mask.masked_fill_(hidden.all(-1, keepdim=True), torch.finfo(torch.float32).min)


def with_keyless(structure: Structure, batch: int, queries: int, keys: int) -> Structure:
    """Fills in the last three fields, in memory linear in the size of `keep`."""
    keep, (left, right) = structure.keep, structure.window
    if keep is None:
        return structure  # every query sees its own token
    if queries == 1 and left is None and structure.end is None and structure.offsets is None:
        return structure._replace(step_mask=step_mask(keep))
    if keep.shape[2] > 1:
        keyless = ~visible(structure, batch, queries, keys, keep.device).any(-1, keepdim=True)
    elif structure.offsets is not None:
        runs = key_runs(structure, structure.offsets, batch, queries, keys)
        structure, keyless = structure._replace(runs=runs), runs.starts >= runs.ends
    elif left is None and right is None:
        keyless = ~keep.any(-1, keepdim=True)
    else:
        end = keys if structure.end is None else structure.end
        diagonal = torch.arange(-queries, 0, device=keep.device) + end
        first = (diagonal - (keys if left is None else left)).clamp(0, keys)
        past = (diagonal + (keys if right is None else right) + 1).clamp(0, keys)
        kept_before = torch.nn.functional.pad(keep.cumsum(-1), (1, 0))
        keyless = (kept_before[..., past] == kept_before[..., first]).mT
    return structure._replace(keyless=keyless if not host_may_read(keyless) or keyless.any() else None)
