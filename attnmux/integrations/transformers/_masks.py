"""The mask function: what "eager" would get, as a structure."""

from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from attnmux.integrations.transformers._band import Band, find_band
from attnmux.integrations.transformers._lazy import lazy_mask
from attnmux.integrations.transformers._models import trusts_flags
from attnmux.integrations.transformers._packing.positions import Positions, offsets_at, packed_by_positions
from attnmux.integrations.transformers._packing.stacks import note_offsets_arrived
from attnmux.integrations.transformers._structure import Structure, host_may_read, with_keyless


def _padding(attention_mask: Tensor | None, kv_length: int, kv_offset: int, copy: bool) -> Tensor | None:
    """(B, 1, 1, S). What is kept must be a copy, as the caller may refill its mask before a checkpoint recomputes."""
    if attention_mask is None:
        return None
    padding: Any = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    return padding[:, None, None, kv_offset : kv_offset + kv_length].to(torch.bool, copy=copy)


def _banded(band: Band, q_length: int, kv_length: int, end: Any, keep: Tensor | None) -> Structure | None:
    """None if the band leaves the keys."""
    window = band.left, band.right
    if window == (None, None):
        return Structure(keep=keep)
    if isinstance(end, Tensor):
        return Structure(window, end, keep) if band.right == 0 else None
    if end == kv_length and end >= q_length:
        return Structure(window, keep=keep)
    return Structure(window, end, keep) if band.right == 0 and q_length <= end < kv_length else None


def _fixed_step(band: Band, keep: Tensor | None, q_offset: Any, keys: Tensor) -> Tensor:
    """(B or 1, 1, 1, S): what the query at `q_offset` sees of the keys at these positions."""
    distance = keys - (q_offset.to(keys.device) if isinstance(q_offset, Tensor) else q_offset)
    visible = distance <= band.right  # type: ignore[operator]
    if band.left is not None:
        visible = visible & (distance >= -band.left)
    return visible.view(1, 1, 1, -1) if keep is None else keep & visible


def _from_each_start(mask_function: Any, offsets: Tensor, padding: Tensor | None, batch: int, length: int) -> Any:
    """The function with its chunks counted from the start of the query's document."""
    tokens = torch.arange(batch * length, device=offsets.device).view(batch, length)
    starts = offsets[torch.searchsorted(offsets.long(), tokens, right=True) - 1] - tokens[:, :1]
    if padding is not None:  # the function itself takes the left padding off
        starts = (starts - (padding.to(starts.device).cumsum(1) == 0).sum(1, keepdim=True)).clamp_min(0)

    def shifted(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        start = starts[row, query.clamp_max(length - 1)]  # after cached tokens, a row is one document
        return mask_function(row, head, query - start, key - start)

    return shifted


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: Any = 0,
    mask_function: Any = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **options: Any,
) -> Tensor | None:
    """Waits for the device a few times at most, and the layers then need not. A static cache's step never waits."""
    positions = None
    if isinstance(q_offset, Positions):
        positions, q_offset = q_offset, q_offset.q_offset
    device, skip = torch.device(device), options.get("allow_is_bidirectional_skip")
    band = None if options.get("use_vmap") else find_band(mask_function)
    if attention_mask is not None and attention_mask.dim() != 2:
        band = None

    # A static cache counts its tokens on the device, and its steps must look alike to a compiled model.
    fixed_step = q_length == 1 and band is not None and band.right is not None
    fixed_step = fixed_step and not options.get("allow_is_causal_skip", True)
    keep = None if band is None else _padding(attention_mask, kv_length, kv_offset, copy=not fixed_step)
    if isinstance(q_offset, Tensor) and not fixed_step and host_may_read(q_offset):
        q_offset = int(q_offset)

    structure, may_lack_keys = None, True
    if band is not None and not band.chunked and fixed_step:
        keys = torch.arange(kv_offset, kv_offset + kv_length, device=device)
        structure = Structure(keep=_fixed_step(band, keep, q_offset, keys).expand(batch_size, -1, -1, -1))
        may_lack_keys = keep is not None
    elif band is not None and not band.chunked:
        structure = _banded(band, q_length, kv_length, q_offset + q_length - kv_offset, keep)
        if structure is not None and keep is not None and host_may_read(keep):
            filled = keep if structure.end is None else keep[..., : structure.end]
            fewest = int(filled.sum(-1).min()) if filled.numel() else 0  # one wait answers both questions
            if fewest == filled.shape[-1]:
                structure, attention_mask = structure._replace(keep=None), None
            sees_whole_row = band.left is None and (band.right is None or q_length == 1)
            may_lack_keys = fewest == 0 or not sees_whole_row

    offsets = None
    if positions is not None and positions.documents is not None:
        offsets = offsets_at(positions.documents != positions.documents.roll(1, 1))
    elif positions is not None:
        offsets = packed_by_positions(positions.position_ids, batch_size, q_length, attention_mask, q_offset)

    if offsets is not None:
        note_offsets_arrived(options.get("config"))

    if structure is None:
        if offsets is not None and band is not None and band.chunked:
            mask_function = _from_each_start(mask_function, offsets, attention_mask, batch_size, q_length)
        options = options | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        whole: Any = masking_utils.sdpa_mask(
            batch_size=batch_size, q_length=q_length, kv_length=kv_length, q_offset=q_offset, kv_offset=kv_offset,
            mask_function=mask_function, attention_mask=attention_mask, device=device, **options,
        )  # fmt: skip
        structure = Structure(keep=whole.bool())
    if offsets is not None:
        structure, may_lack_keys = structure._replace(offsets=offsets), True
    # As under "eager", unless a layer could take the lack of a mask for a call to be causal.
    if structure.hides_nothing() and skip and not trusts_flags(options.get("config")):
        return None
    if may_lack_keys:
        structure = with_keyless(structure, batch_size, q_length, kv_length)
    return lazy_mask(structure, (batch_size, 1, q_length, kv_length), dtype, device, positions is not None)
