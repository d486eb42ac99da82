"""`install()`, and the libraries that choose flash-attn by name."""

import importlib
import importlib.metadata
import importlib.util
import sys

import pytest
from model_checks import check_model, served
from tiny_models import LAYERS, build, hidden_states, tokens, use

import attnmux
from attnmux.compat import flash_attn as fa
from attnmux.compat.flash_attn import bert_padding, cute, hopper
from attnmux.compat.flash_attn.layers import rotary


@pytest.fixture
def installed(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("flash_attn")]:
        monkeypatch.delitem(sys.modules, name)
    fa.install()
    yield
    fa.uninstall()


def test_install_and_uninstall(installed, monkeypatch):
    import flash_attn.bert_padding
    from flash_attn.flash_attn_interface import flash_attn_varlen_func

    fa.install()
    assert flash_attn.flash_attn_func is fa.flash_attn_func and flash_attn_varlen_func is fa.flash_attn_varlen_func
    assert flash_attn.bert_padding.unpad_input is bert_padding.unpad_input
    assert importlib.util.find_spec("flash_attn").name == "flash_attn" and flash_attn.__version__ == "2.8.4"
    assert importlib.metadata.version("flash-attn") == "2.8.4+attnmux"
    assert "flash_attn" in importlib.metadata.packages_distributions()["flash_attn"]
    fa.uninstall()
    assert not any(name.startswith("flash_attn") for name in sys.modules) and fa.bert_padding.__name__.startswith(
        "attnmux."
    )
    monkeypatch.setitem(sys.modules, "flash_attn", attnmux)
    with pytest.raises(RuntimeError, match="imported already"):
        fa.install()


def test_every_generation_and_layer_imports(installed):
    import flash_attn_interface
    from flash_attn.cute.interface import flash_attn_func
    from flash_attn.layers.rotary import apply_rotary_emb
    from flash_attn.ops.triton.rotary import apply_rotary
    from flash_attn_3 import flash_attn_interface as inside

    assert flash_attn_interface.flash_attn_func is inside.flash_attn_func is hopper.flash_attn_func
    assert flash_attn_func is cute.flash_attn_func
    assert (apply_rotary_emb, apply_rotary) == (rotary.apply_rotary_emb, rotary.apply_rotary)
    owners = importlib.metadata.packages_distributions()
    assert "flash_attn_3" in owners["flash_attn_interface"] and "flash_attn_4" in owners["flash_attn"]


def test_bert_padding_passes_einops_on(installed):
    einops = pytest.importorskip("einops")
    from flash_attn.bert_padding import rearrange, repeat

    assert (rearrange, repeat) == (einops.rearrange, einops.repeat)


@pytest.mark.parametrize(
    "statement, name",
    [
        ("import flash_attn.modules.mha", "flash_attn.modules"),
        ("from flash_attn import losses", "flash_attn.losses"),
        ("from flash_attn.ops.triton.layer_norm import RMSNorm", "flash_attn.ops.triton.layer_norm"),
        ("from flash_attn.cute.interface import _flash_attn_fwd", "flash_attn.cute.interface._flash_attn_fwd"),
        ("from flash_attn_interface import flash_attn_3_cuda", "flash_attn_interface.flash_attn_3_cuda"),
    ],
)
def test_a_missing_name_says_who_lacks_it(statement, name, installed):
    with pytest.raises(ModuleNotFoundError, match=f"attnmux stands in for flash-attn .* has no {name};"):
        exec(statement, {})
    parent, _, last = name.rpartition(".")
    with pytest.raises(AttributeError, match=f"attnmux stands in for flash-attn .* has no {name};"):
        getattr(sys.modules[parent], last)
    assert importlib.util.find_spec(name) is None


def test_a_flash_attention_3_that_was_imported_stays(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn_interface", attnmux)
    fa.install()
    fa.uninstall()
    assert sys.modules["flash_attn_interface"] is attnmux


@pytest.mark.parametrize("version, name", [(2, "gemma2"), (3, "gemma2"), (4, "gemma2"), (4, "gpt_oss")])
def test_transformers_own_flash_path(version, name, installed, monkeypatch, device):
    """Its unpadding, its windows, its sinks and its choice of arguments, on our functions."""
    utilities = pytest.importorskip("transformers.modeling_flash_attention_utils")
    for each in (2, 3, 4):  # it asks for a GPU, and remembers
        monkeypatch.setattr(utilities, f"is_flash_attn_{each}_available", lambda *_: True)
    monkeypatch.setattr(utilities, "_loaded_implementation", None)
    inputs = tokens(device)

    def by_flash(model):
        with served(LAYERS, device):
            return hidden_states(use(model, f"flash_attention_{version}"), inputs)

    check_model(build(name), lambda model: hidden_states(use(model, "eager"), inputs), by_flash, device)
