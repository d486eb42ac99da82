"""Tokens-first and stacked tensors reach the kernels as aliases. Nothing may tell those from views."""

import contextlib
import itertools

import pytest
import torch
from flash_checks import CPU, D, H, assert_near, int32, randn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import attnmux
from attnmux.compat import flash_attn as fa
from attnmux.compat.flash_attn import cute

SHAPES = {  # with as many tokens as heads, so that no shape gives a missing transpose away
    "": [(2, H, H, D)] * 3,
    "kvpacked_": [(2, H, H, D), (2, H, 2, H, D)],
    "qkvpacked_": [(2, H, 3, H, D)],
    "varlen_kvpacked_": [(H, H, D), (H, 2, H, D)],
    "varlen_qkvpacked_": [(H, 3, H, D)],
}
each_form = pytest.mark.parametrize("form", SHAPES)


def leaves(form, device=CPU):
    return [each.requires_grad_() for each in randn(device, *SHAPES[form])]


def layer(form, *tensors, **options):
    sizes = (int32(tensors[0].device, [0, 1, H]),) * len(tensors) + (H,) * len(tensors) if "varlen" in form else ()
    return getattr(fa, f"flash_attn_{form}func")(*tensors, *sizes, causal=True, **options)


def on_views(form, *tensors, **options):
    parts = tensors if len(tensors) == 3 else (*tensors[:-1], *tensors[-1].unbind(-3))
    options |= {"is_causal": True, "causal_align": "bottom_right", "enable_gqa": True}
    if "varlen" in form:
        offsets = int32(tensors[0].device, [0, 1, H])
        return attnmux.varlen_attention(*parts, offsets, offsets, H, H, **options)
    return attnmux.scaled_dot_product_attention(*[each.transpose(1, 2) for each in parts], **options).transpose(1, 2)


def with_gradients(out, tensors):
    wanted = [each for each in tensors if each.requires_grad]
    return [out, *(torch.autograd.grad(out, wanted, out.detach().cos()) if wanted else ())]


def assert_same(results, expected):
    for actual, wanted in zip(results, expected, strict=True):
        assert torch.equal(actual, wanted)


def laid_out(tensor, layout):
    if layout == "heads first":
        return tensor.transpose(-3, -2).contiguous().transpose(-3, -2)
    if layout == "sliced":
        return torch.stack((tensor, tensor.cos()), -1)[..., 1]
    return tensor[:1].expand_as(tensor) if layout == "expanded" else tensor


@each_form
@pytest.mark.parametrize("option", [None, "dropout_p", "alibi_slopes"])
def test_bits_and_strides_are_those_of_views(form, option, device):
    """The layouts follow each other, so that one which found another's plan would show."""
    given = {"dropout_p": 0.3, "alibi_slopes": torch.linspace(0.1, 0.4, H, device=device)}
    options = {"deterministic": True} | ({option: given[option]} if option else {})
    needs = itertools.product([False, True], repeat=len(SHAPES[form]))
    for need, layout in itertools.product(needs, ["contiguous", "heads first", "sliced", "expanded", "contiguous"]):
        tensors = [laid_out(each, layout) for each in randn(device, *SHAPES[form])]
        tensors = [each.requires_grad_(flag) for each, flag in zip(tensors, need, strict=True)]
        results = []
        for function in (layer, on_views):
            torch.manual_seed(0)
            results.append(with_gradients(function(form, *tensors, **options), tensors))
        assert_same(*results)
        assert [each.stride() for each in results[0]] == [each.stride() for each in results[1]]


@each_form
def test_autograd_gets_one_node_which_guards_its_tensors(form):
    for written in range(len(SHAPES[form]) + 1):
        tensors = [each.clone() for each in leaves(form)]
        out = layer(form, *tensors)
        assert [node for node, _ in out.grad_fn.next_functions if node] == [each.grad_fn for each in tensors]
        (out, *tensors)[written].add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.sum().backward()


@each_form
@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
@pytest.mark.parametrize("watched", ["neither", "forward", "backward"])
def test_a_checkpoint_may_run_one_pass_under_a_mode(form, watched, dropout_p):
    def scope(name):
        return FlopCounterMode(display=False) if name == watched else contextlib.nullcontext()

    tensors = leaves(form)
    torch.manual_seed(0)
    expected = with_gradients(on_views(form, *tensors, dropout_p=dropout_p) * 2, tensors)
    torch.manual_seed(0)
    with scope("forward"):
        out = checkpoint(lambda *given: layer(form, *given, dropout_p=dropout_p) * 2, *tensors, use_reentrant=False)
    with scope("backward"):
        assert_same(with_gradients(out, tensors), expected)


@each_form
def test_a_mode_sees_both_passes_and_a_policy_saves_the_first(form):
    tensors, counts = leaves(form), []
    for function in (layer, on_views):
        with FlopCounterMode(display=False) as counter:
            expected = with_gradients(function(form, *tensors).sin(), tensors)
        counts.append(counter.get_flop_counts()["Global"])
    assert counts[0] == counts[1] and len(counts[0]) == 2

    saved = [torch.ops.aten.scaled_dot_product_attention.default]
    options = {"use_reentrant": False, "context_fn": lambda: create_selective_checkpoint_contexts(saved)}
    with attnmux.record() as calls:
        out = checkpoint(lambda *given: layer(form, *given).sin(), *tensors, **options)
        assert_same(with_gradients(out, tensors), expected)
    assert sum(calls.values()) == 1


@each_form
@pytest.mark.parametrize("watched", [False, True])
def test_autocast(form, watched):
    tensors = leaves(form)
    with torch.autocast("cpu"), FlopCounterMode(display=False) if watched else contextlib.nullcontext():
        outs = [function(form, *tensors) for function in (layer, on_views)]
    assert outs[0].dtype == torch.bfloat16
    assert_same(*[with_gradients(out, tensors) for out in outs])


@each_form
def test_other_derivatives(form):
    def derivatives(function):
        tensors = leaves(form)
        out = function(form, *tensors)
        batched = torch.autograd.grad(out, tensors, torch.stack((out, out.cos())), True, is_grads_batched=True)
        first = torch.autograd.grad(out.square().sum(), tensors, create_graph=True)
        second = torch.autograd.grad(sum(each.square().sum() for each in first), tensors)
        with forward_ad.dual_level():
            duals = [forward_ad.make_dual(each, each.cos()) for each in tensors]
            return *batched, *second, forward_ad.unpack_dual(function(form, *duals)).tangent

    for actual, wanted in zip(derivatives(layer), derivatives(on_views), strict=True):
        assert_near(actual, wanted, actual)


@each_form
def test_a_traced_graph_has_gradients(form):
    tensors = leaves(form)
    graph = make_fx(lambda *given: layer(form, *given))(*[each.cos() for each in tensors])
    assert_same(with_gradients(graph(*tensors), tensors), with_gradients(on_views(form, *tensors), tensors))


@each_form
def test_compiled_autograd(form):
    tensors = leaves(form)
    expected, loss = (function(form, *tensors).square().sum() for function in (on_views, layer))
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
        loss.backward()
    assert_same([each.grad for each in tensors], torch.autograd.grad(expected, tensors))


def test_sinks_and_the_lse_have_gradients(device):
    tensors = *leaves("", device), torch.linspace(-1, 1, H, device=device).requires_grad_()
    out, lse = cute.flash_attn_func(*tensors[:3], learnable_sink=tensors[3], deterministic=True)
    by_head = [each.transpose(1, 2) for each in tensors[:3]]
    expected = attnmux.scaled_dot_product_attention(*by_head, sinks=tensors[3], return_lse=True, deterministic=True)
    losses = out.float().square().sum() + lse.sum(), expected[0].float().square().sum() + expected[1].sum()
    assert_same(*[torch.autograd.grad(loss, tensors) for loss in losses])


@each_form
def test_inference_and_meta_tensors(form):
    with torch.inference_mode():
        tensors = randn(CPU, *SHAPES[form])
        inside = layer(form, *tensors)
    outside = layer(form, *tensors)
    assert torch.equal(inside, outside) and inside.is_inference() and not outside.is_inference()
    assert layer(form, *[each.to("meta") for each in tensors]).stride() == outside.stride()


@each_form
def test_no_wrong_tensor_finds_the_plan_of_a_right_one(form):
    tensors = randn(CPU, *SHAPES[form])
    layer(form, *tensors)
    *others, last = tensors
    wrong = [last[0], last[None], last.int(), torch.cat((last, last), -3)]
    if others:
        wrong += [None, last.double(), last.to("meta"), last[..., :3, :], *([] if "varlen" in form else [last[:1]])]
    for each in wrong:
        with pytest.raises((TypeError, ValueError), match="must"):
            layer(form, *others, each)
