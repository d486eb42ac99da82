"""Accuracy where forward and backward are pulled apart: dropout, checkpoints, graphs, streams and devices."""

import pytest
import torch
from checks import assert_meets_rule, check, run
from inputs import make_grad_out, make_qkv
from targets import on_every_target, on_gpu_targets
from torch.utils.checkpoint import checkpoint

import attnmux

GRADIENTS = ("grad_query", "grad_key", "grad_value")


def with_identity_values(target, tokens=64):
    """Inputs whose output is the weight of each key, so that it shows which ones dropout kept."""
    query, key, value = make_qkv(target, (2, 2, tokens, tokens))
    identity = torch.eye(tokens, dtype=value.dtype, device=value.device).expand_as(value).contiguous()
    return {"query": query, "key": key, "value": identity}, make_grad_out(query, value)


def through_checkpoint(tensors, **arguments):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors.values()]

    def attend(*qkv):
        return attnmux.scaled_dot_product_attention(*qkv, **arguments)

    return checkpoint(attend, *leaves, use_reentrant=False), leaves


def backward(out, leaves, grad_out):
    return {"out": out.detach(), **dict(zip(GRADIENTS, torch.autograd.grad(out, leaves, grad_out), strict=True))}


@on_every_target
@pytest.mark.parametrize("dropout_p", [0.1, 0.5, 1.0])
def test_dropout_mask_depends_on_the_seed_alone(target, dropout_p):
    tensors, _ = with_identity_values(target, tokens=200)
    torch.manual_seed(0)
    keep = target.attend(**tensors, dropout_p=dropout_p) != 0
    assert keep.float().mean().item() == pytest.approx(1 - dropout_p, abs=0.01)
    torch.manual_seed(0)
    check(target, *make_qkv(target, (2, 2, 200, 64), seed=1), dropout_p=dropout_p, keep=keep, is_causal=True)


@on_every_target
@pytest.mark.filterwarnings("ignore:.*math")
def test_checkpointed_dropout_uses_the_forward_mask(target):
    tensors, grad_out = with_identity_values(target)
    drops_weights = target.must_serve(*tensors.values(), {"dropout_p": 0.5})  # no borrowed kernel does
    named = {"backend": target.backend} if drops_weights and not target.is_default else {}
    torch.manual_seed(0)
    with attnmux.record() as calls:
        out, leaves = through_checkpoint(tensors, dropout_p=0.5, **named)
    assert set(calls) == {attnmux.explain(*leaves, dropout_p=0.5, **named).backend}
    results = backward(out, leaves, grad_out)
    assert_meets_rule(results, **tensors, grad_out=grad_out, dropout_p=0.5, keep=out != 0)


@on_every_target
@pytest.mark.parametrize("math_runs", ["forward", "recompute"])
def test_recompute_on_another_backend(target, math_runs):
    tensors = dict(zip(("query", "key", "value"), make_qkv(target, (2, 2, 200, 64)), strict=True))
    grad_out = make_grad_out(tensors["query"], tensors["value"])
    first, second = ("math", target.backend) if math_runs == "forward" else (target.backend, "math")
    with attnmux.backends.sdpa_kernel(first), attnmux.record() as forward_calls:
        out, leaves = through_checkpoint(tensors, is_causal=True)
    with attnmux.backends.sdpa_kernel(second), attnmux.record() as recomputed_calls:
        results = backward(out, leaves, grad_out)
    assert (set(forward_calls), set(recomputed_calls)) == ({first}, {second})
    assert_meets_rule(results, **tensors, grad_out=grad_out, is_causal=True)


@on_gpu_targets
@pytest.mark.parametrize("arguments", [{}, {"dropout_p": 0.5}], ids=["plain", "dropout"])
def test_graph_replays(target, arguments):
    tensors, grad_out = with_identity_values(target)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run(target, grad_out, **tensors, **arguments)  # libraries may set themselves up only outside a capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        results = run(target, grad_out, **tensors, **arguments)
    masks = []
    for _ in range(2):
        tensors["query"].neg_()
        graph.replay()
        masks.append(results["out"] != 0)
        assert_meets_rule(results, **tensors, **arguments, grad_out=grad_out, keep=masks[-1])
    assert torch.equal(*masks) == (not arguments)


@on_gpu_targets
def test_calls_on_two_streams_at_once(target):
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    calls = []
    for seed, stream in enumerate(streams):
        with torch.cuda.stream(stream):
            query, key, value = make_qkv(target, (2, 8, 2000, 64), seed=seed)
            arguments = {"query": query, "key": key, "value": value, "grad_out": make_grad_out(query, value)}
            calls.append((arguments, run(target, **arguments)))
    torch.cuda.synchronize()
    for arguments, results in calls:
        assert_meets_rule(results, **arguments)


@on_gpu_targets
def test_second_gpu(target):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with torch.cuda.device(0):
        check(target, *(tensor.to("cuda:1") for tensor in make_qkv(target, (2, 2, 200, 64))), is_causal=True)
        assert torch.cuda.current_device() == 0
