"""The examples in the docstrings run, and type checkers see what a call returns."""

import doctest
import inspect
from typing import get_type_hints

import pytest
import torch

import attnmux
from attnmux.dispatch.api import keywords

MAIN_FUNCTIONS = [
    name for name in attnmux.__all__ if inspect.isfunction(getattr(attnmux, name)) and name != "deactivate"
]


@pytest.mark.parametrize("name", MAIN_FUNCTIONS)
def test_a_docstring_has_an_example_that_runs(name):
    names = {"attnmux": attnmux, "torch": torch}
    example = doctest.DocTestParser().get_doctest(getattr(attnmux, name).__doc__, names, name, None, None)
    results = doctest.DocTestRunner(verbose=False).run(example)
    assert results.attempted and not results.failed


@pytest.mark.parametrize(
    ("function", "typed"),
    [
        (attnmux.scaled_dot_product_attention, keywords.DenseKeywords),
        (attnmux.varlen_attention, keywords.VarlenKeywords),
        (attnmux.paged_attention, keywords.PagedKeywords),
    ],
)
def test_the_overloads_have_every_keyword(function, typed):
    hints, names = get_type_hints(function), inspect.getfullargspec(function).kwonlyargs
    spelt_out = "return_lse", "return_max_logit"  # which decide the result's type
    assert get_type_hints(typed) == {name: hints[name] for name in names if name not in spelt_out}


def test_explain_takes_the_arguments_of_its_call():
    paged, dense = (inspect.signature(each).parameters for each in (attnmux.explain_paged, attnmux.explain))
    assert paged == inspect.signature(attnmux.paged_attention).parameters
    assert inspect.signature(attnmux.scaled_dot_product_attention).parameters.items() <= dense.items()
