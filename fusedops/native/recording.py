"""Replays a sequence of kernels without Python: as a graph on a GPU, and by its counterpart on the CPU."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class Recording:
    """Runs `function` once and records its kernels. A replay runs them again on the same memory.

    Only this package's ops are recorded, so `function` may use nothing else but views and empty allocations.
    A replay checks no arguments, not even the indices in tensors.
    """

    def __init__(self, function: Callable[[], Tensor]) -> None:
        ops = torch.ops.fusedops_recording
        self._address = ops.start()
        try:
            weakref.finalize(self, ops.free, self._address)
            self.result = function()
        finally:
            ops.stop()

    def replay(self) -> None:
        """Overwrites `result`."""
        torch.ops.fusedops_recording.replay(self._address)


class GraphRecording:
    """The same on a GPU, where PyTorch's own ops are recorded too. `function` runs twice, and must allow that."""

    def __init__(self, function: Callable[[], Any], device: torch.device) -> None:
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(device):
            function()  # Whatever is set up on first use cannot be set up during a capture.
            capture = torch.cuda.graph(self._graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local")
            # A capture makes state for the random generator, which later ones update outside inference mode.
            with torch.inference_mode(False), capture, torch.inference_mode():
                self.result = function()
        self.replay()

    def replay(self) -> None:
        self._graph.replay()
