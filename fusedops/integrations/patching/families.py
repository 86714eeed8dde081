"""The swaps for decoders whose code is known: joined projections, and our MLP, norms and delta rule."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from fusedops.integrations.patching import delta_net, modules
from fusedops.integrations.patching.shared_weight import Storage
from fusedops.integrations.patching.swap import Swap

# Our modules are known to compute the same as those of these model types. That `load` takes a family says nothing about
# that: Gemma's norms, for one, add 1 to their weight.
_MODEL_TYPES = ("qwen3", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "qwen2", "llama", "mistral")
# The projections that are packed together. A delta net's decay and beta stay in float, since they are small.
_JOINED = (("q_proj", "k_proj", "v_proj"), ("o_proj",), ("in_proj_qkv", "in_proj_z"), ("in_proj_qkvz",), ("out_proj",))
_MLP = ("gate_proj", "up_proj", "down_proj")


def known_decoders(model: Any, read_directly: set[torch.nn.Module]) -> list[str]:
    """The names of the stacks of text layers that are of those types, and just as transformers built them."""
    return [
        name
        for name, module in model.named_modules()
        if getattr(getattr(module, "config", None), "model_type", None) in _MODEL_TYPES
        and hasattr(module, "layers")
        and _is_as_built(module, read_directly)
    ]


def _is_as_built(decoder: Any, read_directly: set[torch.nn.Module]) -> bool:
    from transformers.activations import SiLUActivation

    parts = (torch.nn.Linear, torch.nn.Embedding, torch.nn.Conv1d, torch.nn.ModuleList, torch.nn.SiLU, SiLUActivation)
    for name, module in decoder.named_modules():
        is_replaced = type(module).__name__.endswith(
            ("Linear", "RMSNorm", "MLP", "GatedDeltaNet", "Activation", "SiLU")
        )
        is_stock = type(module).__module__ == type(decoder).__module__ or type(module) in parts
        if "_proj" in name.rpartition(".")[2] and (type(module) is not torch.nn.Linear or module in read_directly):
            return False
        if not is_stock or (is_replaced and (modules.has_hooks(module) or "forward" in vars(module))):
            return False
    dtypes = {weight.dtype for name, weight in decoder.named_parameters() if "proj" in name and weight.dim() > 1}
    is_stock = type(decoder).__module__.startswith("transformers.models.")
    return is_stock and len(dtypes) == 1


def swaps(model: Any, decoder: str, quant: str | None) -> Iterator[Swap]:
    def packing(parent: str, children: tuple[str, ...]) -> tuple[tuple[str, ...], dict[str, Storage]]:
        names = tuple(f"{parent}.{child}" for child in children)
        return names, {f"{name}.weight": Storage(quant) for name in names}

    for name, module in model.get_submodule(decoder).named_modules(prefix=decoder):
        kind = type(module).__name__
        if kind.endswith("RMSNorm"):
            yield Swap("RMSNorm", "rms_norm", (name,), {}, functools.partial(_swap_norm, name))
        elif kind.endswith("MLP"):
            yield Swap("linear", "swiglu_gemm", *packing(name, _MLP), functools.partial(_swap_mlp, name, quant))
        elif kind.endswith(("Attention", "GatedDeltaNet")):
            for children in (children for children in _JOINED if hasattr(module, children[0])):
                join = functools.partial(_join, name, children, quant)
                yield Swap("linear", "preshuffle_gemm", *packing(name, children), join)
        if kind.endswith("GatedDeltaNet"):
            yield Swap("linear attention", "gated_delta_rule", (name,), {}, functools.partial(_swap_delta_rule, name))


def _swap_norm(name: str, model: Any) -> None:
    model.set_submodule(name, modules.RMSNorm(model.get_submodule(name)))


def _swap_mlp(name: str, quant: str | None, model: Any) -> None:
    model.set_submodule(name, modules.MLP(model.get_submodule(name), quant))


def _join(name: str, children: tuple[str, ...], quant: str | None, model: Any) -> None:
    modules.join_linears(model.get_submodule(name), children, quant)


def _swap_delta_rule(name: str, model: Any) -> None:
    layer = model.get_submodule(name)
    layer.forward = functools.partial(delta_net.forward, layer)
