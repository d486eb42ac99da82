"""FlashAttention-4's `flash_attn.cute`. Both functions return (output, LSE). A row with no key has the LSE -inf.

The LSE is None unless it is asked for or an input requires a gradient. Arguments that only tune kernels are ignored.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from attnmux.compat.flash_attn._calls.attention import dense
from attnmux.compat.flash_attn._calls.later import attend_any
from attnmux.compat.flash_attn._calls.translate import NO_WINDOW, refuse, scalars, window_sides

__version__ = "4.0.0"
__all__ = ["flash_attn_func", "flash_attn_varlen_func"]


def _window(window_size: Any, causal: bool) -> Any:
    """Here None opens a side. Negative sides open both if their sum is negative, and otherwise shift the window."""
    if type(window_size) is tuple and len(window_size) == 2 and window_size[0] is window_size[1] is None:
        return NO_WINDOW  # the usual call, spelt out for its host time
    sides = window_sides(window_size)
    if not isinstance(sides, list) or len(sides) != 2:
        return sides
    left, right = sides[0], 0 if causal else sides[1]
    if left is not None and right is not None and left + right < 0:
        return NO_WINDOW
    if (left is not None and left < 0) or (right is not None and right < 0):
        refuse(**{f"a window that leaves out the diagonal, as window_size={tuple(sides)} does here": True})
    return -1 if left is None else left, -1 if right is None else right


def _requires_grad(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> bool:
    try:
        return q.requires_grad or k.requires_grad or v.requires_grad or (sinks is not None and sinks.requires_grad)
    except AttributeError:  # one is no tensor, which the call will say
        return False


def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, qv: None = None, gather_kv_indices: None = None,
    softmax_scale: float | None = None, causal: bool = False, window_size: Sequence[int | None] = (None, None),
    learnable_sink: Tensor | None = None, softcap: float = 0.0, num_splits: int = 1, pack_gqa: bool | None = None,
    deterministic: bool = False, score_mod: None = None, score_mod_bwd: None = None, mask_mod: None = None,
    aux_tensors: Any = None, aux_scalars: Any = None, block_sparse_tensors: None = None,
    block_sparse_tensors_bwd: None = None, return_lse: bool = False,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """Attention on q (B, Sq, H, D) and k, v (B, Sk, Hk, D). `learnable_sink` is (H,), and the LSE (B, H, Sq)."""
    if not (
        qv is gather_kv_indices is score_mod is score_mod_bwd is mask_mod is block_sparse_tensors
        is block_sparse_tensors_bwd is None
    ):  # fmt: skip
        refuse(
            block_sparse_tensors_bwd=block_sparse_tensors_bwd, qv=qv, gather_kv_indices=gather_kv_indices,
            score_mod=score_mod, score_mod_bwd=score_mod_bwd, mask_mod=mask_mod,
            block_sparse_tensors=block_sparse_tensors,
        )  # fmt: skip
    return_lse = return_lse or _requires_grad(q, k, v, learnable_sink)
    options = scalars(0.0, softmax_scale, causal, _window(window_size, causal), softcap, deterministic, return_lse)
    result = dense(q, k, v, options, None, learnable_sink)
    return result if type(result) is tuple else (result, None)


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, qv: None = None, cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None, max_seqlen_q: int | Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None, min_seqlen_k: int | None = None, seqused_q: None = None,
    seqused_k: Tensor | None = None, gather_kv_indices: None = None, page_table: Tensor | None = None,
    softmax_scale: float | None = None, causal: bool = False, window_size: Sequence[int | None] = (None, None),
    learnable_sink: Tensor | None = None, softcap: float = 0.0, num_splits: int = 1, pack_gqa: bool | None = None,
    deterministic: bool = False, score_mod: None = None, score_mod_bwd: None = None, mask_mod: None = None,
    block_sparse_tensors: None = None, aux_tensors: Any = None, aux_scalars: Any = None, return_lse: bool = False,
    scheduler_metadata: Any = None, seqlen_k_per_split: int | None = None, disable_scheduler_metadata: bool = False,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """A tensor with offsets is packed, (T, H, D), and the LSE of packed queries is (H, T).

    With `page_table`, k and v are (pages, page size, Hk, D). With that or `seqused_k` there is no gradient.
    """
    if not (qv is seqused_q is gather_kv_indices is score_mod is score_mod_bwd is mask_mod is None):
        mods = {"score_mod": score_mod, "score_mod_bwd": score_mod_bwd, "mask_mod": mask_mod}
        refuse(qv=qv, seqused_q=seqused_q, gather_kv_indices=gather_kv_indices, **mods)
    if block_sparse_tensors is not None:
        refuse(block_sparse_tensors=block_sparse_tensors)
    return_lse = return_lse or _requires_grad(q, k, v, learnable_sink)
    options = scalars(0.0, softmax_scale, causal, _window(window_size, causal), softcap, deterministic, return_lse)
    result = attend_any(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, options, num_splits, learnable_sink,
        page_table, seqused_k,
    )  # fmt: skip
    return result if type(result) is tuple else (result, None)
