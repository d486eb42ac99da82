"""Calls with any combination of features, as data: how to draw one, and how to check it on a target."""

import itertools
import math
import random
from dataclasses import dataclass, fields, replace

import masks
import torch
from checks import assert_meets_rule, assert_same_bits, check_forward, check_out, run
from inputs import PEAKED, WRITABLE_LAYOUTS, in_layout, make_grad_lse, make_grad_out, make_qkv, normal
from masks import Mask
from targets import HALF_DTYPES

from attnmux._accuracy import Formula, reference
from attnmux.backends._math.dropout import draw_state, keep_mask

# The rule compares two largest errors, and over a handful of values their ratio is luck.
MIN_ROWS = 128  # with more than one key, for peaked scores or for gradients that do not pass through the LSE
MIN_SUMS = 14  # elements in the gradient of the sinks or of a broadcast bias, which are long sums


@dataclass(frozen=True)
class Packing:
    queries: tuple  # each sequence's length
    keys: tuple
    before: int = 0  # unused rows, full of NaN
    after: int = 0
    dtype: torch.dtype = torch.int32
    nan_sequence: int | None = None

    def offsets(self, lengths):
        return list(itertools.accumulate(lengths, initial=self.before))

    def spans(self):
        """Each sequence's rows of the query, and of the key and value."""
        ends = (itertools.pairwise(self.offsets(lengths)) for lengths in (self.queries, self.keys))
        return [(slice(*queries), slice(*keys)) for queries, keys in zip(*ends, strict=True)]


@dataclass(frozen=True, repr=False)
class Variant:
    batch: int = 2
    heads: int = 4
    kv_heads: int | None = None
    queries: int = 300  # with a packing, the batch and both lengths follow from that
    keys: int = 421
    head_dim: int = 64
    value_dim: int | None = None
    dtype: torch.dtype = torch.bfloat16
    score_std: float = 1
    layouts: tuple = ("sequence_major",) * 4  # of query, key, value, and dO or out=
    mask: Mask | None = None
    packing: Packing | None = None
    dropout_p: float | None = None
    is_causal: bool = False
    causal_align: str = "top_left"
    window: tuple | None = None
    scale: float | None = None
    softcap: float | None = None
    alibi: str | None = None  # "h" or "bh": the axes along which the slopes vary
    sinks: str | None = None  # "trained" or "frozen"
    small_dtype: torch.dtype = torch.float32  # of the slopes and the sinks
    return_lse: bool = False
    deterministic: bool | None = None
    mode: str = "training"  # or "inference", or "out" for inference with out=
    seed: int = 0

    def __repr__(self):
        """Source text that rebuilds it."""
        changed = [each.name for each in fields(self) if getattr(self, each.name) != each.default]
        return f"Variant({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"

    @property
    def sizes(self):
        if (packing := self.packing) is None:
            return self.batch, self.heads, self.queries, self.keys
        return 1, self.heads, *(packing.offsets(each)[-1] + packing.after for each in (packing.queries, packing.keys))

    @property
    def band(self):
        return {"is_causal": self.is_causal, "causal_align": self.causal_align, "window": self.window}


def _make_call(variant, target):
    """The call's arguments, and dO."""
    device, packing, seed = target.device, variant.packing, variant.seed
    batch, heads, queries, keys = variant.sizes
    sizes = {"keys": keys, "kv_heads": variant.kv_heads, "value_dim": variant.value_dim}
    spread = {"dtype": variant.dtype, "score_std": variant.score_std, "seed": seed}
    qkv = make_qkv(target, (batch, heads, queries, variant.head_dim), **sizes, **spread)
    tensors = [in_layout(*pair) for pair in zip((*qkv, make_grad_out(qkv[0], qkv[2])), variant.layouts, strict=True)]
    arguments = dict(zip(("query", "key", "value"), tensors, strict=False)) | variant.band | {"enable_gqa": True}
    for name in ("dropout_p", "scale", "softcap", "return_lse", "deterministic"):
        arguments[name] = getattr(variant, name)
    small = {"dtype": variant.small_dtype, "device": device, "seed": seed + 5}
    if variant.mask:
        arguments["attn_mask"] = variant.mask.tensor(variant.sizes, variant.dtype, device, seed + 7)
    if variant.alibi:
        slopes = normal(heads, len(packing.queries) if packing else batch, **small).abs().T / 16
        arguments["alibi_slopes"] = slopes if variant.alibi == "bh" else slopes[0]
    if variant.sinks:
        # Near the LSE of the keys, so that the sinks take a real share.
        arguments["sinks"] = normal(heads, **small) + (4 if variant.score_std == 1 else 2 * variant.score_std)
    if packing:
        for name, lengths in (("cu_seqlens_q", packing.queries), ("cu_seqlens_k", packing.keys)):
            arguments[name] = torch.tensor(packing.offsets(lengths), dtype=packing.dtype, device=device)
        for tensor in tensors:
            tensor[:, :, : packing.before] = tensor[:, :, tensor.shape[2] - packing.after :] = math.nan
    return {name: value for name, value in arguments.items() if value is not None}, tensors[3]


def _keep(variant, device):
    """Dropout's mask by its definition, for a call that follows `torch.manual_seed(variant.seed)`."""
    if not variant.dropout_p:
        return None
    torch.manual_seed(variant.seed)
    state, p = draw_state(torch.device(device)), variant.dropout_p
    if not (packing := variant.packing):
        return keep_mask(state, p, *(slice(0, size) for size in variant.sizes))
    sizes = len(packing.queries), variant.heads, max(packing.queries), max(packing.keys)
    by_sequence = keep_mask(state, p, *(slice(0, max(size, 1)) for size in sizes))
    keep = torch.zeros(variant.sizes, dtype=torch.bool, device=device)
    for part, (queries, keys) in zip(by_sequence, packing.spans(), strict=True):
        keep[0, :, queries, keys] = part[:, : queries.stop - queries.start, : keys.stop - keys.start]
    return keep


def _assert_unused_rows_are_zero(packing, results):
    for name in results.keys() & {"out", "grad_query", "grad_key", "grad_value"}:
        rows = results[name].shape[2]
        unused = torch.cat((results[name][:, :, : packing.before], results[name][:, :, rows - packing.after :]), 2)
        assert not unused.any(), f"{name} is not 0 in the rows outside every sequence"


def _beside_nan(packing, train, arguments, grad_out, clean):
    """The results when one sequence is all NaN, with that sequence's own put right."""
    queries, keys = packing.spans()[packing.nan_sequence]
    spoilt = {name: arguments[name].clone() for name in ("query", "key", "value")} | {"grad_out": grad_out.clone()}
    for tensor, rows in zip(spoilt.values(), (queries, keys, keys, queries), strict=True):
        tensor[:, :, rows] = math.nan
    results = train(**spoilt)
    results.pop("grad_sinks", None)
    assert results["out"][:, :, queries].isnan().any() or not clean["out"][:, :, queries].any(), "NaN did not come out"
    for name, result in results.items():
        rows = keys if name in ("grad_key", "grad_value") else queries
        result[:, :, rows] = clean[name][:, :, rows]
    return results


def _check(target, variant):
    __tracebackhide__ = True
    (arguments, grad_out), keep = _make_call(variant, target), _keep(variant, target.device)
    if variant.mode != "training":
        torch.manual_seed(variant.seed)
        if variant.mode == "out":
            check_out(target, layout=variant.layouts[3], keep=keep, **arguments)
        else:
            check_forward(target, keep=keep, **arguments)
        return
    grad_lse = make_grad_lse(grad_out) if variant.return_lse else None
    frozen = ["attn_mask"] * (variant.mask is not None and not variant.mask.grad) + ["sinks"] * (
        variant.sinks == "frozen"
    )

    def train(grad_out=grad_out, **changes):
        torch.manual_seed(variant.seed)
        return run(target, grad_out, grad_lse, frozen, **arguments | changes)

    def judge(results):
        __tracebackhide__ = True
        assert_meets_rule(results, grad_out=grad_out, grad_lse=grad_lse, keep=keep, **arguments)

    results = train()
    judge(results)
    if variant.deterministic:
        assert_same_bits(results, train())
    if packing := variant.packing:
        _assert_unused_rows_are_zero(packing, results)
        if packing.nan_sequence is not None:
            try:
                judge(_beside_nan(packing, train, arguments, grad_out, results))
            except AssertionError as error:
                raise AssertionError(f"only beside a sequence of NaN: {error}") from None


def check_variants(target, *variants):
    """Holds each to the accuracy rule. One failure does not hide the others: what they share is the clue."""
    __tracebackhide__ = True
    faults = []
    for variant in variants:
        try:
            _check(target, variant)
        except (AssertionError, NotImplementedError) as error:
            faults.append(f"{variant!r}\n{error}")
        except Exception as error:
            raise RuntimeError(f"{error}\nraised by {variant!r}") from error
    if faults:
        raise AssertionError(f"{len(faults)} of {len(variants)} calls failed on {target}:\n" + "\n\n".join(faults))


def shared_by_a_large_batch(**changes):
    """Calls whose bias gets its gradient in parts, but on `hopper` the first, which is Swin's under autocast."""
    bias = Mask("all", "bias", "hqk", fp32=True, grad=True)
    swin = replace(Variant(batch=17, heads=2, queries=49, keys=49, head_dim=32, mask=bias), **changes)
    tiles = replace(swin, heads=1, queries=70, keys=130, mask=replace(bias, pattern="random", fp32=False))
    return (
        swin,
        replace(swin, mask=replace(bias, fp32=False), deterministic=True, score_std=PEAKED, kv_heads=1),
        replace(tiles, is_causal=True, dropout_p=0.2, softcap=20.0, alibi="bh", return_lse=True),
        replace(swin, mask=replace(bias, axes="k", rank=1)),
        replace(swin, mask=replace(bias, axes="qk", layout="transposed"), window=(9, 3)),
        replace(swin, deterministic=True),
    )


def _rows_with_several_keys(variant):
    """With all scores equal, a row's LSE is the logarithm of its number of keys."""
    batch, heads, queries, keys = variant.sizes
    arguments = variant.band
    if packing := variant.packing:
        offsets = [torch.tensor(packing.offsets(lengths)) for lengths in (packing.queries, packing.keys)]
        arguments |= {"cu_seqlens_q": offsets[0], "cu_seqlens_k": offsets[1]}
    elif variant.mask:
        arguments["attn_mask"] = variant.mask.kept(variant.sizes, variant.seed + 7)[0, 0]
    blank = torch.zeros(queries, 1), torch.zeros(keys, 1), torch.zeros(keys, 1)
    return batch * heads * int((reference(Formula(*blank, **arguments))["lse"] > 0.5).sum())


def _judgeable(variant):
    """The nearest variant on which the accuracy rule says something."""
    if _rows_with_several_keys(variant) < MIN_ROWS:
        variant = replace(variant, return_lse=True, score_std=1)
    if variant.sinks and variant.heads < MIN_SUMS:
        variant = replace(variant, sinks="frozen")
    if (mask := variant.mask) and mask.grad:
        if int(mask.kept(variant.sizes, variant.seed + 7).sum()) < MIN_SUMS:
            variant = replace(variant, mask=replace(mask, grad=False))
        # Along the keys the gradient of a bias sums to that of the LSE.
        variant = replace(variant, return_lse=variant.return_lse or "k" not in mask.axes)
    return variant


def draw(generator, longest, dtypes=HALF_DTYPES, widest=256):
    """A random variant with up to about `longest` queries and keys."""
    pick = generator.choice

    def chance(share):
        return generator.random() < share

    def length(limit):
        edge = pick([64, 128, 128, 192, 256, 384, 512]) + pick([-1, 0, 1])
        return pick([min(edge, limit), generator.randint(1, limit), generator.randint(limit // 2, limit)])

    def head_dim():
        usual = [dim for dim in (64, 64, 128, 128, 256, 40, 72, 80, 96, 160, 192) if dim <= widest]
        return pick(usual) if chance(0.85) else generator.randint(8, widest)

    def side():
        return pick([None, 0, 1, 63, 128, generator.randint(0, longest)])

    sinks = pick([None, None, None, "frozen", "trained"])
    kv_heads, group = pick(
        [(2, 7), (16, 1)] if sinks == "trained" else [(1, 1), (2, 1), (3, 1), (1, 2), (2, 2), (1, 5)]
    )
    longest = longest // 3 if sinks == "trained" else longest
    queries = length(longest) if chance(0.9) else pick([1, 2, 7])
    dim, mask, packing = head_dim(), None, None
    if chance(0.3):
        lengths = [pick([0, 1, generator.randint(2, 40), length(longest // 2)]) for _ in range(generator.randint(0, 4))]
        lengths.insert(generator.randint(0, len(lengths)), length(longest))
        others = [
            pick([0, 1, each + 1, length(longest // 2)]) if each < max(lengths) else length(longest) for each in lengths
        ]
        packing = Packing(
            tuple(lengths),
            tuple(pick([lengths, others])),
            before=pick([0, 0, 0, 3]),
            after=pick([0, 2, 131]),
            dtype=pick([torch.int32, torch.int64]),
            nan_sequence=generator.randrange(len(lengths)) if len(lengths) > 1 and chance(0.5) else None,
        )
    elif chance(0.8):
        kind = pick(["bool", "bool", "bias", *masks.KINDS])
        mask = Mask(
            pick([*masks.PATTERNS[:-1], "tiles", "documents"]) if chance(0.98) else "none",
            kind,
            "".join(axis for axis, share in zip("bhqk", (0.5, 0.5, 0.75, 0.9), strict=True) if chance(share)),
            rank=pick([4, 4, 3, 2, 0]),
            layout="contiguous" if chance(0.4) else pick(masks.LAYOUTS),
            fp32=kind != "bool" and chance(0.4),
            grad=kind != "bool" and chance(0.6),
        )
    alike = (pick(["contiguous", "sequence_major", "aligned_rows"]),) * 4
    return _judgeable(
        Variant(
            batch=pick([1, 2, 3]) if longest > 200 else pick([1, 1, 2]),
            heads=kv_heads * group,
            kv_heads=kv_heads,
            queries=queries,
            keys=queries if chance(0.3) else length(longest),
            head_dim=dim,
            value_dim=head_dim() if chance(0.25) else dim,
            dtype=pick(dtypes),
            score_std=pick([1, PEAKED]),
            layouts=alike if chance(0.6) else tuple(pick(WRITABLE_LAYOUTS) for _ in range(4)),
            mask=mask,
            packing=packing,
            dropout_p=pick([0.1, 0.5]) if chance(0.3) else None,
            is_causal=chance(0.35),
            causal_align=pick(["top_left", "bottom_right"]),
            window=(side(), side()) if chance(0.3) else None,
            scale=pick([0.7, -1]) / math.sqrt(dim) if chance(0.15) else None,
            softcap=pick([5.0, 15.0, 50.0]) if chance(0.3) else None,
            alibi=pick(["h", "bh"]) if chance(0.3) else None,
            sinks=sinks,
            small_dtype=pick([torch.float32, torch.float32, torch.bfloat16]),
            return_lse=chance(0.5),
            deterministic=True if chance(0.25) else None,
            mode=pick(["inference", "out"]) if chance(0.15) else "training",
            seed=generator.randrange(2**16),
        )
    )


def check_draw(target, seed, count, longest=150, **limits):
    """Checks a fixed draw. The default length suits an emulated GPU; `limits` are those of `draw`."""
    __tracebackhide__ = True
    generator = random.Random(seed)
    check_variants(target, *[draw(generator, longest, **limits) for _ in range(count)])


RAGGED = Packing((130, 1, 257, 40), (130, 1, 257, 40))
UNEQUAL = Packing((70, 200, 3, 129), (300, 64, 131, 129))
_BOTTOM_RIGHT = {"is_causal": True, "causal_align": "bottom_right"}

# One feature at a time, so that the names of the tests that fail say what is broken.
FEATURES = {
    "bool-random": Variant(mask=Mask("random")),
    "bool-tiles": Variant(mask=Mask("tiles")),
    "bool-specks": Variant(mask=Mask("specks"), score_std=PEAKED),
    "bool-key-padding": Variant(mask=Mask("right padding", axes="bk")),
    "bool-left-padding": Variant(mask=Mask("left padding", axes="bqk"), queries=512, keys=512),
    "bool-documents": Variant(mask=Mask("documents", axes="qk", rank=2), queries=640, keys=640),
    "bool-whole-rows": Variant(mask=Mask("tiles", axes="bq")),
    "bool-transposed": Variant(mask=Mask("tiles", layout="transposed")),
    "bool-causal": Variant(mask=Mask("tiles"), **_BOTTOM_RIGHT),
    "bias": Variant(mask=Mask("all", "bias"), keys=384),
    "bias-odd-width": Variant(mask=Mask("all", "bias", layout="offset_1"), dtype=torch.float16),
    "bias-fp32": Variant(mask=Mask("all", "bias", fp32=True)),
    "bias-inf-tiles": Variant(mask=Mask("tiles", "-inf")),
    "bias-min-padding": Variant(mask=Mask("left padding", "min", axes="bqk"), keys=300),
    "bias-grad": Variant(mask=Mask("tiles", "bias", grad=True)),
    "bias-grad-over-batch": Variant(mask=Mask("all", "bias", axes="hqk", grad=True), keys=384),
    "bias-grad-over-queries": Variant(mask=Mask("all", "bias", axes="bk", fp32=True, grad=True)),
    "bias-grad-over-keys": Variant(mask=Mask("all", "bias", axes="hq", grad=True), return_lse=True),
    "bias-grad-causal": Variant(mask=Mask("all", "bias", axes="qk", grad=True), is_causal=True, deterministic=True),
    "dropout": Variant(dropout_p=0.3),
    "dropout-grouped": Variant(dropout_p=0.1, kv_heads=2, **_BOTTOM_RIGHT),
    "softcap": Variant(softcap=15.0, score_std=PEAKED),
    "softcap-fp16": Variant(softcap=50.0, score_std=PEAKED, dtype=torch.float16, is_causal=True),
    "alibi": Variant(alibi="h"),
    "alibi-by-batch": Variant(alibi="bh", kv_heads=2, **_BOTTOM_RIGHT),
    "sinks": Variant(sinks="trained", batch=1, heads=16, queries=150),
    "sinks-no-key": Variant(sinks="trained", batch=1, heads=16, keys=70, return_lse=True, **_BOTTOM_RIGHT),
    "varlen": Variant(packing=RAGGED),
    "varlen-causal": Variant(packing=UNEQUAL, kv_heads=2, return_lse=True, **_BOTTOM_RIGHT),
    "varlen-window": Variant(packing=replace(UNEQUAL, dtype=torch.int64), window=(70, 9)),
    "varlen-empty": Variant(packing=Packing((0, 75, 53, 0, 9), (158, 109, 53, 192, 0)), return_lse=True),
    "varlen-unused-rows": Variant(packing=replace(RAGGED, before=5, after=140), return_lse=True),
    "varlen-nan-neighbour": Variant(packing=replace(UNEQUAL, nan_sequence=1)),
    "varlen-dropout": Variant(packing=UNEQUAL, dropout_p=0.3),
    "varlen-alibi": Variant(packing=UNEQUAL, alibi="bh", causal_align="bottom_right"),
    "varlen-deterministic": Variant(packing=UNEQUAL, kv_heads=1, deterministic=True),
}
