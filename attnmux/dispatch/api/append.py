"""Writing new keys and values into a KV cache."""

import torch
from torch import Tensor

from attnmux._checks import check_flag
from attnmux._private import any_autocast
from attnmux.backends._kvcache import Cache
from attnmux.dispatch.inputs.autocast import cast_for_cache
from attnmux.dispatch.inputs.interception import must_use_op
from attnmux.dispatch.inputs.kvcache import check_append, split_scale
from attnmux.dispatch.ops import append


def _refuse_gradients(name: str, *caches: Tensor | None) -> None:
    if torch.is_grad_enabled() and any(isinstance(each, Tensor) and each.requires_grad for each in caches):
        raise ValueError(f"{name} is for inference only, but a cache requires a gradient; use torch.no_grad()")


def append_kv(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor | None,
    seq_lens: Tensor,
    *,
    cu_seqlens: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_interleaved: bool = False,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
) -> None:
    """Writes each sequence's new keys and values into its pages, from `seq_lens` on, which the caller then advances.

    Args:
        key: (B, S, Hk, D), or (T, Hk, D) with `cu_seqlens`.
        value: (B, S, Hk, Dv) or (T, Hk, Dv).
        key_cache: (pages, page_size, Hk, D), in key's dtype or an fp8 one, which saturates. Any strides.
        value_cache: (pages, page_size, Hk, Dv).
        block_table: (B, columns), each sequence's pages in order. None: a dense cache, whose row i is sequence i.
        seq_lens: (B,), the keys that each sequence has already.
        cu_seqlens: (B + 1,), where each sequence's tokens start.
        rotary_cos: (positions, R / 2). The first R elements of each key are rotated by its position in its sequence.
        rotary_sin: the same shape.
        rotary_interleaved: pairs element 2i with 2i + 1, and not i with i + R / 2.
        k_scale: divides the keys: a number, or a tensor with one element or one for each KV head.
        v_scale: the same for the values.

    Raises:
        ValueError, TypeError: an argument is wrong. Lengths, offsets and page numbers are checked on the CPU or with
            ATTNMUX_CHECK=1. Otherwise the tokens that have a place are written, and the next call on that GPU raises.

    Example:
        >>> key_cache, value_cache = torch.zeros(2, 4, 16, 2, 64)
        >>> key, value = torch.ones(2, 1, 1, 2, 64)  # one token, for a sequence that has 17
        >>> attnmux.append_kv(key, value, key_cache, value_cache, torch.tensor([[3, 0]]), torch.tensor([17]))
        >>> key_cache[:, :, 0, 0].nonzero().tolist()  # page 0, slot 1
        [[0, 1]]
    """
    k_tensor, k_factor = split_scale("k_scale", k_scale, key_cache)
    v_tensor, v_factor = split_scale("v_scale", v_scale, key_cache)
    tensors = key_cache, value_cache, block_table, seq_lens, k_tensor, v_tensor
    cache, optional = Cache(*tensors, k_factor, v_factor), (cu_seqlens, rotary_cos, rotary_sin)
    interleaved = check_flag("rotary_interleaved", rotary_interleaved)
    _refuse_gradients("append_kv", key_cache, value_cache)
    if any_autocast():
        key, value = cast_for_cache(key, key_cache), cast_for_cache(value, key_cache)
    if must_use_op(key, value, *tensors, *optional):
        check_append(key, value, cache, *optional)
        torch.ops.attnmux.append_kv.default(key.detach(), value.detach(), *cache, *optional, interleaved)
    else:
        append.run(key, value, cache, *optional, interleaved)


def write_kv(
    key: Tensor,
    value: Tensor | None,
    key_cache: Tensor,
    value_cache: Tensor | None,
    slots: Tensor,
    *,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
) -> None:
    """Writes each token's key and value at its slot of the cache.

    Args:
        key: (T, Hk, D).
        value: (T, Hk, Dv). None, with `value_cache` None, for a latent (MLA) cache, whose keys hold its values.
        key_cache: (pages, page_size, Hk, D), in key's dtype or an fp8 one, which saturates. Any strides.
        value_cache: (pages, page_size, Hk, Dv).
        slots: (T,), page * page_size + offset. A negative slot is padding. No other may come twice.
        k_scale: divides the keys: a number, or a tensor with one element or one for each KV head.
        v_scale: the same for the values.

    Raises:
        ValueError, TypeError: an argument is wrong. Slots are checked on the CPU or with ATTNMUX_CHECK=1. Otherwise
            the tokens that have a place are written, and the next call on that GPU raises.

    Example:
        >>> key_cache, value_cache = torch.zeros(2, 4, 16, 2, 64)
        >>> key, value = torch.ones(2, 3, 2, 64)
        >>> attnmux.write_kv(key, value, key_cache, value_cache, torch.tensor([49, -1, 2]))
        >>> key_cache[:, :, 0, 0].nonzero().tolist()  # pages, and offsets in them
        [[0, 2], [3, 1]]
    """
    k_tensor, k_factor = split_scale("k_scale", k_scale, key_cache)
    v_tensor, v_factor = split_scale("v_scale", v_scale, key_cache)
    tensors = key_cache, value_cache, slots, k_tensor, v_tensor
    _refuse_gradients("write_kv", key_cache, value_cache)
    if any_autocast():
        key, value = cast_for_cache(key, key_cache), cast_for_cache(value, key_cache)
    if must_use_op(key, value, *tensors):
        append.check_write_arguments(key, value, *tensors, k_factor, v_factor)
        value = None if value is None else value.detach()
        torch.ops.attnmux.write_kv.default(key.detach(), value, *tensors, k_factor, v_factor)
    else:
        append.run_write(key, value, *tensors, k_factor, v_factor)
