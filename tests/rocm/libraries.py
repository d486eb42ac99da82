import ctypes
import subprocess
from pathlib import Path

from tests import emulator


def load_under_emulation(folder, toolchain, scratch):
    """Loads the native libraries in `folder` over the stand-in runtime, with CPU tensors passing for the GPU's."""
    shim = scratch / "libtorch_hip.so"
    compiler = [toolchain / "llvm/bin/clang++", "-shared", "-fPIC", f"-Wl,-soname,{shim.name},--no-as-needed"]
    inputs = [Path(__file__).with_name("torch_gpu.cpp"), emulator.load_runtime()._name, *folder.glob("*.so")]
    subprocess.run([*compiler, *inputs, f"-Wl,-rpath,{folder}", "-o", shim], check=True)
    ctypes.CDLL(str(shim))
