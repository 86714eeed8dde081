"""Moves a step's small arrays between the host and the device, without making the host wait for a GPU."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


class Upload:
    """Named int32 and fp32 arrays in one buffer on the device, so that they take one copy."""

    def __init__(self, arrays: Mapping[str, np.ndarray], device: torch.device) -> None:
        sizes = [array.size for array in arrays.values()]
        self._buffer = torch.empty(sum(sizes), dtype=torch.int32, device=device)
        self.tensors = {
            name: (part.view(torch.float32) if array.dtype == np.float32 else part).view(array.shape)
            for (name, array), part in zip(arrays.items(), self._buffer.split(sizes), strict=True)
        }
        self.refill(arrays)

    def refill(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Takes other arrays of the same names and shapes."""
        joined = torch.from_numpy(np.concatenate([arrays[name].reshape(-1).view(np.int32) for name in self.tensors]))
        if self._buffer.is_cuda:
            self._buffer.copy_(joined.pin_memory(), non_blocking=True)
        else:
            self._buffer.copy_(joined)


class Download:
    """Copies of tensors on their way to the host. The originals may be overwritten by later work on the device."""

    def __init__(self, *tensors: Tensor) -> None:
        self._copies = [tensor.to("cpu", non_blocking=tensor.is_cuda, copy=True) for tensor in tensors]
        self._done = torch.cuda.current_stream(tensors[0].device).record_event() if tensors[0].is_cuda else None

    def wait(self) -> list[Any]:
        """Each tensor as lists."""
        if self._done is not None:
            self._done.synchronize()
        return [copy.tolist() for copy in self._copies]
