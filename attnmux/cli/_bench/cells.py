"""The benchmark's cells, as data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import product
from typing import Any, Literal

import torch

from attnmux.cli._common import UsageError

FORWARD, BACKWARD = "forward", "backward"
AUTOGRAD = "autograd"  # a forward call that records its graph
SWEEP = "sweep"  # whose cells are drawn at random
EIGHT_BIT = "8bit"  # the suite whose rows are judged by their relative L1 error
# The masks that people write for FlexAttention, by their short names.
PATTERNS = {
    "docs": "documents",
    "prefix": "prefix-LM",
    "sinks": "window with sinks",
    "near2d": "2-D neighbourhood",
    "near3d": "3-D neighbourhood",
    "diffusion": "block diffusion",
}

Length = int | tuple[int, int]  # a range is drawn from log-uniformly


@dataclass(frozen=True)
class Traffic:
    """A batch that an engine sends."""

    requests: tuple[tuple[int, Length, Length], ...]  # so many, of so many queries, on so many keys with the new ones
    layout: Literal["side by side", "two pools", "latent"] = "side by side"  # of each head's keys and values
    table_width: int = 8192  # or as the longest request needs
    num_splits: int | None = None
    trees: bool = False  # each request's queries are the nodes of a binary tree
    shared_keys: int = 0  # before every request's own, which takes a second call and a merge

    def describe(self) -> str:
        def words(length: Length) -> str:
            return str(length) if isinstance(length, int) else f"{length[0]}..{length[1]}"

        parts = [
            " + ".join(f"{count} x {words(queries)} on {words(keys)}" for count, queries, keys in self.requests),
            self.shared_keys and f"{self.shared_keys} shared keys",
            self.trees and "binary trees",
            self.num_splits and f"num_splits {self.num_splits}",
            self.layout != "side by side" and self.layout,
        ]
        return ", ".join(str(part) for part in parts if part)


@dataclass(frozen=True)
class Cell:
    name: str
    suite: str
    batch: int
    heads: int
    queries: int
    head_dim: int
    kv_heads: int = 0  # this and the next two default to their query-side twins
    keys: int = 0
    value_dim: int = 0
    causal: bool = False
    window: int | None = None  # keys to the left of the diagonal, in a causal cell
    softcap: float | None = None
    dropout: float = 0.0
    mask: str | None = None  # "causal" from the bottom right, "key padding", "left padding", or one of PATTERNS
    prepared: bool = False  # we get the mask as a TileMask
    hidden: float | Literal["min"] | None = None  # makes the mask a float one, with this where it hides a key
    bias: bool = False
    bias_batch: int = 1
    autocast: bool = False  # with the bias in float32
    spread: float = 1.0  # multiplies the query, which makes the scores peaked
    alibi: bool = False
    sinks: bool = False
    max_logit: bool = False
    deterministic: bool = False
    tangents: bool = False  # of query, key and value, through torch.func.jvp
    eight_bit: Literal["fp8 operands", "precision 8bit"] | None = None
    lengths: tuple[int, int] | None = None  # of the packed sequences that fill the one batch entry of a causal cell
    page: int = 0  # the page size, in a cell that decodes over a paged cache
    ragged: bool = False  # its sequences have from 16 keys to all
    cache_dtype: torch.dtype | None = None
    vllm: bool = False  # in vLLM's layout, through paged_attention_v2
    traffic: Traffic | None = None  # which then stands for the batch and the lengths
    grows: Literal["lengths", "keys"] | None = None  # what is one longer in each timed call than in the last
    dtype: torch.dtype | None = None  # bfloat16 on a GPU and float32 on the CPU, unless given
    passes: tuple[str, ...] = (FORWARD, BACKWARD)
    family: str | None = None  # in the sweep

    def __post_init__(self) -> None:
        for name, twin in (("kv_heads", self.heads), ("keys", self.queries), ("value_dim", self.head_dim)):
            object.__setattr__(self, name, getattr(self, name) or twin)

    @property
    def changes_scores(self) -> bool:
        """True beyond full and causal attention."""
        return bool(self.window is not None or self.softcap or self.mask or self.bias)

    @property
    def trains_bias(self) -> bool:
        """Then forward is timed as in training too, because that decides which kernels can serve it."""
        return self.bias and BACKWARD in self.passes

    @property
    def trains_forward(self) -> bool:
        """Whether forward's inputs require gradients."""
        return self.trains_bias or (self.suite == SWEEP and BACKWARD in self.passes)

    def plain(self) -> "Cell":
        """The same shapes and scores, without the features that only add work."""
        cell = replace(self, cache_dtype=None, vllm=False, tangents=False, eight_bit=None)
        return replace(cell, softcap=None, dropout=0.0, alibi=False, sinks=False, max_logit=False, deterministic=False)

    def grown(self, tokens: int) -> "Cell":
        return replace(self, queries=self.queries + tokens * (self.grows == "lengths"), keys=self.keys + tokens)

    def describe(self) -> str:
        def pair(first: int, second: int) -> str:
            return str(first) if first == second else f"{first}:{second}"

        hidden = "" if self.hidden is None else " of finfo.min" if self.hidden == "min" else f" of {self.hidden:g}"
        parts = [
            self.traffic.describe() if self.traffic else f"B{self.batch}",
            f"H{pair(self.heads, self.kv_heads)}",
            not self.traffic and f"S{pair(self.queries, self.keys)}",
            f"d{pair(self.head_dim, self.value_dim)}",
            self.causal and "causal",
            self.window is not None and f"window ({self.window}, 0)",
            self.softcap and f"softcap {self.softcap:g}",
            self.dropout and f"dropout {self.dropout:g}",
            self.mask and f"{self.mask} mask{hidden}",
            self.prepared and "prepared",
            self.bias and ("bias with its gradient" if self.trains_bias else "bias"),
            self.bias_batch > 1 and "for each batch entry",
            self.autocast and "in float32 under autocast",
            self.spread != 1 and f"spread {self.spread:g}",
            self.alibi and "ALiBi",
            self.max_logit and "largest scores",
            self.sinks and "sinks",
            self.deterministic and "deterministic",
            self.tangents and "with tangents",
            self.eight_bit,
            self.lengths and f"packed lengths {self.lengths[0]} to {self.lengths[1]}",
            self.page and f"pages of {self.page}",
            self.ragged and "ragged",
            self.cache_dtype and f"{str(self.cache_dtype).removeprefix('torch.')} cache",
            self.vllm and "vLLM's layout",
            self.grows and f"growing {self.grows}",
            self.dtype and str(self.dtype).removeprefix("torch."),
        ]
        return ", ".join(str(part) for part in parts if part)


def _dense(head_dim: int, kind: str, length: int) -> Cell:
    name = f"d{head_dim}-{kind}-{length // 1024}k"
    return Cell(name, "dense", 16384 // length, 2048 // head_dim, length, head_dim, causal=kind == "causal")


def _decode(batch: int, keys: int) -> Cell:
    return Cell(f"decode-{batch}x{keys // 1024}k", "decode", batch, 32, 1, 128, 8, keys, passes=(FORWARD,))


def _paged(name: str, batch: int, keys: int, **changes: Any) -> Cell:
    return replace(_decode(batch, keys), name=name, page=16, **changes)


def _serving(
    name: str, traffic: Traffic, heads: int = 32, kv_heads: int = 8, head_dim: int = 128, **changes: Any
) -> Cell:
    fields: dict[str, Any] = {"page": 16, "passes": (FORWARD,), "traffic": traffic, **changes}
    return Cell(name, "serving", 0, heads, 0, head_dim, kv_heads, **fields)


def _latent(name: str, heads: int, requests: tuple[int, Length, Length], page: int, table_width: int = 8192) -> Cell:
    return _serving(name, Traffic((requests,), "latent", table_width), heads, 1, 576, value_dim=512, page=page)


def _peaked(head_dim: int, spread: int) -> Cell:
    cell = _dense(head_dim, "causal" if head_dim == 128 else "full", 4096)
    return replace(cell, name=f"d{head_dim}-spread{spread}", suite="peaked", spread=spread, passes=(FORWARD,))


def _eight_bit(prefix: str, head_dim: int, kind: str, length: int) -> Cell:
    cell = replace(_dense(head_dim, kind, length), suite=EIGHT_BIT, batch=max(16384 // length, 1), passes=(FORWARD,))
    return replace(
        cell, name=f"{prefix}-{cell.name}", eight_bit="fp8 operands" if prefix == "fp8" else "precision 8bit"
    )


def _few_queries(name: str, batch: int, heads: int, queries: int, keys: int, head_dim: int, **changes: Any) -> Cell:
    return Cell(name, "cliffs", batch, heads, queries, head_dim, keys=keys, passes=(FORWARD,), **changes)


def _prepared(pattern: str, tokens: int) -> Cell:
    name, heads = f"mask-{pattern}-{tokens // 1024}k", min(2**19 // tokens, 32)
    return Cell(name, "masks", 1, heads, tokens, 128, mask=PATTERNS[pattern], prepared=True)


def _cost(feature: str, **changes: Any) -> Cell:
    return replace(_dense(128, "causal", 4096), name=f"cost-{feature}", suite="costs", **changes)


def _scaling(kind: str, tokens: int, **changes: Any) -> Cell:
    cell = Cell(f"peak-{kind}-{tokens // 1024}k", "scaling", 1, 8, tokens, 128, kv_heads=2, causal=True)
    return replace(cell, softcap=50.0, dropout=0.1, alibi=True, sinks=True, **changes)


_MIXED = Traffic(((96, 1, (256, 8192)), (1, 2048, 8192), (1, 400, 400)))
_FP8_PREFILL = _serving("fp8-cache-prefill", Traffic(((1, 4096, 16384),)), cache_dtype=torch.float8_e4m3fn)

CELLS = (
    *(_dense(d, kind, length) for d in (64, 128, 256) for kind in ("full", "causal") for length in (1024, 4096, 16384)),
    Cell("llama", "models", 2, 32, 8192, 128, kv_heads=8, causal=True),
    Cell("gpt2-dropout", "models", 32, 12, 1024, 64, causal=True, dropout=0.1),
    Cell("vit", "models", 256, 12, 197, 64),
    Cell("dit", "models", 1, 24, 4608, 128),
    Cell("cross", "models", 16, 10, 4096, 64, keys=77),
    Cell("mla-prefill", "models", 2, 32, 4096, 192, value_dim=128, causal=True),
    Cell("window", "models", 1, 32, 16384, 128, kv_heads=8, causal=True, window=1023),
    Cell("softcap", "models", 2, 16, 4096, 256, kv_heads=8, causal=True, softcap=50.0),
    Cell("bert-keypad", "models", 64, 12, 512, 64, dropout=0.1, mask="key padding"),
    Cell("leftpad", "models", 8, 32, 2048, 128, mask="left padding"),
    Cell("docs-mask", "models", 2, 32, 8192, 128, mask="documents"),
    Cell("t5-bias", "models", 32, 12, 512, 64, bias=True),
    Cell("fp32", "models", 8, 16, 2048, 64, dtype=torch.float32),
    Cell("varlen-short", "models", 1, 32, 32768, 128, kv_heads=8, causal=True, lengths=(16, 512)),
    Cell("varlen-long", "models", 1, 32, 32768, 128, kv_heads=8, causal=True, lengths=(256, 8192)),
    Cell("t5-inference", "inference", 32, 12, 512, 64, bias=True, passes=(FORWARD,)),
    Cell("odd-1000", "shapes", 16, 16, 1000, 128, causal=True),
    Cell("odd-3001", "shapes", 5, 32, 3001, 64),
    Cell("odd-577", "shapes", 64, 16, 577, 64),
    Cell("short-256", "shapes", 128, 16, 256, 64, causal=True),
    Cell("short-50", "shapes", 256, 12, 50, 64),
    Cell("short-d128", "shapes", 256, 8, 50, 128),
    Cell("short-padded", "shapes", 256, 12, 64, 64, dropout=0.1, mask="key padding"),
    Cell("swin", "shapes", 512, 4, 49, 32, bias=True),
    Cell("one-batch", "shapes", 1, 20, 1500, 64),
    Cell("d40", "shapes", 8, 8, 4096, 40),
    Cell("d72", "shapes", 16, 16, 1024, 72),
    Cell("d96", "shapes", 4, 32, 4096, 96, causal=True),
    Cell("d160", "shapes", 2, 8, 1024, 160),
    Cell("group-5", "shapes", 2, 40, 4096, 128, kv_heads=8, causal=True),
    Cell("group-7", "shapes", 4, 28, 2048, 128, kv_heads=4, causal=True),
    Cell("narrow-window", "shapes", 2, 32, 8192, 128, kv_heads=8, causal=True, window=127),
    Cell("fp16", "shapes", 4, 16, 4096, 128, causal=True, dtype=torch.float16),
    replace(_decode(8, 3000), name="decode-group-7", suite="shapes", heads=28, kv_heads=4),
    replace(_decode(16, 4096), name="decode-group-16", suite="shapes", heads=128),
    replace(_decode(8, 8192), name="decode-mqa", suite="shapes", heads=64, kv_heads=1),
    replace(_decode(16, 4096), name="decode-8-tokens", suite="shapes", heads=64, queries=8),
    replace(_decode(8, 4096), name="decode-d256", suite="shapes", heads=16, head_dim=256, value_dim=256),
    replace(_decode(4, 5000), name="decode-d64", suite="shapes", head_dim=64, value_dim=64),
    _decode(1, 4096),
    _decode(1, 131072),
    _decode(16, 8192),
    _decode(128, 2048),
    _paged("paged16-64x4k", 64, 4096),
    _paged("paged16-1x32k", 1, 32768),
    _paged("paged16-ragged", 64, 16384, ragged=True),
    _serving("mixed-chunk-decode", _MIXED),
    _serving("mixed-batch-invariant", replace(_MIXED, num_splits=1)),
    _serving("prefix-hit-short-turns", Traffic(((16, (32, 120), (8192, 24576)),))),
    _serving("prefix-hit-100k-tp8", Traffic(((1, 256, 100_000),)), 8, 1),
    _serving("prefill-workspace-full", Traffic(((4, 1024, 65536),))),
    _FP8_PREFILL,
    _serving("decode-small-tp8", Traffic(((13, 1, (300, 6000)), (3, 0, 0))), 8, 1),
    _serving("spec-ragged-verify", Traffic(((64, (1, 5), (512, 16384)),)), 16, 1),
    _serving("spec-tree-verify", Traffic(((32, 16, (1024, 8192)),), trees=True)),
    _latent("mla-decode-576-512", 16, (64, 1, (2048, 8192)), page=64),
    _serving("gemma-d512-decode", Traffic(((16, 1, (2048, 8192)),)), 32, 4, 512),
    _serving("cascade-shared-prefix", Traffic(((128, 1, (64, 1024)),), shared_keys=16384)),
    _serving("window-sinks-decode", Traffic(((256, 1, (256, 8192)),)), 64, 8, 64, window=127, sinks=True),
    _serving("page1-decode", Traffic(((64, 1, (512, 16384)),), "two pools"), page=1),
    _latent("mla-128-heads", 128, (128, 2, (2048, 8192)), page=64),
    _latent("mla-sparse-2048", 128, (128, 1, 2048), page=1, table_width=2048),
    *(_peaked(head_dim, spread) for head_dim in (128, 64) for spread in (4, 16)),
    *(_eight_bit("fp8", *each) for each in product((64, 128, 256), ("full", "causal"), (4096, 16384))),
    *(_eight_bit("8bit", *each) for each in product((128, 256), ("full", "causal"), (4096, 8192, 16384, 32768))),
    _few_queries("masked-decode", 16, 32, 1, 4096, 128, kv_heads=8, mask="left padding"),
    _few_queries("masked-decode-1", 1, 32, 1, 32768, 128, mask="left padding"),
    _few_queries("17-on-32k", 1, 8, 17, 32768, 128),
    _few_queries("64-on-1m", 1, 1, 64, 2**20, 128),
    _few_queries("d100-decode", 8, 32, 1, 2048, 100),
    _few_queries("d512-decode", 8, 8, 1, 8192, 512),
    Cell("swin-bias", "cliffs", 4096, 4, 49, 32, bias=True, autocast=True),
    Cell("full-bias", "cliffs", 8, 16, 1024, 64, bias=True, bias_batch=8),
    Cell("minus-1e4", "cliffs", 8, 32, 2048, 128, mask="left padding", hidden=-1e4),
    Cell("d384", "cliffs", 2, 8, 4096, 384),
    Cell("d512", "cliffs", 2, 4, 4096, 512),
    Cell("fp32-d512", "cliffs", 1, 1, 4096, 512, dtype=torch.float32, passes=(FORWARD,)),
    *(_prepared(pattern, tokens) for pattern in PATTERNS for tokens in (8192, 32768, 131072)),
    Cell("docs-mask-prepared", "masks", 2, 32, 8192, 128, mask="documents", prepared=True),
    Cell("cost-softcap", "costs", 2, 16, 4096, 256, kv_heads=8, causal=True, softcap=50.0),
    _cost("deterministic", deterministic=True, passes=(BACKWARD,)),
    _cost("dropout", dropout=0.1),
    _cost("alibi", alibi=True),
    _cost("sinks", sinks=True),
    _cost("max-logit", max_logit=True, passes=(FORWARD,)),
    *(
        replace(_dense(d, "full", 4096), name=f"cost-jvp-d{d}", suite="costs", tangents=True, passes=(FORWARD,))
        for d in (64, 128)
    ),
    _paged("cost-fp8-cache", 64, 4096, suite="costs", cache_dtype=torch.float8_e4m3fn),
    replace(_FP8_PREFILL, name="cost-fp8-prefill", suite="costs"),
    _paged("cost-vllm-v2", 64, 4096, suite="costs", vllm=True),
    *(_scaling("ordered", tokens, deterministic=True) for tokens in (8192, 81920)),
    *(_scaling("mask", tokens, mask="documents") for tokens in (8192, 81920)),
    *(_scaling("varlen", tokens, lengths=(256, 8192)) for tokens in (8192, 81920)),
    Cell("cpu-full", "cpu", 2, 8, 512, 64),
    Cell("cpu-causal", "cpu", 1, 8, 1024, 64, causal=True),
    Cell("cpu-gqa", "cpu", 1, 8, 512, 128, kv_heads=2, causal=True),
    Cell("cpu-decode", "cpu", 4, 8, 1, 128, kv_heads=2, keys=2048, passes=(FORWARD,)),
    Cell("host-tiny", "host", 1, 2, 32, 64, causal=True, passes=(FORWARD, AUTOGRAD)),
    Cell("host-varlen", "host", 1, 2, 32, 64, causal=True, lengths=(16, 16), passes=(FORWARD,)),
    Cell("host-paged", "host", 1, 2, 1, 64, keys=32, page=16, passes=(FORWARD,)),
    replace(_serving("host-prefill", Traffic(((2, 20, 32),), table_width=2), 2, 2, 64), suite="host"),
    Cell("host-new-lengths", "host", 1, 2, 32, 64, causal=True, grows="lengths", passes=(FORWARD, AUTOGRAD)),
    Cell("host-new-keys", "host", 1, 2, 1, 64, keys=256, grows="keys", passes=(FORWARD,)),
    Cell("host-new-mask", "host", 2, 2, 32, 64, mask="key padding", grows="lengths", passes=(FORWARD,)),
    Cell("memory-32k", "memory", 1, 1, 32768, 64, causal=True),
)
GPU_SUITES = ("dense", "models", "decode")
GPU_ONLY_SUITES = (
    *GPU_SUITES,
    "shapes",
    "inference",
    "serving",
    "peaked",
    "cliffs",
    "masks",
    "costs",
    "scaling",
    EIGHT_BIT,
)
BESIDE_TORCH = ("cliffs", SWEEP)  # what a user gets from each call, whichever kernel serves it
MEMORY_SUITES = ("memory", "scaling")
CPU_SUITES = ("cpu", "host")
SUITES = (*dict.fromkeys(cell.suite for cell in CELLS), SWEEP)


def select(patterns: Sequence[str], drawn: Sequence[Cell] = ()) -> list[Cell]:
    """The cells that any pattern names, by suite or by a glob on the name, in the table's order."""
    table = *CELLS, *drawn
    chosen: set[Cell] = set()
    for pattern in patterns:
        matches = {cell for cell in table if cell.suite == pattern or fnmatchcase(cell.name, pattern)}
        if not matches:
            raise UsageError(f"{pattern!r} is no suite ({', '.join(SUITES)}) and matches no cell (see --list)")
        chosen |= matches
    return [cell for cell in table if cell in chosen]
