"""Run one call on a target and hold all that it returns to the accuracy rule."""

import math

import torch
from inputs import in_layout, make_grad_lse, make_grad_out
from torch.autograd import forward_ad

from attnmux._accuracy import Formula, judge

_DIFFERENTIABLE = ("query", "key", "value", "attn_mask", "sinks")
_NOT_IN_FORMULA = ("enable_gqa", "return_lse", "deterministic", "out")
_CANARY = 768.0


def check(target, query, key, value, *, grad_out=None, keep=None, sample=None, frozen=(), **arguments):
    """Check forward and backward, through the LSE too with return_lse. Returns the results by name."""
    __tracebackhide__ = True
    grad_out = make_grad_out(query, value) if grad_out is None else grad_out
    grad_lse = make_grad_lse(grad_out) if arguments.get("return_lse") else None
    arguments.update(query=query, key=key, value=value)
    results = run(target, grad_out, grad_lse, frozen, **arguments)
    assert_meets_rule(results, sample=sample, grad_out=grad_out, grad_lse=grad_lse, keep=keep, **arguments)
    return results


def check_forward(target, query, key, value, *, keep=None, sample=None, **arguments):
    __tracebackhide__ = True
    _poison_free_memory(query)
    results = _named(target.attend(query, key, value, **arguments))
    assert_meets_rule(results, sample=sample, keep=keep, query=query, key=key, value=value, **arguments)
    return results


def check_tangents(target, query, key, value, tangents, *, sample=None, **arguments):
    """Check forward-mode AD, with the LSE. `tangents` has a tensor or None for each of query, key and value."""
    __tracebackhide__ = True
    results = run_with_tangents(target, query, key, value, tangents, **arguments)
    named = dict(zip(("tangent_query", "tangent_key", "tangent_value"), tangents, strict=True))
    assert_meets_rule(results, sample=sample, query=query, key=key, value=value, **named, **arguments)
    return results


def run_with_tangents(target, query, key, value, tangents, **arguments):
    __tracebackhide__ = True
    _poison_free_memory(query)
    with forward_ad.dual_level():
        pairs = zip((query, key, value), tangents, strict=True)
        duals = [primal if tangent is None else forward_ad.make_dual(primal, tangent) for primal, tangent in pairs]
        out, lse = map(forward_ad.unpack_dual, target.attend(*duals, **arguments, return_lse=True))
    return {"out": out.primal, "lse": lse.primal, "tangent_out": out.tangent, "tangent_lse": lse.tangent}


def check_out(target, query, key, value, layout, **arguments):
    """Check a call that writes to a view in the given layout, and that it writes nothing else in that storage."""
    __tracebackhide__ = True
    out = in_layout(query.new_full((*query.shape[:-1], value.shape[-1]), math.nan), layout, fill=_CANARY)
    returned = check_forward(target, query, key, value, out=out, **arguments)["out"]
    assert returned.squeeze().is_set_to(out.squeeze()), "the result is not out="
    out.fill_(_CANARY)
    overwritten = int((out._base != _CANARY).sum())
    assert not overwritten, f"wrote {overwritten} elements around out={describe(out)}"


def run(target, grad_out, grad_lse=None, frozen=(), **arguments):
    """Forward and backward, with a gradient for every input that takes one and is not named in `frozen`."""
    __tracebackhide__ = True
    leaves = {
        name: arguments[name].detach().requires_grad_()
        for name in _DIFFERENTIABLE
        if arguments.get(name) is not None and arguments[name].is_floating_point() and name not in frozen
    }
    _poison_free_memory(grad_out)
    results = _named(target.attend(**arguments | leaves))
    _poison_free_memory(arguments["query"], arguments["key"], arguments["value"])
    gradients = torch.autograd.grad(list(results.values()), list(leaves.values()), [grad_out, grad_lse][: len(results)])
    results.update({f"grad_{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)})
    return {name: result.detach() for name, result in results.items()}


def assert_meets_rule(results, *, sample=None, **arguments):
    __tracebackhide__ = True
    formula = Formula(**{name: value for name, value in arguments.items() if name not in _NOT_IN_FORMULA})
    faults = [str(verdict) for verdict in judge(formula, results, sample) if not verdict.passed]
    dtypes = {"out": formula.query.dtype, "lse": torch.float32, "tangent_out": formula.query.dtype}
    for name, result in results.items():
        if result.dtype != dtypes.get(name, result.dtype):
            faults.append(f"{name} is {result.dtype}")
        if sample is not None and result.sum(dtype=torch.float32).isnan():
            faults.append(f"{name} holds a NaN")
    if faults:
        call = ", ".join(f"{name}={describe(value)}" for name, value in arguments.items() if value is not None)
        raise AssertionError("; ".join(faults) + f"\nin {call}")


def assert_same_bits(first, second):
    __tracebackhide__ = True
    different = {name: int((first[name] != second[name]).sum()) for name in first}
    assert not any(different.values()), f"elements that differ: {different}"


def describe(value):
    if not isinstance(value, torch.Tensor):
        return repr(value)
    if value.dim() == 1 and value.dtype in (torch.int32, torch.int64):
        return f"{str(value.dtype).removeprefix('torch.')}{tuple(value.tolist())}"
    layout = "" if value.is_contiguous() else f"/{list(value.stride())}"
    offset = f"+{value.storage_offset()}" if value.storage_offset() else ""
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}{layout}{offset}"


def _named(result):
    return {"out": result} if isinstance(result, torch.Tensor) else dict(zip(("out", "lse"), result, strict=True))


def _poison_free_memory(*tensors):
    """Leave NaN in the blocks that the call is about to be given, so that whatever it fails to write shows."""
    blocks = [
        tensor.new_full(tensor.shape, math.nan, dtype=dtype)
        for tensor in tensors
        for dtype in (tensor.dtype, torch.float32)
        if tensor.numel() <= 2**26
    ]
    blocks.clear()
