"""Whole-graph compilation and export, where a size is known only when the program runs."""

import pytest
import torch
from calls import assert_same, randn, with_gradients

import attnmux
from attnmux import attention_backward, attention_forward, merge_attn_states, varlen_attention
from attnmux import scaled_dot_product_attention as sdpa
from attnmux.compat.flash_attn import flash_attn_func, flash_attn_varlen_func
from attnmux.compat.flash_attn.bert_padding import pad_input, unpad_input, unpad_input_for_concatenated_sequences

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")


def batch(x, keep):
    picked = x[keep[:, 0]]
    return sdpa(picked, picked, picked, is_causal=True)


def batch_under_activate(x, keep):
    picked = x[keep[:, 0]]
    return torch.nn.functional.scaled_dot_product_attention(picked, picked, picked, keep[keep[:, 0]][:, None, None])


def batches_counted_apart(x, keep):
    first, second = x[keep[:, 0]], x[keep[:, 0].flip(0)]
    return sdpa(first, second, x[:1], first[:, :1, :1, :6], 0.5, alibi_slopes=first[:, :, 0, 0].detach().abs())


def keys(x, keep):
    key, value = x[:, :, keep[0]], x[:, :, keep[0].flip(0)]
    return sdpa(x, key, value, key[..., 0].unsqueeze(2), return_lse=True)


def queries(x, keep):
    return sdpa(x[:, :, keep[0]], x, x, dropout_p=0.5, is_causal=True, causal_align="bottom_right")


def heads(x, keep):
    picked = x.transpose(1, 2)[:, keep[0]]
    return sdpa(picked, picked, picked, sinks=picked[0, :, 0, 0], enable_gqa=True)


def window(x, keep):
    return sdpa(x, x, x, window=(keep[0].sum().item(), 0))


def unpadded(x, keep):
    tokens, indices, offsets, longest, _ = unpad_input(x.transpose(1, 2), keep)
    out = varlen_attention(tokens, tokens, tokens, offsets, offsets, longest, longest, is_causal=True)
    return pad_input(out, indices, *keep.shape)


def unpadded_apart_for_flash_attn(x, keep):
    (query, indices, offsets, longest, _), (key, *_), (value, *_) = (
        unpad_input(x.transpose(1, 2) * factor, keep.clone()) for factor in (1, 2, 3)
    )
    out = flash_attn_varlen_func(query, key, value, offsets, offsets, longest, longest, 0.5)
    return pad_input(out, indices, *keep.shape)


def sequences(x, keep):
    tokens, _, offsets, longest = unpad_input_for_concatenated_sequences(x.transpose(1, 2), keep[:, :1] * keep.long())
    return varlen_attention(tokens, tokens * 2, tokens, offsets, offsets, longest, longest)


def flash_attn_batch(x, keep):
    picked = x[keep[:, 0]]
    return flash_attn_func(picked, picked, picked, causal=True)


def merged(x, keep):
    parts = [
        sdpa(x[rows], x[:1] * factor, x[:1], return_lse=True) for factor, rows in enumerate(keep.T[:1].repeat(2, 1))
    ]
    return merge_attn_states([out for out, _ in parts], [lse for _, lse in parts])


def explicit(x, keep):
    picked = x.detach()[keep[:, 0]]
    out, _, state = attention_forward(picked, picked, picked, dropout_p=0.5)
    return attention_backward(out, picked, picked, picked, out, state, dropout_p=0.5)[0] + x.sum()


CALLS = [
    *(batch, batch_under_activate, batches_counted_apart, keys, queries, heads, window),
    *(unpadded, unpadded_apart_for_flash_attn, sequences, flash_attn_batch, merged, explicit),
]


@pytest.fixture(autouse=True)
def fresh_compiler_that_never_recompiles():
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield
    attnmux.deactivate()


def traced(function, tracer, inputs):
    class Module(torch.nn.Module):
        def forward(self, x, keep):
            return function(x, keep)

    if tracer in ("export", "strict export"):
        program = torch.export.export(Module(), inputs, strict=tracer == "strict export")
        return (program.run_decompositions({}) if function is batch_under_activate else program).module()
    return torch.compile(function, backend=tracer, fullgraph=True)


def check(function, tracer, device):
    (x,) = randn(device, (4, 2, 6, 16), grad=True)
    lengths = torch.tensor([[5, 0, 6, 2], [1, 0, 0, 0], [2, 3, 4, 6]], device=device)
    keeps = [each.clone() for each in torch.arange(6, device=device) < lengths[..., None]]
    if function is batch_under_activate:
        attnmux.activate()
    compiled = traced(function, tracer, (x, keeps[0]))
    for keep in keeps:
        torch.manual_seed(0)
        with attnmux.record() as calls:
            actual = with_gradients(compiled, (x, keep))
        torch.manual_seed(0)
        assert_same(actual, with_gradients(function, (x, keep)))
        assert calls


@pytest.mark.parametrize("tracer", ["aot_eager", "export", "strict export"])
@pytest.mark.parametrize("function", CALLS)
def test_one_graph_serves_every_size(function, tracer, serving_everything):
    check(function, tracer, CPU)


@pytest.mark.parametrize("function", [batch, unpadded])
def test_with_inductor(device, function):
    check(function, "inductor", device)


def test_sizes_that_turn_out_to_differ_raise():
    def mismatched(x, keep):
        return sdpa(x, x[:, :, keep[0]], x[:, :, keep[1]])

    inputs = *randn(CPU, (4, 2, 6, 16)), torch.arange(6) < torch.tensor([[3], [3]])
    program = traced(mismatched, "export", inputs)
    with pytest.raises(RuntimeError, match="Runtime assertion failed"):
        program(inputs[0], torch.arange(6) < torch.tensor([[3], [4]]))
