"""Exported programs name our ops, so a schema may grow only by trailing arguments with defaults.

To add an op or an argument, change its line in schemas.txt in the same way.
"""

import importlib
import pkgutil
from pathlib import Path

import pytest
import torch

import attnmux.compat
from attnmux.problem import Extras, Options

PINNED = [torch._C.parse_schema(line) for line in Path(__file__).with_name("schemas.txt").read_text().splitlines()]


@pytest.fixture(scope="module")
def registered():
    for layer in pkgutil.iter_modules(attnmux.compat.__path__):  # each defines ops of its own
        importlib.import_module(f"attnmux.compat.{layer.name}")
    return [schema for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("attnmux::")]


def test_every_op_is_pinned(registered):
    assert sorted(schema.name for schema in registered) == sorted(schema.name for schema in PINNED)


@pytest.mark.parametrize("pinned", PINNED, ids=lambda schema: schema.name)
def test_an_op_has_its_pinned_schema(registered, pinned):
    assert [str(schema) for schema in registered if schema.name == pinned.name] == [str(pinned)]


def test_every_argument_of_a_call_has_a_place_in_some_op():
    """An op drops the fields that its schema lacks."""
    names = {argument.name for schema in PINNED for argument in schema.arguments}
    assert {*Extras._fields, *Options._fields} - names == {"vllm"}  # whose op takes vLLM's own arguments
