"""Which of the vendor's libraries a GPU has, and the calls into them, through PyTorch."""

import contextlib
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from fusedops.native import forking

# With these, cuBLAS may add partial sums in 16 bits. The first two are on by default.
_ROUNDING_FLAGS = (
    "allow_bf16_reduced_precision_reduction", "allow_fp16_reduced_precision_reduction", "allow_fp16_accumulation",
)  # fmt: skip
_changing_flags = forking.new_lock()

# Before this release, `addmm` takes a residual only in the dtype of its operands.
ADDS_TO_FP32 = TorchVersion(torch.__version__) >= "2.11.0.dev0"


class Library(Enum):
    """The libraries that only some GPUs have."""

    FP8_PRODUCT = auto()
    BLOCK_FP8_PRODUCT = auto()  # With a scale for each 128 inputs.
    GROUPED_PRODUCT = auto()
    FLASH_ATTENTION = auto()  # For sequences that have as many queries as keys.
    FLASH_ATTENTION_ONTO_CACHE = auto()  # For those whose queries follow cached keys too.
    FLASH_ATTENTION_WITH_SINKS = auto()  # Sinks need its log-sum-exp, whose layout on ROCm has varied between releases.
    CUDNN_ATTENTION = auto()


def libraries_of(device: torch.device) -> set[Library]:
    properties = torch.cuda.get_device_properties(device)
    available = {Library.FLASH_ATTENTION} if torch.backends.cuda.is_flash_attention_available() else set()
    if torch.version.hip:
        # Before gfx950, AMD's FP8 is another format. AOTriton may align a mask or a window with the first key.
        return available | ({Library.FP8_PRODUCT} if properties.gcnArchName.startswith("gfx950") else set())
    if available:
        available |= {Library.FLASH_ATTENTION_ONTO_CACHE, Library.FLASH_ATTENTION_WITH_SINKS}
    if (properties.major, properties.minor) >= (8, 9):
        available.add(Library.FP8_PRODUCT)
    if properties.major == 9 and tuple(map(int, str(torch.version.cuda).split("."))) >= (12, 9):
        available.add(Library.BLOCK_FP8_PRODUCT)
    if properties.major in (9, 10):
        # On other GPUs PyTorch reads the groups' sizes on the host, which no CUDA graph can hold.
        available.add(Library.GROUPED_PRODUCT)
        if torch.backends.cudnn.is_available() and torch.backends.cuda.cudnn_sdp_enabled():
            available.add(Library.CUDNN_ATTENTION)
    return available


def product(out: Tensor, x: Tensor, weight: Tensor, residual: Tensor | None = None) -> None:
    """Writes `x @ weight.T + residual`. The residual has the dtype of `out`, and may be `out` itself."""
    wider: dict[str, Any] = {} if out.dtype == x.dtype else {"out_dtype": out.dtype}
    with summing_in_fp32():
        if residual is None:
            torch.mm(x, weight.T, **wider, out=out)
        else:
            torch.addmm(residual, x, weight.T, **wider, out=out)


def fp8_product(out: Tensor, x: Tensor, weight: Tensor) -> None:
    """One scale for each operand is the form that every FP8 library has. The real scales are in our epilogue."""
    one = torch.ones((), dtype=torch.float32, device=x.device)
    torch._scaled_mm(x, weight.T, one, one, out_dtype=out.dtype, out=out)


def block_fp8_product(out: Tensor, x: Tensor, weight: Tensor, x_scales: Tensor, weight_scales: Tensor) -> None:
    """The scales are `[K / 128, rows]` for both operands, each of which has a multiple of four rows."""
    x_scales, weight_scales = (each.clone(memory_format=torch.contiguous_format) for each in (x_scales, weight_scales))
    torch._scaled_mm(x, weight.T, x_scales.T, weight_scales, out_dtype=out.dtype, out=out)


@contextlib.contextmanager
def summing_in_fp32() -> Iterator[None]:
    """PyTorch has only process-wide flags for this. Another thread's product may be more exact for that moment."""
    flags = torch.backends.cuda.matmul
    with _changing_flags:
        switched_on = [name for name in _ROUNDING_FLAGS if getattr(flags, name)]
        try:
            for name in switched_on:
                setattr(flags, name, False)
            yield
        finally:
            for name in switched_on:
                setattr(flags, name, True)
