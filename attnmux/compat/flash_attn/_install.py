"""Standing in for flash-attn's packages: for imports, and for the version checks that guard them."""

import functools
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

# Each name that may be imported, and the module of this package that serves it.
_MODULES = {
    "flash_attn": "",
    "flash_attn.bert_padding": ".bert_padding",
    "flash_attn.cute": ".cute",
    "flash_attn.cute.interface": ".cute",
    "flash_attn.flash_attn_interface": ".flash_attn_interface",
    "flash_attn.layers": ".layers",
    "flash_attn.layers.rotary": ".layers.rotary",
    "flash_attn.ops": None,
    "flash_attn.ops.triton": None,
    "flash_attn.ops.triton.rotary": ".layers.rotary",
    "flash_attn_3": ".hopper",
    "flash_attn_3.flash_attn_interface": ".hopper",
    "flash_attn_interface": ".hopper",
}
# Each distribution's version and packages.
_DISTRIBUTIONS = {
    "flash_attn": (VERSION, "flash_attn"),
    "flash_attn_3": ("3.0.0", "flash_attn_3\nflash_attn_interface"),
    "flash_attn_4": ("4.0.0", "flash_attn"),
}


def _lacks(name: str) -> str:
    return f"attnmux stands in for flash-attn in this process, and has no {name}; see its docs/flash-attn.md"


class _Distribution(importlib.metadata.Distribution):
    def __init__(self, name: str) -> None:
        self._name = name

    def read_text(self, filename: str) -> str | None:
        version, packages = _DISTRIBUTIONS[self._name]
        summary = "Summary: The interface of flash-attn, served by attnmux"
        metadata = f"Metadata-Version: 2.1\nName: {self._name}\nVersion: {version}+attnmux\n{summary}\n"
        return {"METADATA": metadata, "top_level.txt": f"{packages}\n"}.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent.parent / path


def _attribute(alias: str, ours: ModuleType | None, name: str) -> Any:
    if ours is not None and "__getattr__" in vars(ours) and hasattr(ours, name):
        return getattr(ours, name)
    raise AttributeError(_lacks(f"{alias}.{name}"))


class _Finder(importlib.metadata.DistributionFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name in _MODULES:  # as packages, so that `from ... import` of a missing name comes here too
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        # Only an import is told why. `importlib.util.find_spec` must get None, as its callers expect no error.
        parent = sys.modules.get(name.rpartition(".")[0])
        if getattr(parent, "__loader__", None) is self and sys._getframe(2).f_code.co_name == "_find_and_load_unlocked":
            raise ModuleNotFoundError(_lacks(name))  # with a `name`, `from ... import` would put its own words
        return None

    def exec_module(self, module: ModuleType) -> None:
        source = _MODULES[module.__name__]
        ours = None if source is None else importlib.import_module(f"{__package__}{source}")
        for name, value in vars(ours).items() if ours else ():
            is_other_alias = f"{module.__name__}.{name}" in _MODULES
            if name in ("__all__", "__doc__", "__file__", "__version__") or not (name[:2] == "__" or is_other_alias):
                setattr(module, name, value)
        vars(module)["__getattr__"] = functools.partial(_attribute, module.__name__, ours)
        if module.__name__ == "flash_attn":  # so that they are its attributes with no import of their own
            importlib.import_module("flash_attn.bert_padding")
            importlib.import_module("flash_attn.flash_attn_interface")

    def find_distributions(self, context: Any = None) -> Iterator[importlib.metadata.Distribution]:
        wanted = getattr(context, "name", None)
        if getattr(context, "path", sys.path) == sys.path:  # a search of chosen folders asks what is really there
            for name in _DISTRIBUTIONS:
                if re.sub(r"[-_.]+", "_", wanted or name).lower() == name:
                    yield _Distribution(name)


_finder = _Finder()


def install() -> None:
    """Makes flash-attn 2, 3 and 4 resolve to attnmux in this process, even where the real ones are installed.

    A real `flash_attn_interface` that has been imported already stays.

    Raises:
        RuntimeError: the real `flash_attn` has been imported already, so some code would keep it.
    """
    if _finder in sys.meta_path:
        return
    if sys.modules.get("flash_attn") is not None:
        raise RuntimeError("flash_attn has been imported already; call attnmux.compat.flash_attn.install() before that")
    sys.modules.pop("flash_attn", None)
    sys.meta_path.insert(0, _finder)


def uninstall() -> None:
    """Undoes `install`. Code that has imported the functions keeps them."""
    if _finder in sys.meta_path:
        sys.meta_path.remove(_finder)
        for name in _MODULES:
            if getattr(sys.modules.get(name), "__loader__", None) is _finder:
                del sys.modules[name]
