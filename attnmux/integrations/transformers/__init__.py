"""Importing this registers `attn_implementation="attnmux"` with transformers."""

from typing import Any as _Any

try:
    import transformers as _transformers
except ModuleNotFoundError as _error:
    if _error.name != "transformers":
        raise
    raise ModuleNotFoundError(
        "attnmux.integrations.transformers needs transformers. Run: pip install 'transformers>=5.17'",
        name="transformers",
    ) from None

if tuple(int(_part) for _part in _transformers.__version__.split(".")[:2]) < (5, 17):
    raise ImportError(
        f"attn_implementation='attnmux' needs transformers 5.17 or later, but found {_transformers.__version__}. "
        "attnmux.activate() works with any version."
    )

from transformers import masking_utils as _masking

from attnmux.integrations.transformers import _hooks
from attnmux.integrations.transformers._attention import attention as _attention_function
from attnmux.integrations.transformers._batching import manager as _manager
from attnmux.integrations.transformers._masks import make_mask as _mask_function

__all__: list[str] = []

_transformers.AttentionInterface.register("attnmux", _attention_function)
_transformers.AttentionMaskInterface.register("attnmux", _mask_function)

_model: _Any = _transformers.PreTrainedModel
_model.get_correct_attn_implementation = _hooks.preparing_models(_model.get_correct_attn_implementation)
_masking._preprocess_mask_arguments = _hooks.passing_positions(_masking._preprocess_mask_arguments)
_manager.admit()
