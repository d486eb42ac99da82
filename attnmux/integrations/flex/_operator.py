"""Serving compiled calls. Importing this loads the compiler.

Dynamo turns a call of torch's `flex_attention` into one of its operator, with the mods as graphs and what they captured
as inputs. When AOTAutograd traces that call, above autograd, we translate it as we would an eager one, so that the
compiled graph holds our op instead. A call of `attnmux.flex_attention` takes the same way, by `_marking`.
"""

import contextlib
import functools
import math
import re
import threading
from collections.abc import Callable, Iterator
from operator import eq
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.attention import flex_attention as torch_flex
from torch.utils.checkpoint import CheckpointPolicy

from attnmux._private import current_modes, find, is_fake, lacking
from attnmux.backends import _device
from attnmux.dispatch.inputs.interception import PLAIN
from attnmux.dispatch.ops.attention import forward
from attnmux.dispatch.planning.timing import has_hopper
from attnmux.integrations.flex._call import FlexCall
from attnmux.integrations.flex._counting import counted
from attnmux.integrations.flex._translate import run, translate_compiled

MARK = "ATTNMUX"
_NEEDS = "flex_operator", "flex_layout", "compilation", "FunctionalTensor", "no_modes"

_lock = threading.Lock()
_thread = threading.local()  # whether torch has the call, and so is calling its operator again at a lower level
_tag_caches: Callable[[], None] | None = None  # while torch's own calls are served


def _is_plain(mod: Any) -> bool:
    """A `with` block becomes two private calls, and a trace that stopped between them would never undo the first."""
    if not isinstance(mod, torch.fx.GraphModule):
        return False
    return not any(re.match("_[a-z]", getattr(node.target, "__name__", "")) for node in mod.graph.nodes)


class OperatorCall:
    """The operator's arguments, as Dynamo gives them."""

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self.query, self.key, self.value, self.score_mod, self.mask, self.scale, options, *captured = arguments
        self.is_marked, self.options = MARK in options, {name: options[name] for name in options if name != MARK}
        self.captured = captured

    def arguments(self, counts: Tensor | None = None) -> tuple[Any, ...]:
        """For torch."""
        mask = self.mask if counts is None else (*self.mask[:2], counts, *self.mask[3:])
        return self.query, self.key, self.value, self.score_mod, mask, self.scale, self.options, *self.captured

    def has_only(self, *types: Any) -> bool:
        values = self.query, self.key, self.value, *self.mask, *(each for group in self.captured for each in group)
        return all(type(each) in types for each in values if isinstance(each, Tensor))

    def as_call(self) -> FlexCall:
        for_scores, for_mask = self.captured
        queries, keys, counts, indices, full_counts, full_indices, *_, rows, columns, mask_mod = self.mask
        mask = torch_flex.BlockMask(
            (queries, keys), counts, indices, full_counts, full_indices, None, None, None, None,
            (int(rows), int(columns)), lambda *indices: mask_mod(*indices, *for_mask),
        )  # fmt: skip
        aux = torch_flex.AuxRequest(lse=True, max_scores=self.options.get("OUTPUT_MAX", False))
        return FlexCall(
            self.query, self.key, self.value, lambda *inputs: self.score_mod(*inputs, *for_scores), mask,
            self.scale, True, False, self.options, aux,
        )  # fmt: skip


@contextlib.contextmanager
def _saved_as_flex(arguments: tuple[Any, ...]) -> Iterator[None]:
    """A selective checkpoint's policy is asked about torch's operator where it has no wish for our op."""

    def ask(policy: Callable[..., Any], context: Any, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        verdict = policy(context, op, *args, **kwargs)
        if op is forward.overload and verdict in (False, CheckpointPolicy.PREFER_RECOMPUTE):
            return policy(context, find("flex_operator"), *arguments)
        return verdict

    with contextlib.ExitStack() as undo:
        for mode in current_modes():
            if (policy := getattr(mode, "policy_fn", None)) is not None:
                undo.callback(setattr, mode, "policy_fn", policy)
                mode.policy_fn = functools.partial(ask, policy)
        yield


def _attend(given: OperatorCall) -> tuple[Tensor, Tensor, Tensor] | None:
    """The operator's results, unless torch is to serve the call."""
    if not (_is_plain(given.score_mod) and _is_plain(given.mask[-1])):
        return None
    # Timing cannot race compiled Flex, and only Hopper's masked kernels are known to beat it.
    if not given.is_marked and _device.is_gpu(given.query.device) and not has_hopper(given.query.device):
        return None
    call = given.as_call()
    try:
        keywords = translate_compiled(call, takes_math=given.is_marked)
    except (TypeError, ValueError, RuntimeError):  # torch may accept the call, and else has errors of its own
        return None
    if isinstance(keywords, str):
        return None
    with _saved_as_flex(given.arguments()):
        out, lse = run(call, keywords)
    # The rest of the graph was traced for torch's strides.
    laid_out = find("flex_layout")(out, call.query.stride())
    if not all(map(statically_known_true, map(eq, out.stride(), laid_out.stride()))):
        out = laid_out
    return out, lse / math.log(2), torch.empty_like(lse)  # the last is `max_scores`, which was not asked for


def _intercept(original: Callable[..., Any], operator: Any, *arguments: Any, **keywords: Any) -> Any:
    if keywords or len(arguments) != 9 or getattr(_thread, "is_torchs", False):
        return original(operator, *arguments, **keywords)
    call, counts = OperatorCall(arguments), None
    is_asked = call.is_marked or (_tag_caches is not None and find("compilation")() is not None)
    if is_asked and not torch.compiler.is_exporting():
        if _tag_caches is not None and is_fake(call.query):
            _tag_caches()
        is_real = call.is_marked and call.has_only(*PLAIN) and not is_fake(call.query)  # as with backend="eager"
        if is_real or call.has_only(find("FunctionalTensor")):
            if (results := _attend(call)) is not None:
                return results
            counts = counted(call.mask[2], call.query.detach())
    _thread.is_torchs = True
    try:
        return original(operator, *call.arguments(counts))
    finally:
        _thread.is_torchs = False


def install() -> bool:
    """For good, since a marked graph may be traced again at any time. Other calls pass through."""
    if lacking(*_NEEDS):
        return False
    with _lock:
        kind = type(find("flex_operator"))
        if not hasattr(kind, MARK):
            intercept = torch.compiler.disable(functools.partial(_intercept, kind.__call__))
            kind.__call__ = lambda *arguments, **keywords: intercept(*arguments, **keywords)
            setattr(kind, MARK, True)
    return True


@contextlib.contextmanager
def serving_torch(tag_caches: Callable[[], None]) -> Iterator[None]:
    """Unmarked calls are served too. `tag_caches` must keep their graphs apart from torch's on the disk."""
    global _tag_caches
    _tag_caches = tag_caches if install() else None
    try:
        yield
    finally:
        _tag_caches = None
