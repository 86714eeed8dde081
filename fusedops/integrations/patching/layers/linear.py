"""Linear layers and embeddings, whose weight may be a plain parameter or a frozen one."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fusedops.integrations.patching import speed
from fusedops.integrations.patching.frozen_weight import FrozenWeight
from fusedops.integrations.patching.overriding import Override, override, stock_class
from fusedops.integrations.patching.probing import Finding
from fusedops.ops.gemm import preshuffle_gemm


class HoldsWeights(Override):
    """Moves, casts, saves and loads any frozen weights among its parameters."""

    def _frozen_weights(self) -> dict[str, FrozenWeight]:
        parameters: dict[str, Any] = self._parameters
        return {name: weight for name, weight in parameters.items() if isinstance(weight, FrozenWeight)}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        frozen = self._frozen_weights()
        for weight in frozen.values():
            weight.follow(fn)
        self._parameters.update(dict.fromkeys(frozen))  # `fn` would give a dequantised copy of each.
        try:
            return super()._apply(fn, recurse)
        finally:
            self._parameters.update(frozen)  # type: ignore[arg-type]

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:
            for name, weight in self._frozen_weights().items():
                destination[prefix + name] = weight.for_state(destination)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *args: Any) -> None:
        """With `assign=True`, a float tensor would take the place of a packed one."""
        copies = {"assign_to_params_buffers": False} if self._frozen_weights() else {}
        super()._load_from_state_dict(state, prefix, metadata | copies, *args)


class Siblings:
    """Layers whose weights are packed together. The first to be called multiplies for all of them.

    They stay modules of their own, so that adapters and hooks can wrap each one.
    """

    def __init__(self, layers: list[Any]) -> None:
        self.layers = layers
        self.waiting: tuple[Tensor, dict[int, Tensor]] | None = None  # An input, and the results not yet taken.

    def are_intact(self) -> bool:
        """They are not once one of them has been thawed or given another weight."""
        weights = [layer._parameters.get("weight") for layer in self.layers]
        return all(isinstance(weight, FrozenWeight) and weight.matrix is weights[0].matrix for weight in weights)

    def bias(self) -> Tensor | None:
        return None if self.layers[0].bias is None else torch.cat([layer.bias for layer in self.layers])

    def result(self, x: Tensor, weight: FrozenWeight) -> Tensor:
        waiting, matrix = self.waiting, weight.matrix
        if waiting is None or waiting[0] is not x or weight.place not in waiting[1]:
            outputs = preshuffle_gemm(x, matrix.packed, bias=self.bias()).split_with_sizes(matrix.sizes, -1)
            # Autograd forbids changing one of several views in place, as an adapter may.
            waiting = x, dict(enumerate(output.clone() if output.requires_grad else output for output in outputs))
        others = {place: output for place, output in waiting[1].items() if place != weight.place}
        self.waiting = (x, others) if others else None
        return waiting[1][weight.place]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"waiting": None}


class Linear(HoldsWeights):
    weight: Any
    bias: Any
    _siblings: Siblings | None = None

    def forward(self, input: Tensor, loss_of: Callable[..., Tensor] | None = None) -> Tensor:
        """A head that is given `loss_of(x, weight, bias)` returns that in place of its logits.

        The loss is computed within this call because FSDP gathers a weight only for the call of its module.
        """
        weight = self.weight
        if loss_of is not None:
            return loss_of(input, weight.packed if isinstance(weight, FrozenWeight) else weight, self.bias)
        if not isinstance(weight, FrozenWeight):
            if speed.beats_blas(input, weight):
                return preshuffle_gemm(input, weight, bias=self.bias)
        elif len(weight.matrix.sizes) == 1:
            return preshuffle_gemm(input, weight.matrix.packed, bias=self.bias)
        elif self._siblings is not None and self._siblings.are_intact():
            return self._siblings.result(input, weight)
        else:
            whole = preshuffle_gemm(input, weight.matrix.packed).split_with_sizes(weight.matrix.sizes, -1)
            return whole[weight.place].clone() if self.bias is None else whole[weight.place] + self.bias
        return super().forward(input)


class Conv1D(HoldsWeights):
    """GPT-2's linear layer, whose weight is transposed."""

    weight: Any
    bias: Any

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(self.weight, FrozenWeight):
            return preshuffle_gemm(x, self.weight.packed, bias=self.bias)
        return super().forward(x)


class Embedding(HoldsWeights):
    weight: Any

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if isinstance(weight, FrozenWeight):
            return weight.packed.rows(input).to(weight.matrix.dtype)
        return super().forward(input)


def convert(module: Any) -> Iterator[Finding]:
    if isinstance(module, torch.nn.Linear) and stock_class(module).forward is torch.nn.Linear.forward:
        override(module, Linear)
        yield Finding("linear", "preshuffle_gemm, while decoding", _why_left)


def _why_left(module: Any) -> str | None:
    return speed.why_slower(lambda like: like.is_cpu, module)
