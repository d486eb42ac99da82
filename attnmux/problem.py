"""What a call asks for, in the same terms whether it is dense, packed or paged.

`Options` holds the scalar arguments, `Extras` the optional tensors and `Geometry` the sizes. `Problem` is the part of
all three that decides which backends can serve the call.
"""

import enum
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

OPEN = -1  # a side of the band that has no limit
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
HALF_DTYPES = (torch.bfloat16, torch.float16)
FP8_OPERAND = torch.float8_e4m3fn  # the one fp8 dtype that a query may have; a cache may have any
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
INDEX_DTYPES = (torch.int32, torch.int64)
PARTITION_KEYS = 512  # in one part of `Partitions`
WIDEST_DECODING_HEAD = 256
TINY_LENGTH = 16
MOST_PACKED_DECODING_ROWS = 16  # `max_seqlen_q` times the heads for each KV head; a plan's key holds this comparison


class Feature(enum.Enum):
    """What a call may need of a kernel. Kernels list those that they support, so a new one is refused until claimed.

    Each has its wording in a refusal, and the slim build flag, if any, that leaves it out.
    """

    PAGED = "KV caches", "paged"
    PACKED = "packed sequences", "varlen"
    GRADIENTS = "gradients", "backward"
    CAUSAL = "causal attention", None
    WINDOW = "windows", "local"
    BOTTOM_RIGHT = "bottom-right causal with unequal lengths", None
    BOOL_MASK = "bool masks", "mask"
    TILE_MASK = "a TileMask", "mask"
    FLOAT_MASK = "float masks", "bias"
    DISTANCE_BIAS = "a bias by distance", "bias"
    MASK_GRADIENT = "the gradient of a mask", None
    DROPOUT = "dropout", "dropout"
    SOFTCAP = "softcap", "softcap"
    ALIBI = "alibi_slopes", "alibi"
    SINKS = "sinks", "sinks"
    MAX_LOGIT = "return_max_logit", None
    FP8_CACHE = "fp8 caches", "fp8"
    SCALED_CACHE = "k_scale or v_scale", None
    LEFT_PADDING = "cache_leftpad", None
    FIXED_SPLITS = "num_splits", None
    TREE = "tree_mask", None
    VLLM = "vLLM's paged attention", None
    CACHE_WRITES = "writes to a cache", None
    JVP = "forward-mode AD", "jvp"
    TRANSFORMS = "derivatives that only autograd can take, such as second ones", None

    def __init__(self, words: str, slim_flag: str | None) -> None:
        self.words, self.slim_flag = words, slim_flag
        self.rank = len(type(self).__members__)  # its place in a list of refusals


BAND = frozenset({Feature.CAUSAL, Feature.WINDOW, Feature.BOTTOM_RIGHT})
PLAIN = BAND | {Feature.GRADIENTS}  # all that needs no tensor beyond query, key and value, and changes no score
UNMASKED = PLAIN | {Feature.JVP, Feature.MAX_LOGIT}  # what our kernels serve with no instance for masks
SCORE_CHANGES = frozenset({Feature.SOFTCAP, Feature.ALIBI, Feature.SINKS})
MASKS = frozenset({Feature.BOOL_MASK, Feature.FLOAT_MASK, Feature.MASK_GRADIENT})


class Options(NamedTuple):
    """The scalar arguments, checked, under their names in the ops' schemas. Causal and window are one band."""

    dropout_p: float = 0.0
    scale: float | None = None
    enable_gqa: bool = False
    left: int = OPEN
    right: int = OPEN
    bottom_right: bool = False
    softcap: float | None = None
    return_lse: bool = False
    deterministic: bool = False
    backend: str | None = None  # names joined by commas
    num_splits: int = 0  # 0 leaves the choice to the kernel
    k_factor: float = 1.0  # a cache's scales, where they are numbers
    v_factor: float = 1.0
    return_max_logit: bool = False
    precision: str | None = None  # a permission, so no `Feature`: no backend refuses a call for it
    # `attn_mask` is (..., 1, queries + keys - 1): what to add to each diagonal of the scores, from the bottom left on.
    by_distance: bool = False


class BlockSparse(NamedTuple):
    """Keeps a sequence's last `local_blocks` blocks of keys, and those whose index plus an offset divides by `stride`.

    The offset is `first_offset + head * head_step + kv_head * kv_head_step`.
    """

    block_size: int
    local_blocks: int
    stride: int
    first_offset: int
    head_step: int
    kv_head_step: int


class Partitions(NamedTuple):
    """The attention of one query over each run of PARTITION_KEYS keys. Runs past a length are not written."""

    max_logits: Tensor  # (sequences, heads, runs)
    exp_sums: Tensor  # of the logits minus their maximum
    outputs: Tensor  # (sequences, heads, runs, Dv), normalised


class Vllm(NamedTuple):
    """What only vLLM's paged attention has. Its key cache also has D cut in two: (..., D / x, x)."""

    sparse: BlockSparse | None = None
    partitions: Partitions | None = None


class Extras(NamedTuple):
    """The optional tensors, under their names in the ops' schemas."""

    attn_mask: Tensor | None = None
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    rng_state: Tensor | None = None  # int64 (seed, offset), present only with dropout
    cu_seqlens_q: Tensor | None = None  # n + 1 offsets, present only when the tensor holds n packed sequences
    cu_seqlens_k: Tensor | None = None
    # With `seq_lens`, the call is paged: its key and value are caches, (pages, page size, KV heads, width).
    seq_lens: Tensor | None = None
    block_table: Tensor | None = None  # (sequences, columns); without one, sequence i has the one page i
    seq_starts: Tensor | None = None  # the slots of left padding, which `seq_lens` counts too
    k_scale: Tensor | None = None  # one element, or one for each KV head
    v_scale: Tensor | None = None
    tree_mask: Tensor | None = None  # for each query, which of its sequence's new tokens it sees
    vllm: Vllm | None = None
    tile_mask: Tensor | None = None  # a TileMask, in place of `attn_mask`: see backends/_tile_mask.py
    tile_bits: Tensor | None = None


NO_EXTRAS = Extras()
# Takes every field, as one tuple, in half the host time of the class's own constructor.
all_extras: Callable[[tuple[Any, ...]], Extras] = functools.partial(tuple.__new__, Extras)


class Geometry(NamedTuple):
    """The sizes of a call after broadcasting. Packed sequences count as one, with no batch dimension."""

    batch: tuple[int, ...]  # the dimensions before the heads
    heads: int
    key_heads: int
    value_heads: int
    queries: int
    keys: int  # on a cache, the slots that a sequence's pages can hold
    head_dim: int
    value_dim: int
    out_shape: tuple[int, ...]

    def outline(self, extras: Extras) -> "Outline":
        axis = length_axis(extras)
        return Outline(*self[:4], axis, self.out_shape[:axis], self.out_shape[axis + 1 :])


class Outline(NamedTuple):
    """What a `Geometry` has in common with those of other lengths."""

    batch: tuple[int, ...]
    heads: int
    key_heads: int
    value_heads: int
    length_axis: int
    out_before: tuple[int, ...]  # the output's sizes on each side of that axis
    out_after: tuple[int, ...]

    def out_shape(self, query: Tensor) -> tuple[int, ...]:
        return (*self.out_before, query.shape[self.length_axis], *self.out_after)


class Problem(NamedTuple):
    """All that a backend may base a refusal on. It holds no length, so one choice serves every length."""

    device: torch.device
    dtype: torch.dtype
    head_dim: int
    value_dim: int
    features: frozenset[Feature] = frozenset()
    cache_dtype: torch.dtype | None = None
    allowed: str | None = None  # the backends that the user has named, joined by commas
    positive_scale: bool = True
    empty: bool = False  # some dimension is 0
    single: bool = False  # there is one query, or one key
    unequal: bool = False  # the queries and the keys differ in number, off a cache
    large: bool = False  # a length passes 2^15, batch or heads reach 2^16, or a tensor may reach 2^31 elements
    large_mask: bool = False  # with the band written into it, the mask reaches 2^31 elements
    wide_mask: bool = False  # the mask is fp32, and the query has 16 bits
    huge: bool = False  # beyond what our own kernels count in 32 bits
    many_threads: bool = False  # a launch of the portable kernels may reach 2^32 threads
    decoding: bool = False  # so few queries that the decode kernel is preferred; if dense, on many keys
    splitting: bool = False  # off a cache, so few queries that their keys should be split
    short_and_wide: bool = False  # the head dim is above 256, and the keys are too few to pay for the prefill kernels
    tiny: bool = False  # there are very many heads, each with at most `TINY_LENGTH` queries and keys
    long: bool = False  # where 8 bits are permitted: so many keys for each of so many queries that they pay
    fp8_operands: bool = False  # in which `dtype` is that of the output

    @property
    def is_masked(self) -> bool:
        return not self.features.isdisjoint((Feature.BOOL_MASK, Feature.FLOAT_MASK))

    def needing(self, *features: Feature) -> "Problem":
        return self._replace(features=self.features.union(features))

    def on_cache(self, dtype: torch.dtype) -> "Problem":
        fp8 = [Feature.FP8_CACHE] if dtype in FP8_DTYPES else []
        return self.needing(Feature.PAGED, *fp8)._replace(cache_dtype=dtype)


def band_features(left: int, right: int, bottom_right: bool) -> list[Feature]:
    used = {
        Feature.CAUSAL: right == 0,
        Feature.WINDOW: left != OPEN or right > 0,
        Feature.BOTTOM_RIGHT: bottom_right and right == 0,
    }
    return [feature for feature, is_used in used.items() if is_used]


def default_scale(head_dim: int) -> float:
    return 1 / math.sqrt(max(head_dim, 1))


def any_mask(extras: Extras) -> Tensor | None:
    """`attn_mask`, or the TileMask's table. In both, the sizes before the last two count the planes."""
    return extras.attn_mask if extras.tile_mask is None else extras.tile_mask


def length_axis(extras: Extras) -> int:
    """Dense tensors have the heads before the tokens; packed and paged ones, after."""
    return -2 if extras.cu_seqlens_q is None and extras.seq_lens is None else -3


def lse_shape(out_shape: tuple[int, ...], extras: Extras) -> tuple[int, ...]:
    """The shape of the LSE that goes with an output. The row statistics have one more dimension, of 2."""
    return out_shape[:-1] if length_axis(extras) == -2 else (*out_shape[:-3], out_shape[-2], out_shape[-3])


def stats_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the row statistics and the LSE for inputs of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32
