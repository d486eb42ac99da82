"""attnmux.distributed and DTensors, on ranks started by torchrun. The checks are in *_checks.py."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import attnmux
import attnmux.distributed

WORKER = Path(__file__).with_name("distributed_worker.py")
CHECKS = ("layouts", "ring_and_ulysses", "large_scores", "subgroups", "dropout", "disagreements", "dtensors")
CHECKS += ("context_parallel", "documents", "windows_and_sinks", "padding", "transfers", "bad_documents")
ON_TWO_RANKS = ("dtensors_with_the_rest", "compiled_caller", "replicas_drop_alike", "autocast_and_save_lists")
ON_TWO_RANKS += tuple(f"context_parallel_{part}" for part in ("under_activate", "compiled", "refusals", "llama"))
CHECKS_BY_RANKS = {2: (*CHECKS, *ON_TWO_RANKS), 4: CHECKS}


@functools.cache
def torchrun(device, ranks, checks):
    paths = [str(Path(attnmux.__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(paths),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    command = [sys.executable, *launcher, str(WORKER), device, *checks]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)


@pytest.mark.parametrize("ranks, check", [(ranks, check) for ranks in (2, 4) for check in CHECKS_BY_RANKS[ranks]])
def test_on_gloo(ranks, check):
    done = torchrun("cpu", ranks, CHECKS_BY_RANKS[ranks])
    assert f"{check} passed" in done.stdout.splitlines(), done.stderr[-6000:]


@pytest.mark.gpu
def test_on_nccl():
    ranks = max(count for count in (1, 2, 4) if count <= torch.cuda.device_count())
    done = torchrun("cuda", ranks, CHECKS if ranks > 1 else ("ring_and_ulysses", "dropout", "context_parallel"))
    assert done.returncode == 0, done.stdout + done.stderr[-6000:]


def test_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        attnmux.distributed.ring_attention(*torch.zeros(3, 1, 1, 4, 8))
