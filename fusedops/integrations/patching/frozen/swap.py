"""One packing of weights. All are chosen before any is made, so that a loader can learn which will be packed."""

from typing import Any, NamedTuple

import torch

from fusedops.integrations.patching.frozen_weight import FrozenWeight
from fusedops.integrations.patching.layers import linear
from fusedops.integrations.patching.overriding import override
from fusedops.integrations.patching.shared_weight import SharedWeight, Storage


class Swap(NamedTuple):
    """It knows modules only by name, since a reference would keep their float weights alive."""

    kind: str
    op: str
    names: tuple[str, ...]  # The modules. Unless they are joined, they are tied to one weight.
    storages: dict[str, Storage]  # By the name of the parameter within each module.
    is_joined: bool = False  # They read the same input, so that one GEMM serves them all.

    @property
    def weights(self) -> dict[str, Storage]:
        return {f"{name}.{own}": storage for name in self.names for own, storage in self.storages.items()}

    def apply(self, model: Any) -> None:
        layers = [model.get_submodule(name) for name in self.names]
        for own, storage in self.storages.items():
            if self.is_joined:
                matrix = SharedWeight([getattr(layer, own) for layer in layers], storage)
                weights = [FrozenWeight(matrix, place) for place in range(len(layers))]
            else:
                weights = [FrozenWeight(SharedWeight([getattr(layers[0], own)], storage))] * len(layers)
                vars(weights[0])["_is_tied"] = len(layers) > 1
            for layer, weight in zip(layers, weights, strict=True):
                setattr(layer, own, weight)
        siblings = linear.Siblings(layers)
        for layer in layers:
            if self.is_joined:
                layer._siblings = siblings
            if not isinstance(layer, linear.HoldsWeights):
                override(layer, linear.Embedding if isinstance(layer, torch.nn.Embedding) else linear.Conv1D)
