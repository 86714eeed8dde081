"""The calls into the vendor's libraries, through PyTorch. csrc/bindings/gpu/vendor.cpp decides when to make them."""

import contextlib
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from fusedops.native import forking

# The most that a GEMM takes for expanded weights, and again for sums that wait for their epilogue.
SCRATCH_BYTES = 128 << 20
_LEAST_ROWS_TO_EXPAND = 257  # As in csrc/bindings/gpu/vendor.cpp.

_ops = torch.library.Library("fusedops_vendor", "DEF")
_ops.define("quantize_rows(Tensor x) -> (Tensor, Tensor)")  # The bindings implement this one.

# With these, cuBLAS may add partial sums in 16 bits. The first two are on by default.
_ROUNDING_FLAGS = (
    "allow_bf16_reduced_precision_reduction", "allow_fp16_reduced_precision_reduction", "allow_fp16_accumulation",
)  # fmt: skip
_changing_flags = forking.new_lock()


class Library(IntEnum):
    """The libraries that only some GPUs have. Mirrors Library in csrc/bindings/gpu/vendor.cpp."""

    FP8_PRODUCT = 0
    GROUPED_PRODUCT = 1
    FLASH_ATTENTION = 2  # For sequences that have as many queries as keys.
    FLASH_ATTENTION_ONTO_CACHE = 3  # For those whose queries follow cached keys too.
    FLASH_ATTENTION_WITH_SINKS = 4  # Sinks need its log-sum-exp, whose layout on ROCm has varied between releases.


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
    if properties.major in (9, 10):  # Elsewhere PyTorch reads the group sizes on the host, which no graph can hold.
        available.add(Library.GROUPED_PRODUCT)
    return available


def multiplies_in_fp8(x: Tensor, outputs: int) -> bool:
    """Whether the library would multiply a 16-bit x, once that is in FP8, by an FP8 weight with whole-row scales."""
    fits = len(x) >= _LEAST_ROWS_TO_EXPAND and x.element_size() == 2 and x.shape[1] % 16 == outputs % 16 == 0
    return fits and Library.FP8_PRODUCT in libraries_of(x.device)


def _op(signature: str) -> Callable[[Callable[..., Any]], None]:
    def register(function: Callable[..., Any]) -> None:
        _ops.impl(_ops.define(function.__name__ + signature), function, "CompositeExplicitAutograd")

    return register


@_op("(Tensor like, int library) -> bool")
def is_available(like: Tensor, library: int) -> bool:
    return library in libraries_of(like.device)


@_op("(Tensor like) -> int")
def scratch_bytes(like: Tensor) -> int:
    return SCRATCH_BYTES


@_op("(Tensor(a!) out, Tensor x, Tensor weight) -> ()")
def product(out: Tensor, x: Tensor, weight: Tensor) -> None:
    if x.dtype == torch.float8_e4m3fn:
        # One scale for each operand is the form that every FP8 library has. The real scales are in our epilogue.
        one = torch.ones((), dtype=torch.float32, device=x.device)
        torch._scaled_mm(x, weight.T, one, one, out_dtype=out.dtype, out=out)
        return
    with summing_in_fp32():
        if out.dtype == x.dtype:
            torch.mm(x, weight.T, out=out)
        else:
            torch.mm(x, weight.T, out_dtype=out.dtype, out=out)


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


@_op("(Tensor x, Tensor weight, Tensor offsets) -> Tensor")
def grouped_product(x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    return torch._grouped_mm(x, weight.mT, offsets[1:])


@_op(
    "(Tensor q, Tensor keys, Tensor values, Tensor q_offsets, Tensor key_offsets, int max_queries, int max_keys,"
    " int window, float scale, Tensor? sinks) -> Tensor"
)
def attention(
    q: Tensor, keys: Tensor, values: Tensor, q_offsets: Tensor, key_offsets: Tensor, max_queries: int, max_keys: int,
    window: int, scale: float, sinks: Tensor | None,
) -> Tensor:  # fmt: skip
    """SDPA's flash kernel, in its form for packed sequences."""
    left, right = (window - 1, 0) if window < max_keys else (None, None)
    out, lse, *_ = torch.ops.aten._flash_attention_forward(
        q, keys, values, q_offsets, key_offsets, max_queries, max_keys, 0.0, True, False,
        scale=scale, window_size_left=left, window_size_right=right,
    )  # fmt: skip
    # A sink takes its share of the softmax and adds no value. The log-sum-exp is [heads, tokens].
    return out if sinks is None else out.mul_((lse.T - sinks).sigmoid()[:, :, None])
