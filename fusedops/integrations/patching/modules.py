"""The modules that take the place of transformers' own. Their names and their state stay as they were."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops.integrations.patching.shared_weight import Part, SharedWeight
from fusedops.ops.gemm import preshuffle_gemm, swiglu_gemm
from fusedops.ops.grouped_gemm import grouped_gemm
from fusedops.ops.norm import rms_norm
from fusedops.ops.swiglu import swiglu


class Packed(torch.nn.Module):
    """Saves and loads its Parts under their attributes' names."""

    def parts(self) -> dict[str, Part]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Part)}

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name, part in self.parts().items():
            part.save(destination, prefix + name)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        _, _, missing_keys, _, errors = args
        for name, part in self.parts().items():
            part.load(state, prefix + name, missing_keys, errors)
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

    def __init__(self, weight: Part, bias: Tensor | None, siblings: _Siblings | None = None) -> None:
        torch.nn.Module.__init__(self)
        self.weight, (self.out_features, self.in_features), self._siblings = weight, weight.shape, siblings
        self.register_parameter("bias", None if bias is None else frozen_copy(bias))

    def forward(self, x: Tensor) -> Tensor:
        if self._siblings is not None:
            return self._siblings.result(x, self.weight)
        return preshuffle_gemm(x, self.weight.matrix.packed, bias=self.bias)


def join_linears(parent: torch.nn.Module, names: Sequence[str], quant: str | None) -> None:
    """Replaces those children of `parent`, which all take the same input."""
    layers = [getattr(parent, name) for name in names]
    matrix, siblings = SharedWeight([layer.weight for layer in layers], quant), _Siblings() if len(names) > 1 else None
    replacements = [Linear(Part(matrix, index), layer.bias, siblings) for index, layer in enumerate(layers)]
    replacements[0].matrix = matrix  # One of them must hold it as a submodule, so that it moves with the model.
    for name, layer in zip(names, replacements, strict=True):
        setattr(parent, name, layer)
    if siblings is not None:
        siblings.layers = replacements


class Embedding(Packed, torch.nn.Embedding):
    weight: Any

    def __init__(self, original: torch.nn.Embedding, quant: str | None) -> None:
        torch.nn.Module.__init__(self)
        vars(self).update({name: getattr(original, name) for name in original.__constants__})
        self.matrix = SharedWeight([original.weight], quant)
        self.weight = Part(self.matrix)

    def forward(self, ids: Tensor) -> Tensor:
        return self.matrix.packed.rows(ids).to(self.weight.dtype)


class TiedHead(Linear):
    """Multiplies by the embedding's weight, and so stays tied through loads and casts."""

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """The very tensor that the embedding saved, since that is how `save_pretrained` knows a tie."""
        root = prefix.rpartition("lm_head.")[0]
        saved = (key for key in destination if key.startswith(root) and key.endswith("embed_tokens.weight"))
        if key := next(saved, None):
            destination[prefix + "weight"] = destination[key]
        else:
            super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        if prefix + "weight" in state:  # A saved file has only the embedding's key.
            super()._load_from_state_dict(state, prefix, *args)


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


class Experts(Packed):
    """The router stays transformers' own, so that its losses and its outputs do too."""

    def __init__(self, original: Any, quant: str | None) -> None:
        super().__init__()
        self.gate_up, self.down = (
            SharedWeight([original.gate_up_proj], quant),
            SharedWeight([original.down_proj], quant),
        )
        self.gate_up_proj, self.down_proj = Part(self.gate_up), Part(self.down)

    def forward(self, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        experts = top_k_index.flatten()
        order = experts.argsort(stable=True)
        sizes = experts.new_zeros(self.down.packed.shape[0]).index_add(0, experts, torch.ones_like(experts))
        gate_up = grouped_gemm(x[order // top_k_index.shape[1]], self.gate_up.packed, sizes)
        hidden = swiglu(gate_up, weights=top_k_weights.flatten()[order].float())
        rows = grouped_gemm(hidden, self.down.packed, sizes, out_dtype=torch.float32)
        return rows[order.argsort().view(top_k_index.shape)].sum(1).to(x.dtype)


class RMSNorm(torch.nn.Module):
    def __init__(self, original: Any) -> None:
        super().__init__()
        # Qwen3.5's norms store their weight less 1, and call their epsilon by another name.
        self.weight, self.is_zero_centred = frozen_copy(original.weight), hasattr(original, "eps")
        self.eps = original.eps if self.is_zero_centred else original.variance_epsilon

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight.float() + 1 if self.is_zero_centred else self.weight, eps=self.eps)


def frozen_copy(parameter: Tensor) -> torch.nn.Parameter:
    """The original may be all that keeps the whole checkpoint file mapped."""
    return torch.nn.Parameter(parameter.detach().clone(), requires_grad=False)


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)
