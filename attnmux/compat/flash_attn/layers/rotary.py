"""Rotary embeddings, with the names and results of flash-attn's module. They are PyTorch ops, in fp32 or better."""

from typing import Any

import torch
from torch import Tensor

from attnmux._checks import check_count, check_shape, check_tensor
from attnmux.compat.flash_attn._calls.translate import check_rank, split_heads
from attnmux.dispatch.inputs import values
from attnmux.dispatch.inputs.interception import must_use_op
from attnmux.problem import INDEX_DTYPES, stats_dtype

__all__ = [
    "RotaryEmbedding",
    "apply_rotary",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


def _pairs(x: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    return x.unflatten(-1, (-1, 2)).unbind(-1) if interleaved else x.chunk(2, -1)


def _joined(first: Tensor, second: Tensor, interleaved: bool) -> Tensor:
    return torch.stack((first, second), -1).flatten(-2) if interleaved else torch.cat((first, second), -1)


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turns each pair by a right angle."""
    first, second = _pairs(x, interleaved)
    return _joined(-second, first, interleaved)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Turns the first R elements of x, (B, S, H, D). `cos` and `sin` have a row for each token: (..., S, R / 2)."""
    width, dtype = 2 * cos.shape[-1], stats_dtype(x.dtype)
    if width > x.shape[-1] or cos.shape != sin.shape:
        raise ValueError(
            f"cos and sin must have one shape, with at most half of x's {x.shape[-1]} columns, "
            f"got {tuple(cos.shape)} and {tuple(sin.shape)}"
        )
    cos, sin = cos.unsqueeze(-2).to(dtype), sin.unsqueeze(-2).to(dtype)
    first, second = _pairs(x[..., :width], interleaved)
    turned = _joined(first * cos - second * sin, second * cos + first * sin, interleaved).to(x.dtype)
    return turned if width == x.shape[-1] else torch.cat((turned, x[..., width:]), -1)


def _positions(x: Tensor, offsets: int | Tensor, cu_seqlens: Tensor | None) -> Tensor:
    if isinstance(offsets, Tensor):
        check_tensor("seqlen_offsets", offsets, x.device, INDEX_DTYPES)
        check_shape("seqlen_offsets", offsets, "(batch,)", len(x) if cu_seqlens is None else len(cu_seqlens) - 1)
    tokens = torch.arange(x.shape[-3], device=x.device)
    if cu_seqlens is None:
        return tokens + (offsets[:, None] if isinstance(offsets, Tensor) else offsets)
    sequence = torch.searchsorted(cu_seqlens[1:-1].long(), tokens, right=True)
    positions = tokens - cu_seqlens[sequence] + (offsets[sequence] if isinstance(offsets, Tensor) else offsets)
    return positions * ((tokens >= cu_seqlens[0]) & (tokens < cu_seqlens[-1]))  # padding needs no row of its own


def _turned(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, offsets: int | Tensor, cu_seqlens: Tensor | None = None
) -> Tensor:
    check_rank("x", x, *(("batch",) if cu_seqlens is None else ()), "tokens", "heads", "head dim")
    check_rank("cos", cos, "positions", "pairs")
    check_shape("sin", sin, "cos.shape", *cos.shape)
    if cu_seqlens is None and not isinstance(offsets, Tensor):
        start, end = check_count("seqlen_offsets", offsets, 0), offsets + x.shape[1]
        if end > len(cos):
            raise ValueError(f"cos and sin have {len(cos)} positions, but the tokens reach position {end - 1}")
        return apply_rotary_emb_torch(x, cos[start:end], sin[start:end], interleaved)
    positions = _positions(x, offsets, cu_seqlens)
    is_outside = (positions < 0) | (positions >= len(cos))
    if not must_use_op(positions) and values.checks_values(positions) and is_outside.any():
        raise ValueError(f"cos and sin have {len(cos)} positions, but a token is at {int(positions[is_outside][0])}")
    rows = positions.masked_fill(is_outside, 0)
    return apply_rotary_emb_torch(x, cos[rows].masked_fill(is_outside[..., None], torch.nan), sin[rows], interleaved)


def _written(target: Tensor, result: Tensor) -> Tensor:
    try:
        return target.copy_(result)
    except RuntimeError:
        if not target.requires_grad:
            raise
        # Autograd allows no write to a leaf, or to one of a split's results. flash-attn writes behind its back.
        target.data.copy_(result)
        return result


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Turns the first R elements of each token of x by its position in its sequence.

    Args:
        x: (B, S, H, D), or (T, H, D) with `cu_seqlens`.
        cos: (positions, R / 2). `sin` likewise.
        interleaved: pairs element 2i with 2i + 1, and not i with i + R / 2.
        seqlen_offsets: the position of each sequence's first token: a number, or (B,).
    """
    result = _turned(x, cos, sin, interleaved, seqlen_offsets, cu_seqlens)
    return _written(x, result) if inplace else result


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """`apply_rotary_emb` in the order of flash-attn's kernel. `conjugate` turns the other way."""
    return apply_rotary_emb(x, cos, -sin if conjugate else sin, interleaved, inplace, seqlen_offsets, cu_seqlens)


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Turns q and k in place, in (B, S, 3, H, D), or in (B, S, H + 2 Hk, D) with `num_heads_q`."""
    if qkv.dim() != 4:
        check_rank("qkv", qkv, "batch", "tokens", "3", "heads", "head dim")
    q, k, v = split_heads(qkv, num_heads_q) if qkv.dim() == 4 else qkv.unbind(2)
    q = _turned(q, cos, sin, interleaved, seqlen_offsets)
    k = _turned(k, cos if cos_k is None else cos_k, sin if sin_k is None else sin_k, interleaved, seqlen_offsets)
    return _written(qkv, torch.cat((q, k, v), 2).view(qkv.shape))


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Turns k in place, in (B, S, 2, Hk, D)."""
    check_rank("kv", kv, "batch", "tokens", "2", "KV heads", "head dim")
    k, v = kv.unbind(2)
    return _written(kv, torch.stack((_turned(k, cos, sin, interleaved, seqlen_offsets), v), 2))


class RotaryEmbedding(torch.nn.Module):
    """RoPE over the first `dim` elements of each head. With `scale_base`, XPos (Sun et al., 2022).

    Its private attributes have flash-attn's names too, since dependants read and override them.
    """

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Any = None,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        decay = None if scale_base is None else (self._fractions(device) + 0.4) / 1.4
        self.register_buffer("scale", decay, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Tensor | None = None
        self._sin_k_cached: Tensor | None = None

    def _fractions(self, device: Any) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return (self.base ** self._fractions(device)).reciprocal()

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: torch.dtype | None = None) -> None:
        table = self._cos_cached
        is_usable = table is not None and (table.device, table.dtype) == (device, dtype)
        if is_usable and seqlen <= self._seq_len_cached and not (self.training and table.is_inference()):
            return
        # A model that was cast to 16 bits has rounded its buffer, which would spoil distant positions.
        frequencies = self.inv_freq if self.inv_freq.dtype == torch.float32 else self._compute_inv_freq(device)
        positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
        angles = positions * frequencies.to(device)
        turn = torch.stack((angles.cos(), angles.sin()))
        if self.scale is not None and self.scale_base is not None:
            factors = self.scale.to(device, torch.float32) ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (turn / factors).to(dtype)
            turn = turn * factors
        self._cos_cached, self._sin_cached = turn.to(dtype)
        self._seq_len_cached = seqlen

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Turns qkv in place; or with `kv`, that and q, (B, S, H, D). Offsets in a tensor need `max_seqlen` once."""
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = qkv.shape[1] + seqlen_offset
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        elif self._cos_cached is None:
            raise ValueError("seqlen_offset is a tensor, so the first call needs max_seqlen, to size the tables")
        cos, sin, cos_k, sin_k = self._cos_cached, self._sin_cached, self._cos_k_cached, self._sin_k_cached
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, cos, sin, cos_k, sin_k, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, cos, sin, self.interleaved, True, seqlen_offset)
        if cos_k is not None and sin_k is not None:
            cos, sin = cos_k, sin_k
        return q, apply_rotary_emb_kv_(kv, cos, sin, self.interleaved, seqlen_offset)
