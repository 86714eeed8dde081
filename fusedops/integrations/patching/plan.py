"""Decides what `patch` replaces in a model, and says why it leaves the rest."""

import functools
import re
from collections import defaultdict
from typing import Any

import torch

from fusedops.compile.outcomes import Outcome
from fusedops.dtypes import FLOAT_DTYPES
from fusedops.integrations.patching import attention, experts, families, model_code, modules
from fusedops.integrations.patching.shared_weight import Storage
from fusedops.integrations.patching.swap import Swap

_FEWEST_OUTPUTS = 32  # A narrower layer costs next to nothing, and is often a gate that rounding would hurt.


class Plan:
    """Making one changes nothing, and reads no weight's values."""

    def __init__(self, model: Any, quant: str | None) -> None:
        self.swaps: list[Swap] = []
        self.outcomes: list[Outcome] = []
        read_directly = model_code.layers_read_directly(model)
        decoders = families.known_decoders(model, read_directly)
        for decoder in decoders:
            for swap in families.swaps(model, decoder, quant):
                self._take(swap)
        known = {model.get_submodule(decoder) for decoder in decoders}
        self._choose_linears(model, quant, read_directly, known)
        self._choose_experts(model, quant, read_directly)
        self._choose_attention(model, known)

    def _take(self, swap: Swap) -> None:
        self.swaps.append(swap)
        self.outcomes += [Outcome(swap.kind, True, swap.op, _without_numbers(name)) for name in swap.names]

    def _leave(self, kind: str, name: str, reason: str) -> None:
        self.outcomes.append(Outcome(kind, False, reason, _without_numbers(name)))

    def _choose_linears(self, model: Any, quant: str | None, read_directly: set[Any], known: set[Any]) -> None:
        from transformers.pytorch_utils import Conv1D

        taken = {name for swap in self.swaps for name in swap.names}
        holders = defaultdict(list)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            holders[parameter].append(name.rpartition(".")[0])
        body, head = set(model.base_model.modules()), model.get_output_embeddings()
        known_layers = {module for decoder in known for module in decoder.modules()}
        known_embeddings = {decoder.embed_tokens for decoder in known}

        def why_left(name: str, module: Any) -> str | None:
            if type(module) not in (torch.nn.Linear, Conv1D, torch.nn.Embedding) or getattr(module, "max_norm", None):
                return f"{type(module).__name__} has a forward pass of its own"
            if reason := _why_untouchable(module, read_directly):
                return reason
            if isinstance(module, torch.nn.Embedding):
                return None
            if module.weight.shape[isinstance(module, Conv1D)] < _FEWEST_OUTPUTS:
                return f"it has fewer than {_FEWEST_OUTPUTS} outputs"
            if module in known_layers or _is_router(model, name):
                return "it is a router or a gate, which rounding would hurt"
            is_task_head = module not in body and module is not head and len(holders[module.weight]) == 1
            return "it is a task's own head, which is usually trained" if is_task_head else None

        for weight, names in holders.items():
            layers = {name: model.get_submodule(name) for name in names if name not in taken}
            linears = [name for name, layer in layers.items() if isinstance(layer, (torch.nn.Linear, Conv1D))]
            # An embedding is packed to save memory, and then only beside a head or in a known decoder.
            if weight.dim() != 2 or not (linears or known_embeddings & set(layers.values())):
                continue
            reasons = {name: why_left(name, layer) for name, layer in layers.items()}
            transposed = {isinstance(layer, Conv1D) for layer in layers.values()}
            if any(reasons.values()) or len(transposed) > 1 or len(layers) < len(names):
                for name in linears:
                    self._leave("linear", name, reasons[name] or "its weight is tied to that of a layer that stays")
                continue
            # The vocabulary's weights suffer most from four bits.
            is_vocabulary = len(linears) < len(layers) or head in layers.values()
            storage = Storage(quant and ("int8" if is_vocabulary else quant), *transposed)
            ordered = tuple(sorted(layers, key=linears.__contains__))
            share = functools.partial(modules.share_weight, names=ordered, storage=storage)
            kind, op = ("linear", "preshuffle_gemm") if len(linears) == len(layers) else ("embedding", "PackedWeight")
            self._take(Swap(kind, op, ordered, {f"{name}.weight": storage for name in ordered}, share))

    def _choose_experts(self, model: Any, quant: str | None, read_directly: set[Any]) -> None:
        for name, module in model.named_modules():
            if not experts.is_experts(module):
                continue
            is_stock = type(module).__module__.startswith("transformers.models.")
            reason = None if is_stock else f"{type(module).__name__} may have a forward pass of its own"
            if reason := reason or _why_untouchable(module, read_directly) or experts.why_left(module):
                self._leave("experts", name, reason)
                continue
            weights = {f"{name}.{weight}": storage for weight, storage in experts.storages(module, quant).items()}
            self._take(
                Swap("experts", "fused_experts", (name,), weights, functools.partial(_swap_experts, name, quant))
            )

    def _choose_attention(self, model: Any, known: set[Any]) -> None:
        """A config names one attention function for all the modules that hold it."""
        holders = defaultdict(list)
        for name, module in model.named_modules():
            if hasattr(getattr(module, "config", None), "_attn_implementation"):
                holders[id(module.config)].append((name, module))
        for named in holders.values():
            users = tuple(name for name, module in named if type(module).__name__.endswith("Attention"))
            current, is_known = named[0][1].config._attn_implementation, any(module in known for _, module in named)
            reason = None
            if not is_known and current != "sdpa":
                reason = f"it is set to {current!r}, and only 'sdpa' is replaced"
            elif not is_known and any(model_code.depends_on_sdpa_by_name(module) for _, module in named):
                reason = "the model's code asks for SDPA by name"
            if reason is not None:
                for name in users:
                    self._leave("attention", name, reason)
            elif users:
                swap = functools.partial(attention.swap, users[0], keeps_samples_apart=is_known)
                self._take(Swap("attention", "flash_attention, for each call that it can serve", users, {}, swap))


def _why_untouchable(module: Any, read_directly: set[Any]) -> str | None:
    if modules.has_hooks(module) or "forward" in vars(module):
        return "it has a hook or a replaced forward, which would be lost"
    if module in read_directly:
        return "the model reads its weight directly"
    if any(parameter.dtype not in FLOAT_DTYPES or not parameter.numel() for parameter in module.parameters()):
        return "its weight is empty, or not bf16, fp16 or fp32"
    return None


def _is_router(model: Any, name: str) -> bool:
    parent_name, _, own = name.rpartition(".")
    parent = model.get_submodule(parent_name)
    is_beside_experts = own in ("gate", "router") and any("expert" in child for child, _ in parent.named_children())
    return is_beside_experts or type(parent).__name__.endswith(("Router", "Gating", "Gate"))


def _swap_experts(name: str, quant: str | None, model: Any) -> None:
    model.set_submodule(name, experts.Experts(model.get_submodule(name), quant))


def _without_numbers(name: str) -> str:
    """So that a report has one line for all the layers."""
    return re.sub(r"\b\d+\b", "*", name)
