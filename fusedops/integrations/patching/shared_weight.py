"""The packed weights of a patched model, which save and load as the float tensors that they replace."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops.checker import Checker
from fusedops.weights.formats import WeightRows, joined
from fusedops.weights.packed_weight import PackedWeight, preshuffle
from fusedops.weights.quantizers import quantize


class SharedWeight(torch.nn.Module):
    """The weights of layers that read the same input, one below another, so that one GEMM serves them all."""

    _float: Tensor  # Empty. It follows dtype casts, which a quantised weight does not.

    def __init__(self, weights: Sequence[Tensor], quant: str | None) -> None:
        super().__init__()
        self.sizes = [weight.shape[-2] for weight in weights]
        self.register_buffer("_float", weights[0].new_empty(0), persistent=False)
        self._hold(preshuffle(weights[0] if len(weights) == 1 else torch.cat(list(weights)), quant=quant))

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

    def __init__(self, matrix: SharedWeight, index: int = 0) -> None:
        self.matrix, self.index = matrix, index

    @property
    def shape(self) -> torch.Size:
        *experts, _, inputs = self.matrix.packed.shape
        return torch.Size((*experts, self.matrix.sizes[self.index], inputs))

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
        return self._stored(self.index).real().contiguous()

    def save(self, destination: dict[str, Any], key: str) -> None:
        destination[key] = self.dequantize().to(self.dtype, copy=True)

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
            self.matrix._hold(preshuffle(values, quant=self.quant))
            return
        own = quantize(values, self.quant, 32, check, "weight")
        rows = joined([own if index == self.index else self._stored(index) for index in range(count)])
        self.matrix._hold(PackedWeight(rows.values.shape[:1], lambda i, j: rows.map(lambda tensor: tensor[i:j])))

    def _stored(self, index: int) -> WeightRows:
        if len(self.matrix.sizes) == 1:
            return self.matrix.packed._unpacked()
        starts = [0, *itertools.accumulate(self.matrix.sizes)]
        return self.matrix.packed._unpacked(torch.arange(starts[index], starts[index + 1], device=self.device))
