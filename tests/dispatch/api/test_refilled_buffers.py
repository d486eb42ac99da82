"""Backward uses the mask, slopes, sinks and offsets that forward saw, though the caller has refilled them."""

import contextlib

import pytest
import torch
from calls import assert_same, qkv, randn

import attnmux
from attnmux import scaled_dot_product_attention as sdpa
from attnmux import varlen_attention

CPU = torch.device("cpu")
WRITES = {"copy_": lambda buffer, new: buffer.detach().copy_(new), ".data": lambda buffer, new: buffer.data.copy_(new)}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def assert_unaffected(function, tensors, buffer, new, write, create_graph=False):
    leaves = [each for each in (*tensors, buffer) if each.requires_grad]

    def gradients(between):
        loss = function(*tensors, buffer).float().square().sum()
        between()
        return torch.autograd.grad(loss, leaves, create_graph=create_graph)

    expected = gradients(lambda: None)
    assert_same(gradients(lambda: WRITES[write](buffer, new)), expected)
    assert not torch.equal(gradients(lambda: None)[0], expected[0])  # the new content does matter


def masks(device, kind):
    first, second = randn(device, (40, 40), (40, 40), seed=3)
    return (first > -1, second > -1) if kind == "bool" else (first, second)


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("kind", ["bool", "float"])
@pytest.mark.parametrize("compiler", [None, "aot_eager", "inductor"])
@pytest.mark.parametrize("activated", [False, True])
def test_mask(device, activated, compiler, kind, write, serving_everything):
    def attend(query, key, value, mask):
        function = torch.nn.functional.scaled_dot_product_attention if activated else sdpa
        return function(query, key, value, mask.expand(2, 4, 40, 40))

    function = attend if compiler is None else torch.compile(attend, backend=compiler, fullgraph=True)
    with attnmux.activate() if activated else contextlib.nullcontext(), attnmux.record() as calls:
        assert_unaffected(function, qkv(device, 40, 40, grad=True), *masks(device, kind), write)
    assert calls.total() == 3


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("compiler", [None, "aot_eager"])
def test_learnt_bias_on_the_cpu(compiler, write):
    bias, new = masks(CPU, "float")
    function = sdpa if compiler is None else torch.compile(sdpa, backend=compiler, fullgraph=True)
    assert_unaffected(function, qkv(CPU, 40, 40, grad=True), bias.requires_grad_(), new, write)


@pytest.mark.parametrize("kind", ["bool", "float"])
def test_mask_with_create_graph(kind):
    assert_unaffected(sdpa, qkv(CPU, 40, 40, grad=True), *masks(CPU, kind), ".data", create_graph=True)


@pytest.mark.parametrize("write", WRITES)
def test_mask_under_vmap(write):
    assert_unaffected(torch.vmap(sdpa, (0, 0, 0, None)), qkv(CPU, 40, 40, grad=True), *masks(CPU, "bool"), write)


def test_mask_of_an_exported_program():
    class Module(torch.nn.Module):
        forward = staticmethod(lambda query, key, value, mask: sdpa(query, key, value, mask))

    tensors, (mask, new) = qkv(CPU, 40, 40, grad=True), masks(CPU, "bool")
    assert_unaffected(torch.export.export(Module(), (*tensors, mask)).module(), tensors, mask, new, ".data")


def test_the_size_of_a_bias_puts_no_limit_on_an_exported_length():
    class Module(torch.nn.Module):
        forward = staticmethod(lambda x, bias: sdpa(x, x, x, bias))

    length, inputs = torch.export.Dim("length"), randn(CPU, (40, 8), (40, 40), grad=True)
    program = torch.export.export(Module(), tuple(inputs), dynamic_shapes=({0: length}, {0: length, 1: length}))
    longer = randn(CPU, (1500, 8), (1500, 1500), grad=True)
    assert_same([program.module()(*longer)], [Module()(*longer)])


def test_mask_of_rewritten_attention():
    from attnmux.integrations import rewriter

    def by_hand(query, key, value, mask):
        return torch.where(mask, query @ key.mT, -torch.inf).softmax(-1) @ value

    function = torch.compile(by_hand, backend=rewriter.Backend("aot_eager"))
    with attnmux.record() as calls:
        assert_unaffected(function, qkv(CPU, 40, 40, grad=True), *masks(CPU, "bool"), ".data")
    assert calls.total() == 3


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("name", ["alibi_slopes", "sinks"])
def test_slopes_and_sinks(device, name, write):
    buffer, new = (each.abs() for each in randn(device, (4,), (4,), dtype=torch.float32))
    buffer.requires_grad_(name == "sinks")
    assert_unaffected(lambda q, k, v, each: sdpa(q, k, v, **{name: each}), qkv(device, grad=True), buffer, new, write)


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("form", ["packed", "compiled", "jagged"])
def test_offsets(device, form, write):
    def packed(query, key, value, offsets):
        return varlen_attention(query, key, value, offsets, offsets, 30, 30)

    def jagged(*tensors):
        nested = [torch.nested.nested_tensor_from_jagged(each, tensors[3]).transpose(1, 2) for each in tensors[:3]]
        return sdpa(*nested).values()

    function = {"packed": packed, "compiled": torch.compile(packed, backend="aot_eager"), "jagged": jagged}[form]
    offsets, new = torch.tensor([[0, 9, 30], [0, 20, 30]], device=device).unbind()
    assert_unaffected(function, randn(device, *[(30, 2, 16)] * 3, grad=True), offsets.clone(), new, write)


def saved_mask(tensors, mask):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        sdpa(*tensors, mask)
    (found,) = [each for each in saved if each.shape == mask.shape]
    return found


def test_a_broadcast_mask_is_copied_at_its_stored_size(device):
    padding = torch.ones(2, 1, 1, 40, dtype=torch.bool, device=device)
    storage = saved_mask(qkv(device, grad=True), padding.expand(2, 4, 24, 40)).untyped_storage()
    assert storage.nbytes() == 80 and storage.data_ptr() != padding.data_ptr()


def test_a_large_bias_is_shared_between_layers_and_guarded_by_autograd(device):
    tensors, (bias,) = qkv(device, 1500, 1500, batch=1, heads=1, kv_heads=1, grad=True), randn(device, (1500, 1500))
    assert saved_mask(tensors, bias).data_ptr() == bias.data_ptr()
    loss = sdpa(*tensors, bias).sum()
    bias.neg_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
