"""The CPU's threads: the one parallel region of a replay, and forking."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fusedops
from fusedops import native
from fusedops.native.recording import Recording


@pytest.mark.parametrize("threads", [1, 2, 24])
def test_a_replay_gives_the_same_bits_however_many_threads_share_the_cores(set_threads, threads):
    x, weight = torch.randn(3, 512), fusedops.preshuffle(torch.randn(1024, 512) / 16)

    def layers():
        hidden = x
        for _ in range(20):
            hidden = fusedops.swiglu_gemm(fusedops.rms_norm(hidden), weight)
        return hidden

    recording = Recording(layers)
    for _ in range(10):
        x.normal_()
        set_threads(threads)
        assert recording.replay()
        set_threads(1)
        assert torch.equal(recording.result, layers())


FORK = """
import os, signal, sys, torch, fusedops
torch.set_num_threads(3)
x, weight = torch.randn(4, 512), fusedops.preshuffle(torch.randn(2048, 512))
model = fusedops.models.load(sys.argv[1])
run = lambda: (fusedops.preshuffle_gemm(x, weight).tolist(), model.generate([[1, 2]], 5), torch.get_num_threads())
expected = run()
child = os.fork()
signal.alarm(60)
assert run() == expected
if not child:
    os._exit(0)  # As multiprocessing's children do. After set_num_threads, torch alone can hang in an ordinary exit.
assert os.waitpid(child, 0)[1] == 0
"""


def test_a_process_can_fork_after_it_has_run_kernels(tiny):
    subprocess.run([sys.executable, "-c", FORK, tiny], check=True)


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="compares with Linux's list")
def test_the_instruction_sets_are_those_that_the_system_lists():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {
        "avx2": "avx2",
        "avx_vnni": "avx_vnni",
        "avx512": "avx512bw",
        "neon_dot": "asimddp",
        "neon_i8mm_bf16": "i8mm",
    }
    needs |= {"avx512_vnni": "avx512_vnni", "avx512_bf16": "avx512_bf16"}
    found = set(native.cpu_isas())
    assert found - {"amx"} == {"portable", *(isa for isa, flag in needs.items() if flag in flags)}
    assert "amx" not in found or "amx_bf16" in flags  # The system may refuse it.
