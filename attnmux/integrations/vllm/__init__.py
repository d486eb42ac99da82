"""attnmux as vLLM's attention backend: `vllm serve MODEL --attention-backend ATTNMUX`.

vLLM calls `register` in each of its processes, whichever backend is chosen, so that only hands over names. vLLM looks
the classes up here once they have been chosen, and only then is the rest imported.
"""

import logging
from collections.abc import Callable
from typing import Any

from attnmux.integrations._engines import VLLM

NAME = "ATTNMUX"


def register() -> None:
    """The entry point. It adds a choice, and changes no default."""
    import vllm

    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

        _add_choice(AttentionBackendEnum, register_backend, "Backend")
        from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum, register_mla_prefill_backend

        _add_choice(MLAPrefillBackendEnum, register_mla_prefill_backend, "MLAPrefill")
    except Exception:
        if VLLM.supports(vllm.__version__):
            raise
        # This version takes no new names, and will reject ours without saying why.
        logging.getLogger("vllm.attnmux").info("%s is unavailable: %s", NAME, VLLM.mismatch(vllm.__version__))


def _add_choice(choices: Any, add: Callable[[str, str], Any], class_name: str) -> None:
    if NAME not in choices.__members__:
        add(NAME, f"{__name__}.{class_name}")
        # A process that vLLM spawns unpickles its configuration before it loads any plugin.
        choices[NAME].__reduce_ex__ = lambda protocol: (_registered_choice, (choices,))


def _registered_choice(choices: Any) -> Any:
    register()
    return choices[NAME]


def __getattr__(name: str) -> Any:
    """`Backend` is the class for the model that is being built. vLLM keeps MLA apart, and users need not."""
    if name not in ("Backend", "MLAPrefill"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import vllm

    VLLM.require(vllm.__version__)
    from vllm.config import get_current_vllm_config_or_none

    model = getattr(get_current_vllm_config_or_none(), "model_config", None)
    if name == "MLAPrefill" or (model is not None and model.use_mla):
        from attnmux.integrations.vllm import _mla

        return _mla.AttnmuxMLABackend if name == "Backend" else _mla.AttnmuxMLAPrefill
    from attnmux.integrations.vllm._backend import AttnmuxBackend

    return AttnmuxBackend
