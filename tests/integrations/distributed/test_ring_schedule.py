"""The ring's schedule, for more ranks than the other tests start. It needs no process group."""

import itertools
import random

import pytest
import torch
from stand_ins import StandIn, stub_libraries

import attnmux
from attnmux.backends._interface import Call, Saved
from attnmux.backends._math.attention import Math
from attnmux.backends._torch import gpu
from attnmux.distributed._layouts import to_stacked_order
from attnmux.distributed._partial import Part, _as_partial, for_training
from attnmux.distributed._placement import Band
from attnmux.distributed._rows import rows_at
from attnmux.distributed._schedule import schedule
from attnmux.problem import NO_EXTRAS, OPEN, Options

CAUSAL, UNMASKED = Band(OPEN, 0), Band(OPEN, OPEN)


def within(queries, keys, band):
    distance = keys - queries[:, None]
    return ((band.left == OPEN) | (distance >= -band.left)) & ((band.right == OPEN) | (distance <= band.right))


def picked(tokens, spans):
    return tokens[rows_at(spans, tokens.device)[2]]


def follow(offsets, share, band, layout, ranks):
    """Each rank's schedule, and the positions that it holds once the tokens have moved."""
    plans = [schedule(offsets, share, share, band, layout, rank, ranks) for rank in range(ranks)]
    given = to_stacked_order(torch.arange(share * ranks), 0, ranks, layout).view(ranks, share)
    assert len({plan.route is None for plan in plans}) == 1
    if plans[0].route is None:
        return plans, list(given)
    held = [torch.full((plan.route.new_length,), -1) for plan in plans]
    for source, target in itertools.product(range(ranks), repeat=2):
        rows = rows_at(plans[target].route.incoming[source], given.device)[2]
        held[target][rows] = picked(given[source], plans[source].route.outgoing[target])
    return plans, held


def work_of(step):
    return sum(
        int(within(torch.arange(queries[1] - queries[0]), torch.arange(keys[1] - keys[0]), band).sum())
        for queries, keys, band in itertools.chain(*step.calls)
    )


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 8])
def test_each_score_is_computed_once_and_only_seen_keys_travel(ranks):
    rng = random.Random(ranks)
    for _ in range(40):
        share, layout = rng.randint(1, 20), rng.choice(["contiguous", "zigzag"])
        length = share * ranks
        ends = rng.choice([[0, length], [0, length], [rng.randint(0, length)]])
        offsets = tuple(sorted(ends + [rng.randint(0, length) for _ in range(rng.choice([0, 1, 3, 12]))]))
        band = Band(rng.choice([OPEN, OPEN, 0, 2, share, length]), rng.choice([OPEN, 0, 0, 0, 3, share]))
        plans, held = follow(offsets, share, band, layout, ranks)
        computed = torch.zeros(length, length, dtype=torch.int64)
        for rank, plan in enumerate(plans):
            for index, step in enumerate(plan.steps):
                theirs = plans[step.source].steps[index]
                assert (theirs.target, theirs.sent) == (rank, step.wanted)
                keys = picked(held[step.source], step.wanted) if index else held[rank]
                is_seen = torch.zeros(len(keys), dtype=torch.bool)
                for blocks in step.calls:
                    for spans in list(zip(*blocks, strict=True))[:2]:
                        assert all(first[1] <= second[0] for first, second in itertools.pairwise(spans))
                    for block in blocks:
                        rows, columns = held[rank][slice(*block.queries)], keys[slice(*block.keys)]
                        mask = within(torch.arange(len(rows)), torch.arange(len(columns)), blocks[0].band)
                        assert min(block.band) >= OPEN and mask.any(1).all()
                        computed[rows[:, None], columns] += mask
                        is_seen[slice(*block.keys)] |= mask.any(0)
                assert index == 0 or is_seen.all()
        positions = torch.arange(length)
        document = torch.searchsorted(torch.tensor(offsets), positions, right=True)
        same = (document[:, None] == document) & (document > 0) & (document < len(offsets))
        assert torch.equal(computed, (same & within(positions, positions, band)).long()), (offsets, band, layout)


@pytest.mark.parametrize("layout", ["contiguous", "zigzag"])
@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_one_document_takes_one_dense_call_a_step_and_all_are_of_one_size(ranks, layout):
    for band, own, other in ((CAUSAL, 21, 18), (UNMASKED, 36, 36)):
        for plan in follow(None, 6, band, layout, ranks)[0]:
            assert (plan.route is not None) == (band == CAUSAL and layout == "contiguous")
            assert [[*map(len, step.calls)] for step in plan.steps] == [[1]] * ranks
            assert [*map(work_of, plan.steps)] == [own] + [other] * (ranks - 1)


@pytest.mark.parametrize("band", [CAUSAL, UNMASKED, Band(100, 0)])
@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_work_and_tokens_are_balanced(ranks, band):
    rng, share = random.Random(ranks), 256
    length = share * ranks
    packings = [(0, share, *range(share + 4, length + 1, 4)), (0, length // 3)]
    for _ in range(3):
        ends = itertools.accumulate(int(rng.lognormvariate(4, 1.5)) for _ in range(200))
        packings.append((0, *[end for end in ends if end < length], length))
    for offsets, layout in itertools.product(packings, ["contiguous", "zigzag"]):
        plans, held = follow(offsets, share, band, layout, ranks)
        work = [sum(map(work_of, plan.steps)) for plan in plans]
        assert max(work) <= 1.25 * sum(work) / ranks, (offsets, layout)
        assert max(map(len, held)) <= 1.25 * share


@pytest.mark.parametrize("backend", ["hopper", "cuda"])
def test_the_fused_backends_accept_every_call(pretend, monkeypatch, backend):
    """With ops that do nothing, so this checks only the dispatcher's side."""
    launches = stub_libraries(pretend, monkeypatch)
    options, parts = Options(enable_gqa=True, backend=backend), 0
    for offsets, band in itertools.product((None, (1, 30, 33, 70, 120)), (CAUSAL, Band(20, 0), Band(5, 40))):
        for plan in follow(offsets, 32, band, "zigzag", 4)[0]:
            query, key = (
                torch.zeros(2, 4, 64, 64, dtype=torch.bfloat16),
                torch.zeros(2, 2, 64, 64, dtype=torch.bfloat16),
            )
            whole = Saved(query, key, key, query, torch.zeros(2, 4, 64, 2), NO_EXTRAS)
            for blocks in itertools.chain(*[step.calls for step in plan.steps]):
                part, parts = Part(blocks, options, None, query.device), parts + 1
                with attnmux.record() as calls:
                    part.forward(query, key, key, trains=True)
                part.backward(whole, query, torch.zeros(2, 4, 64))
                assert calls[backend] == 1
    assert sum(name == backend and op.startswith("backward") for name, op, _ in launches) == parts


def test_torchs_gpu_kernels_keep_a_whole_rows_statistics():
    """Their backward computes a row's statistics again unless those are marked as counting other keys too."""
    query, key, value, grad_out = torch.randn(4, 1, 2, 8, 16, generator=torch.Generator().manual_seed(0))
    call = Call(0.25, 16)
    whole = Saved(query, key, value, *Math().forward(call, query, key, value, NO_EXTRAS, None, True), NO_EXTRAS)
    part = whole._replace(key=key[:, :, :3], value=value[:, :, :3], stats=_as_partial(whole.stats, as_one_lse=True))
    expected = Math().backward(call, whole, grad_out, None, False, False).key[:, :, :3]
    torch.testing.assert_close(gpu.math_backward(call, part, grad_out, None, False).key, expected)


@pytest.mark.parametrize(
    ("named", "has_own", "served_by"), [(None, True, "cuda"), (None, False, "cudnn"), ("cudnn,cuda", True, "cudnn")]
)
def test_training_takes_our_own_kernels_where_cudnn_comes_first(pretend, named, has_own, served_by):
    pretend("sm_100", StandIn("cudnn"), StandIn("cuda", refuses=lambda problem: not has_own))
    query = torch.randn(1, 2, 32, 16, generator=torch.Generator().manual_seed(0))
    assert attnmux.explain(query, query, query).backend == "cudnn"
    options = for_training(query, query, query, Options(enable_gqa=True, backend=named))
    (blocks,) = follow(None, 32, CAUSAL, "contiguous", 1)[0][0].steps[0].calls
    with attnmux.record() as calls:
        Part(blocks, options, None, query.device).forward(query, query, query, trains=True)
    assert dict(calls) == {served_by: 1}
