"""`torch.compile(model, backend="attnmux")`: finds hand-written attention and replaces it before Inductor runs."""

import torch as _torch

from attnmux._private import register_compiler as _register_compiler
from attnmux.integrations.rewriter._backend import Backend, Report, report
from attnmux.integrations.rewriter._backend import inductor_backend as _inductor_backend
from attnmux.integrations.rewriter._rewrite import Finding

__all__ = ["Backend", "Finding", "Report", "report"]

# An installed attnmux is known by its entry point. This serves a source tree that is only on the path.
if "attnmux" not in _torch.compiler.list_backends():
    _register_compiler(_inductor_backend, "attnmux")
