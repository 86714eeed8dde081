"""Converts a transformers model in place, by swapping its leaf modules and its attention function.

It writes no `forward` of its own for a layer, since their signatures change between versions of transformers.
"""

import copy
import functools
from typing import Any, NamedTuple, TypeVar

import torch

from fusedops.checker import Checker
from fusedops.checkpoints.hub import require_models_extra
from fusedops.compile.outcomes import Outcome
from fusedops.dtypes import FLOAT_DTYPES
from fusedops.integrations.patching import modules
from fusedops.integrations.patching.plan import Plan
from fusedops.integrations.patching.shared_weight import packed_early
from fusedops.weights.formats import check_quant

Patched = TypeVar("Patched", bound=torch.nn.Module)


class Record(NamedTuple):
    """What a patched model remembers of its patch."""

    quant: str | None
    outcomes: list[Outcome]


def patch(hf_model: Patched, *, quant: str | None = None) -> Patched:
    """Makes a transformers model run on the fused ops, and returns it. `explain` then says what was left, and why.

    Its weights are packed in place of the originals, and frozen; PEFT can train adapters over them. `state_dict` and
    `save_pretrained` still give the original names and values, or with `quant` the dequantised ones. Anything
    unsupported raises before the model is changed.

    Args:
        quant: one of those of `preshuffle`, for every projection. The embedding and the head then go to int8.
    """
    require_models_extra()
    from transformers import PreTrainedModel

    model: Any = hf_model
    check = Checker("patch")
    check_quant(check, quant)
    is_model = isinstance(model, PreTrainedModel)
    check.that(is_model, "the model must be a transformers PreTrainedModel, got ", type(model).__name__)
    if (record := record_of(model)) is not None:
        check.that(record.quant == quant, f"the model is already patched with quant={record.quant!r}")
        return hf_model
    _check_parameters(check, model)
    plan = Plan(model, quant)
    if quant is not None:
        _check_finite(check, model, plan)

    _use_own_configs(model)
    for swap in plan.swaps:
        swap.apply(model)
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # Any one of them may keep the whole checkpoint file mapped.
    model.tie_weights = _keep_ties
    model.num_parameters = functools.partial(_num_parameters, model)
    model._fusedops_record = Record(quant, plan.outcomes)
    return hf_model.requires_grad_(False).eval()


def record_of(model: Any) -> Record | None:
    """Of the model itself, or of one inside it, as under PEFT or `torch.compile`."""
    inner = model.modules() if isinstance(model, torch.nn.Module) else ()
    return next((vars(module)["_fusedops_record"] for module in inner if "_fusedops_record" in vars(module)), None)


def _check_parameters(check: Checker, model: Any) -> None:
    for name, parameter in model.named_parameters():
        is_plain = type(parameter) is torch.nn.Parameter and not parameter.is_meta
        check.that(is_plain, name, " must be a plain tensor, not offloaded")
        if parameter.dtype == torch.float64:
            check.dtype(name, parameter.dtype, FLOAT_DTYPES)


def _check_finite(check: Checker, model: Any, plan: Plan) -> None:
    for name in (name for swap in plan.swaps for name in swap.weights):
        weight = model.get_parameter(name)
        is_finite = weight in packed_early or all(bound.isfinite() for bound in weight.detach().aminmax())
        check.that(is_finite, name, " must be finite to be quantised")


def _use_own_configs(model: Any) -> None:
    copies: dict[int, Any] = {}  # Other instances may hold the same config objects.
    for module in model.modules():
        if "config" in vars(module):
            module.config = copy.deepcopy(module.config, copies)


def _keep_ties(*_: Any, **__: Any) -> None:
    """Nothing can untie a patched model's head, and transformers would look for a parameter to tie."""


def _num_parameters(model: Any, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
    """Counts the packed weights too, although they are no longer parameters."""
    parts = {
        part for module in model.modules() if isinstance(module, modules.Packed) for part in module.parts().values()
    }
    if exclude_embeddings:
        parts -= {module.weight for module in model.modules() if isinstance(module, modules.Embedding)}
    packed = 0 if only_trainable else sum(part.shape.numel() for part in parts)
    return packed + type(model).num_parameters(model, only_trainable, exclude_embeddings)
