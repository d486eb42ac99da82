"""Towers over images or sound that pack only for a flash implementation, as Qwen2-VL's does.

For any other they cut their tokens up on the host and call once for each image or window, or build the whole mask. A
name with "flash" in it fails at load, so such a model's own copy of the question is replaced.
"""

import functools
from collections.abc import Callable, Iterator
from types import CodeType, ModuleType
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from attnmux.integrations.transformers._models import reads_tokens

_QUESTION = "is_flash_attention_requested"
_OF_THE_TEXT = frozenset({"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"})


def _askers(code: CodeType, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], CodeType]]:
    """The functions inside this code that ask the question, by their qualified names."""
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            if _QUESTION in inner.co_names:
                yield (*path, inner.co_name), inner
            yield from _askers(inner, (*path, inner.co_name))


def _passes_offsets(code: CodeType) -> bool:
    return any("cu_seq_lens_q" in (each if isinstance(each, tuple) else (each,)) for each in code.co_consts)


def _is_tower(config: Any) -> bool:
    return config._attn_implementation == "attnmux" and not config.sub_configs and not reads_tokens(config)


def _yes_for_towers(question: Callable[..., bool]) -> Callable[..., bool]:
    @functools.wraps(question)
    def answer(config: Any = None, *args: Any, **kwargs: Any) -> bool:
        is_plain = config is not None and not (args or kwargs)
        return (is_plain and _is_tower(config)) or question(config, *args, **kwargs)

    return answer


def _without_the_texts_offsets(forward: Callable[..., Any]) -> Callable[..., Any]:
    """A model hands those to its tower too, where they would meet the tower's own."""

    @functools.wraps(forward)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.keys() & _OF_THE_TEXT and hasattr(self, "config") and _is_tower(self.config):
            kwargs = {name: each for name, each in kwargs.items() if name not in _OF_THE_TEXT}
        return forward(self, *args, **kwargs)

    return wrapper


@functools.cache
def admit_towers(module: ModuleType) -> None:
    """Leaves a model's file alone if, once its layers are built, it asks the question for any other reason."""
    get_code = getattr(module.__loader__, "get_code", None)
    if _QUESTION not in vars(module) or get_code is None or module.__name__ == "__main__":
        return
    askers = [(path, code) for path, code in _askers(get_code(module.__name__)) if path[-1] != "__init__"]
    if not askers or not all(path[1:] == ("forward",) and _passes_offsets(code) for path, code in askers):
        return
    classes = [vars(module)[path[0]] for path, _ in askers]
    # Pixtral's model asks on behalf of its layers, which share its configuration.
    owners: list[Any] = [cls.config_class if issubclass(cls, PreTrainedModel) else cls for cls in classes]
    if None in owners or PreTrainedConfig in owners:
        return
    for cls, owner in zip(classes, owners, strict=True):
        cls.forward = _without_the_texts_offsets(cls.forward)
        owner._attnmux_packs_itself = True
    vars(module)[_QUESTION] = _yes_for_towers(vars(module)[_QUESTION])


def own_offsets(module: Any, offsets: Tensor | None, batch: int, length: int) -> Tensor | None:
    """Those of a tower's layer, in its flattened batch. None for any other layer."""
    if offsets is None:
        return None
    config = getattr(module, "config", None)
    is_marked = hasattr(type(module), "_attnmux_packs_itself") or hasattr(type(config), "_attnmux_packs_itself")
    if not is_marked or (config is not None and not _is_tower(config)):
        return None
    if batch == 1:
        return offsets
    starts = offsets[:-1] + length * torch.arange(batch, device=offsets.device)[:, None]  # every row is cut alike
    return torch.nn.functional.pad(starts.flatten(), (0, 1), value=batch * length)
