"""Adds the native build to setuptools. The metadata is in pyproject.toml."""

import os
import sys
from pathlib import Path
from typing import Any, ClassVar

from setuptools import Command, Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build import build

sys.path.insert(0, str(Path(__file__).resolve().parent))

from tools import BuildError, native
from tools.config.isolation import outer_packages, outer_version
from tools.config.settings import Settings, read_settings
from tools.config.toolchain import is_new_enough
from tools.rocm_toolchain import TRITON


def build_requirements(settings: Settings) -> list[str]:
    """The build takes only headers from torch, so the one that is installed serves."""
    if not settings.targets:
        return []
    tools = ["cmake>=3.25.2", "ninja>=1.11"]
    triton = [TRITON] if any(target.library.has_images for target in settings.targets) else []
    if is_new_enough(outer_version("torch") or "0"):
        return [*tools, *triton]
    # Each GPU wheel of torch pins a Triton. Asking for ours beside it would bring another torch than the install's, so
    # the build installs ours apart, if there is a pip to do that.
    return ["torch>=2.10", *tools, *([] if outer_version("pip") else triton)]


class BuildNative(Command):
    description = "compile the kernels with CMake and Ninja"
    user_options: ClassVar[list[Any]] = []
    editable_mode = False

    def initialize_options(self) -> None:
        self.build_lib: Any = None

    def finalize_options(self) -> None:
        self.set_undefined_options("build_py", ("build_lib", "build_lib"))

    @outer_packages()
    def run(self) -> None:
        if not self.editable_mode:
            native.build(settings, Path(self.build_lib, "attnmux", "lib"))
        elif not os.environ.get("_ATTNMUX_BUILT_BY_MAKE"):  # make builds next, where pip cannot hide the progress
            native.build(settings, native.IN_PLACE)


class Build(build):
    sub_commands: ClassVar[list[Any]] = [*build.sub_commands, ("build_native", None)]


class NativeDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return bool(settings.targets)


class Wheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        # The libraries use no Python API, so only the platform matters.
        return "py3", "none", super().get_tag()[2]


try:
    settings = read_settings()
    setup(
        distclass=NativeDistribution,
        cmdclass={"build": Build, "build_native": BuildNative, "bdist_wheel": Wheel},
        setup_requires=build_requirements(settings),
    )
except BuildError as error:
    sys.exit(f"attnmux: {error}")
