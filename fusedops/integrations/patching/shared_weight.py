"""The packed weights of a patched model, which save and load as the float tensors that they replace."""

import itertools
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


class SharedWeight(torch.nn.Module):
    """The weights of layers that read the same input, one below another, so that one GEMM serves them all."""

    _float: Tensor  # Empty. It follows dtype casts, which a quantised weight does not.

    def __init__(self, weights: Sequence[Tensor], storage: Storage) -> None:
        super().__init__()
        parts = [packed_early.pop(weight) if weight in packed_early else storage.pack(weight) for weight in weights]
        self.storage, self.sizes = storage, [part.shape[-2] for part in parts]
        self.register_buffer("_float", weights[0].new_empty(0), persistent=False)
        self._hold(parts[0] if len(parts) == 1 else _stacked([part._unpacked() for part in parts]))

    def _hold(self, packed: PackedWeight) -> None:
        self.packed: PackedWeight
        vars(self)["packed"] = packed  # As a submodule, it would add its own keys to the state.

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "SharedWeight":
        super()._apply(fn, recurse)
        self.packed._apply(fn)
        if self.packed.quant is None and self.packed.dtype != self._float.dtype:
            self._hold(preshuffle(self.packed.unpack()[0].to(self._float.dtype)))
        return self

    def extra_repr(self) -> str:
        return self.packed.extra_repr()


class Part:
    """One layer's rows of a SharedWeight. It stands in for that layer's `weight`, as far as libraries look at one."""

    requires_grad = False

    _saved = WeakIdKeyDictionary()  # The Part that each tensor of a state came from.

    def __init__(self, matrix: SharedWeight, index: int = 0, *, is_tied: bool = False) -> None:
        self.matrix, self.index, self.is_tied = matrix, index, is_tied

    @property
    def packed(self) -> PackedWeight:
        """What the ops take, as `linear_cross_entropy` does a head's weight."""
        if len(self.matrix.sizes) > 1:
            raise RuntimeError("this weight is packed together with those of the layers that read the same input")
        return self.matrix.packed

    @property
    def shape(self) -> torch.Size:
        *experts, _, inputs = self.matrix.packed.shape
        outputs = self.matrix.sizes[self.index]
        return torch.Size((*experts, *((inputs, outputs) if self.matrix.storage.transposed else (outputs, inputs))))

    @property
    def dtype(self) -> torch.dtype:
        return self.matrix._float.dtype

    @property
    def device(self) -> torch.device:
        return self.matrix.packed.device

    @property
    def quant(self) -> str | None:
        return self.matrix.packed.quant

    @property
    def data(self) -> Tensor:
        raise RuntimeError(
            "a patched model's weights are packed, and cannot be changed in place. To merge an adapter, save it, and "
            "give it to fusedops.models.load(adapter=...) or to the unpatched model"
        )

    def dequantize(self) -> Tensor:
        """The real values, in fp32."""
        return self.matrix.storage.from_rows(self._stored(self.index).real()).contiguous()

    def save(self, destination: dict[str, Any], key: str) -> None:
        """Tied layers save the very same tensor, since that is how `save_pretrained` knows a tie."""
        earlier = (each for each in destination.values() if isinstance(each, Tensor) and self._saved.get(each) is self)
        tensor = next(earlier, None) if self.is_tied else None
        destination[key] = self.dequantize().to(self.dtype, copy=True) if tensor is None else tensor
        if self.is_tied:
            self._saved[destination[key]] = self

    def load(self, state: dict[str, Any], key: str, missing_keys: list[str], errors: list[str]) -> None:
        """Takes its key out of the state, of which `load_state_dict` hands each module a copy."""
        if key not in state:
            missing_keys.append(key)
            return
        try:
            self._assign(state.pop(key).detach())
        except ValueError as error:
            errors.append(f"{key}: {error}")

    def _assign(self, values: Tensor) -> None:
        """The other parts keep their exact codes."""
        check, count = Checker("patch"), len(self.matrix.sizes)
        check.shape("weight", values, self.shape, "that of the layer")
        values = values.to(self.device, self.dtype)
        if count == 1:
            self.matrix._hold(self.matrix.storage.pack(values))
            return
        own = quantize(values, self.quant, 32, check, "weight")
        self.matrix._hold(_stacked([own if index == self.index else self._stored(index) for index in range(count)]))

    def _stored(self, index: int) -> WeightRows:
        if len(self.matrix.sizes) == 1:
            return self.matrix.packed._unpacked()
        starts = [0, *itertools.accumulate(self.matrix.sizes)]
        return self.matrix.packed._unpacked(torch.arange(starts[index], starts[index + 1], device=self.device))
