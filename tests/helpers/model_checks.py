"""Comparing a model under attnmux with the same model without it."""

import contextlib

import torch

import attnmux


def model_dtype(device):
    return torch.float32 if device.type == "cpu" else torch.bfloat16


@contextlib.contextmanager
def served(calls, device="cpu"):
    """attnmux must serve exactly this many calls in the block, and on a GPU none of them with `math`."""
    with attnmux.record() as counts:
        yield counts
    assert counts.total() == calls, counts
    assert torch.device(device).type == "cpu" or "math" not in counts, counts


def output_and_gradients(output, leaves):
    """The output, and the gradients of a fixed weighted sum of it, by name."""
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(7)).to(output)
    leaves = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
    gradients = torch.autograd.grad(output, list(leaves.values()), weights, materialize_grads=True) if leaves else ()
    return {"output": output.detach(), **dict(zip(leaves, gradients, strict=True))}


def assert_as_accurate(ours, plain, exact):
    """`plain` is without attnmux in the same dtype, and `exact` without it in fp32.

    The last term covers gradients that are 0 but for rounding, such as a key bias's.
    """
    assert ours.keys() == plain.keys() == exact.keys()
    gradient_size = max((exact[name].norm().item() for name in exact if name != "output"), default=0)
    for name, truth in exact.items():
        assert (ours[name].shape, ours[name].dtype) == (plain[name].shape, plain[name].dtype), name
        unit = 2**-16 if ours[name].element_size() >= 4 else 2**-7
        error, yardstick = ((each[name].double() - truth.double()).norm().item() for each in (ours, plain))
        allowed = 3 * yardstick + unit * (truth.norm().item() + (name != "output") * gradient_size / 64)
        assert error <= allowed, f"{name}: error {error:.3g}, allowed {allowed:.3g}"


def check_model(model, run, under_attnmux, device):
    """`run(model)` gives an output, and `under_attnmux(model)` gives the same by way of attnmux."""

    def results(function, dtype):
        return output_and_gradients(function(model.to(device, dtype)), dict(model.named_parameters()))

    dtype = model_dtype(device)
    model.to(dtype)  # so that every run has the same weights
    exact = results(run, torch.float32)  # in float64, eager attention's fp32 softmax gives NaN for padded rows
    plain = exact if dtype == torch.float32 else results(run, dtype)
    assert_as_accurate(results(under_attnmux, dtype), plain, exact)
