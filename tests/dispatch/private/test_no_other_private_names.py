"""Torch's private names stay in `attnmux/_private.py`."""

import ast
import re

import pytest

from attnmux import _private
from tools.native import ROOT

PACKAGE = ROOT / "attnmux"
# An object's type is not known here, so a private attribute counts as torch's unless it is listed.
OF_PYTHON = {"_asdict", "_data", "_DummyThread", "_field_defaults", "_fields", "_getframe", "_make", "_replace"}
OF_OTHER_LIBRARIES = {
    "_attn_implementation", "_can_set_attn_implementation", "_kv_page_views", "_preprocess_mask_arguments",
    "_supports_flash_attn", "_supports_sdpa", "_validate_args", "_k_scale", "_v_scale", "_from_config",
}  # fmt: skip
OURS = {"_attnmux_hopper", "_attnmux_in_place", "_attnmux_packs_itself", "_converted", "_last_rows", "_unavailable"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def names_in(node):
    match node:
        case ast.Import(names):
            return [part for each in names if each.name.startswith("torch") for part in each.name.split(".")]
        case ast.ImportFrom(module, names) if module.startswith("torch"):
            return [*module.split("."), *(each.name for each in names)]
        case ast.Attribute(ast.Name("self" | "cls")):
            return []
        case ast.Attribute(_, name):
            return [name]
        case ast.Call(ast.Name("getattr" | "hasattr" | "setattr"), [_, ast.Constant(str(name)), *_]):
            return [name]
        case ast.Constant(str(text)) if re.fullmatch(r"torch[\w.:]+", text):
            return re.split("[.:]", text)
    return []


def private_names(source):
    found = {name for node in ast.walk(ast.parse(source)) for name in names_in(node) if is_private(name)}
    return found - OF_PYTHON - OF_OTHER_LIBRARIES - OURS


@pytest.fixture(scope="module")
def sources():
    return {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in PACKAGE.rglob("*.py")}


def test_no_other_module_has_one(sources):
    found = {(path, name) for path, text in sources.items() if path != "_private.py" for name in private_names(text)}
    assert found == set()


def test_each_that_is_listed_is_used(sources):
    words = {word for text in sources.values() for word in re.findall(r"\w+", re.sub(r'"\w+": Name', "", text))}
    assert set(_private.NAMES) - words == set()


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch._C import DispatchKey",
        "from torch import _check as check",
        "torch.ops.aten._flash_attention_forward",
        "self.op.default._op",
        "getattr(tensor, '_version', 0)",
        "sys.modules['torch.nested._internal']",
    ],
)
def test_each_spelling_is_noticed(source):
    assert private_names(source)
