"""Attention in plain PyTorch ops, for vmap, forward-mode AD and double backward. Nothing of it is cached."""

from torch import Tensor

from attnmux.backends._layout import dense_strides
from attnmux.backends._math.attention import differentiable_forward
from attnmux.dispatch.inputs import packed, reshape
from attnmux.dispatch.inputs.shapes import check_tensors
from attnmux.dispatch.planning import describe, select
from attnmux.problem import Extras, Feature, Options, lse_shape


def transformable_forward(
    query: Tensor, key: Tensor, value: Tensor, extras: Extras, options: Options, counted: bool = True
) -> tuple[Tensor, Tensor]:
    """The output and the statistics."""
    request = describe.Request(query, key, value, extras, options)
    geometry = check_tensors(query, key, value, extras, options.enable_gqa)
    call = describe.make_call(request, geometry)
    select.choose(describe.make_problem(request, geometry, call).needing(Feature.TRANSFORMS)).announce(counted)
    to_4d = reshape.to_4d if extras.cu_seqlens_q is None else packed.to_4d
    out, stats = differentiable_forward(call, *to_4d(geometry.outline(extras), query, key, value, extras))
    if extras.cu_seqlens_q is not None:
        out = packed.by_token(out)
    shape = geometry.out_shape
    order = sorted(range(len(shape)), key=dense_strides(shape, query.stride()).__getitem__, reverse=True)
    out = out.reshape(shape).permute(order).contiguous().permute([*map(order.index, range(len(order)))])
    return out, stats.reshape(*lse_shape(shape, extras), 2)
