"""How much memory the decoder takes to be free, and how much of its cache it commits."""

import psutil
import pytest
import torch

from fusedops.models import cgroups, devices
from fusedops.models.layers import state

GIB = 1 << 30


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/slurm/job_7/step_0",
            "sys/fs/cgroup/slurm/job_7/step_0/memory.max": "max",
            "sys/fs/cgroup/slurm/job_7/memory.max": 65 * GIB,
            "sys/fs/cgroup/slurm/job_7/memory.stat": f"anon {64 * GIB}\nfile {GIB}",
        },
        {
            "proc/self/cgroup": "5:cpu,cpuacct:/\n4:memory:/slurm/job_7",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": 2**63 - 4096,
            "sys/fs/cgroup/memory/slurm/job_7/memory.limit_in_bytes": 65 * GIB,
            "sys/fs/cgroup/memory/slurm/job_7/memory.stat": f"total_rss {64 * GIB}",
        },
        {
            "proc/self/cgroup": "0::/a/path/on/the/host",
            "sys/fs/cgroup/memory.high": 65 * GIB,
            "sys/fs/cgroup/memory.stat": f"anon {64 * GIB}",
        },
    ],
    ids=["Slurm", "Slurm with version 1", "a container"],
)
def test_a_limit_on_a_control_group(tmp_path, monkeypatch, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    assert devices.free_bytes(torch.device("cpu")) == GIB


@pytest.mark.parametrize("is_pool", [False, True])
def test_deterministic_algorithms_commit_none_of_the_cache(is_pool):
    declarations, capacity = [[state.PerToken(8, 128, torch.float32)]], state.Capacity(8192, 32)
    before = psutil.Process().memory_info().rss
    torch.use_deterministic_algorithms(True)
    try:
        held = state.allocate(declarations, capacity, torch.device("cpu"), is_pool=is_pool)
    finally:
        torch.use_deterministic_algorithms(False)
    assert held[0][0].nbytes == GIB > 4 * (psutil.Process().memory_info().rss - before)


@pytest.mark.parametrize(("written", "most"), [(64 << 10, 64 << 10), (5 << 20, 6 << 20)])
def test_the_cache_commits_little_more_than_is_written(written, most):
    declarations, capacity = [[state.PerToken(1, 1, torch.int8)]] * 32, state.Capacity(1 << 20, 32)
    layers = state.allocate(declarations, capacity, torch.device("cpu"), is_pool=True)
    before = psutil.Process().memory_info().rss
    for (tensor,) in layers:
        tensor.view(-1)[:written] = 1
    assert psutil.Process().memory_info().rss - before <= len(layers) * most + (8 << 20)


def test_a_short_row_commits_little_of_a_long_page():
    layers = state.allocate([[state.PerToken(8, 128, torch.int8)]] * 8, state.Capacity(1, 1 << 15), torch.device("cpu"))
    before = psutil.Process().memory_info().rss
    for (tensor,) in layers:
        tensor[:, :, :10] = 1
    assert psutil.Process().memory_info().rss - before <= 8 << 20
