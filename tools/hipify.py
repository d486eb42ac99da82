"""Translates CUDA sources to HIP with torch's hipify. The originals are never touched.

    python -m tools.hipify --output build/hipified cuda [EXTRA_INCLUDE_FOLDER ...]

Each folder is mirrored under the output with every file's name kept, so no #include needs to change: put the mirrors,
which the command prints, on the include path. Only files whose source changed are translated and written again.
"""

import argparse
import contextlib
import hashlib
import importlib.metadata
import io
import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tools import BuildError
from tools.files import remove_others, write_if_changed

SUFFIXES = (".cu", ".cuh", ".h", ".hpp", ".cpp")
_RECORD = "sources.json"


def hipify(folders: Sequence[Path], output: Path, leave_out: Sequence[Path] = ()) -> list[Path]:
    """Brings the mirrors of `folders`, less the folders in `leave_out`, up to date, and returns them in order."""
    folders, output = [folder.resolve() for folder in folders], output.resolve()
    _check_folders(folders, output)
    mirrors = [output / f"{index}-{folder.name}" for index, folder in enumerate(folders)]
    texts = {
        mirror / path.relative_to(folder): path.read_text()
        for folder, mirror in zip(folders, mirrors, strict=True)
        for path in sorted(folder.rglob("*"))
        if path.suffix in SUFFIXES and not any(path.is_relative_to(other.resolve()) for other in leave_out)
    }
    version = importlib.metadata.version("torch")
    digests = {str(path): hashlib.sha256(f"{version}\n{text}".encode()).hexdigest() for path, text in texts.items()}
    known = _read_record(output / _RECORD)
    stale = [path for path in texts if known.get(str(path)) != digests[str(path)] or not path.exists()]
    # The record goes first and returns last, so that an interrupted run vouches for nothing that it may have changed.
    write_if_changed(output / _RECORD, _record({name: digests[name] for name in digests if Path(name) not in stale}))
    for path, text in zip(stale, _translate([texts[path] for path in stale]), strict=True):
        write_if_changed(path, text)
    remove_others(output, {*texts, output / _RECORD})
    write_if_changed(output / _RECORD, _record(digests))
    return mirrors


def _check_folders(folders: Sequence[Path], output: Path) -> None:
    for folder in folders:
        if not folder.is_dir():
            raise BuildError(f"cannot hipify {folder}: it is not a folder")
        if output.is_relative_to(folder) or folder.is_relative_to(output):
            raise BuildError(f"cannot hipify {folder} into {output}: one holds the other")
    if output.exists() and not (output / _RECORD).exists() and (output.is_file() or any(output.iterdir())):
        raise BuildError(f"cannot hipify into {output}: it holds other files; name a new or empty folder")


def _record(digests: dict[str, str]) -> str:
    return json.dumps(digests, indent=2) + "\n"


def _read_record(path: Path) -> dict[str, str]:
    try:
        return dict(json.loads(path.read_text()))
    except (OSError, ValueError):
        return {}


def _translate(texts: Sequence[str]) -> list[str]:
    if not texts:
        return []  # spares an up-to-date build the import of torch
    from torch.utils.hipify import hipify_python

    with tempfile.TemporaryDirectory() as scratch:
        # Under these names hipify finds no included header, and so renames none. In a .cu or .cuh file it would also
        # turn std::min into ::min, which on the host takes only ints and silently narrows the rest.
        root = Path(scratch).resolve()
        copies = [root / f"source{index}.h" for index in range(len(texts))]
        for copy, text in zip(copies, texts, strict=True):
            copy.write_text(f"\n{text}")  # hipify overlooks a name that opens the file
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            results = hipify_python.hipify(
                project_directory=str(root),
                output_directory=str(root),
                includes=[f"{root}/*"],
                is_pytorch_extension=True,
                hip_clang_launch=True,
                show_progress=False,
            )
        return [Path(results[str(copy)].hipified_path).read_text() for copy in copies]


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tools.hipify", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folders", nargs="+", type=Path, help="source and include folders, relative or absolute")
    parser.add_argument("--output", required=True, type=Path, help="a folder for the mirrors alone")
    arguments = parser.parse_args()
    try:
        print(*hipify(arguments.folders, arguments.output), sep="\n")
    except BuildError as error:
        sys.exit(f"attnmux: {error}")


if __name__ == "__main__":
    main()
