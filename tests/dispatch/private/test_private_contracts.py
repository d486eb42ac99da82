"""What attnmux relies on in each private name of torch's. Where a name has a stand-in, that must keep it too."""

import contextlib
import ctypes
import functools
import operator

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv, guard_or_false
from torch.utils.checkpoint import create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from attnmux import _private as private

SDPA = torch.ops.aten.scaled_dot_product_attention.default
COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd
covered = set()


def covers(*names):
    covered.update(names)
    return lambda test: test


def with_stand_in(name):
    covered.add(name)
    return pytest.mark.parametrize(name, [private.find(name), private.NAMES[name].stand_in], ids=["torch", "stand-in"])


def inside(transform, question):
    """The answer to `question(x)` for the argument of a function that `transform(function, x)` runs."""
    answers = []
    transform(lambda x: (answers.append(question(x)), x.sum())[1], torch.ones(2))
    return answers[0]


def test_torch_has_every_name_and_each_has_a_test():
    assert private.lacking(*private.NAMES) == []
    assert covered == set(private.NAMES)


@covers("count_modes", "current_modes", "no_modes")
def test_modes():
    assert (private.count_modes(), private.current_modes()) == (0, [])
    with FlopCounterMode(display=False) as counter:
        assert private.count_modes() == 1 and private.current_modes()[0].counter is counter
        with private.no_modes():
            assert private.count_modes() == 0


@with_stand_in("transforms_active")
def test_transforms(transforms_active):
    assert not transforms_active()
    for transform in (torch.vmap, torch.func.grad, torch.func.jacfwd):
        assert inside(lambda function, x: transform(function)(x), lambda x: transforms_active())  # noqa: B023


@covers("transform_stack")
def test_the_stack_of_transforms():
    assert not private.transform_stack()
    kinds = inside(lambda f, x: torch.func.jacfwd(f)(x), lambda x: [t.key().name for t in private.transform_stack()])
    assert kinds == ["Vmap", "Jvp"]


@with_stand_in("is_jit_tracing")
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_jit_tracing(is_jit_tracing):
    assert not is_jit_tracing() and inside(torch.jit.trace, lambda x: is_jit_tracing())


@covers("forward_ad_state", "set_forward_grad")
def test_forward_mode():
    state = private.forward_ad_state
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.ones(1), torch.ones(1))
        assert state[private.DUAL_LEVEL] == 0
        with private.set_forward_grad(False):
            assert forward_ad.unpack_dual(dual * 2).tangent is None
            with private.set_forward_grad(True):
                assert forward_ad.unpack_dual(dual * 2).tangent == 2
    assert state[private.DUAL_LEVEL] < 0


@with_stand_in("is_legacy_batched")
def test_batched_gradients(is_legacy_batched):
    x, answers = torch.ones(2, requires_grad=True), []
    (y := x * 2).register_hook(lambda grad: answers.append(is_legacy_batched(grad)))
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert answers == [True] and not is_legacy_batched(x)


@with_stand_in("any_autocast")
@with_stand_in("no_autocast")
@covers("without_keys")
def test_autocast(any_autocast, no_autocast, device):
    x = torch.ones(2, 2, device=device)
    key = torch.DispatchKey.AutocastCPU if x.is_cpu else torch.DispatchKey.AutocastCUDA
    assert not any_autocast()
    with torch.autocast(device.type):
        for off in (no_autocast, lambda: private.without_keys(torch.DispatchKeySet(key))):
            with off():
                assert (x @ x).dtype == torch.float32
        assert any_autocast() and (x @ x).element_size() == 2


@with_stand_in("direct")
@covers("TORCH_SDPA", "sdpa_at_key", "cpu_forward", "cpu_backward")
def test_ways_to_torchs_attention(direct):
    tensors = [torch.randn(1, 2, 5, 8, requires_grad=True) for _ in range(3)]
    scores = (tensors[0] @ tensors[1].mT * 0.3).masked_fill(torch.ones(5, 5).triu(1).bool(), -torch.inf)
    expected = scores.softmax(-1) @ tensors[2]
    assert private.TORCH_SDPA is F.scaled_dot_product_attention
    for attend in (direct(SDPA), functools.partial(private.sdpa_at_key, COMPOSITE)):
        torch.testing.assert_close(attend(*tensors, None, 0.0, True, scale=0.3), expected)
    out, lse = private.cpu_forward(*tensors, 0.0, True, scale=0.3)
    torch.testing.assert_close((out, lse), (expected, scores.logsumexp(-1)))
    grads = private.cpu_backward(out, *tensors, out, lse, 0.0, True, scale=0.3)
    torch.testing.assert_close(grads, torch.autograd.grad(expected, tensors, out))


QKV, PACKED = "query key value", "cum_seq_q cum_seq_k max_q max_k dropout_p is_causal"
WINDOW = "scale window_size_left window_size_right"
OFFSETS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
SCHEMAS = {  # the arguments that we pass by position, and those by name
    "sdpa_flash": (f"{QKV} dropout_p is_causal", "scale"),
    "sdpa_cudnn": (f"{QKV} attn_bias compute_log_sumexp dropout_p is_causal", "scale"),
    "sdpa_efficient": (f"{QKV} attn_bias compute_log_sumexp dropout_p is_causal", "scale"),
    "sdpa_cpu": (f"{QKV} dropout_p is_causal", "attn_mask scale"),
    "sdpa_other": (f"{QKV} attn_bias dropout_p is_causal", "scale"),
    "sdpa_math": (f"{QKV} attn_mask dropout_p is_causal", "scale"),
    "flash_forward": (f"{QKV} {PACKED} return_debug_mask", WINDOW),
    "flash_backward": (f"grad_out {QKV} out logsumexp {PACKED} rng_state unused", WINDOW),
    "efficient_forward": (f"{QKV} bias {OFFSETS} dropout_p custom_mask_type compute_log_sumexp", "scale"),
    "efficient_backward": (
        f"grad_out_ {QKV} bias out {OFFSETS} logsumexp dropout_p philox_seed philox_offset custom_mask_type "
        "bias_requires_grad",
        "scale num_splits_key",
    ),
    "sdpa_cudnn_backward": (f"grad_out {QKV} out logsumexp philox_seed philox_offset attn_bias {PACKED}", "scale"),
}


@covers(*SCHEMAS)
@pytest.mark.parametrize("name", SCHEMAS)
def test_an_op_takes_our_arguments_and_needs_no_more(name):
    positional, named = map(str.split, SCHEMAS[name])
    arguments = private.find(name)._schema.arguments
    first, rest = arguments[: len(positional)], arguments[len(positional) :]
    assert [each.name for each in first] == positional
    assert set(named) <= {each.name for each in rest} and all(each.has_default_value() for each in rest)


@with_stand_in("is_fake")
@covers("FakeTensor", "FakeTensorMode", "no_fake_mode", "clear_fake_cache")
def test_fake_tensors(is_fake):
    with private.FakeTensorMode():
        fake = torch.ones(2) + torch.ones(2)
        assert inside(lambda function, x: torch.vmap(function)(x), is_fake)
        with private.no_fake_mode():
            real = torch.ones(2)
    assert type(fake) is private.FakeTensor and is_fake(fake) and not is_fake(real) and not is_fake(2)
    private.clear_fake_cache()
    assert private.FakeTensorMode.cache_info().size == 0


@covers("get_mode", "TRACER_KEY")
def test_tracing():
    assert not private.is_traced(if_unknown=True)
    assert inside(lambda function, x: make_fx(function)(x), lambda x: private.is_traced(if_unknown=False))


@covers("check_at_run_time", "assert_on_device")
def test_checks():
    size = ShapeEnv().create_unbacked_symint()
    private.check_at_run_time(size == 3)
    assert guard_or_false(size == 3)
    with pytest.raises(RuntimeError, match="our words"):
        private.assert_on_device(torch.tensor(False), "our words")


@covers("below_autograd", "backward_task")
def test_autograd():
    x, tasks = torch.ones(1, requires_grad=True), []
    with private.below_autograd():
        assert torch.is_grad_enabled() and not (x * 2).requires_grad
    x.register_hook(lambda grad: tasks.append(private.backward_task()))
    (x * 2).backward()
    assert tasks[0] != -1 == private.backward_task()


@covers("SingleLevelFunction", "allow_single_level")
def test_a_function_that_transforms_do_not_intercept():
    class Tripled(private.SingleLevelFunction):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: 3 * grad)

    with private.allow_single_level():
        assert torch.func.grad(Tripled.apply)(torch.tensor(1.0)) == 3


@covers("SavingMode", "ReplayingMode")
def test_selective_checkpoints():
    saving, replaying = create_selective_checkpoint_contexts(policy := lambda *args: False)
    assert isinstance(saving, private.SavingMode) and isinstance(replaying, private.ReplayingMode)
    assert saving.policy_fn is policy


@covers("view_base", "count_writes", "is_view", "no_subclass_hooks")
def test_what_a_tensor_knows_of_itself():
    whole = torch.ones(2)
    part = whole[:1]
    assert private.view_base(part) is whole and private.view_base(whole) is None and private.is_view(part)
    assert private.count_writes(whole) == 0 and part.zero_() == 0 and private.count_writes(whole) == 1

    class Echo(torch.Tensor):
        __torch_function__ = classmethod(lambda cls, func, *rest: func)

    echo = whole.as_subclass(Echo)
    assert {echo._base, echo._version, echo._is_view()} == {private.view_base, private.count_writes, private.is_view}
    with private.no_subclass_hooks():
        assert echo.dim() == 1


@with_stand_in("alias")
def test_an_alias(alias, device):
    whole = torch.arange(8.0, device=device).requires_grad_()
    part = alias(whole[1:], (2, 2), (1, 3), 2)
    assert part.tolist() == [[3, 6], [4, 7]] and not part.requires_grad and not private.is_view(part)
    part.neg_()
    assert whole[3] == -3 and private.count_writes(whole) == 0
    assert alias(torch.ones(1, device=device, dtype=torch.cfloat).conj().imag, (1,), (1,)).is_neg()
    with pytest.raises(RuntimeError):
        alias(torch.ones(2).to_sparse(), (2,), (1,))


@covers("nested_view")
def test_jagged_tensors():
    values, offsets = torch.randn(5, 2, 4), torch.tensor([0, 2, 5])
    nested = private.nested_view(values, offsets, None, min_seqlen=2, max_seqlen=3)
    assert nested.offsets() is offsets and nested.values().data_ptr() == values.data_ptr()
    assert (private.ragged_dim(nested), private.ragged_dim(nested.transpose(1, 2))) == (1, 2)
    assert private.known_lengths(nested) == (2, 3)


@covers("RocmLibrary", "storage_at", "EXTENSION_FILE")
def test_what_gpus_need():
    libraries = private.RocmLibrary.Default, private.RocmLibrary.AOTriton, private.RocmLibrary.Ck
    assert torch.backends.cuda.preferred_rocm_fa_library() in libraries and libraries[2].name == "Ck"
    host = torch.zeros(4, dtype=torch.uint8)
    private.storage_at(host.data_ptr(), host.device, 4).fill_(7)
    assert host.tolist() == [7] * 4
    assert hasattr(ctypes.CDLL(private.EXTENSION_FILE), "aoti_torch_dtype_float32")  # of a library that it loads


@covers("spin_gpu")
@pytest.mark.gpu
def test_spinning_leaves_the_host_free():
    private.spin_gpu(10**9)
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


@covers("destroy_library", "sdpa_python_kernels", "sdpa_dispatch_cache")
@pytest.mark.filterwarnings("ignore:.*Overriding a previously registered kernel")
def test_overriding_an_op():
    x, marker = torch.ones(1, 1, 1, 1), torch.zeros(1)
    with contextlib.ExitStack() as undo, torch.inference_mode():
        library = torch.library.Library("aten", "IMPL")
        undo.callback(private.destroy_library, library)
        library.impl(SDPA, lambda *args: marker, "CPU")
        assert SDPA(x, x, x) is marker
        undo.callback(private.sdpa_python_kernels.pop, COMPOSITE)
        private.sdpa_python_kernels[COMPOSITE] = lambda *args: marker
        assert SDPA.decompose(x, x, x) is marker
        undo.callback(private.sdpa_dispatch_cache.clear)
        assert SDPA._get_dispatch(COMPOSITE) is private.sdpa_dispatch_cache[COMPOSITE]
    assert SDPA(x, x, x) == 1


@covers("causal_bias_detour", "jagged_detour")
def test_the_detours_around_the_op(monkeypatch):
    from torch.nn.attention.bias import causal_lower_right

    x = torch.ones(1, 1, 2, 4)
    jagged = torch.nested.nested_tensor_from_jagged(torch.ones(2, 1, 4), torch.tensor([0, 2])).transpose(1, 2)
    monkeypatch.setattr(*private.causal_bias_detour, staticmethod(lambda *args, **kwargs: "bias"))
    monkeypatch.setattr(*private.jagged_detour, lambda *args, **kwargs: "jagged")
    assert F.scaled_dot_product_attention(x, x, x, causal_lower_right(2, 2)) == "bias"
    assert F.scaled_dot_product_attention(jagged, jagged, jagged) == "jagged"


@covers("compiler_settings", "patch_aot_config")
def test_the_compilers_settings(monkeypatch):
    monkeypatch.setattr(private.compiler_settings["cache_key_tag"], "env_value_force", "ours")
    assert torch.compiler.config.cache_key_tag == "ours"
    with private.patch_aot_config(donated_buffer=False):
        assert not torch._functorch.config.donated_buffer


@with_stand_in("forget_compiled")
@covers("comptime", "traced_checkpoint", "set_frame_strategy", "FrameStrategy", "SKIP_FRAME")
def test_dynamo(forget_compiled):
    graphs, nodes, comptime = [], [], private.comptime

    def note(context):
        nodes.append(context.get_local("x").as_proxy().node)

    def model(x):
        comptime(note)
        return torch.utils.checkpoint.checkpoint(torch.sin, x + weight, use_reentrant=False)

    def keep(module, inputs):
        graphs.append((module.graph, [*map(private.is_static_input, inputs)]))
        return module

    weight = torch.ones(2)
    torch._dynamo.mark_static_address(weight, guard=False)
    for _ in range(2):
        torch.compile(model, backend=keep)(torch.ones(2))
        forget_compiled()
    skipped = lambda x: model(x)  # noqa: E731
    private.set_frame_strategy(skipped.__code__, private.FrameStrategy(private.SKIP_FRAME, private.SKIP_FRAME))
    torch.compile(skipped, backend=keep)(torch.ones(2))
    assert len(graphs) == 2 and nodes[0].op == "placeholder" and graphs[0][1] == [False, True]
    assert private.traced_checkpoint in [node.target for node in graphs[0][0].nodes]


@covers("register_compiler", "find_compiler", "inductor", "inductor_options", "Operator", "OperatorPacket")
def test_compilers(monkeypatch):
    monkeypatch.setattr("torch._dynamo.backends.registry._COMPILER_FNS", {})
    monkeypatch.setattr("torch._dynamo.backends.registry._BACKENDS", {})
    private.register_compiler(backend := lambda module, inputs: module, "ours")
    assert private.find_compiler("ours") is private.find_compiler(backend) is backend
    assert private.inductor_options("default") == {} and private.inductor_options("max-autotune")["max_autotune"]
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda *args, config_patches: config_patches)
    assert private.inductor(None, [], {"debug": True}) == {"debug": True}
    operators = private.Operator, private.OperatorPacket
    assert all(isinstance(op, operators) for op in (SDPA, SDPA.overloadpacket, private.traced_checkpoint))
    assert not isinstance(operator.add, operators)


@covers("flex_operator", "flex_layout", "compilation", "FunctionalTensor")
def test_compiled_flex(monkeypatch):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def watch(operator, query, *arguments):
        if type(query) is private.FunctionalTensor:
            seen.append((private.compilation(), arguments))
        return original(operator, query, *arguments)

    seen, original, x = [], type(private.flex_operator).__call__, torch.ones(1, 9, 2, 16).transpose(1, 2)
    monkeypatch.setattr(type(private.flex_operator), "__call__", watch)
    mask = create_block_mask(lambda b, h, q, k: q >= k, 1, 1, 9, 9, "cpu", BLOCK_SIZE=(4, 2))
    out = torch.compile(flex_attention, backend="aot_eager")(x, x + 1, x + 2, None, mask)
    context, (_, _, _, parts, scale, options, *captured) = seen[0]
    assert context is not None and private.compilation() is None
    assert (scale, options["OUTPUT_MAX"], captured) == (0.25, False, [(), ()])
    assert (*parts[:2], *parts[-3:-1]) == (9, 9, 4, 2) and [each.dim() for each in parts[2:6]] == [3, 4, 3, 4]
    assert private.flex_layout(out.contiguous(), x.stride()).stride() == out.stride()


def test_hooks():
    module = torch.nn.Identity()
    module.register_forward_pre_hook(min)
    module.register_forward_hook(max)
    assert [private.has_forward_hook(module, hook) for hook in (min, max, sum)] == [True, True, False]


def test_a_group_and_context_parallel():
    from torch.distributed.tensor.experimental import context_parallel

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert "cpu" in [device.type for device in private.group_devices(dist.group.WORLD)]
        mesh = dist.device_mesh.init_device_mesh("cpu", (1,))
        with context_parallel(mesh, buffers=[torch.ones(2)], buffer_seq_dims=[0]):
            assert private.in_context_parallel() and F.scaled_dot_product_attention.__module__.startswith("torch.dist")
            assert private.context_parallel_state() == (mesh, True, F.scaled_dot_product_attention)
        assert not private.in_context_parallel()
    finally:
        dist.destroy_process_group()
