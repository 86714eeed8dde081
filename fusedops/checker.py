"""Argument checks. The wording matches csrc/bindings/checker.cpp, and the tests hold both to it."""

import os
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from fusedops.dtypes import FLOAT_DTYPES


def is_strict() -> bool:
    """Whether it is an error to leave a kernel out, or to fall back to plain PyTorch."""
    return os.environ.get("FUSEDOPS_STRICT", "") not in ("", "0")


def describe(part: Any) -> str:
    """A tensor is shown by its shape."""
    if isinstance(part, Tensor):
        part = part.shape
    if isinstance(part, (tuple, list)):
        return str(list(part))
    if isinstance(part, torch.dtype):
        return str(part).removeprefix("torch.")
    return f"{part:g}" if isinstance(part, float) else str(part)


class Checker:
    """Messages are put together only on failure: formatting a symbolic size would fix its value."""

    def __init__(self, op: str) -> None:
        self.op = op

    def fail(self, *parts: Any) -> NoReturn:
        raise ValueError(f"{self.op}: {''.join(map(describe, parts))}")

    def that(self, condition: Any, *parts: Any) -> None:
        if not condition:
            self.fail(*parts)

    def rank(self, name: str, tensor: Tensor, rank: int, layout: str) -> None:
        self.that(tensor.dim() == rank, name, " must have shape ", layout, ", got ", tensor)

    def shape(self, name: str, tensor: Tensor, expected: Sequence[int], why: str) -> None:
        matches = tuple(tensor.shape) == tuple(expected)
        self.that(matches, name, " must have shape ", expected, " (", why, "), got ", tensor)

    def dtype(self, name: str, given: torch.dtype, allowed: Sequence[torch.dtype]) -> torch.dtype:
        if given not in allowed:
            self.fail(name, " must be ", " or ".join(map(describe, dict.fromkeys(allowed))), ", got ", given)
        return given

    def out_dtype(self, given: torch.dtype | None, absent: torch.dtype) -> torch.dtype:
        return absent if given is None else self.dtype("out_dtype", given, FLOAT_DTYPES)

    def tensor(
        self, name: str, tensor: Tensor | None, expected: Sequence[int], why: str, allowed: Sequence[torch.dtype]
    ) -> None:
        """Both shape and dtype, for an argument that may be absent."""
        if tensor is not None:
            self.shape(name, tensor, expected, why)
            self.dtype(name, tensor.dtype, allowed)

    # The checks below need real tensors, so they do not belong in a fake.

    def indices(self, name: str, values: Tensor | None, low: int | None, high: int | None) -> None:
        """Accelerators would have to synchronise for this, so they skip it."""
        if values is None or not values.is_cpu:
            return
        values = values.long()
        bad = values[values != values.clamp(low, high)]
        if bad.numel():
            one_sided = f"at most {high}" if low is None else f"at least {low}"
            self.fail(
                name, " must be ", one_sided if None in (low, high) else f"from {low} to {high}", ", got ", int(bad[0])
            )

    def starts(self, name: str, offsets: Tensor, tokens: int) -> None:
        """That the offsets of sequences rise from 0 to at most `tokens`."""
        if offsets.is_cpu:
            self.that(offsets[0] == 0, name, " must begin with 0, got ", int(offsets[0]))
            for bad in offsets[1:][(offsets.diff() < 0) | (offsets[1:] > tokens)].tolist():
                self.fail(name, " must not decrease and must be from 0 to ", tokens, ", got ", bad)

    def storage(self, name: str, tensor: Tensor) -> None:
        """That it still has its memory, which FSDP and offloading take away by resizing the storage to 0."""
        if tensor.numel():
            last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            needed = (tensor.storage_offset() + last + 1) * tensor.element_size()
            held = tensor.untyped_storage().nbytes()
            self.that(
                held >= needed, f"{name} must have {needed} bytes of storage, got {held}; it was freed or resized"
            )

    def writable(self, name: str, tensor: Tensor) -> None:
        rest = _address_array(tensor)
        while rest.size and rest.ndim:
            # Two elements that coincide differ first in some dimension, and one may as well be 0 there.
            if np.shares_memory(rest[:1], rest[1:]):
                self.fail(name, " must not overlap itself, got shape ", tensor, " with strides ", tensor.stride())
            rest = rest[0, ...]

    def apart(self, name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
        overlap = np.shares_memory(_address_array(tensor), _address_array(other))
        self.that(not overlap, name, " must not overlap ", other_name, ", but they share memory")


def _address_array(tensor: Tensor) -> np.ndarray:
    """An array with the tensor's addresses, for NumPy's exact overlap test. It must never be read."""
    if tensor.numel() == 0:
        return np.empty(0)
    size = tensor.element_size()
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"<i{size}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * size for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
