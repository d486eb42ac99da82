"""`torch.compile(model, backend="attnmux")`: finds hand-written attention and replaces it before Inductor runs."""

import torch._dynamo as _dynamo

from attnmux.integrations.rewriter._backend import Backend, Report, report
from attnmux.integrations.rewriter._backend import inductor_backend as _inductor_backend
from attnmux.integrations.rewriter._rewrite import Finding

__all__ = ["Backend", "Finding", "Report", "report"]

# An installed attnmux is known by its entry point. This serves a source tree that is only on the path.
if "attnmux" not in _dynamo.list_backends():
    _dynamo.register_backend(_inductor_backend, "attnmux")
