"""Each rank's checks of attention on DTensors."""

import functools

import pytest
import torch
from on_rank import DEVICE, assert_meets_rule, randn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import attnmux
from attnmux.distributed import gather_sequence, ring_attention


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
    starts = torch.arange(4, device=DEVICE).view(4, 1, 1).expand(4, 8, 1)
    intervals, whole = attnmux.TileMask.from_intervals(starts, starts + 3, 8), by_head.full_tensor()
    for mask in (intervals, attnmux.prepare_mask(intervals.to_dense())):
        assert torch.equal(attend(by_head, by_head, by_head, mask).full_tensor(), attend(whole, whole, whole, mask))
    largest, expected = (attend(each, each, each, return_max_logit=True)[1] for each in (by_head, whole))
    torch.testing.assert_close(largest.full_tensor(), expected)
    torch.manual_seed(0)
    alike = distribute_tensor(randn((1, 1, 8, 32))[0].repeat(1, 4, 1, 1), mesh, [Shard(1)])
    assert len(attend(alike, alike, alike, dropout_p=0.5).full_tensor()[0].float().cpu().unique(dim=0)) == 4
    with pytest.raises(ValueError, match=r"sharded by batch or head.*attnmux\.distributed"):
        attend(by_token, by_token, by_token)
    with pytest.raises(ValueError, match="key must be a DTensor too"):
        attend(by_head, by_head.full_tensor(), by_head)
    with pytest.raises(TypeError, match="got a DTensor"):
        ring_attention(by_token, by_token, by_token, group=mesh)


def check_replicas_drop_alike(rank, ranks):
    torch.manual_seed(rank)
    replica = distribute_tensor(*randn((1, 4, 8, 32)), init_device_mesh(DEVICE, (ranks,)), [Replicate()])
    attend = functools.partial(attnmux.scaled_dot_product_attention, dropout_p=0.5)
    for function in (attend, torch.compile(attend, backend="aot_eager", fullgraph=True)):
        first, *others = gather_sequence(function(replica, replica, replica).to_local(), 0)
        assert all(torch.equal(first, other) for other in others)
