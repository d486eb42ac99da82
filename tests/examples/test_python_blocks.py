"""Every Python block in the manual runs. A page's blocks are one program, which makes its own assertions."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^( *)```py(?:thon)?\n(.*?)^\1```", re.DOTALL | re.MULTILINE)
PAGES = {
    str(page.relative_to(ROOT)): text
    for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
    if BLOCK.search(text := page.read_text(encoding="utf-8"))
}
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


def program(text: str) -> str:
    """The blocks, on the lines that they have in the page, so that a traceback's numbers hold there."""
    source = ""
    for block in BLOCK.finditer(text):
        source += "\n" * (text.count("\n", 0, block.start(2)) - source.count("\n"))
        source += re.sub(rf"^{block[1]}", "", block[2], flags=re.MULTILINE)
    return source


def run(text: str, folder: Path, gpu: bool = False) -> subprocess.CompletedProcess[str]:
    """In a process of its own, since pages call `activate`, stand in for flash-attn and start ranks."""
    script = folder / "page.py"
    script.write_text(program(text), encoding="utf-8")
    paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "GLOO_SOCKET_IFNAME": "lo"}
    if not gpu:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    launcher = TORCHRUN if "init_process_group" in text else []
    command = [sys.executable, *launcher, str(script)]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900)


@pytest.mark.parametrize("page", PAGES)
def test_a_page_runs(page, tmp_path):
    done = run(PAGES[page], tmp_path)
    if "from_pretrained" in PAGES[page] and "\nOSError: " in done.stderr and not os.environ.get("CI"):
        pytest.skip(f"its model could not be loaded: {done.stderr[-300:]}")
    assert done.returncode == 0, done.stderr[-6000:]
    for shown in re.findall(r"like this:\n\n```text\n(.*?)```", PAGES[page], re.DOTALL):
        assert shown in done.stdout


@pytest.mark.gpu
@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if '"cuda"' in program(text)])
def test_a_page_runs_on_a_gpu(page, tmp_path):
    done = run(PAGES[page], tmp_path, gpu=True)
    assert done.returncode == 0, done.stderr[-6000:]


def test_a_failing_block_is_reported_at_its_line(tmp_path):
    done = run("# Title\n\n```python\nx = 1\n```\n\n* An item:\n  ```python\n  assert x == 2\n  ```\n", tmp_path)
    assert done.returncode == 1 and "line 9" in done.stderr and "AssertionError" in done.stderr
