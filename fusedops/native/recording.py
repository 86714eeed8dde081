"""Replays a sequence of CPU kernels without Python: the CPU's counterpart of a CUDA graph."""

import weakref
from collections.abc import Callable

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
