"""`attnmux run`, and what a plain import leaves alone, in processes of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import attnmux
from attnmux.cli import main

SCRIPT = """
import sys, threading, time
import torch
from flash_attn import flash_attn_func
from neighbour import attention

x = torch.randn(1, 2, 8, 16)
attention(x, x, x)
flash_attn_func(x, x, x)
attention(x, x, x, x[..., :8] > 0)
flash_attn_func(x, x, x, softcap=9.0)
with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
    attention(x, x, x)
threading.Thread(target=lambda: (time.sleep(0.2), attention(x, x, x))).start()
print(__name__, sys.argv[1:])
sys.exit(3)
"""


def python(folder, *arguments):
    paths = [str(Path(attnmux.__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    return subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)


def test_script_gets_its_arguments_and_status_and_a_report(tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job" / "script.py").write_text(SCRIPT)
    (tmp_path / "job" / "neighbour.py").write_text(
        "from torch.nn.functional import scaled_dot_product_attention as attention"
    )
    done = python(tmp_path, "-m", "attnmux", "run", "--flash-attn", "job/script.py", "--help", "--", "-m")
    assert (done.returncode, done.stdout) == (3, "__main__ ['--help', '--', '-m']\n"), done.stderr
    assert done.stderr.splitlines()[-7:] == [
        "attnmux served 4 calls",
        "        3  torch",
        "        1  math",
        "1 call fell back to math:",
        "  torch: does not support softcap",
        "1 call stayed with PyTorch: attnmux has only math for it (torch: does not support bool masks)",
        "1 call stayed with PyTorch: torch's fused kernels are turned off, as by sdpa_kernel(SDPBackend.MATH)",
    ]


def test_with_a_precision_the_report_says_which_calls_did_not_get_it(tmp_path):
    (tmp_path / "script.py").write_text(
        "import attnmux, torch\n"
        "qkv, attend = torch.randn(3, 1, 2, 40, 16).bfloat16(), torch.nn.functional.scaled_dot_product_attention\n"
        "attend(*qkv)\n"
        "with attnmux.backends.sdpa_kernel('math'):\n"
        "    assert torch.equal(attend(*qkv), attnmux.scaled_dot_product_attention(*qkv, precision='8bit'))\n"
    )
    done = python(tmp_path, "-m", "attnmux", "run", "--precision", "8bit", "script.py")
    assert done.returncode == 0, done.stderr
    assert done.stderr.splitlines()[-1] == "1 call did not run in 8 bits: torch has no 8-bit kernels"


def test_a_module_that_raises_keeps_its_traceback(tmp_path):
    (tmp_path / "job.py").write_text("raise KeyError(__name__)")
    done = python(tmp_path, "-m", "attnmux", "run", "-m", "job")
    assert done.returncode == 1
    assert done.stderr.splitlines()[-2:] == ["KeyError: '__main__'", "attnmux served 0 calls"]


@pytest.mark.parametrize(
    "words, message",
    [([], "name the script"), (["absent.py"], "cannot read the script"), (["-m", "absent.part"], "there is no module")],
)
def test_bad_arguments(words, message, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(SystemExit) as stopped:
        main(["run", *words])
    assert stopped.value.code == 2 and message in capsys.readouterr().err


def test_importing_changes_nothing(tmp_path):
    code = """
import sys, torch
def state():
    op = torch._C._dispatch_dump("aten::scaled_dot_product_attention")
    function = torch.nn.functional.scaled_dot_product_attention
    return op, function, torch.backends.mha.get_fastpath_enabled(), [*sys.meta_path]
before = state()
import attnmux, attnmux.compat.flash_attn
assert state() == before and torch.nn.attention.current_flash_attention_impl() is None
print([name for name in ("transformers", "diffusers", "flash_attn", "torch._dynamo") if name in sys.modules])
"""
    done = python(tmp_path, "-c", code)
    assert (done.returncode, done.stdout) == (0, "[]\n"), done.stderr
