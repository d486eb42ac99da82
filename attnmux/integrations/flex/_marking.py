"""What Dynamo traces for `attnmux.flex_attention`: torch's call, with a mark in its options for `_operator` to find."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as torch_flex

from attnmux.integrations._fingerprint import fingerprint
from attnmux.integrations.flex._call import ONE_BLOCK, FlexCall
from attnmux.integrations.flex._operator import MARK, install


@torch.compiler.assume_constant_result
def _mark() -> str | None:
    """Graphs are stored under a key that includes it, so it tells all that decides whether a call stays with torch."""
    if torch.compiler.is_exporting() or not install():  # a saved program may run where we are not
        return None
    return fingerprint()


def _trains_on_cpu(call: FlexCall) -> bool:
    return all(isinstance(each, Tensor) for each in call[:3]) and any(t.is_cpu and t.requires_grad for t in call[:3])


def _call_directly(call: FlexCall, options: dict[str, Any]) -> Any:
    """Torch's function refuses gradients on the CPU before it comes to the operator."""
    call.check()
    (batch, heads), mask, device = call.query.shape[:2], call.block_mask, call.query.device
    for name, tensor in (("key", call.key), ("value", call.value)):
        if tensor.shape[0] not in (1, batch) or not (call.enable_gqa or tensor.shape[1] == heads):
            raise ValueError(f"{name} must have the query's batch or 1, and its heads unless enable_gqa is set")
    if mask is None:
        one = torch.ones(1, 1, 1, dtype=torch.int32, device=device)
        mask = torch_flex.BlockMask.from_kv_blocks(one, one[None] - 1, BLOCK_SIZE=ONE_BLOCK, seq_lengths=(1, 1))
    score_mod = (lambda score, batch, head, query, key: score) if call.score_mod is None else call.score_mod
    scale = 1 / math.sqrt(call.query.shape[3]) if call.scale is None else call.scale
    options = {**options, "OUTPUT_LOGSUMEXP": True, "OUTPUT_MAX": False}
    out, lse, _ = torch.ops.higher_order.flex_attention(*call[:3], score_mod, mask.as_tuple(), scale, options)
    return call.results(out, lse * math.log(2))


def trace_marked(call: FlexCall) -> Any:
    """For Dynamo to trace in place of `attnmux.flex_attention`."""
    if (mark := _mark()) is not None:
        call = call._replace(kernel_options={**(call.kernel_options or {}), MARK: mark})
        if _trains_on_cpu(call) and not call.wants_max_scores():
            return _call_directly(call, call.kernel_options)
    return torch_flex.flex_attention(*call[:-1], return_aux=call.return_aux)
