"""A torch that lacks a private name loses one feature, and says so. Every result that it still gives is right."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hidden_names import hidden
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import attnmux
from attnmux import _private
from attnmux import scaled_dot_product_attention as sdpa
from attnmux.backends import _device, _order, _registry
from attnmux.backends._torch import cudnn
from attnmux.compat.flash_attn import flash_attn_qkvpacked_func
from attnmux.integrations.rewriter import Backend
from tools.native import ROOT

X = torch.randn(1, 2, 4, 8, generator=torch.Generator().manual_seed(0))
TOKENS, OFFSETS = X[0].transpose(0, 1).contiguous(), torch.tensor([0, 1, 4], dtype=torch.int32)
MASK = torch.ones(4, 4, dtype=torch.bool).tril()


def attend(x, **options):
    return sdpa(x, x, x, **options)


def trained(function, x=X):
    out = function(x := x.clone().requires_grad_())
    return out, *torch.autograd.grad(out.square().sum(), x)


def under_autocast(function=attend):
    with torch.autocast("cpu"):
        out = function(X)
    return torch.equal(out, attend(X.bfloat16())), out.element_size()


def forward_mode():
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(attend(forward_ad.make_dual(X, X.cos()))))


def batched_gradients():
    x = X.clone().requires_grad_()
    return torch.autograd.grad(attend(x), x, torch.stack((X, X.cos())), is_grads_batched=True)


def selective_checkpoint():
    torch.manual_seed(0)
    saved = [torch.ops.aten.scaled_dot_product_attention.default]
    options = {"use_reentrant": False, "context_fn": lambda: create_selective_checkpoint_contexts(saved)}
    return trained(lambda x: checkpoint(lambda x: attend(x, dropout_p=0.5).sin(), x, **options))


def jagged():
    x = torch.nested.nested_tensor_from_jagged(TOKENS, OFFSETS).transpose(1, 2)
    return attend(x).values()


def activated():
    with attnmux.activate():
        return [F.scaled_dot_product_attention(X, X, X, dropout_p=p).shape for p in (0.0, 0.5)]


FEATURES = {
    "training": lambda: trained(attend),
    "masks": lambda: trained(lambda x: attend(x, attn_mask=MASK)),
    "paged": lambda: attnmux.paged_attention(X, X, X, None, OFFSETS[1:2] + 1),
    "merge": lambda: attnmux.merge_attn_states([X, X.cos()], [X[..., 0], X[..., 1]]),
    "stacked": lambda: trained(flash_attn_qkvpacked_func, torch.stack((X, X.cos(), X.sin()), 2)),
    "autocast": under_autocast,
    "vmap": lambda: torch.vmap(attend)(X),
    "forward mode": forward_mode,
    "batched gradients": batched_gradients,
    "packed grad": lambda: torch.func.grad(
        lambda x: attnmux.varlen_attention(x, x, x, OFFSETS, OFFSETS, 3, 3).square().sum()
    )(TOKENS),
    "graph": lambda: make_fx(lambda x: attend(x))(X)(X.cos()),
    "op under autocast": lambda: under_autocast(make_fx(lambda x: attend(x))(X)),
    "checkpoint": selective_checkpoint,
    "jagged": jagged,
    "activate": activated,
    "rewriter": lambda: isinstance(Backend("eager"), Backend),
}
LOSSES = {
    "below_autograd": {"vmap", "forward mode", "packed grad", "graph", "op under autocast", "checkpoint", "jagged"},
    "without_keys": {"op under autocast"},
    "nested_view": {"jagged"},
    **{name: {"packed grad"} for name in ("SingleLevelFunction", "allow_single_level", "set_forward_grad")},
    **{name: {"activate"} for name in ("sdpa_at_key", "sdpa_python_kernels", "sdpa_dispatch_cache")},
    **{name: {"activate"} for name in ("destroy_library", "clear_fake_cache", "compiler_settings")},
    **{name: {"rewriter"} for name in ("find_compiler", "FakeTensor", "FakeTensorMode", "no_fake_mode")},
    **{name: {"rewriter"} for name in ("Operator", "OperatorPacket")},
}


@pytest.fixture(scope="module")
def expected():
    return {feature: run() for feature, run in FEATURES.items()}


@pytest.mark.parametrize("name", _private.NAMES)
def test_without_each_name(name, expected, caplog):
    lost = set()
    with hidden(name) as path:
        for feature, run in FEATURES.items():
            try:
                torch.testing.assert_close(run(), expected[feature], msg=feature)
            except NotImplementedError as error:
                assert f"has no {path}, so attnmux" in str(error)
                lost.add(feature)
        if path not in caplog.text:
            with pytest.raises(NotImplementedError, match=path):
                _private.find(name)()
    assert lost == LOSSES.get(name, set())


@pytest.mark.parametrize(
    ("name", "architecture", "refusing"),
    [
        ("cpu_forward", "cpu", {"torch"}),
        ("cpu_backward", "cpu", {"torch"}),
        ("cpu_forward", "sm_90", set()),
        ("sdpa_cudnn", "sm_90", {"cudnn"}),
        ("sdpa_cudnn_backward", "sm_90", {"cudnn"}),
        ("flash_forward", "sm_90", {"cudnn", "torch"}),
        ("flash_backward", "sm_90", {"cudnn", "torch"}),
        ("efficient_forward", "sm_90", {"cudnn", "torch"}),
        ("efficient_backward", "gfx942", {"torch"}),
        ("flash_forward", "gfx942", set()),
    ],
)
def test_a_missing_op_is_a_refusal_by_its_backends(name, architecture, refusing, monkeypatch):
    monkeypatch.setattr(_device, "architecture", lambda device: architecture)
    monkeypatch.setattr(cudnn, "_version_refusals", list)
    device = torch.device("cpu" if architecture == "cpu" else "cuda")
    with hidden(name) as path:
        reasons = {each: _registry.BACKENDS[each].unavailable(device) for each in ("cudnn", "torch")}
    assert {each for each in reasons if path in str(reasons[each])} == refusing


@pytest.mark.parametrize("name", ["get_mode", "TRACER_KEY", "transforms_active"])
def test_a_traced_mask_is_still_copied_by_the_op_that_compilers_keep(name):
    with hidden(name):
        graph = make_fx(lambda x: attend(x, attn_mask=MASK))(X.clone().requires_grad_()).graph
    assert torch.ops.attnmux.snapshot.default in [node.target for node in graph.nodes]


def test_torchs_wish_for_ck_is_seen_without_its_enum(monkeypatch):
    ck = _private.RocmLibrary.Ck
    monkeypatch.setattr(_order, "Library", _private.NAMES["RocmLibrary"].stand_in)
    monkeypatch.setattr(_order, "_torch_preference", lambda: ck)
    monkeypatch.setattr(_registry, "watches", {})
    assert _order.torch_prefers_ck()


@pytest.mark.parametrize("name", ["custom_ops", "DTensor", "_replaced_functions", "_dispatch_mode", "the module"])
def test_a_call_that_may_be_inside_context_parallel_is_refused(name, monkeypatch):
    from torch.distributed.tensor.experimental._context_parallel import _attention as module

    monkeypatch.setattr(module, "custom_ops", {})
    monkeypatch.setattr(module, "_replaced_functions", {min: max})
    if name == "the module":
        monkeypatch.delitem(sys.modules, module.__name__)
    else:
        monkeypatch.delattr(module, name)
    with hidden("TORCH_SDPA"):
        torch.testing.assert_close(attend(X), F.scaled_dot_product_attention(X, X, X))
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *args: None)
    for ask in (lambda: attend(X), _private.context_parallel_state)[: 1 + (name == "the module")]:
        with pytest.raises(NotImplementedError, match="as context_parallel does"):
            ask()


def test_instances_that_lack_an_attribute():
    bare = SimpleNamespace()
    assert _private.known_lengths(bare) == (None, None) and not _private.is_static_input(bare)
    for read in (_private.ragged_dim, _private.group_devices, lambda module: _private.has_forward_hook(module, min)):
        with pytest.raises(NotImplementedError, match=r"has no \w+\._\w+, so attnmux"):
            read(bare)


WITHOUT_ANY = """
import pkgutil, torch

pkgutil.resolve_name = lambda path: object()
import attnmux, attnmux.cli, attnmux.compat.flash_attn, attnmux.compat.vllm

assert torch.ops.attnmux.forward in torch.utils.flop_counter.flop_registry
attnmux.cli.main(["doctor"])
"""


def test_the_import_needs_no_name_and_doctor_lists_all_that_are_gone():
    result = subprocess.run([sys.executable, "-c", WITHOUT_ANY], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert [name for name, entry in _private.NAMES.items() if entry.path.replace(":", ".") not in result.stdout] == []
