"""`FlopCounterMode` counts for our calls what it counts for torch's fused ones."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from calls import qkv, randn
from torch.utils.flop_counter import FlopCounterMode

import attnmux
from attnmux import scaled_dot_product_attention as sdpa

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")


def counts(function, tensors):
    """Of forward, and of backward."""
    with FlopCounterMode(display=False) as forward:
        out = function(*tensors)
    with FlopCounterMode(display=False) as backward:
        out.sum().backward()
    return forward.get_total_flops(), backward.get_total_flops()


def torchs_counts(batch, heads, queries, keys, dim=16, value_dim=16):
    """From the op that torch runs on a GPU. It has no formula for its CPU kernel."""
    sizes = (queries, dim), (keys, dim), (keys, value_dim)
    tensors = [torch.empty(batch, heads, *size, device="meta", requires_grad=True) for size in sizes]
    found = counts(lambda *each: torch.ops.aten._scaled_dot_product_efficient_attention(*each, None, True)[0], tensors)
    assert all(found)
    return found


def torchs_counts_for_sequences(queries, keys):
    return tuple(map(sum, zip(*[torchs_counts(1, 4, *pair) for pair in zip(queries, keys, strict=True)], strict=True)))


@pytest.mark.parametrize("activated", [False, True])
@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"dropout_p": 0.5}], ids=str)
def test_dense(device, activated, options, serving_everything):
    tensors = randn(device, (2, 4, 24, 16), (2, 2, 40, 16), (2, 2, 40, 32), grad=True)
    function = torch.nn.functional.scaled_dot_product_attention if activated else sdpa
    with attnmux.activate():
        actual = counts(lambda *each: function(*each, enable_gqa=True, **options), tensors)
    assert actual == torchs_counts(2, 4, 24, 40, 16, 32)


@pytest.mark.parametrize("device_type", ["cpu", "meta"])
def test_any_rank_and_broadcasting(device_type):
    tensors = randn(torch.device(device_type), (3, 1, 4, 24, 16), (2, 1, 40, 16), (40, 16), grad=True)
    assert counts(sdpa, tensors) == torchs_counts(6, 4, 24, 40)


def test_inference_mode_under_activate(device):
    with attnmux.activate(), torch.inference_mode(), FlopCounterMode(display=False) as counter:
        torch.nn.functional.scaled_dot_product_attention(*qkv(device))
    assert counter.get_total_flops() == torchs_counts(2, 4, 24, 40)[0]


def test_explicit_pair():
    tensors = qkv(CPU)
    with FlopCounterMode(display=False) as counter:
        out, _, state = attnmux.attention_forward(*tensors)
        attnmux.attention_backward(out, *tensors, out, state)
    assert counter.get_total_flops() == sum(torchs_counts(2, 4, 24, 40))


def test_packed(device):
    tensors = randn(device, (30, 4, 16), (50, 2, 16), (50, 2, 16), grad=True)
    offsets = torch.tensor([[0, 9, 28], [0, 40, 50]], device=device)
    actual = counts(lambda *each: attnmux.varlen_attention(*each, *offsets, 19, 40), tensors)
    assert actual == torchs_counts_for_sequences((9, 19), (40, 10))


def test_packed_with_offsets_that_cannot_be_read():
    tensors, offsets = randn(torch.device("meta"), *[(30, 4, 16)] * 3, grad=True), torch.arange(4, device="meta")
    actual = counts(lambda *each: attnmux.varlen_attention(*each, offsets, offsets, 10, 10), tensors)
    assert actual == torchs_counts(3, 4, 10, 10)


def test_jagged():
    def attend(tokens):
        nested = torch.nested.nested_tensor_from_jagged(tokens, torch.tensor([0, 9, 30])).transpose(1, 2)
        return sdpa(nested, nested, nested).values()

    assert counts(attend, randn(CPU, (30, 4, 16), grad=True)) == torchs_counts_for_sequences((9, 21), (9, 21))


@pytest.mark.parametrize("packed", [False, True])
def test_paged(device, packed):
    query, cache = randn(device, (4, 4, 16) if packed else (2, 2, 4, 16), (6, 16, 2, 16))
    table, lengths = torch.arange(6, device=device).view(2, 3), torch.tensor([40, 7], device=device)
    offsets = torch.tensor([0, 1, 4], device=device) if packed else None
    with FlopCounterMode(display=False) as counter:
        attnmux.paged_attention(query, cache, cache, table, lengths, cu_seqlens_q=offsets)
    assert counter.get_total_flops() == torchs_counts_for_sequences((1, 3) if packed else (2, 2), (40, 7))[0]


@pytest.mark.parametrize("imports", ["attnmux, torch.utils.flop_counter", "torch.utils.flop_counter, attnmux"])
@pytest.mark.parametrize("mode", ["enable_grad", "inference_mode"])
def test_either_order_of_imports(imports, mode):
    program = f"""
import {imports}
with torch.{mode}(), torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
    attnmux.scaled_dot_product_attention(*torch.ones(3, 1, 1, 4, 8))
print(counter.get_total_flops())
"""
    root = Path(attnmux.__file__).parent.parent
    done = subprocess.run([sys.executable, "-c", program], cwd=root, capture_output=True, text=True)
    assert done.stdout.split() == [str(torchs_counts(1, 1, 4, 4, 8, 8)[0])], done.stderr
