"""Real slim builds. Their ops have the names of the full build's, so `make test-slim` gives them a process apart."""

import os

import pytest

from attnmux.backends import _registry
from attnmux.backends._native.library import NativeBackend


@pytest.fixture(scope="session", autouse=True)
def no_flags_of_the_caller():
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("ATTNMUX_", "FLASH", "USE_")) and name != "ATTNMUX_ROCM_TOOLCHAIN":
                patch.delenv(name)
        yield


@pytest.fixture
def install(pretend):
    """Has the dispatcher take the CPU for a GPU, and a folder for the installation's kernels."""

    def use(architecture, folder):
        natives = [type(each)(folder) for each in _registry.BACKENDS.values() if isinstance(each, NativeBackend)]
        pretend(architecture, *natives)

    return use
