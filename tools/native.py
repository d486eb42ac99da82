"""Builds the native libraries with CMake and Ninja. Run as a module, it builds in place."""

import argparse
import fcntl
import filecmp
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

from tools import BuildError
from tools.settings import Settings, parse_architectures, read_settings
from tools.toolchain import Toolchain, find_toolchain
from tools.variants import generated_files

ROOT = Path(__file__).resolve().parent.parent
IN_PLACE = ROOT / "attnmux" / "lib"
INFO = "build_info.json"


def build_folder(debug: bool) -> Path:
    return ROOT / "build" / ("debug" if debug else "release")


def build(settings: Settings, destination: Path) -> None:
    """Leaves exactly this build's libraries and build_info.json in `destination`."""
    for note in settings.notes:
        _say(note)
    if not settings.targets:
        shutil.rmtree(destination, ignore_errors=True)
        return
    with _configured(settings) as (folder, toolchain):
        _ninja(toolchain, folder, settings.jobs)
        info = {
            "backends": {target.library.name: target.info() for target in settings.targets},
            "cuda": toolchain.cuda_version,
            "torch": toolchain.torch_version,
            "debug": settings.debug,
        }
        write_if_changed(folder / INFO, json.dumps(info, indent=2) + "\n")
        names = [target.library.filename for target in settings.targets]
        install([folder / name for name in [*names, INFO]], destination)
    _say(f"{', '.join(names)} is up to date in {destination}")


def compile_only(settings: Settings, patterns: Sequence[str]) -> None:
    """Compiles the sources whose names match; links and installs nothing."""
    if not settings.targets:
        raise BuildError("nothing to compile: set TORCH_CUDA_ARCH_LIST to an architecture with kernels, such as 9.0")
    with _configured(settings) as (folder, toolchain):
        known = object_files(toolchain.ninja, folder)
        chosen = []
        for pattern in patterns:
            matches = [path for path in known if fnmatchcase(source_name(path), pattern)]
            if not matches:
                raise BuildError(f"no source matches {pattern!r}; there are {', '.join(map(source_name, known))}")
            chosen += matches
        _ninja(toolchain, folder, settings.jobs, [str(path.relative_to(folder)) for path in chosen])


def object_files(ninja: str, folder: Path) -> list[Path]:
    """The objects of the present configuration; the folder may also hold those of sources since removed."""
    listing = subprocess.run([ninja, "-C", folder, "-t", "targets", "all"], capture_output=True, text=True, check=True)
    names = (line.rpartition(": ")[0] for line in listing.stdout.splitlines())
    return sorted(folder / name for name in names if name.endswith(".o"))


def source_name(object_file: Path) -> str:
    return Path(object_file.stem).stem


def write_if_changed(path: Path, text: str) -> bool:
    """An untouched file keeps its time stamp, so that nothing is rebuilt."""
    if path.exists() and path.read_text() == text:
        return False
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return True


def generate(settings: Settings, toolchain: Toolchain, folder: Path) -> None:
    """Writes the instances and the settings that CMakeLists.txt reads, and removes those no longer wanted."""
    variables = {
        "ATTNMUX_LIBRARIES": ";".join(target.library.name for target in settings.targets),
        "ATTNMUX_TORCH": str(toolchain.torch),
        "ATTNMUX_DEBUG": "ON" if settings.debug else "OFF",
    }
    files: dict[Path, str] = {}
    for target in settings.targets:
        library = target.library
        variables[f"ATTNMUX_{library.name}_FOLDER"] = library.folder
        variables[f"ATTNMUX_{library.name}_ARCHITECTURES"] = ";".join(target.architectures)
        files |= {folder / library.name / name: text for name, text in generated_files(library).items()}
    files[folder / "settings.cmake"] = "".join(f"set({name} [=[{value}]=])\n" for name, value in variables.items())
    for path, text in files.items():
        write_if_changed(path, text)
    for path in list(folder.rglob("*")):
        if path.is_file() and path not in files:
            path.unlink()


def install(files: Sequence[Path], destination: Path) -> None:
    destination.mkdir(parents=True, exist_ok=True)
    for source in files:
        installed = destination / source.name
        if not (installed.exists() and filecmp.cmp(source, installed, shallow=False)):
            # Renamed into place: writing over a library would crash every process that has it loaded.
            os.replace(shutil.copy(source, destination / f".{source.name}"), installed)
    for stale in {path.name for path in destination.iterdir()} - {source.name for source in files}:
        (destination / stale).unlink()


@contextmanager
def _configured(settings: Settings) -> Iterator[tuple[Path, Toolchain]]:
    """The build folder, configured, and locked against other builds."""
    toolchain = find_toolchain()
    folder = build_folder(settings.debug)
    folder.mkdir(parents=True, exist_ok=True)
    for target in settings.targets:
        kind = "debug" if settings.debug else "release"
        _say(
            f"building {target.library.name} for {', '.join(target.architectures)} "
            f"({kind}, CUDA {toolchain.cuda_version}, {settings.jobs} at a time)"
        )
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        generate(settings, toolchain, folder / "generated")
        command = [toolchain.cmake, "-S", str(ROOT), "-B", str(folder), "-G", "Ninja"]
        command += [f"-DCMAKE_MAKE_PROGRAM={toolchain.ninja}", f"-DCMAKE_CUDA_COMPILER={toolchain.nvcc}"]
        # CMake's cache cannot follow a moved checkout or another compiler.
        compilers = [toolchain.nvcc, toolchain.cuda_version, os.environ.get("CXX"), os.environ.get("CUDAHOSTCXX")]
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


def _in_place_capabilities() -> list[int]:
    try:
        backends = json.loads((IN_PLACE / INFO).read_text())["backends"].values()
        return parse_architectures(" ".join(name for backend in backends for name in backend["architectures"]))
    except (OSError, ValueError, KeyError):
        return []


def _say(message: str) -> None:
    print(f"attnmux: {message}", file=sys.stderr, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.native", description="Build the kernels in place.")
    parser.add_argument("--only", nargs="+", metavar="GLOB", help="just compile these sources, e.g. 'forward_bf*_64'")
    arguments = parser.parse_args()
    try:
        # With no GPU and no list, an earlier build for another machine is brought up to date, not thrown away.
        settings = read_settings(fallback=_in_place_capabilities())
        if arguments.only:
            compile_only(settings, arguments.only)
        else:
            build(settings, IN_PLACE)
    except BuildError as error:
        sys.exit(f"attnmux: {error}")


if __name__ == "__main__":
    main()
