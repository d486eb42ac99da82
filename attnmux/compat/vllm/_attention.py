"""`paged_attention_v1` and `paged_attention_v2`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnmux._checks import check_count, check_exactly, check_length, check_number, check_shape, check_tensor
from attnmux.backends._index_errors import Fault, Kind, reject, report
from attnmux.backends._kvcache import read_faults
from attnmux.compat.vllm._cache import SCALES, check_tokens, scale_arguments, view_cache
from attnmux.compat.vllm._ops import registered
from attnmux.dispatch.inputs import context_parallel, values
from attnmux.dispatch.inputs.autocast import cast_for_cache
from attnmux.dispatch.inputs.overlap import check_apart
from attnmux.dispatch.planning.describe import Request
from attnmux.dispatch.planning.plan import plan_for
from attnmux.problem import DTYPES, INDEX_DTYPES, OPEN, PARTITION_KEYS, BlockSparse, Extras, Options, Partitions, Vllm


def _sparsity(heads: int, kv_heads: int, *numbers: int) -> BlockSparse | None:
    rank, local_blocks, stride, block_size, step = numbers
    if stride <= 1:
        return None
    check_count("blocksparse_block_size", block_size, 1)
    steps = (step, 0) if step >= 0 else (0, -step)
    return BlockSparse(block_size, local_blocks, stride, rank * (heads * steps[0] + kv_heads * steps[1]) + 1, *steps)


def _check_partitions(partitions: Partitions, query: Tensor, max_seq_len: int) -> None:
    sequences, heads, head_dim = query.shape
    check_tensor("max_logits", partitions.max_logits, query.device, (torch.float32,))
    check_shape("max_logits", partitions.max_logits, "(sequences, heads, partitions)", sequences, heads, None)
    shape, needed = tuple(partitions.max_logits.shape), -(-max_seq_len // PARTITION_KEYS)
    if shape[2] < needed:
        raise ValueError(f"max_logits needs {needed} partitions for a max_seq_len of {max_seq_len}, got {shape[2]}")
    check_exactly("exp_sums", partitions.exp_sums, query.device, torch.float32, shape)
    check_exactly("tmp_out", partitions.outputs, query.device, query.dtype, (*shape, head_dim))


def _attend(
    out: Tensor,
    exp_sums: Any,
    max_logits: Any,
    tmp_out: Any,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    slopes: Tensor | None,
    scale: float,
    sizes: list[int],
    *scales: Any,
) -> None:
    context_parallel.refuse("vLLM's paged attention")
    kv_heads, block_size, max_seq_len, is_v2, *sparsity = sizes
    check_tokens("query", query)
    sequences, heads, _ = query.shape
    check_exactly("out", out, query.device, query.dtype, tuple(query.shape))
    cache = view_cache(query, key_cache, value_cache, block_tables, seq_lens, scales)
    if (block_size, kv_heads) != cache.value.shape[1:3]:
        raise ValueError(
            f"block_size and num_kv_heads must be the cache's, {tuple(cache.value.shape[1:3])}, "
            f"got {(block_size, kv_heads)}"
        )
    if kv_heads == 0 or heads % kv_heads != 0:
        raise ValueError(f"num_kv_heads ({kv_heads}) must divide the heads of query ({heads})")
    check_tensor("block_tables", block_tables, query.device, INDEX_DTYPES)
    check_shape("block_tables", block_tables, "(sequences, blocks of a sequence)", sequences, None)
    check_tensor("seq_lens", seq_lens, query.device, INDEX_DTYPES)
    check_shape("seq_lens", seq_lens, "(sequences,)", sequences)
    if slopes is not None:
        check_tensor("alibi_slopes", slopes, query.device, DTYPES)
        check_shape("alibi_slopes", slopes, "(heads,)", heads)
    written = {"out": out}
    partitions = Partitions(max_logits, exp_sums, tmp_out) if is_v2 else None
    if partitions is not None:
        _check_partitions(partitions, query, max_seq_len)
        written |= {"exp_sums": exp_sums, "max_logits": max_logits, "tmp_out": tmp_out}
    sparse = _sparsity(heads, kv_heads, *sparsity)
    if values.checks_values(seq_lens):
        for fault in read_faults(OPEN, cache, None, torch.ones_like(seq_lens)):
            reject(fault, "block_tables" if fault.kind is Kind.PAGE else None)
        if (too_long := seq_lens.long() > max_seq_len).any():
            row = int(too_long.nonzero()[0])
            raise ValueError(f"seq_lens[{row}] is {int(seq_lens[row])}, but must not exceed max_seq_len, {max_seq_len}")
    for name, tensor in written.items():
        check_apart(name, tensor, [("query", query), ("key_cache", key_cache), ("value_cache", value_cache)])

    # Kernels hold each length to the table, so one that ends with the block of `max_seq_len` has them check that too.
    if (columns := max(-(-max_seq_len // max(block_size, 1)), 1)) < block_tables.shape[1]:
        cache = cache._replace(block_table=block_tables[:, :columns])
    overflow = None
    if partitions is not None and (room := max_logits.shape[2] * PARTITION_KEYS) < cache.capacity:
        overflow = Fault(Kind.LENGTH, seq_lens, seq_lens > room, room)  # that block reaches past the last partition
        cache = cache._replace(seq_lens=seq_lens.masked_fill(overflow.is_bad, -1))
    vllm = Vllm(sparse, partitions if is_v2 and max_logits.numel() else None)
    extras = Extras(
        alibi_slopes=slopes, seq_lens=cache.seq_lens, block_table=cache.block_table,
        k_scale=cache.k_scale, v_scale=cache.v_scale, vllm=vllm,
    )  # fmt: skip
    options = Options(scale=scale, enable_gqa=True, bottom_right=True, k_factor=cache.k_factor, v_factor=cache.v_factor)
    operands = query[:, None], cache.key, cache.value, extras
    plan = plan_for(Request(*operands, options))
    plan.start(*operands)
    torch.autograd.graph.increment_version(written.values())
    plan.kernels.forward(plan.call, *operands, out[:, None], False)
    if overflow is not None:  # last, to replace the kernel's report of -1
        report(overflow)


def _call_cast(attend: Callable[..., None], out: Any, exp_sums: Any, max_logits: Any, tmp_out: Any, *rest: Any) -> None:
    """A result in another dtype than the cache's is filled through a copy."""
    key_cache = rest[1]
    cast_out, cast_tmp_out, query = [cast_for_cache(each, key_cache, out) for each in (out, tmp_out, rest[0])]
    attend(cast_out, exp_sums, max_logits, cast_tmp_out, query, *rest[1:])
    for result, filled in ((out, cast_out), (tmp_out, cast_tmp_out)):
        if filled is not result:
            result.copy_(filled)


_attend_op = registered(
    "vllm_paged_attention",
    "Tensor(a!) out, Tensor(b!)? exp_sums, Tensor(c!)? max_logits, Tensor(d!)? tmp_out, Tensor query, "
    "Tensor key_cache, Tensor value_cache, Tensor block_tables, Tensor seq_lens, Tensor? alibi_slopes, float scale, "
    f"SymInt[] sizes, {SCALES}",
    _attend,
    _call_cast,
)
_SIZE_NAMES = (
    "num_kv_heads", "block_size", "max_seq_len", "tp_rank", "blocksparse_local_blocks", "blocksparse_vert_stride",
    "blocksparse_block_size", "blocksparse_head_sliding_step",
)  # fmt: skip


def _numbers(scale: Any, is_v2: bool, *sizes: Any) -> tuple[float, list[int]]:
    checked = [check_length(name, size) for name, size in zip(_SIZE_NAMES, sizes, strict=True)]
    return check_number("scale", scale), [*checked[:3], int(is_v2), *checked[3:]]


def paged_attention_v1(
    out: Tensor,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    scale: float,
    block_tables: Tensor,
    seq_lens: Tensor,
    block_size: int,
    max_seq_len: int,
    alibi_slopes: Tensor | None,
    kv_cache_dtype: str,
    k_scale: Tensor | float,
    v_scale: Tensor | float,
    tp_rank: int = 0,
    blocksparse_local_blocks: int = 0,
    blocksparse_vert_stride: int = 0,
    blocksparse_block_size: int = 64,
    blocksparse_head_sliding_step: int = 0,
) -> None:
    """Attention of one query for each sequence, (sequences, H, D), into `out`. Long sequences are split here too."""
    numbers = _numbers(
        scale, False, num_kv_heads, block_size, max_seq_len, tp_rank, blocksparse_local_blocks,
        blocksparse_vert_stride, blocksparse_block_size, blocksparse_head_sliding_step,
    )  # fmt: skip
    _attend_op(
        out, None, None, None, query, key_cache, value_cache, block_tables, seq_lens, alibi_slopes, *numbers,
        *scale_arguments(key_cache, kv_cache_dtype, k_scale, v_scale),
    )  # fmt: skip


def paged_attention_v2(
    out: Tensor,
    exp_sums: Tensor,
    max_logits: Tensor,
    tmp_out: Tensor,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    scale: float,
    block_tables: Tensor,
    seq_lens: Tensor,
    block_size: int,
    max_seq_len: int,
    alibi_slopes: Tensor | None,
    kv_cache_dtype: str,
    k_scale: Tensor | float,
    v_scale: Tensor | float,
    tp_rank: int = 0,
    blocksparse_local_blocks: int = 0,
    blocksparse_vert_stride: int = 0,
    blocksparse_block_size: int = 64,
    blocksparse_head_sliding_step: int = 0,
) -> None:
    """`paged_attention_v1`, which also leaves the softmax of each partition of 512 keys that a sequence reaches.

    Args:
        exp_sums: (sequences, H, partitions), the sum of exp(logit - the partition's largest).
        max_logits: the same shape, the partition's largest logit.
        tmp_out: (sequences, H, partitions, D), the partition's normalised output.
    """
    numbers = _numbers(
        scale, True, num_kv_heads, block_size, max_seq_len, tp_rank, blocksparse_local_blocks,
        blocksparse_vert_stride, blocksparse_block_size, blocksparse_head_sliding_step,
    )  # fmt: skip
    _attend_op(
        out, exp_sums, max_logits, tmp_out, query, key_cache, value_cache, block_tables, seq_lens, alibi_slopes,
        *numbers, *scale_arguments(key_cache, kv_cache_dtype, k_scale, v_scale),
    )  # fmt: skip
