"""Loads each library built in place, with no GPU, and checks its ops, what it links to and the symbols it needs."""

import json
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tools.machine_code import abi
from tools.native import IN_PLACE, INFO


def check(name: str, path: Path) -> list[str]:
    torch.ops.load_library(str(path))
    namespace = getattr(torch.ops, f"_attnmux_{name}")
    faults = [f"{path.name} registers no `{op}` op" for op in ("forward", "backward") if not hasattr(namespace, op)]
    print(f"{path.name} loads, and links to {', '.join(abi.needed_libraries(path))}")
    return faults + abi.find_faults(path)


if __name__ == "__main__":
    backends = json.loads((IN_PLACE / INFO).read_text())["backends"]
    faults = [fault for name, entry in backends.items() for fault in check(name, IN_PLACE / entry["library"])]
    sys.exit("\n".join(faults) or (None if backends else "no library was built"))
