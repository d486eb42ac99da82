import subprocess
import sys

from tools.native import ROOT

PROGRAM = """
import sys, torch

def forbidden(*arguments):
    sys.exit("importing attnmux reached for a GPU or a native library")

torch.cuda._lazy_init = torch.cuda.is_available = torch.cuda.device_count = torch.ops.load_library = forbidden
before = set(sys.modules)
import attnmux
print(*set(sys.modules) - before)
"""


def test_importing_touches_no_gpu_and_brings_in_nothing_heavy():
    result = subprocess.run([sys.executable, "-c", PROGRAM], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    modules = result.stdout.split()
    assert "attnmux" in modules
    assert [name for name in modules if name.partition(".")[0] not in ("attnmux", *sys.stdlib_module_names)] == []
