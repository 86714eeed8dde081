"""A pretend GPU, for the code above the kernels. It fakes `torch.cuda`, and none of our own classes.

Its tensors say `cuda:0` and keep their values on the host, where the emulator runs our kernels and the CPU runs
PyTorch's. It is as strict as a GPU: devices do not mix, a capture runs nothing and may not wait, and whatever a GPU
would not have written yet is garbage.
"""

from .cuda import machine
from .tensors import activity, device_kernels, launch

__all__ = ["activity", "device_kernels", "launch", "machine"]
