"""Carries out a plan: packs the weights, and freezes the rest of the model."""

import functools
from typing import Any

import torch

from fusedops.checker import Checker
from fusedops.dtypes import FLOAT_DTYPES
from fusedops.integrations.patching.frozen.plan import Plan, adapter_parameters
from fusedops.integrations.patching.frozen_weight import FrozenWeight
from fusedops.integrations.patching.shared_weight import packed_early


def check_weights(check: Checker, model: Any, plan: Plan) -> None:
    for name, parameter in model.named_parameters():
        is_plain = type(parameter) is torch.nn.Parameter and not parameter.is_meta
        check.that(is_plain, name, " must be a plain tensor, not offloaded")
        if parameter.dtype == torch.float64:
            check.dtype(name, parameter.dtype, FLOAT_DTYPES)
    for name, storage in plan.weights.items():
        weight = model.get_parameter(name)
        if storage.quant is not None and weight not in packed_early:
            check.that(
                all(bound.isfinite() for bound in weight.detach().aminmax()), name, " must be finite to be quantised"
            )


def freeze(model: Any, plan: Plan) -> None:
    for swap in plan.swaps:
        swap.apply(model)
    adapters = adapter_parameters(model)
    for parameter in model.parameters():
        if not isinstance(parameter, FrozenWeight) and parameter not in adapters:
            parameter.data = parameter.data.clone()  # Any one of them may keep the whole checkpoint file mapped.
            parameter.requires_grad_(False)
    model.get_memory_footprint = functools.partial(_memory_footprint, model)
    model.register_forward_pre_hook(_refuse_to_train_nothing, with_kwargs=True)
    if not any(parameter.requires_grad for parameter in adapters):
        model.eval()


def _memory_footprint(model: Any, return_buffers: bool = True) -> int:
    """transformers multiplies the elements by the size of the dtype, which a quantised weight does not take."""
    return sum(tensor.nbytes for tensor in (*model.parameters(), *(model.buffers() if return_buffers else ())))


def _refuse_to_train_nothing(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """With gradient checkpointing the loss has a gradient all the same, so that a trainer would run to its end."""
    if not (model.training and torch.is_grad_enabled()) or kwargs.get("labels") is None:
        return
    # A trained prompt or prefix comes from outside the model.
    has_prompt = any(kwargs.get(name) is not None for name in ("inputs_embeds", "cache", "past_key_values"))
    if not has_prompt and not any(parameter.requires_grad for parameter in model.parameters()):
        raise RuntimeError(
            "this model was patched with frozen=True or with quant, so it has nothing to train. Add a PEFT adapter, "
            "call `requires_grad_()` on the layers to train, or patch it without those options"
        )
