"""Packing that reaches a layer as keywords. Models pass those on to every layer, whatever tokens it attends over."""

from typing import Any

import torch
from torch import Tensor

from attnmux.integrations.transformers._lazy import LazyMask
from attnmux.integrations.transformers._models import attends_to_own_tokens, encodes_for_a_decoder
from attnmux.integrations.transformers._packing.positions import packed_by_positions
from attnmux.integrations.transformers._packing.stacks import note_offsets_arrived
from attnmux.integrations.transformers._packing.towers import own_offsets
from attnmux.integrations.transformers._structure import Structure, host_may_read, with_keyless

Offsets = tuple[Tensor, Tensor]


def _check(offsets: Offsets, queries: int, keys: int) -> None:
    """`queries` and `keys` count the whole batch's."""
    of_queries, of_keys = (each.tolist() for each in offsets)
    if offsets[0].dim() != 1 or of_queries[:1] != [0] or of_queries != sorted(of_queries) or of_queries[-1] > queries:
        raise ValueError(f"cu_seq_lens_q must rise from 0 to at most the {queries} queries, but is {offsets[0]}")
    if queries == keys and of_keys != of_queries:
        raise ValueError(f"with no cached keys, cu_seq_lens_k must equal cu_seq_lens_q, but is {offsets[1]}")
    if queries != keys and of_keys[-1:] != [keys]:
        raise ValueError(f"cu_seq_lens_k must end at {keys}, the number of keys with the cached ones: {offsets[1]}")


def _filled(structure: Structure, keys: int) -> int:
    return keys if structure.end is None or isinstance(structure.end, Tensor) else structure.end


def _packed(structure: Structure, position_ids: Any, told: Offsets | None, shape: tuple[int, int, int]) -> Structure:
    """Only for a call with no cached keys can a structure hold packing."""
    batch, queries, keys = shape
    if told is not None and host_may_read(told[0]):
        _check(told, batch * queries, batch * _filled(structure, keys))
    if queries != _filled(structure, keys):
        return structure
    offsets = structure.offsets
    if offsets is None and (structure.keep is None or structure.keep.shape[2] == 1):
        padding = None if structure.keep is None else structure.keep[:, 0, 0]
        offsets = packed_by_positions(position_ids, batch, queries, padding, 0)
    if told is not None:
        # Tokens after the last offset, such as padding to a round length, are one more document.
        others = told[0].new_full((1,), batch * queries) if offsets is None else offsets.to(told[0])
        joined = torch.cat((told[0], others))
        offsets = joined.unique() if host_may_read(joined) else joined.sort().values
    if offsets is structure.offsets:
        return structure
    return with_keyless(structure._replace(offsets=offsets, step_mask=None), batch, queries, keys)


def _packed_once(mask: LazyMask, position_ids: Any, told: Offsets | None, shape: tuple[int, int, int]) -> Structure:
    """The layers of one pass share their mask, so only the first waits for the device."""
    if torch.compiler.is_compiling():
        return _packed(mask.structure, position_ids, told, shape)
    sources = (position_ids, *(told or (None, None)))
    if mask.memo is None or any(old is not new for old, new in zip(mask.memo[0], sources, strict=True)):
        mask.memo = sources, _packed(mask.structure, position_ids, told, shape)
    return mask.memo[1]


def _refuse_ambiguous(module: Any, offsets: Tensor, tokens: int) -> None:
    if not host_may_read(offsets) or offsets[-1] == tokens:
        raise ValueError(
            f"cu_seq_lens_q may describe the tokens of {type(module).__name__}'s encoder or of its decoder, and "
            "attn_implementation='attnmux' packs only the decoder. Run the encoder first and pass `encoder_outputs`; "
            "to pack the encoder, give it a 4-D attention_mask"
        )


def apply_packing(
    module: Any, mask: Tensor | None, structure: Structure | None, shape: tuple[int, int, int], keywords: dict[str, Any]
) -> tuple[Structure | None, Offsets | None]:
    """The structure with the packing that describes this call, and the offsets that it could not take in.

    `shape` is (B, L, S). Beside a mask of the caller's own, position ids are free to mean anything.
    """
    if shape[1] == 1 and "cu_seq_lens_q" not in keywords and "attnmux_packing" not in keywords:
        return structure, None  # a step of `generate`: one position id tells of no packing
    batch, queries, keys = shape
    lazy = mask if isinstance(mask, LazyMask) else None
    position_ids, found = keywords.get("position_ids"), keywords.get("attnmux_packing")
    told: Any = keywords.get("cu_seq_lens_q"), keywords.get("cu_seq_lens_k")
    if (own := own_offsets(module, told[0], batch, queries)) is not None:
        return (structure, (own, own)) if mask is not None else (Structure(offsets=own), None)
    if lazy is not None and lazy.read_positions:
        position_ids = found = None
    elif found is not None or (mask is not None and lazy is None):
        position_ids = None
    if told[0] is None or told[1] is None:
        told = None if found is None else (found[0], found[0])
    if told is not None:
        note_offsets_arrived()
    if told is None and position_ids is None:
        return structure, None

    if structure is not None and (structure.keep is None or structure.keep.shape[2] < queries):  # a band, if anything
        causal = structure.window[1] == 0
    else:
        causal = bool(getattr(module, "is_causal", False))
    if not attends_to_own_tokens(module, causal):
        if told is not None and encodes_for_a_decoder(module, causal):
            _refuse_ambiguous(module, told[0], batch * queries)
        return structure, None
    if found is not None and not queries <= found[1] <= keys:
        raise NotImplementedError(
            f"position_ids tell of packing in {found[1]} tokens, but {type(module).__name__} attends over {queries}. "
            "Under attn_implementation='attnmux', give this model its sequences as a padded batch"
        )
    if structure is None or (lazy is not None and lazy.whole is not None):
        return None, told
    packed = (
        _packed(structure, position_ids, told, shape) if lazy is None else _packed_once(lazy, position_ids, told, shape)
    )
    return packed, None if queries == _filled(structure, keys) else told
