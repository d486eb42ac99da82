"""Under torch.func and forward-mode AD, calls stay on their kernels, and what those lack goes to `math`."""

import functools

import pytest
import torch
import torch.nn.functional as F
from calls import BACKWARD, FORWARD, assert_same, fused_backend, qkv, randn, served_by
from stand_ins import StandIn
from torch.autograd import forward_ad
from torch.func import grad, jacfwd, jacrev, jvp, vjp, vmap
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import attnmux
from attnmux import scaled_dot_product_attention as sdpa
from attnmux import varlen_attention
from attnmux.dispatch.inputs import interception
from attnmux.problem import BAND, Feature

CPU = torch.device("cpu")
JVP = torch.ops.attnmux.jvp.default


def attend(query, key, value):
    out, lse = sdpa(query, key, value, is_causal=True, return_lse=True)
    return out + lse[..., None].sin().to(out.dtype)


def formula(query, key, value):
    scores = query @ key.mT / query.shape[-1] ** 0.5
    scores = scores + torch.full(scores.shape[-2:], -torch.inf, device=query.device).triu(1)
    weights = scores.exp()  # softmax's own tangent cannot be differentiated again in the same dual level
    total = weights.sum(-1, keepdim=True)
    return weights / total @ value + total.log().sin()


def small(**options):
    return tuple(qkv(CPU, 3, 4, heads=2, kv_heads=2, dim=2, dtype=torch.float64, **options))


TANGENTS = small(seed=1)


def same(actual, expected):
    assert_same(tree_leaves(actual), tree_leaves(expected))


@pytest.fixture
def fused(pretend):
    """A backend that has what aotriton has, and is preferred."""
    has = BAND | {Feature.JVP, Feature.GRADIENTS}
    backend = StandIn("aotriton", refuses=lambda problem: not problem.features <= has)
    pretend("cpu", backend)
    return backend


def by_jvp(function, tensors):
    return jvp(function, tensors, TANGENTS)


def by_duals(function, tensors):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(function(*map(forward_ad.make_dual, tensors, TANGENTS))))


in_both_forms = pytest.mark.parametrize("forward_mode", [by_jvp, by_duals])


@in_both_forms
def test_a_detached_tangent_leaves_training_fused(fused, forward_mode):
    def step(function):
        out, tangent = forward_mode(function, tensors := small(grad=True))
        return out, tangent, torch.autograd.grad((out - tangent.detach()).square().sum(), tensors)

    with served_by("aotriton", 1):
        same(step(attend), step(formula))
    assert fused.runs == {"jvp": 1, "backward": 1}


@in_both_forms
def test_a_gradient_through_the_tangent_is_maths(fused, forward_mode):
    def step(function):
        out, tangent = forward_mode(function, tensors := small(grad=True))
        return torch.autograd.grad((out * tangent).square().sum(), tensors)

    same(step(attend), step(formula))
    assert fused.runs == {"jvp": 1}


def test_backward_inside_the_dual_level_carries_the_tangents(fused):
    def hessian_times_vector(function):
        with forward_ad.dual_level():
            duals = [*map(forward_ad.make_dual, small(grad=True), TANGENTS)]
            grads = torch.autograd.grad(function(*duals).sum(), duals)
            return [forward_ad.unpack_dual(each).tangent for each in grads]

    same(hessian_times_vector(attend), hessian_times_vector(formula))


def loss_of(function):
    return lambda *tensors: function(*tensors).square().sum()


def tangent_of(function):
    return lambda *tensors: by_jvp(function, tensors)[1]


def primal_of(function):
    return lambda *tensors: by_jvp(function, tensors)[0]


ALL = 0, 1, 2
# Each with the kernels that it runs. Where one is missing, `math` has done that part.
COMPOSITIONS = {
    "vmap": (vmap, {"forward": 1}),
    "vmap of vmap": (lambda f: vmap(vmap(f)), {"forward": 1}),
    "grad": (lambda f: grad(loss_of(f), ALL), {"forward": 1, "backward": 1}),
    "vmap of grad": (lambda f: vmap(grad(loss_of(f), ALL)), {"forward": 1, "backward": 1}),
    "grad of vmap": (lambda f: grad(loss_of(vmap(f)), ALL), {"forward": 1, "backward": 1}),
    "jacrev": (lambda f: jacrev(f, ALL), {"forward": 1, "backward": 1}),
    "jacfwd": (lambda f: jacfwd(f, ALL), {"jvp": 1}),
    "jacfwd in the value": (lambda f: jacfwd(f, 2), {"jvp": 1}),
    "jvp of vmap": (lambda f: tangent_of(vmap(f)), {"jvp": 1}),
    "grad of jvp's output": (lambda f: grad(loss_of(primal_of(f)), ALL), {"jvp": 1, "backward": 1}),
    "grad of jvp": (lambda f: grad(loss_of(tangent_of(f)), ALL), {"jvp": 1}),
    "grad in the tangent": (lambda f: grad(lambda *t: jvp(f, TANGENTS, t)[1].square().sum(), ALL), {"jvp": 1}),
    "jvp of grad": (lambda f: tangent_of(grad(loss_of(f), ALL)), {"jvp": 1}),
    "jvp of jvp": (lambda f: tangent_of(tangent_of(f)), {}),
    "jacrev of grad": (lambda f: jacrev(grad(loss_of(f), ALL), ALL), {"forward": 1, "backward": 2}),
    "grad of vmap of grad": (lambda f: grad(loss_of(vmap(grad(loss_of(f)))), ALL), {"forward": 1, "backward": 2}),
    "jvp of a finished vjp": (lambda f: lambda *t: jvp(vjp(f, *t)[1], t[:1], (t[0].cos(),)), {"forward": 1}),
}


@pytest.mark.parametrize("name", COMPOSITIONS)
def test_composed_transforms(fused, name):
    transform, runs = COMPOSITIONS[name]
    same(transform(attend)(*small()), transform(formula)(*small()))
    assert fused.runs == runs


def test_autograd_around_grad(fused):
    def meta_gradient(function):
        tensors = small(grad=True)
        return torch.autograd.grad(grad(loss_of(function))(*tensors).square().sum(), tensors)

    same(meta_gradient(attend), meta_gradient(formula))


def test_vmap_over_tangents_leaves_the_output_unmapped():
    tensors, tangents = small(), torch.stack((small(seed=1)[0], small(seed=2)[0]))

    def run(function):
        return vmap(lambda t: jvp(lambda q: function(q, *tensors[1:]), tensors[:1], (t,)), out_dims=(None, 0))(tangents)

    same(run(attend), run(formula))


@pytest.mark.parametrize(
    "shapes", [[(3, 2), (4, 2), (4, 5)], [(2, 1, 6, 3, 2), (2, 3, 4, 2), (1, 2, 4, 5)]], ids=["2-D", "broadcast"]
)
def test_tangents_of_any_rank(shapes):
    def by_ops(query, key, value):
        if query.dim() > 2:
            key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
        return (query @ key.mT / 2**0.5).softmax(-1) @ value

    tensors, tangents = (tuple(randn(CPU, *shapes, dtype=torch.float64, seed=seed)) for seed in (0, 1))
    same(jvp(functools.partial(sdpa, enable_gqa=True), tensors, tangents), jvp(by_ops, tensors, tangents))


@pytest.mark.parametrize("sizes", [{"queries": 0}, {"keys": 0}, {"batch": 0}], ids=str)
def test_an_empty_call_has_a_tangent_of_zeros(sizes):
    tensors = tuple(qkv(CPU, **sizes))
    out, tangent = jvp(sdpa, tensors, tensors)
    assert tangent.shape == out.shape == tensors[0].shape and not tangent.any()


def test_a_tangent_of_another_dtype():
    query, key, value = qkv(CPU)
    with forward_ad.dual_level():
        outs = [sdpa(forward_ad.make_dual(query, query.to(to)), key, value) for to in (torch.float64, query.dtype)]
        assert torch.equal(*[forward_ad.unpack_dual(out).tangent for out in outs])


UNCOVERED = {"attn_mask": torch.ones(3, 4, dtype=torch.bool), "softcap": 1e9, "sinks": torch.full((2,), -torch.inf)}


@pytest.mark.parametrize("keyword", [None, *UNCOVERED])
def test_explain_and_record_agree_on_who_takes_the_tangent(fused, keyword):
    options, named = {keyword: UNCOVERED[keyword]} if keyword else {}, []

    def explained(*tensors):
        named.append(attnmux.explain(*tensors, **options).backend)
        return sdpa(*tensors, **options)

    with served_by(expected := "math" if keyword else "aotriton", 1):
        actual = by_jvp(explained, small(grad=True))
    assert named == [expected]
    same(actual, by_jvp(sdpa, small()))


def test_explain_under_vmap(fused):
    named = []

    def explained(*tensors):
        named.append(attnmux.explain(*tensors).backend)
        return sdpa(*tensors)

    with served_by("aotriton", 2):
        vmap(explained)(*small()), by_jvp(vmap(explained), small())
    assert named == ["aotriton"] * 2


def by_loop(function, axes):
    def run(*tensors):
        size = next(each.shape[axis] for each, axis in zip(tensors, axes, strict=True) if axis is not None)
        pairs = [*zip(tensors, axes, strict=True)]
        results = [function(*[t if axis is None else t.select(axis, i) for t, axis in pairs]) for i in range(size)]
        return [torch.stack(parts) for parts in zip(*map(tree_leaves, results), strict=True)]

    return run


def with_extras(query, key, value, bias, slopes, sinks):
    return sdpa(query, key, value, bias, enable_gqa=True, alibi_slopes=slopes, sinks=sinks, return_lse=True)


@pytest.mark.parametrize("wanted", [(), (0, 1, 2, 3), (5,)], ids=["forward", "gradients", "of sinks"])
@pytest.mark.parametrize("mapped", range(6), ids=["query", "key", "value", "mask", "slopes", "sinks"])
def test_vmap_over_each_argument(mapped, wanted):
    shapes = [(2, 4, 3, 2), (2, 2, 5, 2), (2, 5, 3), (3, 5), (4,), (4,)]
    shapes[mapped] = (shapes[mapped][0], 3, *shapes[mapped][1:])
    tensors, axes = randn(CPU, *shapes, dtype=torch.float64), tuple(1 if i == mapped else None for i in range(6))
    function = grad(lambda *t: sum(each.square().sum() for each in with_extras(*t)), wanted) if wanted else with_extras
    with served_by("math", 3 if mapped == 5 else 1):
        actual = vmap(function, axes)(*tensors)
    same(actual, by_loop(function, axes)(*tensors))


def test_per_sample_gradients_under_a_tile_mask():
    mask = torch.rand(2, 1, 5, 7, generator=torch.Generator().manual_seed(0)) > 0.3
    tensors = randn(CPU, (3, 2, 4, 5, 2), (3, 2, 4, 7, 2), (3, 2, 4, 7, 2), dtype=torch.float64)
    calls = (functools.partial(sdpa, attn_mask=each) for each in (attnmux.prepare_mask(mask), mask))
    same(*[vmap(grad(loss_of(call), ALL))(*tensors) for call in calls])


def test_vmap_over_calls_with_no_heads():
    tensors, function = randn(CPU, (3, 4, 2), (5, 2), (3, 5, 6), dtype=torch.float64), grad(loss_of(attend), ALL)
    same(vmap(function, (0, None, 0))(*tensors), by_loop(function, (0, None, 0))(*tensors))


def test_each_entry_of_the_output_can_be_viewed_flat():
    (tensor,) = randn(CPU, (2, 3, 4, 5, 8))
    assert vmap(lambda x: sdpa(x, x, x).view(-1), 1)(tensor).shape == (3, 320)


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_dropout_under_vmap_follows_the_randomness(randomness):
    query, key, _ = qkv(CPU, 8, 16, batch=1, dtype=torch.float64)

    def weights_and_their_gradient(value):
        out, pull = vjp(lambda value: sdpa(query, key, value, dropout_p=0.5), value)
        return out, pull(torch.ones_like(out))[0]

    identity = torch.eye(16, dtype=torch.float64).expand(2, 1, 4, 16, 16)
    weights, gradient = vmap(weights_and_their_gradient, randomness=randomness)(identity)
    assert torch.equal(weights[0], weights[1]) == (randomness == "same")
    same(gradient[..., 0], weights.sum(-2))


def test_vmap_over_no_entry():
    offsets = torch.tensor([0, 2, 5])
    for function in (lambda x: sdpa(x, x, x), lambda x: varlen_attention(x, x, x, offsets, offsets, 3, 3)):
        assert vmap(function)(torch.zeros(0, 5, 2, 8)).shape == (0, 5, 2, 8)


def test_per_sample_gradients_on_the_devices_own_kernels(device):
    tensors, function = qkv(device, batch=3), grad(loss_of(functools.partial(sdpa, is_causal=True)), ALL)
    with served_by(fused_backend(device), 1):
        actual = vmap(function)(*tensors)
    same(actual, function(*tensors))


def test_many_gradients_of_one_call_on_the_devices_own_kernels(device):
    with served_by(fused_backend(device), 1):
        out, pull = vjp(attend, *qkv(device))
    (grads,) = randn(device, (3, *out.shape), seed=1)
    same(vmap(pull)(grads), by_loop(pull, (0,))(grads))


@pytest.mark.parametrize("name", ["vmap", "vmap of grad", "jacfwd", "jvp of vmap", "grad of jvp's output"])
def test_under_activate(fused, name):
    transform, runs = COMPOSITIONS[name]
    function = functools.partial(F.scaled_dot_product_attention, is_causal=True)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = transform(function)(*small())
    with attnmux.activate():
        same(transform(function)(*small()), expected)
    assert fused.runs == runs
    vmap(function)(*small())
    assert fused.runs == runs


def test_the_op(device):
    tensors, tangents = qkv(device, grad=True), qkv(device, seed=1)
    arguments = *tensors, tangents[0], None, tangents[2], None, False, -1, 0, False, False, False, None
    torch.library.opcheck(JVP, arguments, test_utils=("test_schema", "test_autograd_registration", "test_faketensor"))
    with pytest.raises(ValueError, match="tangent_key must have shape"):
        JVP(*tensors, None, tangents[0], *arguments[5:])


def test_the_flop_counter_sees_three_forwards():
    def count(function):
        with FlopCounterMode(display=False) as counter:
            function(sdpa, small())
        return counter.get_total_flops()

    assert count(by_jvp) == 3 * count(lambda function, tensors: function(*tensors)) > 0


@pytest.mark.slow
def test_a_compiled_mean_flow_step_holds_only_the_ops():
    from torch._dynamo.backends.common import aot_autograd

    def loss(query, key, value):
        out, tangent = jvp(attend, (query, key, value), (query.cos(), key.cos(), value.cos()))
        return (out - tangent.detach()).square().sum()

    def step(function):
        return torch.autograd.grad(function(*(tensors := small(grad=True))), tensors)

    graphs = []
    keep = lambda graph, _: graphs.append(graph) or graph.forward  # noqa: E731
    backend = aot_autograd(fw_compiler=keep)
    same(step(torch.compile(loss, backend=backend, fullgraph=True)), step(loss))
    targets = [node.target for graph in graphs for node in graph.graph.nodes]
    assert [each for each in targets if each in (JVP, FORWARD, BACKWARD, torch.ops.aten.bmm.default)] == [JVP, BACKWARD]


def merged(query, key, value):
    return attnmux.merge_attn_states([key, value], [key[..., 0], value[..., 1]])[0]


COMPILED = {
    "duals": lambda *tensors: by_duals(attend, tensors),
    "duals with softcap": lambda *tensors: by_duals(lambda *t: sdpa(*t, softcap=2.0), tensors),
    "duals in a merge": lambda *tensors: by_duals(merged, tensors),
    "jvp with softcap": tangent_of(lambda *t: sdpa(*t, softcap=2.0)),
    **{name: COMPOSITIONS[name][0](attend) for name in ("vmap of grad", "jvp of grad")},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", COMPILED)
@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_compiled_transforms(name, compiler, monkeypatch):
    monkeypatch.setattr(interception, "_graphs_have_tangents", False)
    torch.compiler.reset()
    same(torch.compile(COMPILED[name], backend=compiler, fullgraph=True)(*small()), COMPILED[name](*small()))
