"""Has the loaded package act as it would on a torch that lacks one private name."""

import contextlib
import sys

import pytest

from attnmux import _private
from attnmux.backends import _registry


@contextlib.contextmanager
def hidden(name):
    """Gives the name that messages then show."""
    entry, real = _private.NAMES[name], _private.find(name)
    users = [module for path, module in sys.modules.items() if path.startswith("attnmux.") and name in vars(module)]
    with contextlib.ExitStack() as undo, pytest.MonkeyPatch.context() as patch:
        patch.setitem(_private.NAMES, name, entry._replace(path=f"{entry.path}_gone"))
        patch.setattr(_private, "_missing", {})
        for forget in (_private.find.cache_clear, _registry.forget_choices):
            forget()
            undo.callback(forget)
        for module in users:
            if type(vars(module)[name]) is type(real):  # and not a submodule of that name
                patch.setattr(module, name, _private.find(name))
        _private.find(name)
        yield f"{entry.path}_gone".replace(":", ".")
