"""Where a layer's keys and values are in transformers' paged cache, which has changed between versions."""

from typing import Any, NamedTuple

import transformers
from torch import Tensor

_VERSION = tuple(int(part) for part in transformers.__version__.split(".")[:2])


class Layer(NamedTuple):
    """Layers of one group share their indices. A windowed group keeps each request's tokens in a ring."""

    number: int
    group: int
    window: int | None  # how many keys a query sees, its own included
    sentinel: int  # the read index that stands for a new token, in a windowed group

    @property
    def kind(self) -> str:
        return "full_attention" if self.window is None else "sliding_attention"


def find_layer(cache: Any, number: int) -> Layer:
    if _VERSION >= (5, 18):
        allocator = cache.layer_to_allocator[number]
        return Layer(number, allocator.index, getattr(allocator, "sliding_window", None), allocator.sentinel_index)
    group = cache.layer_index_to_group_indices[number][0]
    window = getattr(cache.group_cache_managers[group], "sliding_window", None)
    return Layer(number, group, window, cache.sentinel_index)


def pages(cache: Any, layer: Layer) -> tuple[Tensor, Tensor]:
    """The keys and the values, each as a view of (pages, page size, Hk, D)."""
    if _VERSION >= (5, 18):
        return cache.layer_to_allocator[layer.number]._kv_page_views[layer.number]
    place = cache.layer_index_to_group_indices[layer.number][1]
    shape = -1, cache.block_size
    return cache.key_cache[place].unflatten(0, shape), cache.value_cache[place].unflatten(0, shape)


def write_and_gather(
    cache: Any, layer: Layer, key: Tensor, value: Tensor, reads: list[Tensor], writes: list[Tensor]
) -> tuple[Tensor, Tensor]:
    """transformers' own update. Takes the new tokens and returns all that the batch sees, each as (tokens, Hk, D)."""
    if _VERSION >= (5, 19):
        allocator = cache.layer_to_allocator[layer.number]
        return allocator.update(key, value, layer.number, reads[layer.group], writes[layer.group])
    return cache.update(key.transpose(0, 1)[None], value.transpose(0, 1)[None], layer.number, reads, writes)
