"""Packing that reaches a layer as keywords. Models pass those on to every layer, whatever tokens it attends over."""

from typing import Any

import torch
from torch import Tensor

from attnmux.integrations.transformers._lazy import LazyMask
from attnmux.integrations.transformers._models import attends_to_own_tokens, encodes_for_a_decoder
from attnmux.integrations.transformers._packing.positions import cuts_a_row, packed_by_positions, refuse_if
from attnmux.integrations.transformers._packing.stacks import note_offsets_arrived
from attnmux.integrations.transformers._packing.towers import own_offsets
from attnmux.integrations.transformers._structure import Structure, host_may_read, with_keyless

Offsets = tuple[Tensor, Tensor]
Shape = tuple[int, int, int]  # (B, L, S)
Sources = tuple[Any, ...]  # position ids, the offsets that a hook found in them, and cu_seq_lens_q and _k. Each or None


def _check(offsets: Offsets, queries: int, keys: int) -> None:
    """`queries` and `keys` count the whole batch's."""
    of_queries, of_keys = (each.tolist() for each in offsets)
    if offsets[0].dim() != 1 or of_queries[:1] != [0] or of_queries != sorted(of_queries) or of_queries[-1] > queries:
        raise ValueError(f"cu_seq_lens_q must rise from 0 to at most the {queries} queries, but is {offsets[0]}")
    if queries == keys and of_keys != of_queries:
        raise ValueError(f"with no cached keys, cu_seq_lens_k must equal cu_seq_lens_q, but is {offsets[1]}")
    if queries != keys and of_keys[-1:] != [keys]:
        raise ValueError(f"cu_seq_lens_k must end at {keys}, the number of keys with the cached ones: {offsets[1]}")


def _packed(structure: Structure, sources: Sources, shape: Shape) -> tuple[Structure, Offsets | None]:
    """The structure with the packing, and the offsets that it cannot take in, since there are cached keys."""
    (batch, queries, keys), (position_ids, found, *given) = shape, sources
    told: Any = None if given[0] is None else tuple(given)
    filled = structure.filled(keys)
    if told is not None and host_may_read(told[0]):
        if batch == 1 and queries < filled and told[0].shape == (2,) and told[0][1] >= queries:
            return structure, None  # one document, which goes on from the cache
        _check(told, batch * queries, batch * filled)
    cached = (keys if structure.end is None else structure.end) - queries
    if not isinstance(cached, Tensor) and cached != 0:
        return structure, told
    offsets = found if structure.offsets is None else structure.offsets
    if offsets is None and (structure.keep is None or structure.keep.shape[2] == 1):
        padding = None if structure.keep is None else structure.keep[:, 0, 0]
        offsets = packed_by_positions(position_ids, batch, queries, padding, cached)
    if told is not None and queries == filled:
        # Tokens after the last offset, such as padding to a round length, are one more document.
        others = told[0].new_full((1,), batch * queries) if offsets is None else offsets.to(told[0])
        joined = torch.cat((told[0], others))
        offsets, told = joined.unique() if host_may_read(joined) else joined.sort().values, None
    if offsets is not structure.offsets:
        structure = with_keyless(structure._replace(offsets=offsets, step_mask=None), batch, queries, keys)
    return structure, told


def _packed_once(mask: LazyMask, sources: Sources, shape: Shape) -> tuple[Structure, Offsets | None]:
    """The layers of one pass share their mask, so only the first waits for the device."""
    if torch.compiler.is_compiling():
        return _packed(mask.structure, sources, shape)
    memo = mask.memo
    if memo is None or memo[1] != shape or any(old is not new for old, new in zip(memo[0], sources, strict=True)):
        memo = mask.memo = sources, shape, _packed(mask.structure, sources, shape)
    return memo[2]


def _describes(found: tuple[Tensor, int, int], structure: Structure | None, shape: Shape) -> bool:
    """Whether a stack's tokens are this call's. Beside a whole mask, it may have fewer queries and more keys."""
    (_, rows, length), (batch, queries, keys) = found, shape
    if structure is None:
        return rows == batch and queries <= length <= keys
    has_only_these = isinstance(structure.end, Tensor) or structure.filled(keys) == queries
    return rows == batch and length == queries and has_only_these


def _refuse_ambiguous(module: Any, offsets: Tensor, batch: int, length: int) -> None:
    message = (
        f"cu_seq_lens_q may describe the tokens of {type(module).__name__}'s encoder or of its decoder, and "
        "attn_implementation='attnmux' packs only the decoder. Run the encoder first and pass `encoder_outputs`; "
        "to pack the encoder, give it a 4-D attention_mask"
    )
    refuse_if((offsets[-1] == batch * length) & cuts_a_row(offsets, length), ValueError, message)


def apply_packing(
    module: Any, mask: Tensor | None, structure: Structure | None, shape: Shape, keywords: dict[str, Any]
) -> tuple[Structure | None, Offsets | None]:
    """The structure with the packing that describes this call, and the offsets that it could not take in.

    Beside a mask of the caller's own, position ids are free to mean anything.
    """
    if shape[1] == 1 and "cu_seq_lens_q" not in keywords and "attnmux_packing" not in keywords:
        return structure, None  # a step of `generate`: one position id tells of no packing
    batch, queries, _ = shape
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
        told = None
    offsets = told if told is not None or found is None else (found[0], found[0])
    if offsets is not None:
        note_offsets_arrived(module)
    elif position_ids is None:
        return structure, None

    if structure is not None and (structure.keep is None or structure.keep.shape[2] < queries):  # a band, if anything
        causal = structure.window[1] == 0
    else:
        causal = bool(getattr(module, "is_causal", False))
    if not attends_to_own_tokens(module, causal):
        if offsets is not None and encodes_for_a_decoder(module, causal):
            _refuse_ambiguous(module, offsets[0], batch, queries)
        return structure, None
    has_last_rows = lazy is not None and lazy.whole is not None
    if found is not None and not _describes(found, None if has_last_rows else structure, shape):
        message = (
            f"position_ids tell of packing, but {type(module).__name__} attends over another number of tokens. "
            "Under attn_implementation='attnmux', give this model its sequences as a padded batch"
        )
        refuse_if(cuts_a_row(found[0], found[2]), NotImplementedError, message)
        offsets, found = told, None
    if structure is None or has_last_rows:
        return structure if offsets is None else None, offsets
    sources = (position_ids, None if found is None else found[0], *(told or (None, None)))
    return _packed(structure, sources, shape) if lazy is None else _packed_once(lazy, sources, shape)
