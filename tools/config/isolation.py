"""What pip hides from an isolated build: the environment that it installs into, whose torch has the headers we need."""

import importlib.machinery
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def outer_variables() -> dict[str, str]:
    """The environment variables, less the two through which pip hides the installed packages."""
    return {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONNOUSERSITE")}


def _outer_path() -> list[str]:
    command = [sys.executable, "-c", "import os, sys; print(os.pathsep.join(sys.path[1:]), end='')"]
    return subprocess.check_output(command, env=outer_variables(), text=True).split(os.pathsep)


def outer_version(package: str) -> str | None:
    path = _outer_path()
    if importlib.machinery.PathFinder.find_spec(package, path) is None:
        return None
    return next((found.version for found in importlib.metadata.distributions(name=package, path=path)), None)


@contextmanager
def outer_packages() -> Iterator[None]:
    """If the build has no torch of its own, it finds the outer packages, after its own, inside this block."""
    own = sys.path.copy()
    if importlib.util.find_spec("torch") is None:
        sys.path += _outer_path()
    try:
        yield
    finally:
        sys.path[:] = own
