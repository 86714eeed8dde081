"""The packed data behind one frozen weight, or behind several that one GEMM reads."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fusedops.checker import Checker
from fusedops.weights.formats import WeightRows, joined
from fusedops.weights.packed_weight import PackedWeight, preshuffle
from fusedops.weights.quantizers import quantize


class Storage(NamedTuple):
    """How a weight is to be packed, and how its own layout differs from `[..., N, K]`."""

    quant: str | None
    transposed: bool = False
    interleaved: bool = False  # Its gate and up alternate, where ours has the gate's rows first.

    def to_rows(self, weight: Tensor) -> Tensor:
        rows = weight.mT if self.transposed else weight
        return rows.unflatten(-2, (-1, 2)).transpose(-3, -2).flatten(-3, -2) if self.interleaved else rows

    def from_rows(self, rows: Tensor) -> Tensor:
        rows = rows.unflatten(-2, (2, -1)).transpose(-3, -2).flatten(-3, -2) if self.interleaved else rows
        return rows.mT if self.transposed else rows

    def pack(self, weight: Tensor) -> PackedWeight:
        return preshuffle(self.to_rows(weight.detach()), quant=self.quant)


# While a checkpoint loads, a parameter that takes no memory stands for each weight that is packed already.
packed_early = WeakIdKeyDictionary()


def _stacked(parts: Sequence[WeightRows]) -> PackedWeight:
    rows = joined(list(parts))
    return PackedWeight(rows.values.shape[:1], lambda i, j: rows.map(lambda tensor: tensor[i:j]))


class SharedWeight:
    """The weights of layers that read the same input, one below another. A weight's place is its index among them."""

    def __init__(self, weights: Sequence[Tensor], storage: Storage) -> None:
        parts = [packed_early.pop(weight) if weight in packed_early else storage.pack(weight) for weight in weights]
        self.storage, self.sizes = storage, [part.shape[-2] for part in parts]
        self.dtype = weights[0].dtype  # It follows casts, which a quantised weight does not.
        self.packed = parts[0] if len(parts) == 1 else PackedWeight._stacked(parts)

    def flattened(self) -> tuple[list[str], Any]:
        """The names of the packed buffers, and all else that `unflattened` needs, which holds no tensor."""
        names, packing = self.packed._flattened()
        return names, (self.storage, tuple(self.sizes), self.dtype, packing)

    @classmethod
    def unflattened(cls, buffers: dict[str, Tensor], description: Any) -> "SharedWeight":
        matrix = cls.__new__(cls)
        matrix.storage, sizes, matrix.dtype, packing = description
        matrix.sizes, matrix.packed = list(sizes), PackedWeight._unflattened(buffers, packing)
        return matrix

    def shape(self, place: int) -> tuple[int, ...]:
        *experts, _, inputs = self.packed.shape
        outputs = self.sizes[place]
        return (*experts, inputs, outputs) if self.storage.transposed else (*experts, outputs, inputs)

    def follow(self, fn: Callable[[Tensor], Tensor]) -> None:
        """Moves or casts the weights, as `Module._apply` does a tensor."""
        self.dtype = fn(torch.empty(0, dtype=self.dtype, device=self.packed.device)).dtype
        self.packed._apply(fn)
        if self.packed.quant is None and self.packed.dtype != self.dtype:
            self.packed = preshuffle(self.packed.unpack()[0].to(self.dtype))

    def values(self, place: int) -> Tensor:
        """One weight's real values, in fp32 and in its own layout."""
        return self.storage.from_rows(self._stored(place).real()).clone(memory_format=torch.contiguous_format)

    def rows(self, place: int, ids: Tensor) -> Tensor:
        """Some rows of a matrix that is not transposed, in fp32. Only those are read."""
        return self.packed._unpacked(ids + sum(self.sizes[:place])).real()

    def assign(self, place: int, values: Tensor) -> None:
        """Packs new values for one weight. The others keep their exact codes."""
        if len(self.sizes) == 1:
            self.packed = self.storage.pack(values)
            return
        own = quantize(values, self.packed.quant, 32, Checker("patch"), "weight")
        self.packed = _stacked([own if each == place else self._stored(each) for each in range(len(self.sizes))])

    def _stored(self, place: int) -> WeightRows:
        if len(self.sizes) == 1:
            return self.packed._unpacked()
        return self.packed._unpacked(
            torch.arange(self.sizes[place], device=self.packed.device) + sum(self.sizes[:place])
        )
