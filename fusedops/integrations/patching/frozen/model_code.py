"""Reads a model's bytecode for what it does to its layers, other than call them."""

import dis
import functools
import inspect
import re
import types
from collections.abc import Iterator
from typing import Any

import torch

from fusedops.integrations.patching.overriding import stock_class

_WEIGHTS = ("weight", "gate_up_proj")
_DESCRIPTIONS = ("dtype", "device", "shape")  # A packed weight has these too.
# These methods run while a model is built or edited, and not in its forward pass.
_SETTING_UP = re.compile(r"^__init__$|init_weights|reset_param|(^|_)tie_|resize|prune|^_?(get|set)_.*embeddings$")
_UNKNOWN = "?"  # It stands for a module that the code reaches through a variable, an index or a call.


def layers_read_directly(model: torch.nn.Module) -> set[torch.nn.Module]:
    """Those whose weight some other module may use as a tensor, which would dequantise it on every call.

    Where the code is unclear, it errs towards more.
    """
    found = set()
    for module in model.modules():
        # PEFT's wrappers read a weight to set up or merge an adapter, and call their layer in the forward pass.
        if type(module).__module__.startswith("peft.") or not (owners := _weight_owners(stock_class(module))):
            continue
        named = module.named_modules(remove_duplicate=False)
        found |= {inner for name, inner in named if name.rpartition(".")[2] in owners}
        if _UNKNOWN in owners:
            found |= set(_nearest_layers(module))
    return found


def _nearest_layers(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    for child in module.children():
        yield child
        if isinstance(child, (torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.Sequential)):
            yield from _nearest_layers(child)
    if any("get_input_embeddings" in code.co_names for code in _running_code(stock_class(module))):
        yield from (inner for inner in module.modules() if isinstance(inner, torch.nn.Embedding))


@functools.cache
def _weight_owners(kind: Any) -> frozenset[str]:
    """The `x` of each `....x.weight` in the class's code."""
    owners = set()
    for code in _running_code(kind):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for before, step, after in zip(steps, steps[1:], steps[2:], strict=False):
            if _attribute(step) in _WEIGHTS and _attribute(after) not in _DESCRIPTIONS:
                # Newer Pythons load two variables in one instruction.
                variable = before.argval[-1] if isinstance(before.argval, tuple) and before.argval else before.argval
                if variable != "self":
                    owners.add(_attribute(before) or _UNKNOWN)
    return frozenset(owners)


def _attribute(step: dis.Instruction) -> str | None:
    return step.argval if step.opname in ("LOAD_ATTR", "LOAD_METHOD") else None


@functools.cache
def _running_code(kind: Any) -> frozenset[types.CodeType]:
    """The class's methods, and the functions of their own file that they name. transformers' bases are left out."""
    from transformers import PreTrainedModel
    from transformers.generation import GenerationMixin

    found: set[types.CodeType] = set()

    def add(code: types.CodeType, function: types.FunctionType) -> None:
        if code in found:
            return
        found.add(code)
        for inner in code.co_consts:
            if isinstance(inner, types.CodeType):
                add(inner, function)
        for helper in map(function.__globals__.get, code.co_names):
            if inspect.isfunction(helper) and helper.__module__ == function.__module__:
                add_function(helper)

    def add_function(function: object) -> None:
        if inspect.isfunction(function) and inspect.isfunction(function := inspect.unwrap(function)):
            add(function.__code__, function)

    for base in set(kind.__mro__) - {*PreTrainedModel.__mro__, *GenerationMixin.__mro__}:
        for name, member in vars(base).items():
            if not _SETTING_UP.search(name):
                add_function(member.fget if isinstance(member, property) else getattr(member, "__func__", member))
    return frozenset(found)
