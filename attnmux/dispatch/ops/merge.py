"""`attnmux::merge` and `attnmux::merge_backward`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnmux._checks import check_exactly, check_tensor
from attnmux._private import any_autocast, below_autograd, direct
from attnmux.backends._index_errors import raise_pending
from attnmux.backends._layout import dense_strides
from attnmux.backends._math import merge as math_merge
from attnmux.backends._native.serving import merging_ops
from attnmux.dispatch.inputs.autocast import AUTOCAST_DTYPES, is_autocast
from attnmux.dispatch.inputs.interception import is_recording, is_transformed, must_use_op
from attnmux.dispatch.ops.library import TAGS, library, refuse_backward, register_autocast
from attnmux.problem import DTYPES, stats_dtype

library.define("merge(Tensor[] outputs, Tensor[] lses) -> (Tensor out, Tensor lse)", tags=TAGS)
library.define(
    "merge_backward(Tensor grad_out, Tensor? grad_lse, Tensor[] outputs, Tensor[] lses)"
    " -> (Tensor[] grad_outputs, Tensor[] grad_lses)",
    tags=TAGS,
)
_forward_op = torch.ops.attnmux.merge.default
_backward_op = torch.ops.attnmux.merge_backward.default


def call(outputs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Through the op only if something must see it."""
    if any_autocast():
        outputs = _promoted(outputs)
    _check_parts(outputs, lses)
    if must_use_op(*outputs, *lses):
        return _forward_op(list(outputs), list(lses))
    if _wants_gradient(*outputs, *lses):
        return _Merge.apply(_run_forward, *outputs, *lses)
    return _run_forward(outputs, lses)


def _promoted(outputs: Any) -> Any:
    """Autocast narrows only what it computes, so one part may be wider than another. As for `cat`, the widest wins."""
    if not isinstance(outputs, (list, tuple)) or not all(isinstance(part, Tensor) for part in outputs):
        return outputs
    dtypes = {part.dtype for part in outputs}
    if len(dtypes) < 2 or not dtypes <= set(AUTOCAST_DTYPES) or not is_autocast(outputs[0]):
        return outputs
    return [part.float() for part in outputs]


def _check_parts(outputs: Any, lses: Any) -> None:
    for name, parts in (("outputs", outputs), ("lses", lses)):
        if not isinstance(parts, (list, tuple)):
            raise TypeError(f"{name} must be a list or tuple of tensors, one for each part, got {type(parts).__name__}")
    if len(outputs) == 0 or len(lses) != len(outputs):
        raise ValueError(f"outputs and lses must have one length, at least 1, got {len(outputs)} and {len(lses)}")
    check_tensor("outputs[0]", outputs[0], None, DTYPES)
    device, dtype, shape = outputs[0].device, outputs[0].dtype, tuple(outputs[0].shape)
    if len(shape) < 2:
        raise ValueError(f"outputs[0] needs at least 2 dimensions (length, head dim), got shape {shape}")
    for index in range(len(outputs)):
        for name, tensor in ((f"outputs[{index}]", outputs[index]), (f"lses[{index}]", lses[index])):
            if isinstance(tensor, Tensor) and tensor.device != device:
                raise ValueError(f"{name} must be on the device of outputs[0], {device}, got {tensor.device}")
        check_exactly(f"outputs[{index}]", outputs[index], device, dtype, shape)
        check_exactly(f"lses[{index}]", lses[index], device, stats_dtype(dtype), shape[:-1])


def _wants_gradient(*tensors: Tensor) -> bool:
    return is_recording() and any(tensor.requires_grad for tensor in tensors)


def _new_like(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, dense_strides(tensor.shape, tensor.stride()))


def _new_results(outputs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    return _new_like(outputs[0]), lses[0].new_empty(lses[0].shape)


def _new_gradients(outputs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    return [_new_like(part) for part in outputs], [lse.new_empty(lse.shape) for lse in lses]


def merge_into(outputs: Sequence[Tensor], lses: Sequence[Tensor], out: Tensor, lse: Tensor) -> None:
    """Every forward pass on real tensors ends here. `out` may be one of the outputs."""
    raise_pending(out.device)
    fused = merging_ops(outputs)
    (math_merge.forward if fused is None else direct(fused.merge.default))(outputs, lses, out, lse)


def _run_forward(outputs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    out, lse = _new_results(outputs, lses)
    merge_into(outputs, lses, out, lse)
    return out, lse


def _run_backward(
    grad_out: Tensor, grad_lse: Tensor | None, outputs: Sequence[Tensor], lses: Sequence[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """Every first-order backward pass on real tensors ends here."""
    grad_outputs, grad_lses = _new_gradients(outputs, lses)
    fused = merging_ops(outputs)
    run = math_merge.backward if fused is None else direct(fused.merge_backward.default)
    run(grad_out, grad_lse, outputs, lses, grad_outputs, grad_lses)
    return grad_outputs, grad_lses


class _Merge(torch.autograd.Function):
    """Takes what runs the forward pass, then the outputs, then the LSEs."""

    @staticmethod
    def forward(ctx: Any, run: Callable[..., tuple[Tensor, Tensor]], *parts: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(*parts)
        ctx.set_materialize_grads(False)
        return run(parts[: len(parts) // 2], parts[len(parts) // 2 :])

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> Any:  # type: ignore[override]
        parts = ctx.saved_tensors
        outputs, lses = parts[: len(parts) // 2], parts[len(parts) // 2 :]
        if grad_out is None:
            grad_out = torch.zeros_like(outputs[0])
        run: Callable[..., tuple[list[Tensor], list[Tensor]]] = _run_backward
        if not torch.compiler.is_dynamo_compiling() and (torch.is_grad_enabled() or is_transformed(grad_out, grad_lse)):
            run = math_merge.gradients
        elif must_use_op(grad_out, grad_lse, *parts):
            run = _backward_op
        grad_outputs, grad_lses = run(grad_out, grad_lse, outputs, lses)
        return None, *grad_outputs, *grad_lses


def _checked(run: Callable[..., Any]) -> Callable[..., Any]:
    """`run` as a kernel of the forward op, which anyone may call."""

    def kernel(outputs: list[Tensor], lses: list[Tensor]) -> Any:
        _check_parts(outputs, lses)
        return run(outputs, lses)

    return kernel


def _check_gradients(grad_out: Tensor, grad_lse: Tensor | None, outputs: list[Tensor], lses: list[Tensor]) -> None:
    _check_parts(outputs, lses)
    check_exactly("grad_out", grad_out, outputs[0].device, outputs[0].dtype, tuple(outputs[0].shape))
    if grad_lse is not None:
        check_exactly("grad_lse", grad_lse, lses[0].device, lses[0].dtype, tuple(lses[0].shape))


def _backward_kernel(*args: Any) -> Any:
    _check_gradients(*args)
    return _run_backward(*args)


def _fake_backward(*args: Any) -> Any:
    _check_gradients(*args)
    return _new_gradients(*args[2:])


def _transformed(outputs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    out, lse = math_merge.differentiable_forward(outputs, lses)
    return out.to(outputs[0].dtype), lse


def _below_autograd(outputs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    with below_autograd():
        return _forward_op(outputs, lses)


def _forward_op_autograd(outputs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    if is_transformed(*outputs, *lses):
        return _transformed(outputs, lses)
    if _wants_gradient(*outputs, *lses):
        return _Merge.apply(_below_autograd, *outputs, *lses)
    return _below_autograd(outputs, lses)


library.impl("merge", _checked(_run_forward), "CompositeExplicitAutograd")
library.impl("merge", _checked(_forward_op_autograd), "Autograd")
library.impl("merge", _checked(_transformed), "FuncTorchBatchedDecomposition")
register_autocast("merge", lambda op, outputs, lses: op(_promoted(outputs), lses))
library.impl("merge_backward", _backward_kernel, "CompositeExplicitAutograd")
torch.library.register_fake("attnmux::merge", _checked(_new_results), lib=library)
torch.library.register_fake("attnmux::merge_backward", _fake_backward, lib=library)
refuse_backward(
    "merge_backward",
    "attnmux::merge_backward is not differentiable; for second derivatives, call attnmux.merge_attn_states "
    "outside torch.compile and pass create_graph=True to autograd",
)
