"""`attnmux.activate()`: torch's own attention calls, served by attnmux."""

import contextlib
import threading
import warnings

import pytest
import torch
from model_checks import check_model, model_dtype, served
from stand_ins import StandIn
from torch import nn
from torch.nn import attention as torch_attention
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as imported_earlier
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

import attnmux
from attnmux.dispatch.planning import select
from attnmux.integrations import _activation
from attnmux.problem import Feature

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def inactive_afterwards():
    yield
    attnmux.deactivate()


def randn(*shape, device=CPU):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16().to(device)


def qkv(device=CPU):
    return randn(3, 2, 4, 24, 64, device=device).to(model_dtype(device)).unbind()


def assert_is_attention(out, *args, **kwargs):
    with sdpa_kernel(SDPBackend.MATH):
        exact = imported_earlier(*[each.double() if each.is_floating_point() else each for each in args], **kwargs)
    tolerance = 1e-5 if out.dtype == torch.float32 else 2**-6
    torch.testing.assert_close(out.double(), exact, rtol=0, atol=tolerance * exact.abs().max().item())


def check_activated(model, run, device, calls):
    def under_attnmux(model):
        with attnmux.activate(), served(calls, device):
            return run(model)

    check_model(model, run, under_attnmux, device)


@pytest.mark.parametrize("form", ["plain", "causal", "bool mask", "bias", "gqa", "3-D", "lower right"])
def test_outputs_and_gradients(form, device, serving_everything):
    shapes = {"q": (2, 4, 24, 64), "k": (2, 4, 40, 64), "v": (2, 4, 40, 64), "bias": (4, 24, 40)}
    torch.manual_seed(0)
    leaves = nn.ParameterDict({name: torch.randn(shape) for name, shape in shapes.items()})

    def run(leaves):
        q, k, v, bias = (leaves[name] for name in shapes)
        return {
            "plain": lambda: imported_earlier(query=q, key=k, value=v, scale=0.1),
            "causal": lambda: imported_earlier(q, k, v, None, 0.0, True),
            "bool mask": lambda: imported_earlier(q, k, v, bias > 0),
            "bias": lambda: imported_earlier(q, k, v, bias),
            "gqa": lambda: imported_earlier(q, k[:, :2], v[:, :2], enable_gqa=True),
            "3-D": lambda: imported_earlier(q[0].transpose(0, 1), k[0, :1], v[0, :1]).view(-1),
            "lower right": lambda: imported_earlier(q, k, v, causal_lower_right(24, 40)),
        }[form]()

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch explains its own fallbacks
        check_activated(leaves, run, device, 1)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("compiler", [None, "aot_eager"])
def test_every_mode_before_during_and_after(compiler, mode, device, serving_everything):
    def attend(*tensors):
        return imported_earlier(*tensors)

    function = attend if compiler is None else torch.compile(attend, backend=compiler, fullgraph=True)
    for active in (False, True, False):
        (attnmux.activate if active else attnmux.deactivate)()
        with mode():
            tensors = [each.clone().requires_grad_(mode is torch.enable_grad) for each in qkv(device)]
            tensors.append(randn(24, 24, device=device) > -1)
            with served(int(active), device):
                out = function(*tensors)
            assert_is_attention(out, *tensors)


def test_inductor_keeps_its_disk_cache_apart_in_every_thread():
    function = torch.compile(lambda *tensors: imported_earlier(*tensors, is_causal=True), fullgraph=True)
    for active in (False, True, False):
        (attnmux.activate if active else attnmux.deactivate)()
        results = []
        thread = threading.Thread(target=lambda results=results: results.append(function(*qkv())))
        with served(int(active)):
            thread.start()
            thread.join()
        assert_is_attention(results[0], *qkv(), is_causal=True)


def test_autocast(device):
    tensors = [each.float() for each in qkv(device)]
    with attnmux.activate(), served(1, device), torch.autocast(device.type, torch.bfloat16):
        out = imported_earlier(*tensors)
    assert out.dtype == torch.bfloat16
    assert_is_attention(out, *tensors)


@pytest.mark.parametrize("compiles", [False, True])
def test_jagged_tensors(compiles):
    def attend(tensor):
        return imported_earlier(tensor, tensor, tensor, is_causal=True)

    parts = [randn(length, 2, 16).float() for length in (5, 9)]
    jagged = torch.nested.nested_tensor(parts, layout=torch.jagged).transpose(1, 2)
    with attnmux.activate(), served(1):
        out = (torch.compile(attend, backend="aot_eager", fullgraph=True) if compiles else attend)(jagged)
    for result, part in zip(out.unbind(), parts, strict=True):
        assert_is_attention(result, *[part.transpose(0, 1)] * 3, is_causal=True)


def test_what_stays_with_torch():
    tensors = qkv()
    with sdpa_kernel(SDPBackend.MATH):
        by_math = imported_earlier(*tensors)
    with attnmux.activate(), served(0):
        with sdpa_kernel(SDPBackend.MATH):
            assert torch.equal(imported_earlier(*tensors), by_math)
        assert_is_attention(imported_earlier(*[TwoTensor(each, each) for each in tensors]).b, *tensors)
        assert torch.func.grad(lambda q: imported_earlier(q, *tensors[1:], None, 0.5).sum())(tensors[0]).any()
        assert imported_earlier(*[each.to("meta") for each in tensors]).is_meta
    with attnmux.activate(), served(1), sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        imported_earlier(*tensors)


ONLY_MATH = {
    "bool mask": lambda q, k, v: imported_earlier(q, k, v, q[..., :24] > -1),
    "bias": lambda q, k, v: imported_earlier(q, k, v, q[..., :24]),
    "dropout": lambda q, k, v: imported_earlier(q, k, v, dropout_p=0.5),
    "narrow value": lambda q, k, v: imported_earlier(q, k, v[..., :8]),
    "lower right": lambda q, k, v: imported_earlier(q[:, :, :9], k, v, causal_lower_right(9, 24)),
}


@pytest.mark.parametrize(
    ("form", "compiles"), [*((form, False) for form in ONLY_MATH), ("bool mask", True), ("dropout", True)]
)
def test_a_call_that_only_math_would_serve_gives_torchs_own_bits(form, compiles):
    def train():
        torch.manual_seed(0)
        leaves = [each.clone().requires_grad_() for each in qkv()]
        out = function(*leaves)
        return out, *torch.autograd.grad(out.square().sum(), leaves)

    function = torch.compile(ONLY_MATH[form], backend="aot_eager", fullgraph=True) if compiles else ONLY_MATH[form]
    expected = train()
    with attnmux.activate(), served(0):
        for _ in range(2):  # the second call finds the first one's answer
            assert all(map(torch.equal, train(), expected))


def test_the_answer_follows_the_lengths_and_the_preferences(pretend):
    pretend("sm_90", StandIn("torch", refuses=lambda problem: problem.single))
    query, key, value = qkv()
    with attnmux.activate():
        for queries, calls in [(1, 0), (2, 1), (1, 0), (0, 1)]:
            with served(calls):
                imported_earlier(query[:, :, :queries], key, value)
        single = query[:, :, :1], key, value
        with served(1):
            attnmux.scaled_dot_product_attention(*single)
        with served(0):
            imported_earlier(*single)
        with served(1), attnmux.backends.sdpa_kernel("math"):
            imported_earlier(*single)
        with pytest.raises(attnmux.NoBackendError), attnmux.backends.sdpa_kernel("torch"):
            imported_earlier(*single)
        attnmux.backends.enable("torch", False)
        with served(1):
            imported_earlier(*single)


def test_what_torch_may_refuse_is_not_left_to_it():
    tensors, mask = qkv(), randn(24, 24) > -1
    with attnmux.activate(), served(1):
        out = imported_earlier(*tensors, mask, dropout_p=1e-9, is_causal=True)
    assert_is_attention(out, *tensors, mask.tril())


@pytest.mark.parametrize(("compiles", "has_kernels"), [(False, False), (False, True), (True, True)])
def test_jagged_tensors_on_a_gpu_follow_the_same_rule(pretend, monkeypatch, compiles, has_kernels):
    def attend(tensor):
        return imported_earlier(tensor, tensor, tensor)

    pretend("sm_90", *[StandIn("hopper")] * has_kernels)
    monkeypatch.setattr(_activation, "_is_foreign_to_torch", lambda query: False)
    parts = [randn(length, 2, 16).float() for length in (5, 9)]
    jagged = torch.nested.nested_tensor(parts, layout=torch.jagged).transpose(1, 2)
    with attnmux.activate(), served(int(has_kernels)):
        out = (torch.compile(attend, backend="aot_eager", fullgraph=True) if compiles else attend)(jagged)
    for result, part in zip(out.unbind(), parts, strict=True):
        assert_is_attention(result, *[part.transpose(0, 1)] * 3)


def test_strict_mode_still_forbids_a_gpu_call_that_only_math_would_serve(pretend, monkeypatch):
    monkeypatch.setattr(select, "is_fallback", lambda name, problem: name == "math")  # as on a GPU
    with attnmux.activate(), warnings.catch_warnings():
        warnings.simplefilter("error")
        ONLY_MATH["dropout"](*qkv())
        monkeypatch.setenv("ATTNMUX_STRICT", "1")
        with pytest.raises(attnmux.NoBackendError, match="ATTNMUX_STRICT"):
            ONLY_MATH["dropout"](*qkv())


@pytest.mark.parametrize("under_a_mode", [False, True])
def test_a_backend_that_fails_its_self_test_leaves_the_call_to_torch(pretend, under_a_mode):
    pretend("gfx1151", StandIn("torch", spoil=lambda name, result: result.add_(1)))
    mode = FlopCounterMode(display=False) if under_a_mode else contextlib.nullcontext()
    with attnmux.activate(), served(0), pytest.warns(UserWarning, match="self-test"), mode:
        out = imported_earlier(*qkv())
    assert_is_attention(out, *qkv())
    assert any("torch: turned off on cpu because it failed" in reason for reason in _activation.left_to_torch)


def test_dropout_goes_one_way_with_and_without_gradients(pretend):
    pretend("sm_90", StandIn("hopper", refuses=lambda problem: Feature.GRADIENTS in problem.features))
    with attnmux.activate(), served(0), torch.no_grad():  # as in a reentrant checkpoint's first pass
        ONLY_MATH["dropout"](*qkv())


def test_leaving_a_call_to_torch_adds_no_guard_on_its_sizes():
    function = torch.compile(lambda q, mask: imported_earlier(q, q, q, mask), backend="aot_eager", dynamic=True)
    with attnmux.activate(), served(0), torch._dynamo.config.patch(error_on_recompile=True):
        for length in (5, 20, 300):
            query, mask = randn(2, 3, length, 8).float(), randn(length, length) > -1
            assert_is_attention(function(query, mask), query, query, query, mask)


def test_a_graph_that_left_a_call_to_torch_is_not_read_from_disk_where_a_backend_is_named():
    function = torch.compile(lambda *tensors: imported_earlier(*tensors), fullgraph=True)
    tensors = *qkv(), randn(24, 24) > -1
    for scope, calls in [(contextlib.nullcontext(), 0), (attnmux.backends.sdpa_kernel("math"), 1)]:
        with attnmux.activate(), scope, served(calls):
            assert_is_attention(function(*tensors), *tensors)


@pytest.mark.gpu
def test_a_gpu_call_that_only_math_would_serve_stays_with_torch():
    tensors = [each.double() for each in qkv(torch.device("cuda"))]
    expected = imported_earlier(*tensors)
    with attnmux.activate(), served(0), warnings.catch_warnings():
        warnings.simplefilter("error")
        assert torch.equal(imported_earlier(*tensors), expected)


def test_math_is_honoured_inside_compiled_code():
    @torch.compile(backend="aot_eager", fullgraph=True)
    def twice(q, k, v):
        with sdpa_kernel(SDPBackend.MATH):
            q = imported_earlier(q, k, v)
        return imported_earlier(q, k, v)

    with attnmux.activate(), served(1):
        twice(*qkv())


def test_an_exported_program_stays_free_of_attnmux():
    class Attention(nn.Module):
        def forward(self, *tensors):
            return imported_earlier(*tensors)

    with attnmux.activate():
        program = torch.export.export(Attention(), qkv())
        with served(1):
            program.module()(*qkv())
    with served(0):
        assert_is_attention(program.module()(*qkv()), *qkv())


@pytest.mark.parametrize("training", [True, False])
def test_transformer_encoder(training, device, serving_everything):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(128, 2, 64, dropout=0.0, batch_first=True)
    model = nn.TransformerEncoder(layer, 2).train(training).requires_grad_(training)
    padding = (torch.arange(24) >= torch.tensor([[24], [15]])).to(device)

    def run(model):
        hidden = randn(2, 24, 128, device=device).to(model.layers[0].linear1.weight.dtype)
        with torch.set_grad_enabled(training), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the fast path's nested tensors are a prototype
            return model(hidden, src_key_padding_mask=padding) * ~padding[..., None]

    check_activated(model, run, device, 2)


def test_multihead_attention_unless_it_returns_weights():
    model, hidden = nn.MultiheadAttention(32, 2, batch_first=True).eval(), randn(2, 9, 32).float()
    with attnmux.activate(), torch.inference_mode():
        with served(0):
            expected, weights = model(hidden, hidden, hidden)
        with served(1):
            out, _ = model(hidden, hidden, hidden, need_weights=False)
    assert weights.shape == (2, 9, 9)
    torch.testing.assert_close(out, expected)


def test_diffusers_unet(device, serving_everything):
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(0)
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 64),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=16,
        attention_head_dim=2,
    )
    mask = (torch.arange(7) < torch.tensor([[7], [3]])).to(device)

    def run(model):
        latents, text = (randn(*shape, device=device).to(model.dtype) for shape in ((2, 4, 8, 8), (2, 7, 16)))
        return model(latents, 10, text, encoder_attention_mask=mask).sample

    check_activated(model, run, device, 8)


def test_timm_vision_transformer(device):
    timm = pytest.importorskip("timm")
    torch.manual_seed(0)
    model = timm.models.VisionTransformer(img_size=32, patch_size=8, embed_dim=128, depth=2, num_heads=2)
    pixels = randn(2, 3, 32, 32, device=device)
    check_activated(model, lambda model: model.forward_features(pixels.to(model.cls_token.dtype)), device, 2)


def is_active():
    with attnmux.record() as calls:
        imported_earlier(*qkv())
    return bool(calls)


def test_blocks_nest_and_leave_nothing_behind():
    def state():
        registered = torch._C._dispatch_dump("aten::scaled_dot_product_attention")
        return is_active(), registered, torch.backends.mha.get_fastpath_enabled(), torch.compiler.config.cache_key_tag

    before = state()
    with pytest.raises(KeyError), attnmux.activate():
        with attnmux.activate():
            assert is_active()
        assert is_active()
        raise KeyError
    assert state() == before and not before[0]
    attnmux.activate()
    attnmux.activate()
    attnmux.deactivate()
    assert state() == before
    attnmux.deactivate()


def test_torchs_own_switch():
    assert "attnmux" in torch_attention.list_flash_attention_impls()
    for switch_off in (torch_attention.restore_flash_attention_impl, attnmux.deactivate):
        torch_attention.activate_flash_attention_impl("attnmux")
        assert is_active() and torch_attention.current_flash_attention_impl() == "attnmux"
        switch_off()
        assert not is_active() and torch_attention.current_flash_attention_impl() is None
