"""The checks that ring and Ulysses attention share."""

from typing import Any, NamedTuple

from torch import Tensor

from attnmux._checks import check_tensor
from attnmux.backends._index_errors import raise_pending
from attnmux.dispatch.inputs import arguments
from attnmux.dispatch.inputs.interception import wants_gradient
from attnmux.dispatch.inputs.values import check_offsets
from attnmux.dispatch.ops.sharded import is_dtensor
from attnmux.distributed._layouts import check_layout
from attnmux.problem import INDEX_DTYPES, Extras, Options


class Shards(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    extras: Extras
    options: Options
    offsets: tuple[int, ...] | None = None  # of the documents in the whole sequence, unless it is all one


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
    shared["cu_seqlens"] = None
    return Shards(query, key, value, extras, options._replace(precision=None)), shared


def with_documents(
    shards: Shards, shared: dict[str, Any], cu_seqlens: Any, ranks: int
) -> tuple[Shards, dict[str, Any]]:
    """Adds `cu_seqlens` to what `parse` gave. This is the one place that reads it."""
    if cu_seqlens is None:
        return shards, shared
    check_tensor("cu_seqlens", cu_seqlens, None, INDEX_DTYPES)
    if is_dtensor(cu_seqlens):
        raise TypeError("cu_seqlens must be a plain tensor of offsets in the whole sequence, got a DTensor")
    if cu_seqlens.dim() != 1 or not len(cu_seqlens):
        raise ValueError(f"cu_seqlens must have shape (documents + 1,), got {tuple(cu_seqlens.shape)}")
    queries, keys = shards.query.shape[2], shards.key.shape[2]
    if keys != queries:
        raise ValueError(f"with cu_seqlens, there must be as many keys as queries, got {keys} and {queries}")
    on_host = cu_seqlens.cpu()
    check_offsets("cu_seqlens", on_host, queries * ranks)
    offsets = tuple(dict.fromkeys(on_host.tolist()))  # without the empty documents
    # Unlike a string's, the hash of a tuple of ints is the same in every process.
    summary = f"{len(offsets) - 1} documents from {offsets[0]} to {offsets[-1]}, with hash {hash(offsets):x}"
    return shards._replace(offsets=None if offsets == (0, queries * ranks) else offsets), shared | {
        "cu_seqlens": summary
    }
