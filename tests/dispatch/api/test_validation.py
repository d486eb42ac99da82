"""Bad arguments raise, naming the argument, before anything is written."""

import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from calls import assert_same, fused_backend, qkv, randn, served_by
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import attnmux
from attnmux import scaled_dot_product_attention as sdpa

CPU = torch.device("cpu")
zeros = torch.zeros

BAD_ARGUMENTS = [
    ({"query": [1.0]}, TypeError, "query must be a tensor, got list"),
    ({"query": zeros(2, 4, 24, 16, dtype=torch.int32)}, TypeError, "query must have dtype .* got torch.int32"),
    ({"query": zeros(2, 4, 24, 16).to_sparse()}, TypeError, "query must be a dense tensor"),
    ({"query": zeros(16)}, ValueError, "at least 2 dimensions"),
    ({"key": zeros(2, 4, 40, 16).half()}, TypeError, "key must have dtype torch.float32, got torch.float16"),
    ({"key": zeros(2, 4, 40, 8)}, ValueError, "key must have query's head dim, 16, got 8"),
    ({"key": zeros(3, 4, 40, 16)}, ValueError, "batch dimensions"),
    ({"key": zeros(2, 2, 40, 16)}, ValueError, "enable_gqa=True"),
    ({"key": zeros(2, 3, 40, 16), "enable_gqa": True}, ValueError, r"key \(3\).*must divide"),
    ({"value": zeros(2, 4, 41, 16)}, ValueError, "value must have key's length, 40, got 41"),
    ({"value": zeros(2, 4, 40, 16, device="meta")}, ValueError, "value must be on query's device, cpu, got meta"),
    ({"attn_mask": zeros(24, 40, dtype=torch.int64)}, TypeError, "attn_mask must have dtype"),
    ({"attn_mask": zeros(24, 40).half()}, TypeError, "attn_mask must have dtype"),
    ({"attn_mask": zeros(24, 41)}, ValueError, r"attn_mask must broadcast to .*\(2, 4, 24, 40\)"),
    ({"attn_mask": zeros(3, 2, 4, 24, 40)}, ValueError, "attn_mask must broadcast"),
    ({"attn_mask": 0.5}, TypeError, "attn_mask must be a tensor"),
    ({"attn_mask": causal_lower_right(24, 41)}, ValueError, r"CausalBias for lengths \(24, 41\)"),
    ({"attn_mask": causal_lower_right(24, 40), "is_causal": True}, ValueError, "is_causal must be False"),
    ({"attn_mask": causal_lower_right(24, 40), "window": (3, 0)}, ValueError, "causal_align is 'top_left'"),
    ({"attn_mask": causal_lower_right(24, 40).clone()}, TypeError, "computed from a CausalBias"),
    ({"dropout_p": 1.5}, ValueError, "dropout_p must be between 0 and 1, got 1.5"),
    ({"dropout_p": None}, TypeError, "dropout_p must be a number"),
    ({"is_causal": "yes"}, TypeError, "is_causal must be a bool"),
    ({"scale": math.nan}, ValueError, "scale must be finite"),
    ({"scale": 10**400}, ValueError, "scale must be finite, got a number too large"),
    ({"scale": zeros(1)}, TypeError, "scale must be a number, got Tensor"),
    ({"scale": zeros((), requires_grad=True)}, TypeError, "scale takes no gradient"),
    ({"scale": zeros((), device="meta")}, TypeError, "scale must be .* got a tensor on meta"),
    ({"causal_align": np.array(["top", "left"])}, ValueError, "causal_align must be .* got array"),
    ({"out": zeros(1, 4, 24, 16).expand(2, -1, -1, -1)}, ValueError, "out must not overlap itself"),
    ({"causal_align": "right"}, ValueError, "causal_align must be"),
    ({"window": 4}, TypeError, "window must be a pair"),
    ({"window": [1, 2, 3]}, ValueError, "window must be a pair"),
    ({"window": (-2, 0)}, ValueError, "each side of window .* got -2"),
    ({"window": (1.5, 0)}, TypeError, "each side of window"),
    ({"softcap": 0.0}, ValueError, "softcap must be positive"),
    ({"alibi_slopes": zeros(3)}, ValueError, "alibi_slopes must broadcast"),
    ({"alibi_slopes": zeros(4, requires_grad=True)}, ValueError, "alibi_slopes takes no gradient"),
    ({"sinks": zeros(2, 4)}, ValueError, r"sinks must have shape \(heads,\) = \(4,\)"),
    ({"return_lse": "yes"}, TypeError, "return_lse must be a bool"),
    ({"deterministic": "yes"}, TypeError, "deterministic must be a bool"),
    ({"backend": "flash"}, ValueError, "unknown backend 'flash'; the backends are .*math"),
    ({"backend": []}, ValueError, "list of backends is empty"),
    ({"backend": 3}, TypeError, "named by a string"),
    ({"query": zeros(2, 4, 24, 16, requires_grad=True)}, ValueError, "out= is for inference only"),
    ({"out": zeros(2, 4, 24, 8)}, ValueError, r"out must have shape \(2, 4, 24, 16\)"),
    ({"out": zeros(2, 4, 24, 16).double()}, TypeError, "out must have dtype"),
]


@pytest.mark.parametrize("function", [sdpa, attnmux.explain])
@pytest.mark.parametrize(("changes", "error", "message"), BAD_ARGUMENTS, ids=[row[2] for row in BAD_ARGUMENTS])
def test_bad_argument(function, changes, error, message):
    query, key, value = qkv(CPU)
    out = torch.empty_like(query)
    sdpa(query, key, value, out=out)  # a cached plan for the good call must not let the bad one through
    out.fill_(7)
    with pytest.raises(error, match=message):
        function(**{"query": query, "key": key, "value": value, "out": out, **changes})
    assert (out == 7).all()


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("is_causal", True, 1),
        ("enable_gqa", False, 0),
        ("return_lse", True, 1.0),
        ("deterministic", True, 1),
        ("dropout_p", 1.0, True),
        ("scale", 1.0, True),
        ("softcap", 1.0, True),
        ("window", (2, 0), (2.0, 0)),
        ("window", [1, 0], [True, False]),
    ],
)
def test_a_bad_value_is_refused_after_an_equal_good_one(name, good, bad):
    tensors = qkv(CPU)
    sdpa(*tensors, **{name: good})
    with pytest.raises(TypeError, match=name):
        sdpa(*tensors, **{name: bad})


@pytest.mark.parametrize("wrap", [torch.tensor, np.array, lambda value: np.array(value)[()]])
def test_scalars_may_come_from_numpy_or_torch(wrap):
    tensors = qkv(CPU)
    plain = {"scale": 0.5, "softcap": 3, "is_causal": True, "dropout_p": 0.0}
    wrapped = {name: wrap(value) for name, value in plain.items()}
    assert torch.equal(sdpa(*tensors, window=(wrap(3), None), **wrapped), sdpa(*tensors, window=(3, None), **plain))


def test_a_mutable_argument_is_read_on_every_call():
    tensors, scale, side, window = qkv(CPU), torch.tensor(0.0), torch.tensor(0), [0, 0]
    for value in (1, 2):
        window[0] = value
        assert torch.equal(sdpa(*tensors, scale=scale.fill_(value)), sdpa(*tensors, scale=value))
        assert torch.equal(sdpa(*tensors, window=(side.fill_(value), 0)), sdpa(*tensors, window=(value, 0)))
        assert torch.equal(sdpa(*tensors, window=window), sdpa(*tensors, window=(value, 0)))


def test_false_means_no_dropout():
    tensors = qkv(CPU)
    assert torch.equal(sdpa(*tensors, dropout_p=False), sdpa(*tensors))


def test_a_window_wider_than_int64_is_open():
    tensors = qkv(CPU)
    assert torch.equal(attnmux.attention_forward(*tensors, window=(10**30, 2**63))[0], sdpa(*tensors))


def test_a_softcap_beyond_the_range_of_fp32():
    query, key, value = qkv(CPU)
    query[:, :, 0] = 0
    assert_same([sdpa(query, key, value, softcap=1e300)], [sdpa(query, key, value)])
    assert_same([sdpa(query, key, value, softcap=1e-300)], [sdpa(query, key, value, scale=0)])


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_strided_nested_tensors_are_refused():
    nested = torch.nested.nested_tensor([zeros(3, 2, 8), zeros(5, 2, 8)], layout=torch.strided).transpose(1, 2)
    with pytest.raises(TypeError, match="query must be a dense tensor, got a nested one"):
        sdpa(nested, nested, nested)


def test_scale_is_keyword_only():
    with pytest.raises(TypeError, match="positional"):
        sdpa(*qkv(CPU), None, 0.0, False, 0.5)


@pytest.mark.parametrize(("make_bias", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 16)])
def test_causal_bias_means_its_triangle(make_bias, diagonal):
    tensors = qkv(CPU)
    triangle = torch.ones(24, 40, dtype=torch.bool).tril(diagonal)
    assert_same([sdpa(*tensors, make_bias(24, 40))], [sdpa(*tensors, triangle)])


def test_out_is_written_through_its_strides(device):
    tensors = qkv(device)
    buffer = tensors[0].new_full((2, 24, 4, 32), 7)
    out = buffer.transpose(1, 2)[..., ::2]
    with served_by(fused_backend(device)):
        assert sdpa(*tensors, out=out) is out
        assert_same([out], [sdpa(*tensors)])
    assert (buffer[..., 1::2] == 7).all()


def test_out_tells_autograd_of_the_write(device):
    tensors = qkv(device)
    out, weight = torch.ones_like(tensors[0]), torch.ones_like(tensors[0], requires_grad=True)
    loss = (out * weight).sum()
    sdpa(*tensors, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_out_may_interleave_with_inputs_but_not_overlap():
    (packed,) = randn(CPU, (2, 24, 4, 4, 16))
    query, key, value, out = packed.permute(2, 0, 3, 1, 4)
    expected = sdpa(query, key, value)
    assert_same([sdpa(query, key, value, out=out)], [expected])
    with pytest.raises(ValueError, match="out must not share memory with query"):
        sdpa(query, key, value, out=query)
    with pytest.raises(ValueError, match="out must not share memory with value"):
        sdpa(query, key, value, out=out.as_strided(out.shape, out.stride(), out.storage_offset() - 1))
    with pytest.raises(ValueError, match="out must not overlap itself"):
        sdpa(query, key, value, out=zeros(1, 4, 24, 16).expand(2, -1, -1, -1))


def test_old_torch_gets_a_clear_error():
    script = "import sys, types; sys.modules['torch'] = types.SimpleNamespace(__version__='2.9.1+cpu'); import attnmux"
    root = attnmux.__path__[0] + "/.."
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=root)
    assert "ImportError: attnmux needs torch 2.10 or later, but found torch 2.9.1+cpu" in result.stderr
