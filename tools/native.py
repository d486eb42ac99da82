"""Builds the native libraries with CMake and Ninja. Run as a module, it builds in place."""

import argparse
import filecmp
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tools import BuildError
from tools.config.settings import Settings, read_settings
from tools.config.slim import KERNEL_FEATURES
from tools.config.toolchain import Toolchain, check_architectures, find_toolchain
from tools.files import locked, remove_others, write_if_changed
from tools.hipify import hipify
from tools.instances import units
from tools.instances.libraries import EMULATED_CK_PATTERNS, Target
from tools.instances.sources import generated_files
from tools.targets import GPUS, Platform
from tools.triton_build import images

ROOT = Path(__file__).resolve().parent.parent
IN_PLACE = ROOT / "attnmux" / "lib"
EMULATED = ROOT / "build" / "emulated"  # where the tests keep the AMD build, apart from this machine's own kernels
INFO = "build_info.json"


def build_folder(debug: bool, platform: Platform = "cuda") -> Path:
    return ROOT / "build" / (("hip-" if platform == "hip" else "") + ("debug" if debug else "release"))


def build(settings: Settings, destination: Path, folder: Path | None = None) -> None:
    """Leaves exactly this build's libraries and build_info.json in `destination`. It works in `folder`."""
    for note in settings.notes:
        _say(note)
    if not settings.targets:
        shutil.rmtree(destination, ignore_errors=True)
        if settings.left_out or settings.unsupported:  # so that a refusal can say why
            write_if_changed(destination / INFO, _info(settings, None))
        return
    with _configured(settings, folder) as (folder, toolchain):
        _ninja(toolchain, folder, settings.jobs)
        write_if_changed(folder / INFO, _info(settings, toolchain))
        names = [target.library.filename for target in settings.targets]
        files = [folder / name for name in names]
        for target in settings.targets:
            if target.library.has_images:
                files += images.build(
                    target.architectures, settings.image_patterns, folder / "aotriton", settings.jobs, target.library
                )
        install([*files, folder / INFO], folder, destination)
    _say(f"up to date in {destination}: {', '.join(names)}")


def _info(settings: Settings, toolchain: Toolchain | None) -> str:
    info = {
        "backends": {target.library.name: target.info() for target in settings.targets},
        "left_out": settings.left_out,
        "gpus": list(GPUS),
        "cuda": toolchain.version if toolchain and settings.platform == "cuda" else None,
        "hip": toolchain.version if toolchain and settings.platform == "hip" else None,
        "torch": toolchain.torch_version if toolchain else None,
        "debug": settings.debug,
    }
    return json.dumps(info, indent=2) + "\n"


def contents(target: Target, image_patterns: Sequence[str]) -> str:
    """What a library will hold, in words."""
    library = target.library
    if library.has_images:
        kept = [each for code in target.architectures for each in images.kept_image_sets(code, library)]
        count = f"{sum(len(each.tiles) for each in kept if images.is_chosen(each, image_patterns))} Triton image(s)"
    else:
        count = f"{len(units.instance_names(library))} instance(s)"
    dims = (str(head) if head == value else f"{head}/{value}" for head, value in sorted(library.dims["forward"]))
    return f"{count}; {', '.join(library.dtypes)}; head dims {', '.join(dims)}"


def compile_only(settings: Settings, patterns: Sequence[str], folder: Path | None = None) -> None:
    """Compiles the sources whose names match; links and installs nothing."""
    if not settings.targets:
        raise BuildError(
            "nothing to compile: set TORCH_CUDA_ARCH_LIST or PYTORCH_ROCM_ARCH, to 9.0 or gfx942 for example"
        )
    with _configured(settings, folder, patterns) as (folder, toolchain):
        known = {path: units.members(path) for path in object_files(toolchain.ninja, folder)}
        names = dict.fromkeys(name for members in known.values() for name in members)
        for pattern in patterns:
            if not any(units.matches(name, [pattern]) for name in names):
                raise BuildError(f"no source matches {pattern!r}; there are {', '.join(names)}")
        chosen = [path for path, members in known.items() if any(units.matches(name, patterns) for name in members)]
        _ninja(toolchain, folder, settings.jobs, [str(path.relative_to(folder)) for path in chosen])


def object_files(ninja: str, folder: Path) -> list[Path]:
    """The objects of the present configuration; the folder may also hold those of sources since removed."""
    listing = subprocess.run([ninja, "-C", folder, "-t", "targets", "all"], capture_output=True, text=True, check=True)
    names = (line.rpartition(": ")[0] for line in listing.stdout.splitlines())
    return sorted(folder / name for name in names if name.endswith(".o"))


def generate(
    settings: Settings, toolchain: Toolchain, folder: Path, kernel_tree: Path = ROOT / "cuda", only: Sequence[str] = ()
) -> None:
    """Writes the instances and the settings that CMakeLists.txt reads, and removes those no longer wanted."""
    variables = {
        "ATTNMUX_LIBRARIES": ";".join(target.library.name for target in settings.targets),
        "ATTNMUX_LANGUAGE": settings.platform.upper(),
        "ATTNMUX_KERNEL_TREE": str(kernel_tree),
        "ATTNMUX_TORCH": str(toolchain.torch),
        "ATTNMUX_DEBUG": "ON" if settings.debug else "OFF",
        "ATTNMUX_DISABLED": ";".join(sorted(set(settings.disabled) & set(KERNEL_FEATURES))),
        "ATTNMUX_EIGHT_BIT": "OFF" if "8bit" in settings.disabled else "ON",
    }
    files: dict[Path, str] = {}
    for target in settings.targets:
        library = target.library
        variables[f"ATTNMUX_{library.name}_FOLDER"] = library.folder
        variables[f"ATTNMUX_{library.name}_ARCHITECTURES"] = ";".join(target.architectures)
        if not library.has_images:
            sources = generated_files(library) | units.unit_files(library, only)
            files |= {folder / library.name / name: text for name, text in sources.items()}
    files[folder / "settings.cmake"] = "".join(f"set({name} [=[{value}]=])\n" for name, value in variables.items())
    for path, text in files.items():
        write_if_changed(path, text)
    remove_others(folder, files)


def install(files: Sequence[Path], folder: Path, destination: Path) -> None:
    """Makes `destination` hold these files of `folder`, and no others."""
    sources = {destination / source.relative_to(folder): source for source in files}
    for installed, source in sources.items():
        installed.parent.mkdir(parents=True, exist_ok=True)
        if not (installed.exists() and filecmp.cmp(source, installed, shallow=False)):
            # Renamed into place: writing over a library would crash every process that has it loaded.
            os.replace(shutil.copy(source, destination / f".{source.name}"), installed)
    remove_others(destination, sources)


@contextmanager
def _configured(settings: Settings, folder: Path | None, only: Sequence[str] = ()) -> Iterator[tuple[Path, Toolchain]]:
    """The build folder, configured, and locked against other builds."""
    toolchain = find_toolchain(settings.platform)
    check_architectures(toolchain, (code for target in settings.targets for code in target.architectures))
    language = settings.platform.upper()
    folder = folder or build_folder(settings.debug, settings.platform)
    folder.mkdir(parents=True, exist_ok=True)
    for target in settings.targets:
        kind = "debug" if settings.debug else "release"
        _say(
            f"building {target.library.name} for {', '.join(target.architectures)} "
            f"({kind}, {language} {toolchain.version}, {settings.jobs} at a time): "
            f"{contents(target, settings.image_patterns)}"
        )
    if settings.disabled:
        _say(f"leaving out {', '.join(settings.disabled)}")
    with locked(folder / "lock"):
        kernel_tree = ROOT / "cuda"
        if settings.platform == "hip":
            # hip/arch takes the place of cuda/arch, and the binding is plain C++.
            nvidia_only = [kernel_tree / name for name in ("arch", "hopper", "binding")]
            (kernel_tree,) = hipify([kernel_tree], folder / "hipified", leave_out=nvidia_only)
        generate(settings, toolchain, folder / "generated", kernel_tree, only)
        command = [toolchain.cmake, "-S", str(ROOT), "-B", str(folder), "-G", "Ninja"]
        command += [f"-DCMAKE_MAKE_PROGRAM={toolchain.ninja}", f"-DCMAKE_{language}_COMPILER={toolchain.compiler}"]
        if toolchain.rocm:
            command.append(f"-DCMAKE_HIP_COMPILER_ROCM_ROOT={toolchain.rocm}")
        # CMake's cache cannot follow a moved checkout or another compiler.
        compilers = [toolchain.compiler, toolchain.version, os.environ.get("CXX"), os.environ.get("CUDAHOSTCXX")]
        if write_if_changed(folder / "origin", f"{ROOT} {compilers}\n"):
            command.append("--fresh")
        result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if result.returncode:
            print(result.stdout, file=sys.stderr)
            raise BuildError("CMake failed; its output is above")
        yield folder, toolchain


def _ninja(toolchain: Toolchain, folder: Path, jobs: int, targets: Sequence[str] = ()) -> None:
    if subprocess.run([toolchain.ninja, "-j", str(jobs), *targets], cwd=folder).returncode:
        raise BuildError("compiling failed; the compiler's output is above")


def in_place_architectures() -> list[str]:
    try:
        backends = json.loads((IN_PLACE / INFO).read_text())["backends"].values()
        return [name for backend in backends for name in backend["architectures"]]
    except (OSError, ValueError, KeyError):
        return []


def _say(message: str) -> None:
    print(f"attnmux: {message}", file=sys.stderr, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.native", description="Build the kernels in place.")
    parser.add_argument("--only", nargs="+", metavar="GLOB", help="just compile these sources, e.g. 'forward_bf*_64'")
    place = parser.add_mutually_exclusive_group()
    place.add_argument("--into", type=Path, metavar="FOLDER", help="work in FOLDER, and put the kernels in FOLDER/lib")
    place.add_argument("--emulated", action="store_true", help=f"build into {EMULATED.relative_to(ROOT)} instead")
    arguments = parser.parse_args()
    if arguments.emulated:
        os.environ.setdefault("ATTNMUX_AOTRITON_VARIANTS", " ".join(images.EMULATED_PATTERNS))
        os.environ.setdefault("ATTNMUX_CK_VARIANTS", " ".join(EMULATED_CK_PATTERNS))
    try:
        # With no GPU and no list, an earlier build for another machine is brought up to date, not thrown away.
        settings = read_settings(fallback=in_place_architectures())
        folder = arguments.into and arguments.into.absolute()
        if arguments.only:
            compile_only(settings, arguments.only, folder)
        elif folder:
            build(settings, folder / "lib", folder)
        else:
            build(settings, EMULATED if arguments.emulated else IN_PLACE)
    except BuildError as error:
        sys.exit(f"attnmux: {error}")


if __name__ == "__main__":
    main()
