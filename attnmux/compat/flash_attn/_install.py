"""Standing in for the `flash_attn` package: for imports, and for the version checks that guard them."""

import importlib
import importlib.abc
import importlib.machinery
import importlib.metadata
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

VERSION = "2.8.4"  # the release whose interface this is

_PACKAGE = "flash_attn"
_MODULES = (_PACKAGE, f"{_PACKAGE}.flash_attn_interface", f"{_PACKAGE}.bert_padding")


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        summary = "Summary: The interface of flash-attn, served by attnmux"
        metadata = f"Metadata-Version: 2.1\nName: {_PACKAGE}\nVersion: {VERSION}+attnmux\n{summary}\n"
        return {"METADATA": metadata, "top_level.txt": f"{_PACKAGE}\n"}.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent.parent / path


class _Finder(importlib.metadata.DistributionFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name in _MODULES:
            return importlib.machinery.ModuleSpec(name, self, is_package=name == _PACKAGE)
        return None

    def exec_module(self, module: ModuleType) -> None:
        ours = importlib.import_module(f"attnmux.compat.{module.__name__}")
        for name, value in vars(ours).items():
            if name in ("__all__", "__doc__", "__file__", "__version__") or not name.startswith("__"):
                setattr(module, name, value)

    def find_distributions(self, context: Any = None) -> Iterator[importlib.metadata.Distribution]:
        name = getattr(context, "name", None)
        # A search of chosen folders asks what is really there.
        if (
            getattr(context, "path", sys.path) == sys.path
            and re.sub(r"[-_.]+", "_", name or _PACKAGE).lower() == _PACKAGE
        ):
            yield _Distribution()


_finder = _Finder()


def install() -> None:
    """Makes `import flash_attn` resolve to attnmux in this process, even where the real one is installed.

    Raises:
        RuntimeError: the real one has been imported already, so some code would keep it.
    """
    if _finder in sys.meta_path:
        return
    if sys.modules.get(_PACKAGE) is not None:
        raise RuntimeError("flash_attn has been imported already; call attnmux.compat.flash_attn.install() before that")
    sys.modules.pop(_PACKAGE, None)
    sys.meta_path.insert(0, _finder)


def uninstall() -> None:
    """Undoes `install`. Code that has imported the functions keeps them."""
    if _finder in sys.meta_path:
        sys.meta_path.remove(_finder)
        for name in _MODULES:
            sys.modules.pop(name, None)
