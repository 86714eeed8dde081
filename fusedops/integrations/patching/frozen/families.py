"""The projections that are packed together, in decoders whose code is known to give them the same input."""

from collections.abc import Iterator
from typing import Any

import torch

from fusedops.integrations.patching.overriding import stock_class

_MODEL_TYPES = ("qwen3", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "qwen2", "llama", "mistral")
_JOINED = (("q_proj", "k_proj", "v_proj"), ("in_proj_qkv", "in_proj_z"))
# A delta net's decay and beta stay in float, since they are small and rounding would hurt them.
_GATES = ("in_proj_a", "in_proj_b", "in_proj_ba", "shared_expert_gate")


def known_decoders(model: Any) -> dict[str, Any]:
    """The stacks of text layers that are of those types, by name."""
    return {
        name: module
        for name, module in model.named_modules()
        if getattr(getattr(module, "config", None), "model_type", None) in _MODEL_TYPES
        and hasattr(module, "layers")
        and _is_stock(module)
    }


def joined_projections(name: str, decoder: torch.nn.Module) -> Iterator[tuple[str, ...]]:
    for parent, module in decoder.named_modules(prefix=name):
        for children in _JOINED:
            if _is_stock(module) and all(child in module._modules for child in children):
                yield tuple(f"{parent}.{child}" for child in children)


def is_gate(name: str) -> bool:
    return name.removesuffix(".base_layer").rpartition(".")[2] in _GATES


def _is_stock(module: torch.nn.Module) -> bool:
    return stock_class(module).__module__.startswith("transformers.models.")
