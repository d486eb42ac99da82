"""The keywords that the attention calls share, for the overloads that give their results a type."""

from collections.abc import Sequence
from typing import TypedDict

import torch
from torch import Tensor


class Keywords(TypedDict, total=False):
    scale: float | None
    enable_gqa: bool
    causal_align: str
    window: Sequence[int | None] | None
    softcap: float | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    deterministic: bool | None
    out: Tensor | None
    backend: str | Sequence[str] | None
    q_scale: Tensor | float | None
    k_scale: Tensor | float | None
    v_scale: Tensor | float | None
    out_dtype: torch.dtype | None


class DenseKeywords(Keywords, total=False):
    precision: str | None


class VarlenKeywords(DenseKeywords, total=False):
    dropout_p: float
    is_causal: bool


class PagedKeywords(Keywords, total=False):
    is_causal: bool
    cu_seqlens_q: Tensor | None
    max_seqlen_q: int | None
    num_splits: int | None
    tree_mask: Tensor | None
