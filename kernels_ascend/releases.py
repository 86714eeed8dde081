"""What differs between the releases of Triton-Ascend."""

import importlib
import inspect

import triton
import triton.language as tl

try:  # Release 3.2.1 moved Huawei's own functions out of `triton.language`.
    _extension = tl if hasattr(tl, "insert_slice") else importlib.import_module("triton.language.extra.cann.extension")
    insert_slice, extract_slice = _extension.insert_slice, _extension.extract_slice
except (ImportError, AttributeError) as error:
    raise ImportError(f"this Triton, {triton.__version__}, is not triton-ascend 3.2.0 or 3.2.1") from error

CAN_SATURATE = tl.constexpr("overflow_mode" in inspect.signature(tl.cast).parameters)


@triton.jit
def to_int8(x):
    """For values that fit. Where it can be, the compiler is told to saturate, since it only emulates wrapping."""
    return x.cast(tl.int8, overflow_mode="saturate") if CAN_SATURATE else x.to(tl.int8)
