"""Checks a call on fp8 operands, and makes one on wider operands of it.

Every e4m3 value is exact in either 16-bit dtype. No scale multiplies a key or a value, so a cache is read in place.
Those of Q and K join the softmax scale if they are numbers, and multiply the query if they are tensors. That of V
multiplies the output. All of it can be traced.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnmux._checks import check_broadcasts_to, check_exactly, check_number, check_tensor, is_known
from attnmux.dispatch.inputs.arguments import Scalars, Scales, parse
from attnmux.dispatch.inputs.interception import must_use_op
from attnmux.dispatch.inputs.kvcache import split_scale
from attnmux.dispatch.inputs.overlap import check_writable
from attnmux.problem import DTYPES, FP8_OPERAND, HALF_DTYPES, Extras, Geometry, Options, default_scale

# The dtype of a query that is multiplied, by the output's. Rounded as the output is, it would spoil peaked scores.
_FINER = {torch.bfloat16: torch.float16, torch.float16: torch.float32}


class Scale(NamedTuple):
    tensor: Tensor | None
    factor: float


class Fp8Call(NamedTuple):
    """A checked call."""

    query: Tensor
    key: Tensor
    value: Tensor
    extras: Extras
    scalars: Scalars
    q_scale: Scale
    k_scale: Scale
    v_scale: Scale
    out_dtype: torch.dtype
    wide_dtype: torch.dtype
    is_eager: bool
    options: Options = Options()
    geometry: Geometry = Geometry((), 0, 0, 0, 0, 0, 0, 0, ())

    @property
    def sequences(self) -> tuple[int, ...]:
        offsets = self.extras.cu_seqlens_q
        return self.geometry.batch if offsets is None else (offsets.shape[0] - 1,)

    def converted(self, convert: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """The query, and the key and value unless they are a cache."""
        if self.extras.seq_lens is not None:
            return convert(self.query), self.key, self.value
        return convert(self.query), convert(self.key), convert(self.value)

    def stand_ins(self, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        """With the shapes of the wider tensors, and none of their memory."""
        entry = self.query.new_empty((), dtype=dtype)
        return self.converted(lambda tensor: entry.expand(tensor.shape))


class Widened(NamedTuple):
    """A call to make outside autocast, and what `finish` does to its output."""

    query: Tensor
    key: Tensor
    value: Tensor
    extras: Extras
    scalars: Scalars
    out_scale: Tensor | float
    out_dtype: torch.dtype

    def finish(self, result: Any, out: Tensor | None) -> Any:
        output, *per_row = result if isinstance(result, tuple) else (result,)
        if isinstance(self.out_scale, Tensor) or self.out_scale != 1:
            output = output.float() * self.out_scale
        output = output.to(self.out_dtype) if out is None else out.copy_(output)
        return (output, *per_row) if per_row else output


def is_operand(query: Any) -> bool:
    return isinstance(query, Tensor) and query.dtype == FP8_OPERAND


def _out_dtype(given: Any, out: Any) -> torch.dtype:
    if given is None:
        return out.dtype if isinstance(out, Tensor) and out.dtype in HALF_DTYPES else torch.bfloat16
    if not isinstance(given, torch.dtype) or given not in HALF_DTYPES:
        raise TypeError(f"out_dtype must be torch.bfloat16 or torch.float16, got {given!r}")
    return given


def _per_row(call: Fp8Call, scale: Tensor, kv_heads: int) -> Tensor:
    """A scale in fp32, to broadcast against the query and the output."""
    query, extras, geometry, offsets = call.query, call.extras, call.geometry, call.extras.cu_seqlens_q
    scale = scale.float()
    if is_known(scale.numel() == 1):
        return scale.reshape(())
    if is_known(scale.numel() == 0):  # there is no sequence or no head, and so nothing but zeros to multiply
        return scale.new_ones(())
    if not is_known(scale.shape[-1] == 1):
        scale = scale.repeat_interleave(geometry.heads // kv_heads, -1)
    if offsets is None:
        return scale[..., None, None] if extras.seq_lens is None else scale[..., None, :, None]
    if scale.dim() == 2 and not is_known(scale.shape[0] == 1):
        tokens = torch.arange(geometry.queries, device=query.device)
        # A count of boundaries stays inside the scales whatever the offsets hold.
        scale = scale[torch.searchsorted(offsets[1:-1].contiguous(), tokens, right=True)]
    return scale[..., None]


def check(query: Tensor, key: Any, value: Any, extras: Extras, scalars: Scalars, out: Any) -> Fp8Call:
    scales, is_paged = scalars.scales or Scales(), extras.seq_lens is not None
    check_tensor("query", query, None, (FP8_OPERAND,))
    check_tensor("key_cache" if is_paged else "key", key, query.device, (FP8_OPERAND,))
    check_tensor("value_cache" if is_paged else "value", value, query.device, (FP8_OPERAND,))
    tensors = [each for each in (query, key, value, *extras, *scales, out) if isinstance(each, Tensor)]
    if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
        raise ValueError("fp8 operands have no backward, but an argument requires a gradient; use torch.no_grad()")
    names = "q_scale", "k_scale", "v_scale"
    q_scale, k_scale, v_scale = [
        Scale(*split_scale(name, each, query)) for name, each in zip(names, scales, strict=False)
    ]

    out_dtype = _out_dtype(scales.out_dtype, out)
    dtype = out_dtype if q_scale.tensor is None and k_scale.tensor is None else _FINER[out_dtype]
    if isinstance(mask := extras.attn_mask, Tensor) and mask.dtype in HALF_DTYPES and mask.dtype != dtype:
        extras = extras._replace(attn_mask=mask.float())
    scalars, is_eager = scalars._replace(scales=None), not must_use_op(*tensors)
    call = Fp8Call(query, key, value, extras, scalars, q_scale, k_scale, v_scale, out_dtype, dtype, is_eager)
    *_, options, geometry = parse(*call.stand_ins(dtype), extras, scalars)
    call = call._replace(options=options, geometry=geometry)
    if out is not None:
        check_exactly("out", out, query.device, out_dtype, geometry.out_shape)
        if is_eager:
            check_writable(out, query, key, value, extras)
    heads = geometry.key_heads, geometry.key_heads, geometry.value_heads
    for name, (scale, _), kv_heads in zip(names, (q_scale, k_scale, v_scale), heads, strict=True):
        if scale is not None:
            check_tensor(name, scale, query.device, DTYPES)
            check_broadcasts_to(name, scale, (*call.sequences, kv_heads), "(sequences, KV heads)")
    return call


def widen(call: Fp8Call) -> Widened:
    geometry, scalars, dtype = call.geometry, call.scalars, call.wide_dtype
    query, key, value = call.converted(lambda tensor: tensor.to(dtype))
    factor: Tensor | float = call.q_scale.factor * call.k_scale.factor
    for scale, _ in (call.q_scale, call.k_scale):
        if scale is not None:
            factor = factor * _per_row(call, scale, geometry.key_heads)
    if isinstance(factor, Tensor):
        query = (query.float() * factor).to(dtype)
    elif factor != 1:
        given = default_scale(geometry.head_dim) if scalars.scale is None else scalars.scale
        scalars = scalars._replace(scale=check_number("scale", given) * factor)
    v_scale, v_factor = call.v_scale
    out_scale = v_factor if v_scale is None else _per_row(call, v_scale, geometry.value_heads)
    return Widened(query, key, value, call.extras, scalars, out_scale, call.out_dtype)
