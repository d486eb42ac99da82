from dataclasses import replace

import pytest
import torch

from attnmux.cli._bench import cells, contenders
from attnmux.cli._bench.rows import measure
from attnmux.cli._bench.workload import Workload


@pytest.mark.parametrize("name", ["paged16-ragged", "cost-fp8-cache", "cost-vllm-v2"])
def test_a_paged_cell_is_judged_and_counts_the_bytes_in_use(name):
    cell = replace(cells.select([name])[0], batch=3, keys=160, head_dim=16, value_dim=16)
    work, ours = Workload.create(cell, torch.device("cpu")), contenders.ours()
    row = measure(work, cells.FORWARD, [ours, contenders.plain(ours), contenders.PEERS["torch"]], rounds=1)
    statuses = [result.status for result in (*row.ours.values(), *row.peers.values())]
    assert statuses == ["ok", "ok", "refused"] and row.ours["attnmux"].accuracy
    keys, entry_bytes = {"paged16-ragged": (16 + 23 + 160, 4), "cost-fp8-cache": (480, 1)}.get(name, (480, 4))
    assert work.cache_bytes() == keys * 8 * 32 * entry_bytes
