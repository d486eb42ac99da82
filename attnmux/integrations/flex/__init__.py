"""Torch's `flex_attention`, on our kernels wherever they can compute its `score_mod`."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from attnmux._private import is_fake
from attnmux.backends import _registry
from attnmux.dispatch.api.explain import Explanation, explain_call
from attnmux.dispatch.masks.blocks import Blocks
from attnmux.dispatch.planning import record
from attnmux.integrations.flex._call import FlexCall
from attnmux.integrations.flex._counting import NAME
from attnmux.integrations.flex._translate import arguments_of, run, translate, translate_compiled

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import AuxRequest, BlockMask


# Where Dynamo gives up on a frame, it still compiles those below, which would take an eager call for a traced one.
# Wrapping loads the compiler, and so waits for the first use.
_uncompiled = functools.cache(torch.compiler.disable)


def _attend(call: FlexCall, keywords: dict[str, Any]) -> Any:
    result = run(call, keywords)
    return call.results(*result) if call.wants_lse() else call.results(result, None)


def _serve_or_leave(call: FlexCall) -> Any:
    try:
        keywords = translate(call, reads_lists=False)
    except (TypeError, ValueError):  # torch may accept them, and else has errors of its own
        keywords = "attnmux.flex_attention refuses the arguments"
    if not isinstance(keywords, str):
        return _attend(call, keywords)
    record.count(NAME)
    return keywords


def serve_for_torch(call: FlexCall) -> Any:
    """The result of torch's uncompiled Flex, or the reason to leave the call to it."""
    return _uncompiled(_serve_or_leave)(call)


def serving_compiled(tag_caches: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """A block in which compiled calls of torch's function are served, however it was imported."""
    from attnmux.integrations.flex._operator import serving_torch

    return serving_torch(tag_caches)


def _hand_over(call: FlexCall) -> Any:
    from torch.nn.attention import flex_attention as torch_flex

    if torch.compiler.is_dynamo_compiling():  # which cannot trace a translation, so that comes later
        from attnmux.integrations.flex._marking import trace_marked

        return trace_marked(call)
    if call.has_lists() and not is_fake(call.query):  # eager Flex would apply mask_mod alone
        mask = copy.copy(call.block_mask)
        mask.mask_mod = Blocks.of(mask, may_wait=call.query.is_cpu).restrict(mask.mask_mod)
        call = call._replace(block_mask=mask)
    result = inspect.unwrap(torch_flex.flex_attention)(*call[:-1], return_aux=call.return_aux)
    record.count(NAME)
    return result


def _serve(call: FlexCall) -> Any:
    keywords = translate(call, reads_lists=True)
    return _hand_over(call) if isinstance(keywords, str) else _attend(call, keywords)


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
    does a compiled call for which that is the better choice. Only torch's Flex reads `kernel_options`.

    Example:
        >>> from torch.nn.attention.flex_attention import create_block_mask
        >>> def capped(score, batch, head, query, key):
        ...     return 30 * torch.tanh(score / 30)
        >>> mask = create_block_mask(lambda batch, head, query, key: query // 100 == key // 100, 1, 1, 300, 300, "cpu")
        >>> attnmux.flex_attention(*torch.randn(3, 2, 4, 300, 32), capped, mask).shape
        torch.Size([2, 4, 300, 32])
    """
    call = FlexCall(query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse, kernel_options, return_aux)
    return _serve(call) if torch.compiler.is_compiling() else _uncompiled(_serve)(call)


def explain_flex(*arguments: Any, compiled: bool = False, **keywords: Any) -> Explanation:
    """Says how `flex_attention` would serve these arguments, as `explain` does. "flex" names torch's Flex.

    With `compiled`, the answer is for the same call under `torch.compile`.

    Example:
        >>> explanation = attnmux.explain_flex(*torch.randn(3, 2, 4, 16, 32), lambda score, *indices: score.relu())
        >>> explanation.backend, explanation.refusals["math"]
        ('flex', ['score_mod has a relu that is no scale, softcap or bias, in that order'])
    """
    call = FlexCall(*arguments, **keywords)
    translated = translate_compiled(call, takes_math=True) if compiled else translate(call, reads_lists=True)
    if isinstance(translated, str):
        return Explanation(NAME, {name: [translated] for name in _registry.BACKENDS})
    return explain_call(*arguments_of(call, translated), None)
