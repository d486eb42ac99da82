"""What the ranks' checks share. The device is the worker's first argument."""

import sys

import torch

from attnmux._accuracy import Formula, judge

DEVICE = sys.argv[1]
DTYPE = torch.float32 if DEVICE == "cpu" else torch.bfloat16


def randn(*shapes, dtype=DTYPE):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(DEVICE, dtype) for shape in shapes]


def assert_meets_rule(results, **formula):
    faults = [str(verdict) for verdict in judge(Formula(**formula), results) if not verdict.passed]
    assert not faults, (faults, {name: getattr(value, "shape", value) for name, value in formula.items()})
