"""Calls that have no plan: those with tangents, and attention in plain PyTorch ops, for autograd to see through."""

from collections.abc import Sequence

from torch import Tensor

from attnmux.backends._interface import Call, Tangents
from attnmux.backends._layout import dense_strides
from attnmux.backends._math.attention import differentiable_forward
from attnmux.backends._math.jvp import differentiable_jvp
from attnmux.dispatch.inputs import packed, reshape
from attnmux.dispatch.inputs.shapes import check_tensors
from attnmux.dispatch.planning import describe, select
from attnmux.problem import NO_EXTRAS, Extras, Feature, Geometry, Options, lse_shape


def has_jvp_kernel(extras: Extras, options: Options) -> bool:
    """Whether `Kernels.jvp` can take the call. Autograd finds the tangents of any other, through `math`."""
    return options.softcap is None and all(tensor is None for tensor in extras)


def tangent_features(extras: Extras, options: Options) -> tuple[Feature, ...]:
    return (Feature.JVP,) if has_jvp_kernel(extras, options) else (Feature.JVP, Feature.TRANSFORMS)


def _choose(request: describe.Request, features: Sequence[Feature]) -> tuple[Geometry, Call, select.Choice]:
    geometry = check_tensors(request.query, request.key, request.value, request.extras, request.options)
    call = describe.make_call(request, geometry)
    return geometry, call, select.choose(describe.make_problem(request, geometry, call).needing(*features))


def _as_output(values: Tensor, shape: tuple[int, ...], query: Tensor) -> Tensor:
    """In the output's shape and memory order, copied only if that differs."""
    order = sorted(range(len(shape)), key=dense_strides(shape, query.stride()).__getitem__, reverse=True)
    return values.reshape(shape).permute(order).contiguous().permute([*map(order.index, range(len(order)))])


def transformable_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    extras: Extras,
    options: Options,
    counted: bool = True,
    features: Sequence[Feature] = (Feature.TRANSFORMS,),
) -> tuple[Tensor, Tensor]:
    """The output and the statistics."""
    geometry, call, choice = _choose(describe.Request(query, key, value, extras, options), features)
    choice.announce(counted)
    to_4d = reshape.to_4d if extras.cu_seqlens_q is None else packed.to_4d
    out, stats = differentiable_forward(call, *to_4d(geometry.outline(extras), query, key, value, extras))
    if extras.cu_seqlens_q is not None:
        out = packed.by_token(out)
    shape = geometry.out_shape
    return _as_output(out, shape, query), stats.reshape(*lse_shape(shape, extras), 2)


def forward_with_tangents(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    tangents: Tangents,
    options: Options,
    transformable: bool = False,
    counted: bool = True,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """What `Kernels.jvp` gives, for tensors as the user gave them."""
    features = (Feature.JVP, Feature.TRANSFORMS) if transformable else (Feature.JVP,)
    geometry, call, choice = _choose(describe.Request(query, key, value, NO_EXTRAS, options), features)
    choice.announce(counted)

    outline, shape = geometry.outline(NO_EXTRAS), geometry.out_shape
    query_4d, key_4d, value_4d, _ = reshape.to_4d(outline, query, key, value, NO_EXTRAS)
    tangents_4d = Tangents(*(
        None if tangent is None else reshape.input_to_4d(outline, tangent, primal.shape[1])
        for tangent, primal in zip(tangents, (query_4d, key_4d, value_4d), strict=True)
    ))  # fmt: skip
    jvp = differentiable_jvp if transformable else choice.kernels.jvp
    out, stats, tangent_out, tangent_lse = jvp(call, query_4d, key_4d, value_4d, tangents_4d)
    out, tangent_out = _as_output(out, shape, query), _as_output(tangent_out, shape, query)
    return out, stats.reshape(*shape[:-1], 2), tangent_out, tangent_lse.reshape(shape[:-1])
