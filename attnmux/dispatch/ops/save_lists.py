"""Selective checkpointing: a policy that saves one of torch's attention ops saves `attnmux::forward` too.

Which of its ops torch would have run depends on the device and the call, so any of them counts.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy

from attnmux._private import (
    ReplayingMode,
    SavingMode,
    current_modes,
    is_traced,
    sdpa_cpu,
    sdpa_cudnn,
    sdpa_efficient,
    sdpa_flash,
    sdpa_math,
    sdpa_other,
)
from attnmux.dispatch.ops.attention import forward
from attnmux.problem import Extras, Options


@forward.by_name
def _as_torchs_calls(
    extras: Extras, options: Options, query: Any, key: Any, value: Any
) -> Iterator[tuple[Any, tuple[Any, ...], dict[str, Any]]]:
    """Each of torch's ops with arguments in its own order, since a policy may look at those."""
    tensors, mask, scale = (query, key, value), extras.attn_mask, {"scale": options.scale}
    scalars = options.dropout_p, type(options.right) is int and options.right == 0
    yield sdpa_flash, (*tensors, *scalars), scale
    yield sdpa_cudnn, (*tensors, mask, True, *scalars), scale
    yield sdpa_efficient, (*tensors, mask, True, *scalars), scale
    yield sdpa_cpu, (*tensors, *scalars), {"attn_mask": mask, **scale}
    yield sdpa_other, (*tensors, mask, *scalars), scale
    yield sdpa_math, (*tensors, mask, *scalars), scale
    yield torch.ops.aten.scaled_dot_product_attention.default, (*tensors, mask, *scalars), scale


def _is_default(verdict: Any) -> bool:
    return verdict is False or verdict == CheckpointPolicy.PREFER_RECOMPUTE


class _Policy:
    """The user's policy. Where that has no wish for our op, it is asked about torch's."""

    def __init__(self, policy: Callable[..., Any]) -> None:
        self._policy = policy

    def __call__(self, context: Any, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        verdict = self._policy(context, op, *args, **kwargs)
        if op is not forward.overload or not _is_default(verdict):
            return verdict
        calls = (call for call in _as_torchs_calls(*args) if hasattr(call[0], "overloadpacket"))  # if torch has it
        verdicts = (self._policy(context, other, *given, **named) for other, given, named in calls)
        return next((each for each in verdicts if not _is_default(each)), verdict)


def _running_checkpoints() -> list[Any]:
    kinds = (SavingMode, ReplayingMode) if SavingMode and ReplayingMode else ()  # the two passes must agree
    return [mode for mode in current_modes() if isinstance(mode, kinds)]


def extend_policies() -> None:
    """Call above autograd, just before the op. It changes only the checkpoints that are running now."""
    for mode in _running_checkpoints():
        policy = getattr(mode, "policy_fn", None)  # newer versions of torch ask only in the first pass
        if policy is not None and not isinstance(policy, _Policy):
            mode.policy_fn = _Policy(policy)


def compiler_replays_draws() -> bool:
    """Whether a selective checkpoint is being compiled, so that a dropout state which it draws again is the same.

    Backward must then use that one: torch 2.10 fails on a draw that it was to repeat and finds unused.
    """
    return is_traced(if_unknown=False) and bool(_running_checkpoints())
