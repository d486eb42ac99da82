"""A call of `flex_attention` as one of `scaled_dot_product_attention`, or the reason why it cannot be one."""

from typing import Any

import torch
from torch import Tensor

from attnmux._checks import check_number, check_tensor
from attnmux._private import is_traced
from attnmux.backends import _device, _order
from attnmux.dispatch.inputs.arguments import Scalars, parse
from attnmux.dispatch.inputs.autocast import cast_dense
from attnmux.dispatch.inputs.interception import PLAIN
from attnmux.dispatch.masks.tile_mask import dense_extras
from attnmux.dispatch.planning import select
from attnmux.dispatch.planning.declining import decline_traced
from attnmux.dispatch.planning.describe import size_hint
from attnmux.dispatch.route import attend
from attnmux.integrations.flex._call import FlexCall
from attnmux.integrations.flex._masks import CallMask
from attnmux.integrations.flex._room import Room, Unserved
from attnmux.integrations.flex._scores import Biases, Form, form_of
from attnmux.integrations.flex._trace import AXES, SCORE, Symbol, Tape, check_arity, trace
from attnmux.problem import DTYPES, NO_EXTRAS, Extras, Feature, Problem, default_scale, stats_dtype


def _is_traced() -> bool:
    return torch.compiler.is_compiling() or is_traced(if_unknown=False)


def _form(score_mod: Any, query: Tensor) -> Form:
    if score_mod is None:
        return Form()
    result = trace(score_mod, (SCORE, *AXES), Tape(query.device, stats_dtype(query.dtype), torch.is_grad_enabled()))
    if not isinstance(result, Symbol):
        check_arity("score_mod", score_mod, (SCORE, *AXES))
        raise Unserved(f"score_mod cannot be traced ({result})")
    return form_of(result)


def _serves_distances(query: Tensor, value: Tensor) -> bool:
    """Any kernel for a float mask is better than `math` on a GPU."""
    problem = Problem(query.device, query.dtype, size_hint(query.shape[3]), size_hint(value.shape[3]))
    problem = problem.needing(Feature.FLOAT_MASK)._replace(allowed=_order.allowed_names(None))
    by_mask, by_distance = (
        set(select.eligible_backends(each)[0]) for each in (problem, problem.needing(Feature.DISTANCE_BIAS))
    )
    return bool(by_distance) and (by_distance != {"math"} or by_mask == {"math"} or not _device.is_gpu(query.device))


def _mods(call: FlexCall, query: Tensor, sizes: tuple[int, ...], reads_lists: bool, room: Room) -> dict[str, Any]:
    """The keywords that stand for `score_mod` and `block_mask`."""
    mask, reads_lists = call.block_mask, reads_lists and call.has_lists()
    planes = zip(mask.shape[-3::-1], sizes[1::-1], strict=False) if reads_lists else ()
    if any(own not in (1, size) for own, size in planes):
        raise Unserved(f"the block_mask's shape, {mask.shape}, does not broadcast to {sizes}")
    form = _form(call.score_mod, query)
    if 0 in sizes:
        return {}
    masking = None if mask is None else CallMask(mask, sizes, query.device, reads_lists, room)
    with torch.autocast(query.device.type, enabled=False):
        biases = Biases(sizes, query, room)
        slopes, terms = biases.take_slopes(form.terms, masking is not None and masking.is_within_causal)
        by_distance = (
            biases.are_better_by_distance(terms, () if masking is None else masking.shape())
            and (masking is None or not masking.needs_dense())
            and _serves_distances(query, call.value)
        )
        bias = biases.sum_of(terms, by_distance)
    distances, bias = (bias, None) if by_distance else (None, bias)
    scale = default_scale(query.shape[3]) if call.scale is None else check_number("scale", call.scale)
    return {
        "scale": scale * form.scale_factor,
        "softcap": form.softcap,
        "alibi_slopes": slopes,
        "attn_mask": bias if masking is None else masking.with_bias(bias),
        "distances": distances,
        "is_causal": masking is not None and masking.is_causal,
    }


def translate(call: FlexCall, reads_lists: bool, is_compiled: bool = False) -> dict[str, Any] | str:
    """The keywords of the same call, and any bias by distance as `distances`.

    Without `reads_lists`, `mask_mod` alone is the mask, as in torch's eager Flex.
    `is_compiled` is for a call whose mods Dynamo has made into graphs, and that torch would otherwise fuse.
    """
    has_mods = call.score_mod is not None or call.block_mask is not None
    if has_mods and not is_compiled and _is_traced():
        return "a score_mod or a BlockMask is being exported, or traced outside torch.compile"
    for name, tensor in zip(call._fields, call[:3], strict=False):
        if not isinstance(tensor, Tensor):
            check_tensor(name, tensor, None, DTYPES)
        if type(tensor) not in PLAIN and not (is_compiled or _is_traced()):
            return f"{name} is a {type(tensor).__name__}"
        if tensor.device.type not in ("cpu", "cuda"):
            return f"{name} is on {tensor.device.type}"
    call.check()
    if call.wants_max_scores():
        return "max_scores is asked for"
    query, key, value, _ = cast_dense(*call[:3], None)
    if query.dtype not in DTYPES or not query.dtype == key.dtype == value.dtype:
        return f"the tensors are {query.dtype}, {key.dtype} and {value.dtype}"
    keywords: dict[str, Any] = {
        "enable_gqa": bool(call.enable_gqa),
        "scale": call.scale,
        "return_lse": call.wants_lse(),
    }
    if not has_mods:
        return keywords
    sizes = *map(max, query.shape[:2], key.shape[:2], value.shape[:2]), query.shape[2], key.shape[2]
    try:
        return keywords | _mods(call, query, sizes, reads_lists, Room(query, is_compiled))
    except Unserved as reason:
        return str(reason)


def arguments_of(call: FlexCall, keywords: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor, Extras, Scalars]:
    """A translation, as the route takes it."""
    scalars = dict(keywords)
    extras = dense_extras(*call[:2], scalars.pop("attn_mask", None), scalars.pop("alibi_slopes", None), None)
    if (distances := scalars.pop("distances", None)) is not None:
        extras = extras._replace(attn_mask=distances)
    return *call[:3], extras, Scalars(**scalars, by_distance=distances is not None)


def run(call: FlexCall, keywords: dict[str, Any]) -> Any:
    query, key, value, extras, scalars = arguments_of(call, keywords)
    return attend(query, key, value, NO_EXTRAS if all(each is None for each in extras) else extras, (*scalars,), None)


def translate_compiled(call: FlexCall, takes_math: bool) -> dict[str, Any] | str:
    """Torch's compiled Flex is faster than `math`. With `takes_math` we keep the CPU, where Flex cannot train."""
    if (kernels := (call.kernel_options or {}).get("BACKEND", "AUTO")) != "AUTO":
        return f"compiled, kernel_options asks for {kernels}"
    if isinstance(keywords := translate(call, reads_lists=True, is_compiled=True), str):
        return keywords
    answer = decline_traced(*parse(*arguments_of(call, keywords)))
    return keywords if answer is None or (takes_math and not answer.is_fallback) else answer.reason
