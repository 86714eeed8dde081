"""Times rivals on a GPU, with events, and measures what it can do."""

import functools

import torch

from fusedops.bench.timing import Machine, Probe, Run
from fusedops.native.recording import Graph

_PRODUCT_SIZE = 8192


class Gpu(Machine):
    """Its limits are what PyTorch's own sum and bf16 product reach on large tensors."""

    @property
    def arithmetic(self) -> str:
        return "matmul"

    def describe(self) -> str:
        return torch.cuda.get_device_name(self.device)

    def beyond_cache_bytes(self) -> int:
        return max(1 << 30, 8 * torch.cuda.get_device_properties(self.device).L2_cache_size)

    def seconds(self, run: Run) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        run()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    def prepared(self, run: Run) -> Run:
        """As a graph, for every rival alike: launching a small op from Python takes longer than running it."""
        run()
        return Graph(run, self.device).replay

    def _make_probes(self) -> tuple[Probe, Probe]:
        torch.cuda.set_device(self.device)
        buffer = torch.ones(self.beyond_cache_bytes() // 4, device=self.device)
        matrix = torch.randn(_PRODUCT_SIZE, _PRODUCT_SIZE, dtype=torch.bfloat16, device=self.device)
        probes = (
            Probe(buffer.sum, buffer.nbytes),
            Probe(functools.partial(torch.mm, matrix, matrix.T), 2 * _PRODUCT_SIZE**3),
        )
        for probe in probes:
            probe.run()
        return probes
