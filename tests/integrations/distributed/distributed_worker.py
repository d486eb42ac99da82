"""One rank, as test_distributed.py starts it with torchrun. It prints the name of each passed check."""

import datetime
import os
import sys

import context_parallel_checks
import dtensor_checks
import sequence_checks
import torch
import torch.distributed as dist
from on_rank import DEVICE

CHECKS = vars(sequence_checks) | vars(dtensor_checks) | vars(context_parallel_checks)

if __name__ == "__main__":
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("gloo" if DEVICE == "cpu" else "nccl", timeout=datetime.timedelta(minutes=5))
    for name in sys.argv[2:]:
        CHECKS[f"check_{name}"](dist.get_rank(), dist.get_world_size())
        dist.barrier()
        if dist.get_rank() == 0:
            print(name, "passed", flush=True)
    dist.destroy_process_group()
