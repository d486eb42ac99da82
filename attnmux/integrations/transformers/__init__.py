"""Importing this registers `attn_implementation="attnmux"` with transformers."""

try:
    import transformers as _transformers
except ModuleNotFoundError as _error:
    if _error.name != "transformers":
        raise
    raise ModuleNotFoundError(
        "attnmux.integrations.transformers needs transformers. Run: pip install 'attnmux[transformers]'",
        name="transformers",
    ) from None

if tuple(int(_part) for _part in _transformers.__version__.split(".")[:2]) < (5, 17):
    raise ImportError(
        f"attn_implementation='attnmux' needs transformers 5.17 or later, but found {_transformers.__version__}. "
        "attnmux.activate() works with any version."
    )

from attnmux.integrations.transformers._attention import attention as _attention_function
from attnmux.integrations.transformers._masks import make_mask as _mask_function

__all__: list[str] = []

_transformers.AttentionInterface.register("attnmux", _attention_function)
_transformers.AttentionMaskInterface.register("attnmux", _mask_function)
