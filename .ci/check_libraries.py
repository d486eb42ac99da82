"""Loads each library built in place, with no GPU, and checks its ops and what it links to."""

import json
import re
import subprocess
import sys
from pathlib import Path

import torch

FOLDER = Path(__file__).resolve().parent.parent / "attnmux" / "lib"
FORBIDDEN = re.compile(r"libcuda|libpython|libtorch_python|libtorch_cuda")


def check(name: str, path: Path) -> list[str]:
    torch.ops.load_library(str(path))
    namespace = getattr(torch.ops, f"_attnmux_{name}")
    faults = [f"registers no `{op}` op" for op in ("forward", "backward") if not hasattr(namespace, op)]
    dynamic = subprocess.run(["readelf", "--dynamic", path], capture_output=True, text=True, check=True).stdout
    needed = re.findall(r"\(NEEDED\).*\[(.*)\]", dynamic)
    print(f"{path.name} loads, and links to {', '.join(needed)}")
    return [f"{path.name} {fault}" for fault in faults + [f"links to {lib}" for lib in needed if FORBIDDEN.match(lib)]]


if __name__ == "__main__":
    backends = json.loads((FOLDER / "build_info.json").read_text())["backends"]
    faults = [fault for name, entry in backends.items() for fault in check(name, FOLDER / entry["library"])]
    sys.exit("\n".join(faults) or None)
