"""The tile table: which images each architecture gets, and the shape of each."""

from dataclasses import dataclass, replace
from typing import Any

from tools.targets import GPUS

DTYPES = ("bfloat16", "float16", "float32")
MAX_HEAD_DIM = 512
MASK_CELL = 64  # the side of a cell in a mask's table, which tiles and steps divide where there are features
_OWNERS_OF_KEYS = ("key_value_gradients", "key_gradient", "value_gradient", "list_by_keys")


@dataclass(frozen=True)
class Tile:
    """All that one image fixes, but for its dtype. The kernels take it as a compile-time argument."""

    kernel: str
    rows: int  # queries, or keys, that a program owns
    step: int  # positions of the other axis in one turn of its loop
    warps: int
    stages: int
    edge_stages: int | None = None  # of the masked loop, if it differs
    waves: int = 0  # that must fit a SIMD. On AMD, from 2 on, sums also stay out of the accumulation registers
    columns: int = 0  # of the result that a program sums
    depth: int = 0  # columns in one pass of Q K^T; 0 when a head is held whole. In fp32 it decides the scores' bits
    stage_side: int = 0  # of the tiles of scores in memory, if it uses a stage (kernels/stage.py)
    inner_loop: bool = True  # whether steps that need no mask have a loop of their own
    has_ptx: bool = False  # whether the GPU is NVIDIA's
    splits_fp32: bool = False  # into three bf16 parts, for the matrix units
    widens_fp16: bool = False  # to fp32, for a matrix unit that would read its denormals as zero
    repeats_values: bool = False  # past their width, where a masked load costs a branch and four moves
    has_features: bool = False  # whether it serves masks, packed sequences, dropout, softcap, ALiBi and sinks
    # If not 0, it serves only calls up to this size. The first tile that fits is taken.
    most_width: int = 0
    most_queries: int = 0
    most_keys: int = 0

    @property
    def name(self) -> str:
        limits = {"w": self.most_width, "q": self.most_queries, "k": self.most_keys}
        return self.kernel + "".join(f"_{letter}{limit}" for letter, limit in limits.items() if limit)

    @property
    def owns_queries(self) -> bool:
        return not any(self.kernel == name for name in _OWNERS_OF_KEYS)

    @property
    def sums(self) -> int:
        return 2 if self.kernel == "key_value_gradients" or self.kernel == "jvp" else 1


Shape = tuple[int, ...]  # rows, step, warps, stages, and perhaps edge stages and waves


def _held(head_dim: int, forward: Shape, query: Shape, *keys: Shape) -> list[Tile]:
    """One shape in `keys` sums dK and dV together, and two sum them apart."""
    key_kernels = ["key_value_gradients"] if len(keys) == 1 else ["key_gradient", "value_gradient"]
    shapes = zip(["forward", "query_gradient", *key_kernels], [forward, query, *keys], strict=True)
    return [replace(Tile(kernel, *shape), columns=head_dim) for kernel, shape in shapes]  # type: ignore[arg-type]


def _wide(shape: Shape, columns: int, depth: int) -> list[Tile]:
    """Serves any head dim: the programs of a tile share out its columns, and each computes all of its scores."""
    tiles = _held(columns, shape, shape, shape)
    return [replace(tile, columns=columns // tile.sums, depth=depth, inner_loop=False) for tile in tiles]


def _jvp(columns: int, shape: Shape, depth: int = 0) -> Tile:
    return replace(Tile("jvp", *shape), columns=columns, depth=depth, inner_loop=not depth)  # type: ignore[arg-type]


def _with(tiles: list[Tile], kernel: str, **changes: Any) -> list[Tile]:
    return [replace(tile, **changes) if tile.kernel == kernel else tile for tile in tiles]


# Head dim -> tiles, for 16-bit elements.
_HOPPER = {
    64: _held(64, (128, 64, 8, 3), (128, 64, 8, 3), (64, 64, 4, 3)),
    128: _held(128, (128, 128, 8, 3), (128, 64, 8, 3), (128, 64, 8, 3)),
    256: _held(256, (128, 64, 8, 2), (128, 32, 8, 3), (128, 32, 8, 2), (128, 64, 8, 2)),
    512: _wide((64, 64, 4, 2), 256, 64),
}
_AMPERE = {
    64: _held(64, (128, 64, 4, 3), (64, 64, 4, 3), (64, 64, 4, 2)),
    128: _held(128, (128, 64, 8, 3), (128, 32, 8, 3), (64, 32, 4, 2)),
    256: _held(256, (64, 32, 4, 2), (64, 16, 4, 2), (64, 16, 4, 2), (64, 32, 4, 2)),
    512: _wide((64, 32, 4, 2), 256, 64),
}
_SMALL_NVIDIA = _AMPERE | {
    128: _held(128, (128, 32, 8, 3), (64, 32, 4, 2), (64, 32, 4, 2)),
    256: _held(256, (64, 32, 4, 2), (64, 16, 4, 1), (64, 16, 4, 1), (64, 16, 4, 2)),
}
_BLACKWELL = {
    64: _held(64, (128, 64, 4, 2), (128, 64, 4, 2), (128, 64, 8, 2)),
    128: _held(128, (128, 64, 8, 2), (128, 64, 8, 2), (128, 32, 8, 2)),
    256: _held(256, (128, 32, 8, 2), (128, 32, 8, 1), (128, 32, 8, 1), (128, 32, 8, 2)),
    512: _wide((64, 32, 4, 1), 128, 64),
}
# AMD's rows were chosen by the counts that `make audit` prints.
_CDNA = {
    64: _held(64, (128, 64, 4, 2, 1, 2), (128, 32, 4, 2, 1, 2), (64, 32, 4, 2, 1, 2)),
    128: _held(128, (128, 32, 4, 2, 1, 2), (64, 32, 4, 2, 1, 2), (64, 32, 4, 1, 1, 2)),
    256: _held(256, (64, 32, 4, 1), (64, 16, 4, 1), (64, 16, 4, 1)),
    512: _wide((64, 32, 4, 1), 256, 64),
}
_CDNA4 = _CDNA | {
    64: _held(64, (128, 64, 4, 2, 1, 2), (128, 32, 4, 2, 1, 2), (128, 32, 4, 2, 1, 2)),
    128: _with(
        _held(128, (256, 64, 8, 2, 1, 2), (128, 32, 8, 2, 1, 2), (128, 16, 8, 2, 1, 2)), "forward", repeats_values=True
    ),
}
_RDNA4 = {
    64: _held(64, (64, 32, 4, 1), (64, 32, 4, 1), (64, 16, 4, 1)),
    128: _with(_held(128, (64, 32, 4, 1), (64, 16, 4, 1), (64, 32, 4, 1), (64, 16, 4, 1)), "key_gradient", depth=64),
    512: _wide((64, 32, 4, 1), 128, 32),
}
# Its operands take twice the registers, so a program cannot hold its own rows of a head of 128.
_RDNA3 = _RDNA4 | {
    64: _held(64, (64, 32, 4, 1), (64, 16, 4, 1), (64, 16, 4, 1), (64, 16, 4, 1)),
    128: [replace(tile, depth=32, inner_loop=False) for tile in _held(128, *[(64, 32, 4, 1)] * 4)],
}
_FLOAT32 = {
    64: _held(64, (64, 32, 4, 1), (64, 32, 4, 1), (64, 16, 4, 1)),
    512: _wide((64, 32, 4, 1), 128, 32),
}
_HOPPER_FLOAT32 = {
    64: _with(_held(64, *[(64, 64, 4, 1)] * 3), "forward", waves=3),
    512: [replace(tile, depth=64) for tile in _held(128, (64, 64, 4, 1), *[(128, 64, 8, 1)] * 3)],
}
# From 64 rows on, MMAs go to tensor memory, which cannot hold the six parts of each.
_BLACKWELL_FLOAT32 = {
    64: _held(64, (32, 32, 4, 1), (32, 32, 4, 1), (32, 16, 4, 1)),
    512: _wide((32, 32, 4, 1), 128, 32),
}
_RDNA_FLOAT32 = {512: _wide((32, 32, 4, 1), 64, 16)}

# A GPU's `triton_tiles` -> the table for 16-bit elements, and that for fp32.
TABLES = {
    "ampere": (_AMPERE, _FLOAT32),
    "small_nvidia": (_SMALL_NVIDIA, _FLOAT32),
    "hopper": (_HOPPER, _HOPPER_FLOAT32),
    "blackwell": (_BLACKWELL, _BLACKWELL_FLOAT32),
    "cdna": (_CDNA, _FLOAT32),
    "cdna4": (_CDNA4, _FLOAT32),
    "rdna3": (_RDNA3, _RDNA_FLOAT32),
    "rdna4": (_RDNA4, _RDNA_FLOAT32),
}

# The same for the forward-mode derivative, which joins the plain sets of these head dims. It holds twice what forward
# does. Only Hopper's 16-bit tiles were timed. The rest follow their spills, of which AMD's 16-bit ones have none.
_JVP_FLOAT32 = {64: _jvp(64, (64, 16, 4, 1)), 512: _jvp(64, (64, 32, 4, 1), 32)}
_JVP_SMALL_FLOAT32 = {64: _jvp(64, (32, 16, 4, 1)), 512: _jvp(64, (32, 16, 4, 1), 16)}
_JVP_IN_PASSES = _jvp(64, (64, 16, 4, 1), 32)
JVP_TABLES = {
    "ampere": ({64: _jvp(64, (128, 32, 8, 3)), 128: _jvp(128, (128, 32, 8, 2))}, _JVP_FLOAT32),
    "small_nvidia": ({64: _jvp(64, (64, 32, 4, 2)), 128: _jvp(128, (128, 32, 8, 2))}, _JVP_FLOAT32),
    "hopper": ({64: _jvp(64, (128, 64, 8, 3)), 128: _jvp(128, (128, 64, 8, 2))}, _JVP_FLOAT32),
    "blackwell": ({64: _jvp(64, (128, 64, 8, 2)), 128: _jvp(128, (128, 32, 8, 2))}, _JVP_SMALL_FLOAT32),
    "cdna": ({64: _jvp(64, (128, 32, 4, 1, 1, 2)), 128: _jvp(128, (64, 32, 4, 2, 1))}, _JVP_FLOAT32),
    "cdna4": ({64: _jvp(64, (128, 32, 4, 1, 1, 2)), 128: _jvp(128, (128, 32, 8, 1, 1, 2))}, _JVP_FLOAT32),
    "rdna3": ({64: _JVP_IN_PASSES, 128: _JVP_IN_PASSES}, _JVP_SMALL_FLOAT32),
    "rdna4": ({64: _jvp(64, (64, 16, 4, 1)), 128: _JVP_IN_PASSES}, _JVP_SMALL_FLOAT32),
}


@dataclass(frozen=True)
class ImageSet:
    """The images that serve one dtype up to a head dim, for plain calls or for those with features."""

    architecture: str
    dtype: str
    head_dim: int
    tiles: tuple[Tile, ...]

    @property
    def has_features(self) -> bool:
        return self.tiles[0].has_features

    @property
    def name(self) -> str:
        return f"{'features_' if self.has_features else ''}{self.dtype}_{self.head_dim}"


_PRE_PASSES = [
    Tile("classify_tiles", MASK_CELL, MASK_CELL, warps=4, stages=1),
    *(Tile(kernel, 256, 0, warps=4, stages=1) for kernel in ("list_by_queries", "list_by_keys", "bound_sequences")),
]


def _with_features(plain: list[Tile]) -> list[Tile]:
    """One loop with a branch for each feature. Smaller tiles leave those registers, and compile faster."""

    def shrink(tile: Tile) -> Tile:
        step = min(tile.step, MASK_CELL if tile.kernel == "forward" and tile.columns <= 128 else 32)
        stages = min(tile.edge_stages or tile.stages, 2)
        if tile.splits_fp32 and tile.depth:  # each step splits the tile's own rows again, so a long one pays if it fits
            step = tile.step if tile.kernel in ("forward", "value_gradient") else step
            stages = 2 if step < tile.step else 1
        return replace(tile, rows=min(tile.rows, MASK_CELL), step=step, warps=4, stages=stages, waves=0)

    tiles = [shrink(tile) for tile in plain if tile.kernel != "jvp"]
    mask_gradient = replace(tiles[1], kernel="mask_gradient", step=min(tiles[1].step, 32), stages=1)
    return [replace(tile, inner_loop=False, has_features=True) for tile in (*tiles, mask_gradient, *_PRE_PASSES)]


def _with_merge(tiles: list[Tile]) -> list[Tile]:
    """Its programs share out the columns as forward's do."""
    own, *others = tiles
    merge = Tile("merge_splits", 1, 8, 1, 1, columns=own.columns, depth=own.depth, has_features=own.has_features)
    return [own, merge, *others]


def _stage(wide: Tile, is_hopper: bool) -> list[Tile]:
    """The images that work on a stage, for the set with this forward tile. A plain set has the products for both."""
    forward = replace(wide, kernel="staged_forward", stage_side=wide.rows)
    square = replace(forward, step=wide.rows, waves=3 if is_hopper else 0)
    narrow = replace(square, columns=64)
    tiles = [replace(forward, rows=16, stages=2, most_queries=16)] if is_hopper else []
    if is_hopper and not wide.has_features:  # which pads such heads less
        tiles += [replace(tile, most_width=192) for tile in _with_merge([narrow])]
    tiles += [forward, replace(square, kernel="stage_scores"), replace(wide, kernel="row_deltas", rows=16)]
    if wide.has_features:
        return [*tiles, replace(square, kernel="mask_gradient", waves=0)]
    return [*tiles, replace(narrow if is_hopper else forward, kernel="stage_products")]


def _with_stage(tiles: list[Tile], stage: list[Tile], is_wide: bool) -> list[Tile]:
    """A narrow head has it only for backward with features. Packed sequences and the smallest tiles stay fused."""
    has_features = tiles[0].has_features
    if not is_wide:
        wanted = ("stage_scores", "row_deltas", "mask_gradient") if has_features else ("stage_products",)
        stage = [tile for tile in stage if tile.kernel in wanted]
    replaced = ("mask_gradient",) if has_features else ("query_gradient", *_OWNERS_OF_KEYS) if is_wide else ()
    return [*(tile for tile in tiles if tile.kernel not in replaced or tile.most_width), *stage]


def _hopper_small(dtype: str, head_dim: int, usual: Tile) -> list[Tile]:
    """For calls that would mostly pad the usual tiles, which in fp32 costs the most. `usual` is forward's."""

    def limited(tiles: list[Tile], width: int, tokens: int = 0) -> list[Tile]:
        changes: dict[str, Any] = {"most_width": width, "most_queries": tokens, "most_keys": tokens}
        changes |= {"inner_loop": False, "splits_fp32": usual.splits_fp32, "has_features": usual.has_features}
        return [replace(tile, **changes) for tile in tiles]

    def narrow(width: int, tokens: int, *shapes: Shape) -> list[Tile]:
        tiles = _held(width, *shapes)
        tiles += [replace(tiles[1], kernel="mask_gradient")] * usual.has_features
        return limited(tiles if tokens else _with_merge(tiles), width, tokens)  # so few keys are never split

    one_warp, short_step = (16, 16, 1, 1), (64, 32, 4, 1)
    if dtype != "float32":
        return limited(_held(64, one_warp, one_warp, one_warp), 0, 16) if head_dim == 64 else []
    few_queries = [replace(tile, most_queries=16) for tile in _with_merge([replace(usual, rows=16, stages=2, waves=0)])]
    if head_dim > 64:
        one_tile = replace(usual, step=32, stages=2, most_queries=64)
        return few_queries if usual.has_features else [*few_queries, one_tile]
    return [
        *narrow(64, 32, one_warp, one_warp, (32, 16, 2, 1)),
        *few_queries,
        *narrow(32, 0, short_step, short_step, short_step if usual.has_features else (64, 16, 4, 1)),
    ]


def image_sets(architecture: str) -> list[ImageSet]:
    gpu = GPUS[architecture]
    half, single = (
        {dim: [*table[dim], jvp[dim]] if dim in jvp else table[dim] for dim in table}
        for table, jvp in zip(TABLES[gpu.triton_tiles], JVP_TABLES[gpu.triton_tiles], strict=True)
    )
    splits = gpu.platform == "cuda"  # NVIDIA's matrix units take no exact fp32
    # Folding the LSE into one FMA, as backward's inner loop does, is too coarse for fp32.
    single = {dim: [replace(tile, inner_loop=False, splits_fp32=splits) for tile in single[dim]] for dim in single}
    widened = {dim: [replace(tile, widens_fp16=True, stages=1, waves=0) for tile in half[dim]] for dim in half}
    float16 = widened if gpu.flushes_denormals else half
    is_hopper = gpu.triton_tiles == "hopper"
    if is_hopper:  # where `hopper` serves those calls, and the build has no time to spare
        float16 = {dim: tiles for dim, tiles in float16.items() if dim != 256}
    tables = {"bfloat16": half, "float16": float16, "float32": single}

    def image_set(dtype: str, head_dim: int, tiles: list[Tile], has_features: bool) -> ImageSet:
        usual = _with_merge(_with_features(tiles) if has_features else tiles)
        small = _hopper_small(dtype, head_dim, usual[0]) if is_hopper else []
        every = [*small, *usual]
        if dtype == "float32" and (is_hopper or usual[0].depth):
            wide = _with_features(single[MAX_HEAD_DIM]) if has_features else single[MAX_HEAD_DIM]
            every = _with_stage(every, _stage(wide[0], is_hopper), head_dim == MAX_HEAD_DIM)
        every = [replace(tile, has_ptx=gpu.platform == "cuda") for tile in every]
        return ImageSet(architecture, dtype, head_dim, tuple(every))

    return [
        image_set(dtype, head_dim, tiles, has_features)
        for has_features in (False, True)
        for dtype in DTYPES
        for head_dim, tiles in tables[dtype].items()
        if not (has_features and head_dim == 256)  # it would spill registers, and make as many MMAs as the wide one
    ]
