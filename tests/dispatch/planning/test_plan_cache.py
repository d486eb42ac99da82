"""A plan that is found for new lengths must be the one that would be made for them."""

import inspect
import itertools
import random

import numpy
import pytest
import torch
from calls import assert_same, qkv, randn, with_gradients
from stand_ins import stub_libraries

import attnmux
from attnmux import scaled_dot_product_attention as sdpa
from attnmux.backends import _layout, _registry
from attnmux.dispatch.inputs.arguments import Scalars, parse_options
from attnmux.dispatch.inputs.shapes import check_tensors
from attnmux.dispatch.planning import plan, select, timing
from attnmux.dispatch.planning.cache import PlanCache
from attnmux.dispatch.planning.describe import Request
from attnmux.problem import NO_EXTRAS, Extras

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


def paged(queries, keys, pick):
    extras = Extras(seq_lens=meta(2, dtype=torch.int32), block_table=meta(2, keys, dtype=torch.int32))
    return meta(2, queries, 4, 8, order=pick([BY_HEAD, BY_TOKEN, BATCH_INSIDE])), *[meta(9, 1, 2, 8)] * 2, extras


def made_anew(request):
    return plan.make_plan(
        request, check_tensors(request.query, request.key, request.value, request.extras, request.options)
    )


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
@pytest.mark.parametrize("make", [dense, masked, reshaped, wide, packed, paged])
def test_a_plan_that_is_found_equals_one_made_anew(added, make, causal_align, window):
    options = parse_options(Scalars(window, enable_gqa=True, causal_align=causal_align))
    source = random.Random(0)
    pairs = list(itertools.product(LENGTHS, repeat=2))
    for queries, keys in source.sample(pairs, len(pairs)):
        request = Request(*make(queries, keys, source.choice), options)
        assert plan.plan_for(request) == made_anew(request), (queries, keys)
    assert len(added) < len(pairs)


def test_lengths_share_a_timed_plan_only_if_they_share_their_times(pretend, monkeypatch):
    pretend("sm_90")
    kinds = {}
    options = parse_options(Scalars(backend="math"))
    monkeypatch.setattr(timing, "measure", lambda trial, names: dict.fromkeys(names, 1.0))
    attnmux.backends.benchmark = True
    for queries, keys in itertools.product([3, 4, 5, 8, 9, 31, 32, 33], repeat=2):
        tensors = qkv(CPU, queries, keys)
        request = Request(*tensors, NO_EXTRAS, options)
        found = plan.plan_for(request)
        assert found == made_anew(request)
        geometry = check_tensors(*tensors, NO_EXTRAS, request.options)
        kind = timing.Trial(found.choice.problem, found.call, geometry, tensors, NO_EXTRAS).kind()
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
    monkeypatch.setattr(select, "eligible_backends", lambda *_: pytest.fail("the backends were asked again"))
    for batch in range(1, 20):
        sdpa(*qkv(CPU, batch=batch, heads=1, kv_heads=1))
    assert len(plan.plans._kinds) <= 8


@pytest.mark.parametrize("rank", [3, 4])
def test_the_closed_forms_of_the_layout_agree_with_its_rule(rank):
    for shape in itertools.product([0, 1, 2], repeat=rank):
        for strides in itertools.product([0, 1, 2, 4, 8], repeat=rank - 1):
            strides = (*strides, 1)
            expected = _layout.dense_strides(shape, strides)
            assert _layout.real_dense_strides(shape, strides) == expected
            if rank == 4 and _layout.is_usual_layout(*shape[1:], strides):
                assert strides == expected


@pytest.fixture
def launches(pretend, monkeypatch):
    return stub_libraries(pretend, monkeypatch)


def serve(tokens, columns, values=None, **keywords):
    cache = meta(9, 16, 1, 8), meta(9, 16, 1, 8), meta(2, columns, dtype=torch.int32), meta(2, dtype=torch.int32)
    offsets = meta(3, dtype=torch.int32)
    attnmux.append_kv(meta(tokens, 1, 8), meta(values or tokens, 1, 8), *cache, cu_seqlens=offsets)
    query, backends = meta(tokens, 8, 8), ["cuda", "hopper"]
    attnmux.paged_attention(query, *cache, cu_seqlens_q=offsets, return_lse=True, backend=backends, **keywords)


@pytest.mark.parametrize("window", [None, (100, 0)], ids=str)
def test_cache_calls_do_with_a_plan_that_is_found_what_they_do_with_a_fresh_one(launches, window):
    def outline(argument):
        return (argument.shape, argument.stride()) if isinstance(argument, torch.Tensor) else argument

    def outcome(tokens, columns, hint):
        launches.clear()
        try:
            with attnmux.record() as calls:
                serve(tokens, columns, max_seqlen_q=hint, window=window)
        except attnmux.NoBackendError:
            calls = None
        return calls, [(*launch[:2], *map(outline, launch[2])) for launch in launches]

    tokens, columns = [0, 1, 2, 3, 72, 101, 102, 2**26 - 1, 2**26, 2**29], [0, 1, 7, 2**12, 2**25 - 1, 2**25]
    cases = list(itertools.product(tokens, columns, [None, 2, 3]))
    random.Random(0).shuffle(cases)
    reused = [outcome(*case) for case in cases]
    for case, result in zip(cases, reused, strict=True):
        _registry.forget_choices()
        assert result == outcome(*case), case
    steps = {tuple(step[1] for step in log) for _, log in reused}
    assert steps == {(), ("append",), ("append", "paged_plain"), ("append", "prefill_plain")}


def test_new_token_counts_and_table_widths_add_no_plan(launches, added):
    serve(300, 30, max_seqlen_q=299)
    assert [*map(type, added)] == [select.Choice, plan.Plan]
    for tokens, columns in [(64, 9), (400, 40), (1000, 31)]:
        serve(tokens, columns, max_seqlen_q=tokens)
    assert len(added) == 2
    with pytest.raises(ValueError, match="value must have shape"):
        serve(300, 30, values=301)


def test_new_token_counts_add_no_plan_for_write_kv_or_a_tree(launches, added):
    cache, sequences = meta(9, 16, 1, 8), (meta(2, 5, dtype=torch.int32), meta(2, dtype=torch.int32))
    for tokens, columns in [(9, 5), (30, 16), (7, 4)]:
        attnmux.write_kv(meta(tokens, 1, 8), None, cache, None, meta(tokens, dtype=torch.int64))
        keywords = {"cu_seqlens_q": meta(3, dtype=torch.int32), "tree_mask": meta(tokens, columns, dtype=torch.bool)}
        attnmux.paged_attention(meta(tokens, 8, 8), cache, cache, *sequences, **keywords)
    assert len(added) == 2 and [op for _, op, _ in launches] == ["append", "prefill"] * 3
    with pytest.raises(ValueError, match="slots must have shape"):
        attnmux.write_kv(meta(9, 1, 8), None, cache, None, meta(8, dtype=torch.int64))


OTHER_VALUES = {
    "attn_mask": torch.zeros(4, 4), "dropout_p": 0.5, "scale": 0.3, "window": [1, 0], "softcap": 5.0,
    "alibi_slopes": torch.ones(2), "sinks": torch.ones(2), "return_lse": True, "deterministic": True,
    "backend": ["math"], "k_scale": 2.0, "v_scale": torch.ones(2), "num_splits": 2, "max_seqlen_q": 4,
    "tree_mask": torch.ones(1, 4, 4, dtype=torch.bool), "precision": "8bit", "q_scale": 2.0,
    "out_dtype": torch.float16,
}  # fmt: skip
OFFSETS = torch.tensor([0, 4])
ARGUMENTS = {
    sdpa: [torch.ones(1, 2, 4, 8)] * 3,
    attnmux.varlen_attention: [*[torch.ones(4, 2, 8)] * 3, OFFSETS, OFFSETS, 4, 4],
    attnmux.paged_attention: [*[torch.ones(1, 4, 2, 8)] * 3, None, torch.tensor([4])],
}


@pytest.mark.parametrize(
    ("function", "name"),
    [
        pytest.param(function, name, id=f"{function.__name__}-{name}")
        for function in ARGUMENTS
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.default is not parameter.empty and name != "out"  # which is checked in every call
    ],
)
def test_every_keyword_is_part_of_a_plans_key(added, function, name):
    default, arguments = inspect.signature(function).parameters[name].default, ARGUMENTS[function]
    flipped = {True: False, False: True, "top_left": "bottom_right", "bottom_right": "top_left"}
    function(*arguments)
    if name == "cu_seqlens_q":
        arguments, other = [arguments[0][0], *arguments[1:]], OFFSETS
    else:
        other = OTHER_VALUES[name] if name in OTHER_VALUES else flipped[default]
    if name in ("q_scale", "out_dtype") or (name in ("k_scale", "v_scale") and function is not attnmux.paged_attention):
        with pytest.raises(TypeError, match="go with a query of dtype"):  # which a plan that was found would not say
            function(*arguments, **{name: other})
        return
    for _ in range(2):
        function(*arguments, **{name: other})
    assert len(added) == 2


@pytest.mark.parametrize(
    "learnt", [{"attn_mask": torch.zeros(24, 40)}, {"sinks": torch.zeros(4)}], ids=["mask", "sinks"]
)
def test_a_plan_that_is_found_follows_the_need_for_an_optional_tensors_gradient(learnt):
    for requires_grad, mode in itertools.product([False, True, False], [torch.no_grad, torch.enable_grad] * 2):
        keywords = {name: tensor.detach().requires_grad_(requires_grad) for name, tensor in learnt.items()}
        with mode():
            assert sdpa(*qkv(CPU), **keywords).requires_grad == (requires_grad and mode is torch.enable_grad)


def test_numpy_scalars_find_their_plan_and_a_tensors_value_is_read_again(added):
    tensors, scale = qkv(CPU), torch.tensor(0.5)
    results = [sdpa(*tensors, scale=each) for each in (numpy.float64(0.5), numpy.float64(0.5), numpy.float64(0.25))]
    assert len(added) == 2
    assert_same([sdpa(*tensors, scale=scale), sdpa(*tensors, scale=scale.mul_(0.5))], results[1:])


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
