"""What each rank checks, when test_distributed.py starts it with torchrun. It prints the name of each passed check."""

import contextlib
import datetime
import functools
import itertools
import os
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.experimental._attention import _cp_options, context_parallel_unshard
from torch.nn.functional import scaled_dot_product_attention as imported_earlier
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import attnmux
from attnmux._accuracy import Formula, judge
from attnmux.compat.flash_attn import flash_attn_func, flash_attn_with_kvcache
from attnmux.distributed import gather_sequence, ring_attention, shard_sequence, ulysses_attention
from attnmux.integrations import rewriter

DEVICE = sys.argv[1]
DTYPE = torch.float32 if DEVICE == "cpu" else torch.bfloat16
LAYOUTS = "contiguous", "zigzag"


def randn(*shapes, dtype=DTYPE):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(DEVICE, dtype) for shape in shapes]


def assert_meets_rule(results, **formula):
    faults = [str(verdict) for verdict in judge(Formula(**formula), results) if not verdict.passed]
    assert not faults, (faults, {name: getattr(value, "shape", value) for name, value in formula.items()})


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


def compare_dtensors(mesh, placements, attend, heads=4, kv_heads=2, extras=True):
    tensors = randn((3, heads, 9, 32), *[(3, kv_heads, 11, 32)] * 2, (3, heads, 9, 32))
    whole = dict(zip(("query", "key", "value", "grad_out"), tensors, strict=True))
    *leaves, grad_out = [distribute_tensor(tensor, mesh, placements) for tensor in tensors]
    more = dict(zip(("attn_mask", "sinks"), randn((heads, 9, 11), (heads,)), strict=True)) if extras else {}
    leaves = [tensor.requires_grad_() for tensor in (*leaves, *more.values())]
    with attnmux.record() as calls:
        out = attend(*leaves[:3], is_causal=True, enable_gqa=True, **more)
    assert calls.total() == 1 and out.placements == tuple(placements)
    grads = torch.autograd.grad(out, leaves, grad_out)
    names = ["out", *[f"grad_{name}" for name in ("query", "key", "value", *more)]]
    results = {
        name: result.full_tensor() if isinstance(result, DTensor) else result
        for name, result in zip(names, (out, *grads), strict=True)
    }
    assert_meets_rule(results, is_causal=True, **whole, **more)


def with_tokens_first(query, *others, **options):
    query = query.transpose(1, 2).contiguous().transpose(1, 2)
    out, lse = attnmux.scaled_dot_product_attention(query, *others, return_lse=True, **options)
    assert out.transpose(1, 2).is_contiguous() and out.to_local().transpose(1, 2).is_contiguous()
    assert lse.full_tensor().shape == out.shape[:-1]
    return out


def check_dtensors(rank, ranks):
    attend, mesh = attnmux.scaled_dot_product_attention, init_device_mesh(DEVICE, (ranks,))
    for placement in (Shard(0), Shard(1), Replicate()):
        compare_dtensors(mesh, [placement], attend)
    compare_dtensors(mesh, [Shard(1)], attend, heads=9, kv_heads=3)
    compare_dtensors(mesh, [Shard(1)], attend, heads=5, kv_heads=5)
    compare_dtensors(mesh, [Shard(1)], with_tokens_first)
    if ranks == 4:
        compare_dtensors(init_device_mesh(DEVICE, (2, 2)), [Shard(0), Shard(1)], attend)


def check_dtensors_with_the_rest(rank, ranks):
    attend, mesh = attnmux.scaled_dot_product_attention, init_device_mesh(DEVICE, (ranks,))
    compare_dtensors(mesh, [Shard(1)], torch.compile(attend, backend="aot_eager", fullgraph=True), extras=False)
    by_head, by_token = (distribute_tensor(*randn((1, 4, 8, 32)), mesh, [Shard(dim)]) for dim in (1, 2))
    with attnmux.activate():
        compare_dtensors(mesh, [Shard(1)], torch.nn.functional.scaled_dot_product_attention, extras=False)
        with torch.inference_mode(), attnmux.record() as calls:
            torch.nn.functional.scaled_dot_product_attention(by_head, by_head, by_head)
    assert calls.total() == 1
    torch.manual_seed(0)
    alike = distribute_tensor(randn((1, 1, 8, 32))[0].repeat(1, 4, 1, 1), mesh, [Shard(1)])
    assert len(attend(alike, alike, alike, dropout_p=0.5).full_tensor()[0].float().cpu().unique(dim=0)) == 4
    with pytest.raises(ValueError, match=r"sharded by batch or head.*attnmux\.distributed"):
        attend(by_token, by_token, by_token)
    with pytest.raises(ValueError, match="key must be a DTensor too"):
        attend(by_head, by_head.full_tensor(), by_head)
    with pytest.raises(TypeError, match="got a DTensor"):
        ring_attention(by_token, by_token, by_token, group=mesh)


def check_compiled_caller(rank, ranks):
    query = shard_sequence(randn((1, 4, 4 * ranks, 32))[0])
    for function in (ring_attention, ulysses_attention):

        def layer(query, function=function):
            return function(query * 2, query, query, is_causal=True) + 1

        assert torch.equal(torch.compile(layer, backend="eager")(query), layer(query))


def check_replicas_drop_alike(rank, ranks):
    torch.manual_seed(rank)
    replica = distribute_tensor(*randn((1, 4, 8, 32)), init_device_mesh(DEVICE, (ranks,)), [Replicate()])
    attend = functools.partial(attnmux.scaled_dot_product_attention, dropout_p=0.5)
    for function in (attend, torch.compile(attend, backend="aot_eager", fullgraph=True)):
        first, *others = gather_sequence(function(replica, replica, replica).to_local(), 0)
        assert all(torch.equal(first, other) for other in others)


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


@contextlib.contextmanager
def torchs_context(buffers, balanced=True, dim=2):
    """Yields what joins the shares again. Its block must not raise: older versions of torch would stay inside."""
    mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
    _cp_options.enable_load_balance = balanced
    with context_parallel(mesh, buffers=buffers, buffer_seq_dims=[dim] * len(buffers)):
        yield lambda share: context_parallel_unshard(mesh, [share.detach()], [dim])[0]


def compare_in_context(attend, mode=torch.enable_grad, **options):
    rows, keys = (2, 4, 6 * dist.get_world_size(), 32), (2, 2, 6 * dist.get_world_size(), 32)
    whole = dict(zip(("query", "key", "value", "grad_out"), randn(rows, keys, keys, rows), strict=True))
    for balanced in (True, False):
        shares = [tensor.clone() for tensor in whole.values()]
        with torchs_context(shares, balanced) as joined, attnmux.record() as calls:
            leaves = [share.clone().requires_grad_(mode is torch.enable_grad) for share in shares[:3]]
            with mode():
                results = [attend(*leaves, enable_gqa=True, **options)]
            if mode is torch.enable_grad:
                results += torch.autograd.grad(results[0], leaves, shares[3])
            results = dict(zip(("out", "grad_query", "grad_key", "grad_value"), map(joined, results), strict=False))
        assert calls
        assert_meets_rule(results, **whole, **options)


def by_torchs_name(*tensors, **options):
    return torch.nn.functional.scaled_dot_product_attention(*tensors, **options)


def check_context_parallel(rank, ranks):
    attend = attnmux.scaled_dot_product_attention

    def by_flash_attn(*tensors, enable_gqa, is_causal):
        return flash_attn_func(*[each.transpose(1, 2) for each in tensors], causal=is_causal).transpose(1, 2)

    compare_in_context(attend)
    compare_in_context(attend, is_causal=True, softcap=2.0, scale=0.5)
    compare_in_context(attend, is_causal=True, window=(4, 0))
    sinks, slopes = randn((4,), (4,), dtype=torch.float32)
    compare_in_context(attend, alibi_slopes=slopes.abs(), sinks=sinks)
    compare_in_context(lambda q, *rest, **options: attend(q, *rest, **options, out=q * 0), torch.no_grad)
    compare_in_context(by_flash_attn, is_causal=True)
    compare_in_context(functools.partial(checkpoint, attend, use_reentrant=False), is_causal=True)
    query = randn((1, 4, 6, 32))[0] + rank
    with attnmux.record() as calls:
        attend(query, query, query)
    assert calls.total() == 1  # outside the context again


def check_context_parallel_under_activate(rank, ranks):
    with attnmux.activate():
        for function in (by_torchs_name, imported_earlier):
            compare_in_context(function, is_causal=True)
            compare_in_context(function, torch.inference_mode)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            compare_in_context(by_torchs_name, is_causal=True)


def check_context_parallel_compiled(rank, ranks):
    def direct(query, *others, **options):
        return attnmux.scaled_dot_product_attention(query + 0, *others, **options) + 0

    compiled = torch.compile(direct, backend="aot_eager")
    shapes = (2, 4, 6, 32), (2, 2, 6, 32), (2, 2, 6, 32)
    compiled(*[each.requires_grad_() for each in randn(*shapes)], enable_gqa=True, is_causal=True)  # outside first
    compare_in_context(compiled, is_causal=True)
    with attnmux.activate():
        compare_in_context(torch.compile(by_torchs_name, backend="aot_eager"), is_causal=True)


def check_context_parallel_llama(rank, ranks):
    import transformers

    import attnmux.integrations.transformers  # noqa: F401

    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.2)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="attnmux").double()
    tokens, weight = torch.randint(50, (2, 8 * ranks)), model.model.layers[0].self_attn.k_proj.weight
    whole = model(tokens).logits
    (whole_grad,) = torch.autograd.grad(whole.square().sum(), weight)
    for balanced, use_cache in itertools.product((True, False), repeat=2):
        share, positions = tokens.clone(), torch.arange(8 * ranks).repeat(2, 1)
        with torchs_context([share, positions], balanced, dim=1) as joined:
            logits = model(share, position_ids=positions, use_cache=use_cache).logits
            (grad,) = torch.autograd.grad(logits.square().sum(), weight)
            logits = joined(logits)
        dist.all_reduce(grad)
        for actual, expected in ((logits, whole), (grad, whole_grad)):
            assert (actual - expected).norm() < 1e-5 * expected.norm()  # the model's norms compute in fp32


def check_context_parallel_refusals(rank, ranks):
    attend = attnmux.scaled_dot_product_attention

    class Module(torch.nn.Module):
        forward = staticmethod(lambda query: attend(query, query, query))

    (query,) = randn((1, 3, 4, 32))
    tokens, offsets = query[0].transpose(0, 1), torch.tensor([0, 4], device=DEVICE)
    nested = torch.nested.nested_tensor_from_jagged(tokens, offsets).transpose(1, 2)
    program, mask = torch.export.export(Module(), (query,)).module(), query[..., :4] > 0
    rewritten = torch.compile(lambda x: (x @ x.mT).softmax(-1) @ x, backend=rewriter.Backend("aot_eager"))
    refused = {
        "varlen_attention would see only": lambda: attnmux.varlen_attention(*[tokens] * 3, offsets, offsets, 4, 4),
        "paged_attention would see only": lambda: attnmux.paged_attention(query, query, query, None, offsets[:1] + 3),
        "kvcache would see only": lambda: flash_attn_with_kvcache(query, query, query),
        "jagged tensors would see only": lambda: attend(nested, nested, nested),
        "attention_forward would see only": lambda: attnmux.attention_forward(query, query, query),
        "attnmux::forward would see only": lambda: program(query),
        "by hand would see only": lambda: rewritten(query),
        "takes no attn_mask": lambda: attend(query, query, query, mask if rank == 0 else None),
        "torch.func transforms": lambda: torch.vmap(attend)(*[query[None]] * 3),
        "to divide the heads": lambda: attend(query, query, query, window=(1, 0)),
        "all ranks must make the same call": lambda: attend(*[query[:, :, : 4 - rank]] * 3),
    }
    errors = {}
    with torchs_context(randn((1, 1, 4 * ranks, 1))):
        for message, call in refused.items():
            try:
                call()
            except (RuntimeError, ValueError) as error:
                errors[message] = str(error)
    assert [message for message in refused if message not in errors.get(message, "")] == [], errors


if __name__ == "__main__":
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("gloo" if DEVICE == "cpu" else "nccl", timeout=datetime.timedelta(minutes=5))
    for name in sys.argv[2:]:
        globals()[f"check_{name}"](dist.get_rank(), dist.get_world_size())
        dist.barrier()
        if dist.get_rank() == 0:
            print(name, "passed", flush=True)
    dist.destroy_process_group()
