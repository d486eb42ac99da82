"""`torch.compile` and `torch.export`."""

import io

import numpy as np
import pytest
import torch
from calls import assert_same, fused_backend, qkv, randn, served_by, with_gradients
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint

from attnmux import merge_attn_states, varlen_attention
from attnmux import scaled_dot_product_attention as sdpa
from attnmux.backends import sdpa_kernel

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def fresh_compiler_that_never_recompiles():
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield


def whole(function, **options):
    return torch.compile(function, fullgraph=True, **{"backend": "aot_eager", **options})


def causal(query, key, value):
    return sdpa(query, key, value, is_causal=True)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.project = torch.nn.Linear(32, 96)

    def forward(self, x):
        query, key, value = self.project(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        # The view works only if the output follows the query's memory order.
        return causal(query, key, value).transpose(1, 2).view(x.shape)


def block_and_input(device, length=24):
    (x,) = randn(device, (2, length, 32), grad=True)
    torch.manual_seed(0)
    return Block().to(device, x.dtype), x


def test_inductor_trains_a_block_at_any_length(device):
    block, _ = block_and_input(device)
    compiled = whole(block, backend="inductor", dynamic=True)
    for length in (24, 7, 130):
        _, x = block_and_input(device, length)
        with served_by(fused_backend(device), 1):
            actual = with_gradients(compiled, [x])
        assert_same(actual, with_gradients(block, [x]))


def test_every_feature_compiles_once_for_all_lengths(device):
    served = "math" if fused_backend(device) in ("torch", "cudnn") else fused_backend(device)

    def function(query, key, value, bias, sinks, slopes):
        band = {"window": (9, None), "causal_align": "bottom_right", "alibi_slopes": slopes}
        changes = {"scale": query.shape[-1] ** -0.25, "softcap": 4.0, "sinks": sinks, "backend": ["torch", served]}
        return sdpa(query, key, value, bias, 0.25, True, enable_gqa=True, return_lse=True, **band, **changes)

    compiled = whole(function, dynamic=True)
    for queries, keys in [(24, 40), (7, 7), (50, 5)]:
        inputs = [*qkv(device, queries, keys, kv_heads=2, grad=True), *randn(device, (queries, keys), (4,), grad=True)]
        inputs.append(torch.linspace(0.1, 0.4, 4, device=device))
        torch.manual_seed(0)
        with served_by(served, 1):
            actual = with_gradients(compiled, inputs)
        torch.manual_seed(0)
        assert_same(actual, with_gradients(function, inputs))


def test_a_preference_reaches_a_compiled_model_without_recompiling(device):
    compiled, tensors = whole(causal), qkv(device)
    with sdpa_kernel("math"), served_by("math", 1):
        compiled(*tensors)
    with served_by(fused_backend(device), 1):
        compiled(*tensors)


class PrefersMath(torch.nn.Module):
    def forward(self, query, key, value):
        with sdpa_kernel("math"):
            return causal(query, key, value)


@pytest.mark.parametrize("exported", [False, True])
def test_a_preference_inside_traced_code_is_kept(exported):
    tensors = tuple(qkv(CPU))
    traced = torch.export.export(PrefersMath(), tensors).module() if exported else whole(PrefersMath())
    with served_by("math", 1):
        traced(*tensors)
    with served_by("torch", 1):
        whole(causal)(*tensors)


def test_out(device):
    tensors = qkv(device)
    out = tensors[0].new_zeros(2, 24, 4, 16).transpose(1, 2)
    with served_by(fused_backend(device), 1):
        whole(lambda q, k, v, out: sdpa(q, k, v, out=out))(*tensors, out)
    assert_same([out], [sdpa(*tensors)])


def test_autocast(device):
    tensors = qkv(device, dtype=torch.float32)
    with torch.autocast(device.type, torch.bfloat16), served_by(fused_backend(device), 1):
        out = whole(causal)(*tensors)
    assert_same([out], [causal(*(tensor.bfloat16() for tensor in tensors))])


def test_data_dependent_length():
    tensors = qkv(CPU)
    torch._dynamo.decorators.mark_unbacked(tensors[0], 2)
    assert_same([whole(causal)(*tensors)], [causal(*tensors)])


def test_causal_bias():
    tensors = qkv(CPU)
    out = whole(sdpa)(*tensors, causal_lower_right(24, 40))
    assert_same([out], [sdpa(*tensors, is_causal=True, causal_align="bottom_right")])


def test_bad_argument_keeps_its_error():
    query, key, value = qkv(CPU)
    with pytest.raises(ValueError, match="value must have key's length"):
        torch.compile(causal, backend="aot_eager")(query, key, value[:, :, 1:])


def test_checkpointed_twins_draw_their_own_masks_and_keep_them():
    def twins(query, key, value):
        return [checkpoint(sdpa, query, key, value, None, 0.5, use_reentrant=False) for _ in range(2)]

    query, key, _ = qkv(CPU, 16, 16)
    identity = torch.eye(16).repeat(2, 4, 1, 1).requires_grad_()
    first, second = whole(twins, backend="inductor")(query, key, identity)
    assert not torch.equal(first != 0, second != 0)
    (first + second).sum().backward()
    # With V = I the output is the dropped probabilities, whose column sums are the gradient of V.
    assert_same([identity.grad[..., 0]], [(first + second).sum(-2)])


def test_compiled_forward_mode_keeps_its_tangent():
    def tangent(query, key, value):
        return torch.func.jvp(causal, (query, key, value), (query, value, key))[1]

    tensors = qkv(CPU)
    assert_same([whole(tangent)(*tensors)], [tangent(*tensors)])


@pytest.mark.parametrize("strict", [False, True])
def test_exported_program_trains_at_any_length_after_save_and_load(device, strict):
    block, x = block_and_input(device)
    with torch.no_grad():
        program = torch.export.export(block, (x,), dynamic_shapes=({1: torch.export.Dim("length")},), strict=strict)
    assert torch.ops.attnmux.forward.default in [node.target for node in program.graph.nodes]
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    loaded = torch.export.load(file).module()
    _, x = block_and_input(device, 37)
    with served_by(fused_backend(device), 1):
        actual = with_gradients(loaded, [x])
    assert_same(actual, with_gradients(block, [x]))


def test_exported_program_follows_autocast():
    tensors = tuple(qkv(CPU))
    module = torch.export.export(PrefersMath(), tensors).run_decompositions().module()
    with torch.autocast("cpu", torch.bfloat16):
        assert_same([module(*tensors)], [PrefersMath()(*tensors)])


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_jit_trace():
    def function(query, key, value, bias):
        return sdpa(query, key, value, bias, 0.5)

    inputs = [*qkv(CPU, grad=True), *randn(CPU, (24, 40))]
    traced = torch.jit.trace(function, inputs, check_trace=False)
    torch.manual_seed(0)
    actual = with_gradients(traced, inputs)
    torch.manual_seed(0)
    assert_same(actual, with_gradients(function, inputs))


def test_numpy_scalars():
    tensors, left = qkv(CPU), np.int64(3)
    compiled = whole(lambda *tensors: sdpa(*tensors, scale=1 / np.sqrt(4), window=(left, 0)))
    assert_same([compiled(*tensors)], [sdpa(*tensors, scale=0.5, window=(3, 0))])


def test_a_function_decorated_with_a_preference():
    with served_by("math"):
        whole(sdpa_kernel("math")(lambda *tensors: sdpa(*tensors)))(*qkv(CPU))


def packed_halves(query, key, value, offsets):
    band = {"is_causal": True, "return_lse": True}
    parts = [varlen_attention(query, each, value, offsets, offsets, 30, 30, **band) for each in (key, -key)]
    return merge_attn_states([out for out, _ in parts], [lse.T for _, lse in parts])[0]


@pytest.mark.parametrize("compiler", ["inductor", "export"])
def test_packed_calls_and_their_merge(compiler):
    class Module(torch.nn.Module):
        forward = staticmethod(packed_halves)

    inputs = (*randn(CPU, *[(30, 2, 16)] * 3, grad=True), torch.tensor([0, 9, 9, 28]))
    exported = compiler == "export"
    compiled = torch.export.export(Module(), inputs).module() if exported else whole(packed_halves, backend="inductor")
    inputs = (*inputs[:3], torch.tensor([0, 3, 20, 30]))
    assert_same(with_gradients(compiled, inputs), with_gradients(packed_halves, inputs))
