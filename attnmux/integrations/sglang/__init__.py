"""attnmux as SGLang's attention backend: `sglang serve --model-path MODEL --attention-backend attnmux`.

SGLang calls `register` in each of its processes, whichever backend is chosen. The backend is imported once it has been.
"""

import logging
from typing import Any

from attnmux.integrations._engines import SGLANG

NAME = "attnmux"


def register() -> None:
    """The entry point. It adds a choice, and changes no default."""
    import sglang

    try:
        from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS, register_attention_backend
        from sglang.srt.server_args import add_attention_backend_choices

        if NAME not in ATTENTION_BACKENDS:
            register_attention_backend(NAME)(create_backend)
            add_attention_backend_choices([NAME])
    except Exception:
        if SGLANG.supports(sglang.__version__):
            raise
        # This version takes no new names, and will reject ours without saying why. It has not set logging up yet.
        logging.getLogger(__name__).warning("%s is unavailable: %s", NAME, SGLANG.mismatch(sglang.__version__))


def create_backend(runner: Any) -> Any:
    import sglang

    SGLANG.require(sglang.__version__)
    from attnmux.integrations.sglang._backend import AttnmuxBackend

    return AttnmuxBackend(runner)
