"""A model inside torch's `context_parallel`, on two ranks, gives what one process does."""

import pytest
import torch
from tiny_models import LENGTH, build, tokens

pytest.importorskip("transformers")


def run_rank(rank, store):
    from torch.distributed.tensor.experimental import context_parallel

    import attnmux.integrations.transformers  # noqa: F401

    torch.distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    ids, positions = tokens("cpu")["input_ids"], torch.arange(LENGTH)[None].clone()
    with torch.no_grad():
        expected, model = build("llama")(ids)[0], build("llama", implementation="attnmux")
        with context_parallel(mesh, buffers=[ids, positions, expected], buffer_seq_dims=[1, 1, 1]):
            assert ids.shape[1] == LENGTH // 2
            for use_cache in (True, False):  # with no cache, transformers takes a share's gap for packing
                ours = model(ids, position_ids=positions, use_cache=use_cache)[0]
                torch.testing.assert_close(ours, expected, rtol=0, atol=1e-4)
    torch.distributed.destroy_process_group()


def test_a_llama_attends_across_the_ranks(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store",), nprocs=2)
