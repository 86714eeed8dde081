"""Decides which weights `patch` packs, and says why it leaves the rest."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from fusedops.dtypes import FLOAT_DTYPES
from fusedops.integrations.patching.frozen import families, model_code
from fusedops.integrations.patching.frozen.swap import Swap
from fusedops.integrations.patching.frozen_weight import FrozenWeight
from fusedops.integrations.patching.layers import experts, mlp
from fusedops.integrations.patching.overriding import has_foreign_forward, stock_class
from fusedops.integrations.patching.probing import Finding
from fusedops.integrations.patching.shared_weight import Storage

_FEWEST_OUTPUTS = 32  # A narrower layer costs next to nothing, and is often a gate that rounding would hurt.


class Plan:
    """Making one changes nothing, and reads no weight's values."""

    def __init__(self, model: Any, quant: str | None) -> None:
        self.swaps: list[Swap] = []
        self._left: list[tuple[str, Finding]] = []
        read_directly, decoders = model_code.layers_read_directly(model), families.known_decoders(model)
        self._choose_linears(model, quant, read_directly, decoders)
        for names, op in _groups(model, decoders):
            self._join(model, names, op)
        self._choose_experts(model, quant, read_directly)

    @property
    def weights(self) -> dict[str, Storage]:
        """By the name of the parameter."""
        return {name: storage for swap in self.swaps for name, storage in swap.weights.items()}

    def merged_with(self, findings: list[tuple[str, Finding]]) -> list[tuple[str, Finding]]:
        """What is said of a packed or packable layer takes the place of what was said of it as a plain one."""
        own = [(name, Finding(swap.kind, swap.op, _why_thawed)) for swap in self.swaps for name in swap.names]
        names = {name for name, _ in own + self._left}
        return own + self._left + [(name, finding) for name, finding in findings if name not in names]

    def _choose_linears(self, model: Any, quant: str | None, read_directly: set[Any], decoders: dict[str, Any]) -> None:
        from transformers.pytorch_utils import Conv1D

        holders, adapters = defaultdict(list), adapter_parameters(model)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            holders[parameter].append(name.rpartition(".")[0])
        body, head = set(model.base_model.modules()), model.get_output_embeddings()
        heads = set() if head is None else set(head.modules())  # PEFT may have wrapped it.
        known_embeddings = {module for decoder in decoders.values() for module in decoder.embed_tokens.modules()}

        def why_left(name: str, module: Any) -> str | None:
            is_plain = stock_class(module) in (torch.nn.Linear, Conv1D, torch.nn.Embedding)
            if not is_plain or getattr(module, "max_norm", None):
                return f"{type(module).__name__} has a forward pass of its own"
            if reason := _why_untouchable(module, read_directly):
                return reason
            if isinstance(module, torch.nn.Embedding):
                return None
            if module.weight.shape[isinstance(module, Conv1D)] < _FEWEST_OUTPUTS:
                return f"it has fewer than {_FEWEST_OUTPUTS} outputs"
            if families.is_gate(name) or _is_router(model, name):
                return "it is a router or a gate, which rounding would hurt"
            is_task_head = module not in body and module not in heads and len(holders[module.weight]) == 1
            return "it is a task's own head, which is usually trained" if is_task_head else None

        for weight, names in holders.items():
            layers = {name: model.get_submodule(name) for name in names}
            linears = [name for name, layer in layers.items() if isinstance(layer, (torch.nn.Linear, Conv1D))]
            # An embedding is packed to save memory, and then only beside a head or in a known decoder.
            if weight.dim() != 2 or weight in adapters or not (linears or known_embeddings & set(layers.values())):
                continue
            reasons = {name: why_left(name, layer) for name, layer in layers.items()}
            transposed = {isinstance(layer, Conv1D) for layer in layers.values()}
            if any(reasons.values()) or len(transposed) > 1:
                for name in linears:
                    reason = reasons[name] or "its weight is tied to that of a layer that stays"
                    self._left.append((name, Finding("linear", "", reason)))
                continue
            # The vocabulary's weights suffer most from four bits.
            is_vocabulary = len(linears) < len(layers) or bool(heads & set(layers.values()))
            storage = Storage(quant and ("int8" if is_vocabulary else quant), *transposed)
            kind, op = ("linear", "preshuffle_gemm") if len(linears) == len(layers) else ("embedding", "PackedWeight")
            self.swaps.append(Swap(kind, op, tuple(layers), {"weight": storage}))

    def _join(self, model: Any, names: tuple[str, ...], op: str) -> None:
        """Only layers that were each to be packed alone, and alike."""
        alone = [swap for swap in self.swaps if len(swap.names) == 1 and swap.names[0] in names]
        if len(alone) < len(names):
            return
        layers = [model.get_submodule(name) for name in names]
        kinds = {(stock_class(each), each.weight.shape[1], each.weight.dtype, each.weight.device) for each in layers}
        if (
            len(kinds) == 1
            and len({each.bias is None for each in layers}) == 1
            and isinstance(layers[0], torch.nn.Linear)
        ):
            self.swaps[self.swaps.index(alone[0])] = Swap("linear", op, names, alone[0].storages, is_joined=True)
            self.swaps = [swap for swap in self.swaps if swap not in alone]

    def _choose_experts(self, model: Any, quant: str | None, read_directly: set[Any]) -> None:
        for name, module in model.named_modules():
            if not experts.is_experts(module):
                continue
            formula = _why_untouchable(module, read_directly) or experts.find_formula(module)
            if isinstance(formula, str):
                self._left.append((name, Finding("experts", "", formula)))
            else:
                self.swaps.append(Swap("experts", "fused_experts", (name,), formula.storages(quant)))


def adapter_parameters(model: Any) -> set[torch.nn.Parameter]:
    """PEFT keeps each parameter that it adds, or copies in order to train it, under the name of its adapter."""
    names = set(getattr(model, "peft_config", None) or ())
    return {parameter for name, parameter in model.named_parameters() if names & set(name.split(".")[1:])}


def _groups(model: Any, decoders: dict[str, Any]) -> Iterator[tuple[tuple[str, ...], str]]:
    """The layers that read the same input, and the op that then serves them."""
    for name, decoder in decoders.items():
        yield from ((names, "preshuffle_gemm") for names in families.joined_projections(name, decoder))
    for name, module in model.named_modules():
        if (formula := mlp.find_formula(module)) is not None and formula.up is not None:
            yield (f"{name}.{formula.gate}", f"{name}.{formula.up}"), "swiglu_gemm"


def _why_thawed(module: Any) -> str | None:
    is_packed = any(isinstance(weight, FrozenWeight) for weight in module.parameters())
    return None if is_packed else "its weight has since been unpacked, to be trained or changed"


def _why_untouchable(module: Any, read_directly: set[Any]) -> str | None:
    if has_foreign_forward(module):
        return "a library has replaced its forward"
    if module in read_directly:
        return "the model reads its weight directly"
    if any(parameter.dtype not in FLOAT_DTYPES or not parameter.numel() for parameter in module.parameters()):
        return "its weight is empty, or not bf16, fp16 or fp32"
    return None


def _is_router(model: Any, name: str) -> bool:
    parent_name, _, own = name.removesuffix(".base_layer").rpartition(".")
    parent = model.get_submodule(parent_name)
    is_beside_experts = own in ("gate", "router") and any("expert" in child for child, _ in parent.named_children())
    return is_beside_experts or type(parent).__name__.endswith(("Router", "Gating", "Gate"))
