"""The modules that take the place of transformers' own. Their names and their state stay as they were."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops.integrations.patching.shared_weight import Part, SharedWeight, Storage
from fusedops.ops.gemm import preshuffle_gemm, swiglu_gemm
from fusedops.ops.norm import rms_norm
from fusedops.ops.swiglu import swiglu


class Packed(torch.nn.Module):
    """Saves and loads its Parts under their attributes' names."""

    is_alias = False  # Its weight is tied to another module's, and a saved file has only that one's key.

    def parts(self) -> dict[str, Part]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Part)}

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name, part in self.parts().items():
            part.save(destination, prefix + name)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        _, _, missing_keys, _, errors = args
        for name, part in self.parts().items():
            part.load(state, prefix + name, [] if self.is_alias else missing_keys, errors)
        super()._load_from_state_dict(state, prefix, *args)


class _Siblings:
    """Layers of one weight. The first to be called multiplies by all of it, and leaves the others their results.

    They stay modules of their own, so that adapters and hooks can wrap each one.
    """

    def __init__(self) -> None:
        self.layers: list[Linear] = []
        self.waiting: tuple[Tensor, dict[int, Tensor]] | None = None  # An input, and the results not yet taken.

    def bias(self) -> Tensor | None:
        return None if self.layers[0].bias is None else torch.cat([layer.bias for layer in self.layers])

    def result(self, x: Tensor, part: Part) -> Tensor:
        waiting = self.waiting
        if waiting is None or waiting[0] is not x or part.index not in waiting[1]:
            outputs = preshuffle_gemm(x, part.matrix.packed, bias=self.bias()).split_with_sizes(part.matrix.sizes, -1)
            # Autograd forbids changing one of several views in place, as an adapter may.
            waiting = x, dict(enumerate(output.clone() if output.requires_grad else output for output in outputs))
        others = {index: output for index, output in waiting[1].items() if index != part.index}
        self.waiting = (x, others) if others else None
        return waiting[1][part.index]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"waiting": None}


class Linear(Packed, torch.nn.Linear):
    """PEFT looks for subclasses of `torch.nn.Linear`."""

    weight: Any

    def __init__(self, weight: Part, bias: torch.nn.Parameter | None, siblings: _Siblings | None = None) -> None:
        torch.nn.Module.__init__(self)
        self.weight, self._siblings = weight, siblings
        self.out_features, self.in_features = weight.matrix.sizes[weight.index], weight.matrix.packed.shape[1]
        self.register_parameter("bias", bias)

    def forward(self, input: Tensor) -> Tensor:
        if self._siblings is not None:
            return self._siblings.result(input, self.weight)
        return preshuffle_gemm(input, self.weight.matrix.packed, bias=self.bias)


def join_linears(parent: torch.nn.Module, names: Sequence[str], quant: str | None) -> None:
    """Replaces those children of `parent`, which all take the same input."""
    layers = [getattr(parent, name) for name in names]
    matrix = SharedWeight([layer.weight for layer in layers], Storage(quant))
    siblings = _Siblings() if len(names) > 1 else None
    replacements = [Linear(Part(matrix, index), layer.bias, siblings) for index, layer in enumerate(layers)]
    replacements[0].matrix = matrix  # One of them must hold it as a submodule, so that it moves with the model.
    for name, layer in zip(names, replacements, strict=True):
        setattr(parent, name, layer)
    if siblings is not None:
        siblings.layers = replacements


class Embedding(Packed, torch.nn.Embedding):
    weight: Any

    def __init__(self, weight: Part, original: torch.nn.Embedding) -> None:
        torch.nn.Module.__init__(self)
        vars(self).update({name: getattr(original, name) for name in original.__constants__})
        self.weight = weight

    def forward(self, input: Tensor) -> Tensor:
        return self.weight.packed.rows(input).to(self.weight.dtype)


def share_weight(model: torch.nn.Module, names: Sequence[str], storage: Storage) -> None:
    """Replaces one layer, or several whose weights are tied. They then stay tied through loads and casts."""
    originals: list[Any] = [model.get_submodule(name) for name in names]
    weight = Part(SharedWeight([originals[0].weight], storage), is_tied=len(names) > 1)
    replacements = {
        each: Embedding(weight, each) if isinstance(each, torch.nn.Embedding) else Linear(weight, each.bias)
        for each in originals
    }
    first, *others = replacements.values()
    first.matrix = weight.matrix  # One of them must hold it as a submodule, so that it moves with the model.
    for other in others:
        other.is_alias = True
    for name, original in zip(names, originals, strict=True):
        model.set_submodule(name, replacements[original])


class MLP(torch.nn.Module):
    gate_proj: Any
    up_proj: Any
    down_proj: Any

    def __init__(self, original: Any, quant: str | None) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = original.gate_proj, original.up_proj, original.down_proj
        join_linears(self, ("gate_proj", "up_proj"), quant)
        join_linears(self, ("down_proj",), quant)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_proj, self.up_proj
        if all(type(layer) is Linear and not has_hooks(layer) for layer in (gate, up)):
            return self.down_proj(swiglu_gemm(x, gate.weight.matrix.packed, bias=gate._siblings.bias()))
        return self.down_proj(swiglu(gate(x), up=up(x)))


class RMSNorm(torch.nn.Module):
    def __init__(self, original: Any) -> None:
        super().__init__()
        # Qwen3.5's norms store their weight less 1, and call their epsilon by another name.
        self.weight, self.is_zero_centred = original.weight, hasattr(original, "eps")
        self.eps = original.eps if self.is_zero_centred else original.variance_epsilon

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight.float() + 1 if self.is_zero_centred else self.weight, eps=self.eps)


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)
