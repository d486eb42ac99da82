"""A trial pass that shows how a model uses its cache, before any request depends on it."""

from typing import Any

import torch
from torch import Tensor


def stand_in(batch: Any, device: torch.device) -> dict[str, Any]:
    """The keywords that put `batch` in the cache's place.

    Layers keep `cache` from their attention function, hence the second name. A 4-D mask is passed on as it is, so an
    empty one spares the making of any.
    """
    return {"cache": batch, "attnmux_batch": batch, "attention_mask": torch.empty((0, 0, 0, 0), device=device)}


def refusal(owner: Any, reason: str) -> NotImplementedError:
    name = type(owner).__name__
    return NotImplementedError(
        f"attn_implementation='attnmux' cannot batch {name} continuously, since {reason}; use `generate`"
    )


class _Probe:
    def __init__(self) -> None:
        self.cached: list[tuple[Tensor, Tensor]] = []
        self.attended: list[tuple[Tensor, Tensor]] = []
        self.layers: list[int | None] = []

    def update(self, key: Tensor, value: Tensor, layer_idx: int, kwargs: Any = None) -> tuple[Tensor, Tensor]:
        self.cached.append((key, value))
        return key, value

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        self.attended.append((key, value))
        self.layers.append(getattr(module, "layer_idx", None))
        return query.new_zeros(1, query.shape[2], query.shape[1], value.shape[3])


@torch.no_grad()
def attends_over_its_cache(model: Any) -> bool:
    """False if a layer changes its keys or values after it has cached them.

    Raises:
        NotImplementedError: the model's layers would mix requests up.
    """
    probe, tokens = _Probe(), torch.arange(2, device=model.device)[None]
    try:
        model(input_ids=tokens, position_ids=tokens, use_cache=False, **stand_in(probe, model.device))
    except torch.OutOfMemoryError:
        raise
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise refusal(model, f"it does not run with a paged cache and no mask ({error})") from error
    if len(probe.attended) < max(len(probe.cached), 1):
        raise refusal(model, "its layers do not pass the batch to transformers' attention interface")
    if probe.cached:
        return [tuple(map(id, pair)) for pair in probe.cached] == [tuple(map(id, pair)) for pair in probe.attended]
    # Before transformers 5.24 the attention function does the caching, and has one place for each layer.
    if None in probe.layers or len(set(probe.layers)) < len(probe.layers):
        raise refusal(model, "its attention calls do not each have a layer of the cache")
    return True
