"""The checks that ring and Ulysses attention share."""

from typing import Any, NamedTuple

from torch import Tensor

from attnmux.backends._index_errors import raise_pending
from attnmux.dispatch.inputs import arguments
from attnmux.dispatch.inputs.interception import wants_gradient
from attnmux.dispatch.ops.sharded import is_dtensor
from attnmux.distributed._layouts import check_layout
from attnmux.problem import Extras, Options


class Shards(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    extras: Extras
    options: Options


def parse(
    function: str, layout: str, query: Any, key: Any, value: Any, extras: Extras, scalars: arguments.Scalars
) -> tuple[Shards, dict[str, Any]]:
    """Checks one rank's arguments, and lists what all ranks must agree on."""
    check_layout(layout)
    query, key, value, extras, options, _ = arguments.parse(query, key, value, extras, scalars)
    raise_pending(query.device)
    wants_gradient(query, key, value, extras)
    if any(map(is_dtensor, (query, key, value, *extras))):
        raise TypeError(f"{function} takes each rank's own tensors, got a DTensor; pass its to_local()")
    shapes = tuple(query.shape), tuple(key.shape), tuple(value.shape)
    if {*map(len, shapes)} != {4} or shapes[1][:3] != shapes[2][:3] or shapes[0][0] != shapes[1][0]:
        raise ValueError(
            f"{function} needs (batch, heads, length, head dim) tensors with one batch size, and as many value heads "
            f"as key heads, got {shapes[0]}, {shapes[1]} and {shapes[2]}"
        )
    if key.shape[1] > query.shape[1]:
        raise ValueError(f"{function} needs at most query's {query.shape[1]} heads in key, got {key.shape[1]}")
    if (options.left >= 0 or options.right >= 0 or extras.alibi_slopes is not None) and key.shape[2] != query.shape[2]:
        raise ValueError(
            f"with is_causal, window or alibi_slopes, {function} needs as many keys as queries, "
            f"got {key.shape[2]} and {query.shape[2]}"
        )
    shared: dict[str, Any] = {"the function": function, "query": query, "key": key, "value": value, "layout": layout}
    shared |= {"alibi_slopes": extras.alibi_slopes, "sinks": extras.sinks}
    shared |= {"the band of is_causal and window": (options.left, options.right)}
    shared |= {name: getattr(options, name) for name in ("dropout_p", "scale", "softcap", "return_lse")}
    return Shards(query, key, value, extras, options), shared
