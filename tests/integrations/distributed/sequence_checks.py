"""Each rank's checks of ring and Ulysses attention."""

import functools
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from on_rank import DEVICE, DTYPE, assert_meets_rule, randn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import attnmux
from attnmux.distributed import gather_sequence, ring_attention, shard_sequence, ulysses_attention

LAYOUTS = "contiguous", "zigzag"


def gathered(function, tensors, grad_lse, layout="contiguous", group=None, **options):
    """Every result of the whole sequence, from its query, key, value and output gradient."""
    where = {"group": group, "layout": layout}
    leaves = [shard_sequence(tensor, **where).requires_grad_() for tensor in tensors[:3]]
    if "sinks" in options:
        options["sinks"] = options["sinks"].clone().requires_grad_()
    out, lse = function(*leaves, return_lse=True, **where, **options)
    results = {"out": gather_sequence(out, **where), "lse": gather_sequence(lse, -1, **where)}
    torch.autograd.backward(list(results.values()), (tensors[3], grad_lse))
    for name, leaf in zip(("grad_query", "grad_key", "grad_value"), leaves, strict=True):
        results[name] = gather_sequence(leaf.grad, **where)
    if "sinks" in options:
        results["grad_sinks"] = options["sinks"].grad
        dist.all_reduce(results["grad_sinks"], group=group)
    return results


def assert_equals_one_process(function, tensors, grad_lse, layout="contiguous", group=None, offsets=None, **options):
    """Holds the gathered results to the accuracy rule of a single call."""
    cu_seqlens = None if offsets is None else torch.tensor(offsets, dtype=torch.int32)
    results = gathered(function, tensors, grad_lse, layout, group, cu_seqlens=cu_seqlens, **options)
    whole = dict(zip(("query", "key", "value", "grad_out"), tensors, strict=True))
    if dist.get_rank(group) == 0:  # every rank has gathered the same
        packed = {"cu_seqlens_q": cu_seqlens, "cu_seqlens_k": cu_seqlens}
        assert_meets_rule(results, **whole, grad_lse=grad_lse, **packed, **options)


def compare(function, share=6, key_share=None, kv_heads=2, dtype=DTYPE, group=None, heads=4, **options):
    ranks = dist.get_world_size(group)
    rows, keys = (2, heads, share * ranks), (2, kv_heads, (key_share or share) * ranks, 32)
    tensors, (grad_lse,) = randn((*rows, 32), keys, keys, (*rows, 32), dtype=dtype), randn(rows, dtype=torch.float32)
    with attnmux.record() as calls:
        assert_equals_one_process(function, tensors, grad_lse, group=group, **options)
    if function is ulysses_attention:
        assert calls.total() == 1
    elif share > 1 and not options.keys() & {"offsets", "window"}:
        assert calls.total() == ranks


def check_layouts(rank, ranks):
    positions = torch.arange(4 * ranks, device=DEVICE)
    assert shard_sequence(positions, 0).tolist() == [4 * rank + step for step in range(4)]
    late = 4 * ranks - 2 * rank
    assert shard_sequence(positions, 0, layout="zigzag").tolist() == [2 * rank, 2 * rank + 1, late - 2, late - 1]


def check_ring_and_ulysses(rank, ranks):
    for function in (ring_attention, ulysses_attention):
        for layout in LAYOUTS:
            compare(function, layout=layout, key_share=9, kv_heads=4)
            for share in (1, 7, 16):
                compare(function, share, layout=layout, is_causal=True)
        compare(function, kv_heads=1, is_causal=True, softcap=2.0, scale=0.5)
        compare(function, 33, dtype=torch.bfloat16, is_causal=True)
    sinks, slopes = randn((4,), (2, 4), dtype=torch.float32)
    compare(ulysses_attention, layout="zigzag", window=(5, 2), alibi_slopes=slopes.abs(), sinks=sinks)


def check_documents(rank, ranks):
    length = 12 * ranks
    packings = [
        [0, length],
        list(range(0, length + 1, 12)),  # each ends on the edge of a contiguous share
        list(range(0, length + 1, 6)),  # and of a zigzag's piece
        [0, 0, 5, 5, 5, 13, length - 1, length, length],
        [0, length // 2 + 1, *range(length // 2 + 2, length + 1)],  # nearly all the work is in the first half
        [3, 11, length - 7],
        [length - 2, length - 1],  # some ranks have no token to work on
    ]
    for index, offsets in enumerate(packings):
        for layout in LAYOUTS:
            compare(ring_attention, 12, layout=layout, offsets=offsets, is_causal=True)
        compare(ring_attention, 12, layout=LAYOUTS[index % 2], offsets=offsets)
        compare(ulysses_attention, 12, layout=LAYOUTS[index % 2], offsets=offsets, is_causal=True)
    for function in (ring_attention, ulysses_attention):
        compare(function, 7, offsets=[0, 2, 9, 7 * ranks], kv_heads=1, is_causal=True, softcap=2.0, scale=0.5)
        compare(function, 33, offsets=[0, 20, 21, 33 * ranks], dtype=torch.bfloat16, layout="zigzag", is_causal=True)
    sinks, slopes = randn((16,), (2, 16), dtype=torch.float32)
    options = {"window": (5, 2), "sinks": sinks, "alibi_slopes": slopes[0].abs()}
    compare(ulysses_attention, 12, heads=16, offsets=packings[5], **options)


def check_windows_and_sinks(rank, ranks):
    (sinks,), length = randn((16,), dtype=torch.float32), 12 * ranks
    sinks[0] = -torch.inf
    packings = None, [2, 5, 5, 17, length - 1], [0, length // 2 + 1, *range(length // 2 + 3, length, 2), length]
    windows = itertools.cycle([(4, 0), (3, 8), (14, 0), (None, 2), (0, 0), (5, None), (1, 1)])
    for offsets, layout, _ in itertools.product(packings, LAYOUTS, range(3)):
        compare(ring_attention, 12, heads=16, layout=layout, offsets=offsets, window=next(windows), sinks=sinks)
    compare(ring_attention, 7, window=(9, 4), is_causal=True)
    compare(ring_attention, 33, heads=16, dtype=torch.bfloat16, is_causal=True, window=(40, 0), sinks=sinks)
    compare(ring_attention, heads=16, key_share=9, sinks=sinks)


def check_padding(rank, ranks):
    """Neither padding nor another document reaches a document's results, even as NaN."""
    length = 8 * ranks
    *tensors, grad_lse = randn(*[(1, 4, length, 32)] * 4, (1, 4, length))
    (sinks,), grad_lse = randn((4,), dtype=torch.float32), grad_lse.float()
    for function, layout in (*[(ring_attention, layout) for layout in LAYOUTS], (ulysses_attention, "zigzag")):

        def run(spoilt, offsets, function=function, layout=layout):
            *given, lse = (each.index_fill(2, spoilt, torch.nan) for each in (*tensors, grad_lse))
            return gathered(function, given, lse, layout, cu_seqlens=torch.tensor(offsets), sinks=sinks, is_causal=True)

        positions, offsets = torch.arange(length, device=DEVICE), [1, 4, length - 2]
        clean, padding = run(positions[:0], offsets), positions[[0, -2, -1]]
        torch.testing.assert_close(run(padding, offsets), clean, rtol=0, atol=0)
        beside_nan, all_padding = run(positions[1:4], offsets), run(positions, [3, 3])
        assert beside_nan["out"][:, :, 1:4].isnan().all()
        assert not all_padding.pop("grad_sinks").any()
        for name, result in all_padding.items():
            assert (result == (-torch.inf if name == "lse" else 0)).all(), name
            assert torch.equal(beside_nan[name][:, :, 4:], clean[name][:, :, 4:]), name


def check_transfers(rank, ranks):
    def received(**options):
        """The tokens in each tensor that comes to this rank, forward and backward, and how often all tokens move."""
        query = randn((1, 2, 8, 32))[0].requires_grad_()
        with (
            mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as batches,
            mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as moves,
        ):
            ring_attention(query, query, query, is_causal=True, **options).sum().backward()
        operations = [operation for call in batches.call_args_list for operation in call.args[0]]
        return [each.tensor.shape[2] for each in operations if each.op is dist.irecv], moves.call_count

    assert received(cu_seqlens=torch.arange(0, 8 * ranks + 1, 8)) == ([], 0)
    # Two tokens' keys and values from the rank before, in each pass, and their gradients from the rank after.
    assert received(window=(2, 0)) == ([2] * (4 * (rank > 0) + 2 * (rank < ranks - 1)), 0)
    assert received(layout="zigzag")[1] == 0
    assert received()[1] == 8


def check_bad_documents(rank, ranks):
    (query,), length, last = randn((1, 4, 6, 32)), 6 * ranks, rank == ranks - 1
    good = torch.tensor([0, 4, length])
    faults = {
        r"cu_seqlens\[2\] is 3, but must": torch.tensor([0, 4, 3, length]),
        rf"cu_seqlens\[1\] is {length + 1}, but must be between 0 and the {length} tokens": torch.tensor(
            [0, length + 1]
        ),
        r"cu_seqlens\[0\] is -1": torch.tensor([-1, length]),
        r"shape \(documents \+ 1,\), got \(1, 3\)": good[None],
        r"shape \(documents \+ 1,\), got \(0,\)": good[:0],
        "cu_seqlens must have dtype": good.float(),
        "cu_seqlens must be a tensor": good.tolist(),
        "same call, but cu_seqlens is '2 documents.* and cu_seqlens is '2 documents": torch.tensor([0, 5, length]),
        "same call.*cu_seqlens is None": None,
    }
    with mock.patch.object(dist, "batch_isend_irecv") as batches, mock.patch.object(dist, "all_to_all_single") as moves:
        for function in (ring_attention, ulysses_attention):
            for message, bad in faults.items():
                with pytest.raises((ValueError, TypeError), match=message):
                    function(query, query, query, cu_seqlens=bad if last else good)
            with pytest.raises(ValueError, match="must be between"):
                function(query, query, query, cu_seqlens=good + 1, check_ranks=False)
            with pytest.raises(ValueError, match="with cu_seqlens, there must be as many keys as queries"):
                function(query[:, :, :4], query, query, cu_seqlens=good)
            with pytest.raises(ValueError, match="sinks must have shape"):
                function(query, query, query, sinks=query.new_zeros(4 + last))
            with pytest.raises(ValueError, match=r"same call.*window"):
                function(query, query, query, window=(3 + last, 0))
    assert not batches.called and not moves.called
    compare(ring_attention, offsets=good.tolist())  # and the group still works


def check_large_scores(rank, ranks):
    """Scores that fp32 holds exactly, so the rule allows no error from their size. An LSE is off by 1/16."""
    length = 8 * ranks
    *tensors, grad_lse = randn(*[(1, 2, length, 32)] * 4, (1, 2, length), dtype=torch.float32)
    tensors[:2] = [tensor.round().clamp(-1, 1) for tensor in tensors[:2]]
    for size, offsets, dtype in itertools.product((2**10, -(2**10)), (None, [0, 3, length]), {torch.float32, DTYPE}):
        tensors[0][..., 0], tensors[1][..., 0] = size, 2**11
        given = [tensor.to(dtype) for tensor in tensors]
        assert_equals_one_process(ring_attention, given, grad_lse, offsets=offsets, is_causal=True, scale=0.5)


def check_subgroups(rank, ranks):
    groups = [dist.new_group([each for each in range(ranks) if each % 2 == odd]) for odd in range(min(ranks, 2))]
    for function in (ring_attention, ulysses_attention):
        compare(function, group=groups[rank % 2], is_causal=True)


def check_dropout(rank, ranks):
    """With the identity for values, the output shows the mask, and the gradients must have used the same one."""
    length = 64
    query, key, grad_out = randn(*[(1, 4, length, length)] * 3)
    value = torch.eye(length, device=DEVICE, dtype=DTYPE).expand_as(key)
    for function in (ring_attention, ulysses_attention):
        torch.manual_seed(0)
        leaves = [shard_sequence(tensor).requires_grad_() for tensor in (query, key, value)]
        out = gather_sequence(function(*leaves, dropout_p=0.25))
        grads = map(gather_sequence, torch.autograd.grad(out, leaves, grad_out))
        results = {"out": out, **dict(zip(("grad_query", "grad_key", "grad_value"), grads, strict=True))}
        keep = out != 0
        assert_meets_rule(results, query=query, key=key, value=value, grad_out=grad_out, dropout_p=0.25, keep=keep)
        assert abs(keep.float().mean() - 0.75) < 0.02
        blocks = keep.view(4, ranks, length // ranks, ranks, -1).transpose(2, 3).flatten(0, 2).flatten(1)
        assert len(blocks.cpu().unique(dim=0)) == len(blocks)
        offsets, options = torch.tensor([0, 40, 43, 50, 64]), {"dropout_p": 0.25, "window": (20, 0)}
        grad_lse = torch.zeros_like(query[..., 0], dtype=torch.float32)
        results = gathered(function, (query, key, value, grad_out), grad_lse, cu_seqlens=offsets, **options)
        options |= {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "keep": results["out"] != 0}
        assert_meets_rule(results, query=query, key=key, value=value, grad_out=grad_out, **options)
        assert len(gather_sequence(torch.rand(1, device=DEVICE), 0).unique()) == 1  # the generators are still alike


def check_disagreements(rank, ranks):
    last = rank == ranks - 1
    query, longer = randn((1, 4, 6, 32), (1, 4, 8, 32))
    for function in (ring_attention, ulysses_attention):
        with pytest.raises(ValueError, match=r"query is \(1, 4, 6, 32\).* on rank 0 and query is \(1, 4, 8, 32\)"):
            function(*[longer if last else query] * 3)
        with pytest.raises(ValueError, match="is_causal"):
            function(query, query, query, is_causal=last)
        with pytest.raises(ValueError, match="with gradient"):
            function(query.clone().requires_grad_(last), query, query)
        with pytest.raises(ValueError, match="value must have key's length"):
            function(query, query, longer if last else query)
        with pytest.raises(ValueError, match="as many keys as queries"):
            function(query, longer, longer, is_causal=True)
        with pytest.raises(ValueError, match="layout must be"):
            function(query, query, query, layout="striped")
    with pytest.raises(ValueError, match="the function is 'ring_attention'"):
        (ulysses_attention if last else ring_attention)(query, query, query)
    with pytest.raises(ValueError, match="all ranks must make the same call"):
        gather_sequence(longer if last else query)
    with pytest.raises(ValueError, match="must divide the heads"):
        ulysses_attention(*[query[:, :3]] * 3)
    with pytest.raises(ValueError, match="multiple of the number of ranks"):
        shard_sequence(query[:, :, :5])
    compare(ring_attention, is_causal=True)  # and the group still works


def check_compiled_caller(rank, ranks):
    query = shard_sequence(randn((1, 4, 4 * ranks, 32))[0])
    for function in (ring_attention, ulysses_attention):

        def layer(query, function=function):
            return function(query * 2, query, query, is_causal=True) + 1

        assert torch.equal(torch.compile(layer, backend="eager")(query), layer(query))


def check_autocast_and_save_lists(rank, ranks):
    flash = torch.ops.aten._scaled_dot_product_flash_attention.default
    contexts = functools.partial(create_selective_checkpoint_contexts, [flash])
    leaves = [
        shard_sequence(each).requires_grad_() for each in randn(*[(1, 4, 8 * ranks, 32)] * 3, dtype=torch.float32)
    ]

    def step(function):
        torch.manual_seed(0)
        with attnmux.record() as calls:
            out = function(*leaves)
            return out, *torch.autograd.grad(out.square().sum(), leaves), calls.total()

    for function in (ring_attention, ulysses_attention):
        attend = functools.partial(function, is_causal=True, dropout_p=0.25)
        saving = functools.partial(
            checkpoint, attend, use_reentrant=False, context_fn=contexts, preserve_rng_state=False
        )
        torch.testing.assert_close(step(saving), step(attend))
        cast = step(lambda *tensors, attend=attend: attend(*[each.bfloat16() for each in tensors]))
        torch.testing.assert_close(step(torch.autocast(DEVICE, torch.bfloat16)(attend)), cast)
