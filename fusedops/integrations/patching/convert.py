"""`patch`: gives each layer that it recognises another forward pass, and may then pack the weights."""

import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import torch

from fusedops.checker import Checker
from fusedops.checkpoints.hub import require_models_extra
from fusedops.compile.outcomes import Outcome
from fusedops.integrations.patching.frozen.freezing import check_weights, freeze
from fusedops.integrations.patching.frozen.plan import Plan
from fusedops.integrations.patching.layers import attention, delta_net, experts, linear, loss, mlp, norm, packed_samples
from fusedops.integrations.patching.overriding import has_foreign_forward, restore
from fusedops.integrations.patching.probing import Finding
from fusedops.weights.formats import check_quant

Patched = TypeVar("Patched", bound=torch.nn.Module)
_MIXERS = (attention.Attention, delta_net.DeltaNet)  # The layers in which tokens see each other.
_WHAT_TO_PASS = (
    "a transformers PreTrainedModel, or a module that holds one, such as a PeftModel or a SentenceTransformer"
)


class Record(NamedTuple):
    """What a patched model remembers of its patch."""

    quant: str | None
    frozen: bool
    findings: list[tuple[str, Finding]]  # With the name of each one's module.


def patch(model: Patched, quant: str | None = None, *, frozen: bool | None = None, fused_loss: bool = False) -> Patched:
    """Makes a transformers model run on the fused ops, in place, and returns it. `explain` says what was left, and why.

    By default only the way in which layers compute changes. The model keeps its parameters and its mode, and trains as
    before. Anything unsupported raises before the model is changed.

    Args:
        model: a `PreTrainedModel`, or a module that holds some, such as a `PeftModel` or a `SentenceTransformer`.
        quant: one of those of `preshuffle`, for every projection. The embedding and the head then go to int8.
        frozen: pack the weights in place of the originals, freeze all but adapters, and switch to eval mode. It is
            implied by `quant`. `state_dict` still gives the original names, with the real values.
        fused_loss: in training mode and given labels, return the loss with `logits=None`, and never hold the logits.
    """
    require_models_extra()
    check = Checker("patch")
    check_quant(check, quant)
    check.that(quant is None or frozen is not False, "a quantised weight cannot train, so quant needs frozen=True")
    models = list(_outermost_models(model)) if isinstance(model, torch.nn.Module) else []
    check.that(bool(models), f"the model must be {_WHAT_TO_PASS}, got ", type(model).__name__)
    plans = [_plan(check, each, quant, frozen) for each in models]
    for each, plan in zip(models, plans, strict=True):
        record = vars(each).get("_fusedops_record")
        if record is None or not record.frozen:
            record = Record(quant, plan is not None, list(_convert_layers(each)))
        if plan is not None:
            freeze(each, plan)
            record = record._replace(findings=plan.merged_with(record.findings))
        findings = [(name, finding) for name, finding in record.findings if finding.kind != "loss"]
        if fused_loss:
            findings.append(("", loss.convert(each)))
        elif isinstance(each, loss.FusedLoss):
            restore(each)
        each._fusedops_record = record._replace(findings=findings)
    return model


def _outermost_models(module: torch.nn.Module) -> Iterator[Any]:
    from transformers import PreTrainedModel

    if isinstance(module, PreTrainedModel):
        yield module
    else:
        yield from dict.fromkeys(model for child in module.children() for model in _outermost_models(child))


def _plan(check: Checker, model: Any, quant: str | None, frozen: bool | None) -> Plan | None:
    """Gives None where there is nothing to pack."""
    record = vars(model).get("_fusedops_record")
    if record is not None and record.frozen:
        is_same = frozen is not False and quant in (None, record.quant)
        check.that(is_same, f"the model is already patched with quant={record.quant!r} and frozen=True")
        return None
    if not frozen and quant is None:
        return None
    plan = Plan(model, quant)
    check_weights(check, model, plan)
    return plan


def _convert_layers(stack: Any, prefix: str = "") -> Iterator[tuple[str, Finding]]:
    """Of one transformers model, and then of each one within it."""
    from transformers import PreTrainedModel

    mixers, pending = [], list(stack.named_children())
    while pending:
        name, module = pending.pop(0)
        if isinstance(module, PreTrainedModel):
            yield from _convert_layers(module, f"{prefix}{name}.")
            continue
        yield from ((prefix + name, finding) for finding in _convert(module))
        mixers += [name] if isinstance(module, _MIXERS) else []
        pending[:0] = [(f"{name}.{own}", child) for own, child in module.named_children()]
    # A collator's markers describe the text, and in an encoder-decoder model would not say which.
    if stack.main_input_name == "input_ids" and not getattr(stack.config, "is_encoder_decoder", False):
        packed_samples.watch(stack, mixers, any(isinstance(each, _MIXERS) for each in stack.modules()))


def _convert(module: Any) -> list[Finding]:
    if has_foreign_forward(module):
        return [Finding("layer", "", "a library has replaced its forward")]
    attempts = (list(kind.convert(module)) for kind in (linear, norm, experts, delta_net, attention, mlp))
    return next(filter(None, attempts), [])


def outcomes_of(model: Any) -> list[Outcome] | None:
    """For every patched model within this one, on the devices and in the dtypes that they now have."""
    inner = model.modules() if isinstance(model, torch.nn.Module) else ()
    patched: list[Any] = [module for module in inner if "_fusedops_record" in vars(module)]
    outcomes = [_outcome(each, *found) for each in patched for found in each._fusedops_record.findings]
    return outcomes if patched else None


def _outcome(model: Any, name: str, finding: Finding) -> Outcome:
    reason = finding.why_left
    if callable(reason):
        module = functools.reduce(
            lambda parent, child: getattr(parent, child, None), filter(None, name.split(".")), model
        )
        module = module.get_base_layer() if hasattr(module, "get_base_layer") else module
        reason = "it has been removed" if module is None else reason(module)
    place = re.sub(r"\b\d+\b", "*", name)  # So that a report has one line for all the layers.
    return Outcome(finding.kind, reason is None, reason or finding.op, place)
