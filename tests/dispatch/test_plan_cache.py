"""A plan that is found for new lengths must be the one that would be made for them."""

import itertools
import random

import pytest
import torch
from calls import assert_same, qkv, randn, with_gradients
from stand_ins import StandIn

import attnmux
from attnmux import scaled_dot_product_attention as sdpa
from attnmux.backends import _layout, _registry, _selftest, _serving
from attnmux.backends._native_cache import NativeCache
from attnmux.dispatch import cache_plan, paged, plan, prefill, select, timing
from attnmux.dispatch.plan_cache import PlanCache
from attnmux.problem import NO_EXTRAS, Extras, check_tensors, parse_options

CPU = torch.device("cpu")
BY_HEAD, BY_TOKEN, BATCH_INSIDE = (0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)
# Each side of every limit, for a window of (20, 3), a mask of 3 batches, and 4 batches of 4 heads.
LENGTHS = [0, 1, 2, 3, 4, 5, 16, 17, 21, 22, 40, 255, 256, 26754, 26755, 2**15, 2**15 + 1]
LENGTHS += [2**29 - 1, 2**29, 2**31 // 3, 2**31 // 3 + 1, 2**30 - 1, 2**30]


def meta(*shape, order=None, dtype=torch.bfloat16):
    return torch.empty_permuted(shape, order or [*range(len(shape))], device="meta", dtype=dtype)


def dense(queries, keys, pick):
    order = pick([BY_HEAD, BY_TOKEN, BATCH_INSIDE])
    return meta(4, 4, queries, 8, order=order), meta(4, 2, keys, 8), meta(4, 2, keys, 8), NO_EXTRAS


def masked(queries, keys, pick):
    mask = meta(3, 1, pick([1, queries]), pick([1, keys, keys]), dtype=torch.bool)
    return meta(3, 1, queries, 1), meta(3, 1, keys, 1), meta(3, 1, keys, 1), Extras(mask)


def reshaped(queries, keys, pick):
    return meta(2, 1, 4, queries, 8), meta(2, keys, 8), meta(keys, 4), Extras(alibi_slopes=meta(4))


def wide(queries, keys, pick):
    """So many rows that both `large` and the decode kernel's limit come at a few queries."""
    return meta(2**10, 2**12, queries, 1), meta(2**10, 1, keys, 1), meta(2**10, 1, keys, 1), NO_EXTRAS


def packed(queries, keys, pick):
    offsets = meta(3, dtype=torch.int32)
    return meta(queries, 4, 8), meta(keys, 2, 8), meta(keys, 2, 4), Extras(cu_seqlens_q=offsets, cu_seqlens_k=offsets)


@pytest.fixture
def added(monkeypatch):
    """Every plan that is added to a cache, the caches being empty at first."""
    plans, add = [], PlanCache.add
    monkeypatch.setattr(PlanCache, "add", lambda *arguments: plans.append(arguments[-1]) or add(*arguments))
    _registry.forget_choices()
    yield plans
    _registry.forget_choices()


@pytest.mark.parametrize("window", [None, (20, 3)], ids=str)
@pytest.mark.parametrize("causal_align", ["top_left", "bottom_right"])
@pytest.mark.parametrize("make", [dense, masked, reshaped, wide, packed])
def test_a_plan_that_is_found_equals_one_made_anew(added, make, causal_align, window):
    options = parse_options(0.0, False, None, True, causal_align, window, None, False, None, None)
    source = random.Random(0)
    pairs = list(itertools.product(LENGTHS, repeat=2))
    for queries, keys in source.sample(pairs, len(pairs)):
        arguments = (*make(queries, keys, source.choice), options, False, False)
        assert plan.cached_plan(*arguments) == plan.make_plan(*arguments), (queries, keys)
    assert len(added) < len(pairs)


def test_lengths_share_a_timed_plan_only_if_they_share_their_times(pretend, monkeypatch):
    pretend("sm_90")
    kinds = {}
    options = parse_options(0.0, False, None, False, "top_left", None, None, False, None, "math")
    monkeypatch.setattr(timing, "measure", lambda trial, names: None)
    attnmux.backends.benchmark = True
    for queries, keys in itertools.product([3, 4, 5, 8, 9, 31, 32, 33], repeat=2):
        tensors = qkv(CPU, queries, keys)
        found = plan.cached_plan(*tensors, NO_EXTRAS, options, False, False)
        assert found == plan.make_plan(*tensors, NO_EXTRAS, options, False, False)
        geometry = check_tensors(*tensors, NO_EXTRAS, False)
        kind = timing.Trial(found.problem, found.call, geometry, tensors, NO_EXTRAS).kind()
        assert kinds.setdefault(id(found), kind) == kind
    assert len(kinds) < 64


def padding(keys):
    return torch.arange(keys).expand(2, 1, 1, keys) % 3 > 0


def varlen(query, key, value):
    offsets = [torch.tensor([0, 5, each.shape[2]]) for each in (query, key)]
    return attnmux.varlen_attention(*(each[0].transpose(0, 1) for each in (query, key, value)), *offsets, 99, 99)


CALLS = {
    "causal": lambda query, key, value: sdpa(query, key, value, is_causal=True),
    "padding": lambda query, key, value: sdpa(query, key, value, padding(key.shape[2])),
    "bias": lambda query, key, value: sdpa(query, key, value, query[0, 0] @ key[0, 0].T, return_lse=True),
    "3-D": lambda query, key, value: sdpa(query[0], key[0, :1], value[0, :1]),
    "out": lambda query, key, value: query * sdpa(query.data, key.data, value.data, out=torch.empty_like(query)),
    "op": lambda query, key, value: attnmux.attention_forward(query, key, value)[0] * query,
    "varlen": varlen,
}


@pytest.mark.parametrize("name", CALLS)
def test_new_lengths_add_no_plan_and_give_the_results_of_a_fresh_one(added, name):
    def run(queries, keys):
        query, key, value = qkv(CPU, queries, keys)
        if name not in ("out", "op"):
            key.requires_grad_(), value.requires_grad_()
        return with_gradients(CALLS[name], [query.requires_grad_(), key, value])

    run(18, 19)
    count, lengths = len(added), [(18, 50), (33, 20), (61, 47)]
    reused = [run(*each) for each in lengths]
    assert len(added) == count > 0
    for each, results in zip(lengths, reused, strict=True):
        _registry.forget_choices()
        fresh = run(*each)
        assert_same(results, fresh)
        assert [result.stride() for result in results] == [result.stride() for result in fresh]


@pytest.mark.parametrize("rank", [3, 4])
@pytest.mark.parametrize(
    ("values", "mask", "out", "message"),
    [
        (41, (30, 40), 30, "value must have key's length"),
        (40, (24, 40), 30, "attn_mask must broadcast"),
        (40, (30, 44), 30, "attn_mask must broadcast"),
        (40, (40, 30), 30, "attn_mask must broadcast"),
        (40, (30, 40), 24, "out must have shape"),
    ],
)
def test_no_cached_plan_lets_lengths_disagree(rank, values, mask, out, message):
    def attend(queries, keys, values, mask, out):
        *tensors, out = randn(CPU, *((2, 2, length, 8)[-rank:] for length in (queries, keys, values, out)))
        sdpa(*tensors, torch.zeros(mask), out=out)

    for good_mask in itertools.product([1, 24], [1, 44]):
        attend(24, 44, 44, good_mask, 24)
    with pytest.raises(ValueError, match=message):
        attend(30, 40, values, mask, out)


@pytest.mark.parametrize("sparse", range(3))
def test_no_cached_plan_lets_a_sparse_tensor_skip_the_checks(sparse):
    tensors = [torch.ones(()).expand(1, 2, 20, 8) for _ in range(3)]  # a sparse tensor's strides are zero too
    sdpa(*tensors)
    tensors[sparse] = tensors[sparse].contiguous().to_sparse()
    with pytest.raises(TypeError, match="must be a dense tensor"):
        sdpa(*tensors)


def test_offsets_are_checked_against_the_tokens_of_this_call():
    def attend(tokens, end):
        tensors, offsets = randn(CPU, *[(tokens, 2, 8)] * 3), torch.tensor([0, end])
        attnmux.attention_forward(*tensors, cu_seqlens_q=offsets, cu_seqlens_k=offsets)

    attend(30, 30)
    attend(40, 40)
    with pytest.raises(ValueError, match="between 0 and the 20 tokens"):
        attend(20, 30)


def test_new_batch_sizes_reuse_the_choice_in_a_bounded_cache(monkeypatch):
    sdpa(*qkv(CPU))
    monkeypatch.setattr(_registry, "_CACHE_LIMIT", 8)
    monkeypatch.setattr(select, "survey", lambda *_: pytest.fail("the backends were asked again"))
    for batch in range(1, 20):
        sdpa(*qkv(CPU, batch=batch, heads=1, kv_heads=1))
    assert len(attnmux.dispatch.sdpa._plans._kinds) <= 8


@pytest.mark.parametrize("rank", [3, 4])
def test_the_closed_forms_of_the_layout_agree_with_its_rule(rank):
    for shape in itertools.product([0, 1, 2], repeat=rank):
        for strides in itertools.product([0, 1, 2, 4, 8], repeat=rank - 1):
            strides = (*strides, 1)
            expected = _layout.dense_strides(shape, strides)
            assert _layout.real_dense_strides(shape, strides) == expected
            if rank == 4 and _layout.is_usual_layout(*shape[1:], strides):
                assert strides == expected


class CacheLog(NativeCache):
    """Kernels for a KV cache that only list what they are asked to do."""

    def __init__(self):
        self.log = []

    def refusals(self, problem):
        return ["too large"] if problem.huge else []

    def attend(self, call, query, cache, extras, out, lse, gathered=None):
        self.log.append(("attend", out.shape, out.stride(), lse.shape, gathered is not None))

    def gather(self, call, query, cache, extras, least_queries, room):
        self.log.append(("gather", least_queries, room))
        return meta(room, 1, 8), meta(room, 1, 8), meta(3, dtype=torch.int32)

    def append(self, key, *rest):
        self.log.append(("append", key.shape))


@pytest.fixture
def cache_log(pretend, monkeypatch):
    kernels = CacheLog()

    class Prefiller(StandIn):
        def forward(self, call, query, key, value, extras, out, stats):
            kernels.log.append(("prefill", call, key.shape))
            return out, None

    pretend("sm_90", Prefiller("hopper", refuses=lambda problem: problem.large))
    monkeypatch.setattr(_selftest, "is_due", lambda *_: False)
    monkeypatch.setattr(_serving, "cache_kernels", lambda backend: kernels)
    return kernels.log


def serve(tokens, columns, values=None, **keywords):
    cache = meta(9, 16, 1, 8), meta(9, 16, 1, 8), meta(2, columns, dtype=torch.int32), meta(2, dtype=torch.int32)
    offsets = meta(3, dtype=torch.int32)
    attnmux.append_kv(meta(tokens, 1, 8), meta(values or tokens, 1, 8), *cache, cu_seqlens=offsets)
    attnmux.paged_attention(meta(tokens, 8, 8), *cache, cu_seqlens_q=offsets, return_lse=True, **keywords)


@pytest.mark.parametrize("window", [None, (100, 0)], ids=str)
def test_cache_calls_do_with_a_plan_that_is_found_what_they_do_with_a_fresh_one(cache_log, window):
    def outcome(tokens, columns, hint):
        cache_log.clear()
        try:
            with attnmux.record() as calls:
                serve(tokens, columns, max_seqlen_q=hint, window=window)
        except attnmux.NoBackendError:
            calls = None
        return calls, [*cache_log]

    tokens, columns = [0, 1, 64, 71, 72, 101, 102, 2**26 - 1, 2**26, 2**29], [0, 1, 7, 2**12, 2**25 - 1, 2**25]
    cases = list(itertools.product(tokens, columns, [None, 63]))
    random.Random(0).shuffle(cases)
    reused = [outcome(*case) for case in cases]
    for case, result in zip(cases, reused, strict=True):
        _registry.forget_choices()
        assert result == outcome(*case), case
    steps = {tuple(step[0] for step in log) for _, log in reused}
    assert steps == {(), ("append",), ("append", "attend"), ("append", "gather", "prefill", "attend")}


def test_new_token_counts_and_table_widths_add_no_plan(cache_log, added):
    serve(300, 30, max_seqlen_q=299)
    assert [*map(type, added)] == [cache_plan.Served, paged._Plan, prefill._Packed]
    for tokens, columns in [(2, 9), (400, 40), (1000, 31)]:
        serve(tokens, columns, max_seqlen_q=tokens)
    assert len(added) == 3
    with pytest.raises(ValueError, match="value must have shape"):
        serve(300, 30, values=301)


@pytest.mark.parametrize("missing", range(2))
def test_append_names_a_missing_tensor(missing):
    tensors = [
        meta(2, 3, 1, 8),
        meta(2, 3, 1, 8),
        meta(2, 16, 1, 8),
        meta(2, 16, 1, 8),
        None,
        meta(2, dtype=torch.int32),
    ]
    tensors[missing] = None
    with pytest.raises(TypeError, match=f"{('key', 'value')[missing]} must be a tensor"):
        attnmux.append_kv(*tensors)
