"""Seeded random shapes, strides and arguments."""

import math
from dataclasses import dataclass

import pytest
from checks import check, check_forward, check_out
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st
from inputs import (
    PEAKED,
    WRITABLE_LAYOUTS,
    as_fused_projection,
    in_layout,
    make_grad_out,
    make_qkv,
    small_integers,
)
from targets import HALF_DTYPES, cudnn_call, fused_call, on_every_target, plain_call, wide_fused_call

TILE_EDGES = [64, 80, 128, 160, 192, 256, 384, 512, 640]
LENGTHS = st.one_of(
    st.builds(int.__add__, st.sampled_from(TILE_EDGES), st.sampled_from([1, -1, 0])),
    st.integers(1, 700),
    st.sampled_from([1, 2, 3, 7, 16, 33]),
)
HEAD_DIMS = st.one_of(st.sampled_from([64, 96, 128, 192, 256]), st.sampled_from(range(8, 257, 8)), st.integers(1, 256))
WINDOW_SIDES = st.one_of(st.sampled_from([None, -1, 0, 1, 63, 64, 127, 128]), st.integers(0, 800))
# Equal rows of K or V would make a true gradient zero, so only Q and dO repeat their rows.
KV_LAYOUTS = st.sampled_from([*WRITABLE_LAYOUTS, "same_batches", "same_heads"])
QUERY_LAYOUTS = st.sampled_from([*WRITABLE_LAYOUTS, "same_batches", "same_heads", "same_rows"])

# The rule compares two largest errors. Over a handful of peaked rows their ratio is luck, so the batch is grown
# until this many rows have more than one key.
MIN_ROWS = 128
# In a head of one or two columns, peaked rows all choose the same few keys, so those keys' gradients are as few.
MIN_KEY_COLUMNS = 14

in_each_dtype_and_spread = pytest.mark.parametrize(
    ("dtype", "score_std"),
    [(dtype, score_std) for dtype in HALF_DTYPES for score_std in (1, PEAKED)],
    ids=["bf16-unit", "bf16-peaked", "fp16-unit", "fp16-peaked"],
)


@dataclass
class Case:
    shape: tuple
    sizes: dict
    layouts: tuple | None  # of query, key and value; None for slices of a fused projection
    grad_out_layout: str
    out_layout: str
    arguments: dict
    one_key_a_row: bool
    seed: int

    def tensors(self, target, dtype, score_std):
        query, key, value = make_qkv(target, self.shape, **self.sizes, dtype=dtype, score_std=score_std, seed=self.seed)
        grad_out = make_grad_out(query, value)
        if self.one_key_a_row:
            # dQ and dK are truly zero, so the rule has no floor. It can be met only where dO.V is exact.
            value, grad_out = small_integers(value), small_integers(grad_out)
        if self.layouts is None:
            qkv = as_fused_projection(query, key, value)
        else:
            qkv = [in_layout(*pair) for pair in zip((query, key, value), self.layouts, strict=True)]
        return qkv, in_layout(grad_out, self.grad_out_layout)


def rows_with_several_keys(queries, keys, is_causal=False, causal_align="top_left", window=(None, None), **_):
    left, right = (math.inf if side in (None, -1) else side for side in window)
    shift = keys - queries if causal_align == "bottom_right" else 0
    diagonals = range(shift, shift + queries)
    return sum(
        min(diagonal + (0 if is_causal else right), keys - 1) > max(diagonal - left, 0) for diagonal in diagonals
    )


@st.composite
def cases(draw, target):
    # Most draws are calls that the backend must serve; the rest go wherever the dispatcher sends them.
    is_served = target.must_serve in (plain_call, cudnn_call) and draw(st.sampled_from([True, True, True, False]))
    is_plain = is_served and target.must_serve is plain_call
    queries = draw(LENGTHS)
    keys = draw(st.one_of(LENGTHS, st.just(queries)))
    head_dims = st.sampled_from(range(8, 257, 8)) if is_served and not is_plain else HEAD_DIMS
    head_dim = draw(head_dims)
    value_dim = head_dim if is_plain else draw(st.one_of(st.just(head_dim), head_dims))
    kv_heads, group = draw(st.integers(1, 3)), draw(st.sampled_from([1, 2, 5, 7]))
    batch = draw(st.integers(1, 3))
    if target.device == "cpu" and queries * keys * group > 100_000:
        batch, kv_heads = 1, 1

    arguments = {"is_causal": draw(st.booleans()), "enable_gqa": group > 1}
    arguments["return_lse"] = draw(st.booleans())
    arguments["deterministic"] = draw(st.sampled_from([None, None, True]))
    if not is_plain:
        arguments["causal_align"] = draw(st.sampled_from(["top_left", "bottom_right"]))
        scales = [None, None, 0.7 / math.sqrt(head_dim), -1 / math.sqrt(head_dim)]
        arguments["scale"] = draw(st.sampled_from(scales[:-1] if is_served else scales))
        if draw(st.booleans()):
            arguments["window"] = (draw(WINDOW_SIDES), draw(WINDOW_SIDES))

    rows = rows_with_several_keys(queries, keys, **arguments) * kv_heads * group
    layouts = draw(st.one_of(st.tuples(QUERY_LAYOUTS, KV_LAYOUTS, KV_LAYOUTS), st.sampled_from([None, "alike"])))
    if layouts == "alike":
        layouts = (draw(st.sampled_from(["contiguous", "sequence_major", "padded", "aligned_rows"])),) * 3
    if rows and (least := max(MIN_ROWS / rows, MIN_KEY_COLUMNS / (kv_heads * head_dim))) > 1:
        batch = max(batch, math.ceil(least))
        layouts = layouts and tuple("padded" if layout.startswith("same_") else layout for layout in layouts)
    return Case(
        shape=(batch, kv_heads * group, queries, head_dim),
        sizes={"keys": keys, "kv_heads": kv_heads, "value_dim": value_dim},
        layouts=layouts,
        grad_out_layout=draw(QUERY_LAYOUTS),
        out_layout=draw(st.sampled_from(WRITABLE_LAYOUTS)),
        arguments=arguments,
        one_key_a_row=rows == 0,
        seed=draw(st.integers(0, 2**16)),
    )


@pytest.fixture
def for_random_cases(request, target):
    """Run a function on a target's share of cases, seeded by the test's name."""

    def run(function, examples):
        on_gpu = target.device != "cpu"
        examples *= 5 if target.must_serve in (fused_call, wide_fused_call) else 1
        # Shrinking takes hundreds of calls, and after a device fault none of them means anything.
        phases = [Phase.generate] if on_gpu else [Phase.generate, Phase.shrink]
        configure = settings(max_examples=examples, phases=phases, report_multiple_bugs=False)
        seed(request.node.name)(configure(given(cases(target), st.data())(function)))()

    return run


@on_every_target
@in_each_dtype_and_spread
def test_training(target, dtype, score_std, for_random_cases):
    def check_case(case, data):
        qkv, grad_out = case.tensors(target, dtype, score_std)
        check(target, *qkv, grad_out=grad_out, **case.arguments)

    for_random_cases(check_case, examples=20)


@on_every_target
@in_each_dtype_and_spread
def test_inference(target, dtype, score_std, for_random_cases):
    def check_case(case, data):
        qkv, _ = case.tensors(target, dtype, score_std)
        if data.draw(st.booleans(), label="with out="):
            check_out(target, *qkv, case.out_layout, **case.arguments)
        else:
            check_forward(target, *qkv, **case.arguments)

    for_random_cases(check_case, examples=10)
