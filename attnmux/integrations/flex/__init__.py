"""Torch's `flex_attention`, on our kernels wherever they can compute its `score_mod`."""

import copy
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from attnmux._private import is_fake
from attnmux.backends import _registry
from attnmux.dispatch.api.explain import Explanation, explain
from attnmux.dispatch.api.sdpa import scaled_dot_product_attention
from attnmux.dispatch.masks.blocks import Blocks
from attnmux.dispatch.planning import record
from attnmux.integrations.flex._translate import FlexCall, translate

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import AuxRequest, BlockMask

NAME = "flex"  # of torch's Flex, in `explain_flex` and `record`


def _attend(call: FlexCall, keywords: dict[str, Any]) -> Any:
    from torch.nn.attention.flex_attention import AuxOutput

    result = scaled_dot_product_attention(call.query, call.key, call.value, **keywords)
    if call.return_aux is None:
        return result
    return (result[0], AuxOutput(lse=result[1])) if call.return_aux.lse else (result, AuxOutput())


def serve_for_torch(call: FlexCall) -> Any:
    """The result of torch's uncompiled Flex, or the reason to leave the call to it."""
    try:
        keywords = translate(call, reads_lists=False)
    except (TypeError, ValueError):  # torch may accept them, and else has errors of its own
        return "attnmux.flex_attention refuses the arguments"
    return keywords if isinstance(keywords, str) else _attend(call, keywords)


def _hand_over(call: FlexCall) -> Any:
    from torch.nn.attention import flex_attention as torch_flex

    if torch.compiler.is_dynamo_compiling():
        return torch_flex.flex_attention(*call[:-1], return_aux=call.return_aux)
    if call.has_lists and not is_fake(call.query):  # eager Flex would apply mask_mod alone
        mask = copy.copy(call.block_mask)
        mask.mask_mod = Blocks.of(mask, may_wait=call.query.is_cpu).restrict(mask.mask_mod)
        call = call._replace(block_mask=mask)
    result = inspect.unwrap(torch_flex.flex_attention)(*call[:-1], return_aux=call.return_aux)
    record.count(NAME)
    return result


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: "BlockMask | None" = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: "AuxRequest | None" = None,
) -> Any:
    """Torch's `flex_attention`, with the results of its compiled form, and no need to compile.

    Our kernels serve a `score_mod` that scales, then caps with tanh, then adds terms that do not depend on the score.
    Captured tensors are read on every call, and get their gradients. Any other `score_mod` goes to torch's Flex, as
    does any `score_mod` or `block_mask` under `torch.compile`. Only torch's Flex reads `kernel_options`.

    Example:
        >>> from torch.nn.attention.flex_attention import create_block_mask
        >>> def capped(score, batch, head, query, key):
        ...     return 30 * torch.tanh(score / 30)
        >>> mask = create_block_mask(lambda batch, head, query, key: query // 100 == key // 100, 1, 1, 300, 300, "cpu")
        >>> attnmux.flex_attention(*torch.randn(3, 2, 4, 300, 32), capped, mask).shape
        torch.Size([2, 4, 300, 32])
    """
    call = FlexCall(query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse, kernel_options, return_aux)
    keywords = translate(call, reads_lists=True)
    return _hand_over(call) if isinstance(keywords, str) else _attend(call, keywords)


def explain_flex(*arguments: Any, **keywords: Any) -> Explanation:
    """Says how `flex_attention` would serve these arguments, as `explain` does. "flex" names torch's Flex.

    Example:
        >>> explanation = attnmux.explain_flex(*torch.randn(3, 2, 4, 16, 32), lambda score, *indices: score.relu())
        >>> explanation.backend, explanation.refusals["math"]
        ('flex', ['score_mod has a relu that is no scale, softcap or bias, in that order'])
    """
    call = FlexCall(*arguments, **keywords)
    translated = translate(call, reads_lists=True)
    if isinstance(translated, str):
        return Explanation(NAME, {name: [translated] for name in _registry.BACKENDS})
    return explain(call.query, call.key, call.value, **translated)
