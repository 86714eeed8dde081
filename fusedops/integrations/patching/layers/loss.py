"""`fused_loss`: a language model's own forward pass, during which its head gives deferred logits."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from fusedops.integrations.patching import probing, speed
from fusedops.integrations.patching.frozen_weight import FrozenWeight
from fusedops.integrations.patching.layers.deferred_logits import DeferredHead, DeferredLogits, Transform
from fusedops.integrations.patching.layers.linear import Linear
from fusedops.integrations.patching.overriding import Override, has_foreign_forward, has_hooks, override, stock_class
from fusedops.integrations.patching.probing import Finding
from fusedops.ops.cross_entropy import linear_cross_entropy

_CHUNK_TOKENS = 256


class FusedLoss(Override):
    """Its settings are the name of the head, and the position of `labels` among the arguments of `forward`."""

    _why_unfused: str | None = None  # What the last forward pass with labels showed.

    @classmethod
    def members_for(cls, stock: Any) -> dict[str, Any]:
        @functools.wraps(stock.forward)  # Trainers and `generate` read its signature.
        def forward(self: FusedLoss, *args: Any, **kwargs: Any) -> Any:
            position = self._fused[1]
            labels = args[position] if position < len(args) else kwargs.get("labels")
            if labels is None or not self.training or _why_not_deferred(self.get_submodule(self._fused[0])):
                return stock.forward(self, *args, **kwargs)
            return _with_deferred_logits(self, stock.forward, args, kwargs)

        return {"forward": forward}


def _with_deferred_logits(model: FusedLoss, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    parent_name, _, name = model._fused[0].rpartition(".")
    parent = model.get_submodule(parent_name)
    head = DeferredHead(getattr(parent, name), _loss_of)
    parent.__dict__[name] = head  # It hides the submodule, which stays registered.
    try:
        outputs = forward(model, *args, **kwargs)
    finally:
        del parent.__dict__[name]
    is_fused = head.has_fused and head.needed_by is None

    def resolve(value: Any) -> Any:
        if not isinstance(value, DeferredLogits):
            return value
        return None if is_fused else value.values("a result that is not a cross-entropy")

    if isinstance(outputs, tuple):
        outputs = tuple(resolve(value) for value in outputs)
    else:
        outputs = type(outputs)(**{name: resolve(value) for name, value in outputs.items()})
    if not torch.compiler.is_compiling():
        unfused = (
            f"the model needs its logits for {head.needed_by}" if head.needed_by else "the model does not call its head"
        )
        model._why_unfused = None if is_fused else unfused
    return outputs


def _loss_of(head: Any, hidden: Tensor, target: Tensor, transform: Transform, settings: dict[str, Any]) -> Tensor:
    if not _is_one_gemm(head, hidden):
        return _loss_in_chunks(head, hidden, target, transform, **settings)

    def of_operands(x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
        if isinstance(weight, Tensor) and not speed.are_plain(x, weight):
            return cross_entropy(transform(torch.nn.functional.linear(x, weight, bias).float()), target, **settings)
        options = transform.as_options() | settings  # The stock head rounds its logits too.
        return linear_cross_entropy(x, weight, target.to(x.device), bias=bias, round_logits=True, **options)

    return head(hidden, loss_of=of_operands)


def _is_one_gemm(head: Any, hidden: Tensor) -> bool:
    """PEFT's wrapper for `modules_to_save` hands its arguments to the original layer or to a copy of it."""
    layers = [head.original_module, *head.modules_to_save.values()] if "modules_to_save" in head._modules else [head]
    is_served = hidden.device.type in ("cpu", "cuda", "npu") or isinstance(head.weight, FrozenWeight)
    return is_served and all(isinstance(layer, Linear) and not has_foreign_forward(layer) for layer in layers)


def _loss_in_chunks(
    head: Any, hidden: Tensor, target: Tensor, transform: Transform, reduction: str = "mean", **settings: Any
) -> Tensor:
    """For any head, such as one with an adapter. The backward pass computes each chunk's logits again."""

    def losses_of(rows: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(transform(head(rows).float()), targets, reduction="none", **settings)

    chunks = zip(hidden.split(_CHUNK_TOKENS), target.split(_CHUNK_TOKENS), strict=True)
    losses = torch.cat([checkpoint(losses_of, *chunk, use_reentrant=False) for chunk in chunks])
    if reduction != "mean":
        return losses if reduction == "none" else losses.sum()
    count = (target != settings.get("ignore_index", -100)).sum()
    return (losses.sum() / count.clamp_min(1)).masked_fill(count == 0, torch.nan)


def _why_not_deferred(head: Any) -> str | None:
    """FSDP's hooks only gather the weight."""
    is_sharded = hasattr(head, "unshard")
    return "its head has a hook, which must see the logits" if has_hooks(head) and not is_sharded else None


def convert(model: Any) -> Finding:
    head, parameters = model.get_output_embeddings(), list(inspect.signature(stock_class(model).forward).parameters)
    name = next((name for name, module in model.named_modules() if module is head), None)
    if name is None or "labels" not in parameters or len(getattr(getattr(head, "weight", None), "shape", ())) != 2:
        return Finding("loss", "linear_cross_entropy", "the model has no head over a vocabulary that takes labels")
    if has_foreign_forward(model):
        return Finding("loss", "linear_cross_entropy", "a library has replaced the model's forward; patch it before")
    override(model, FusedLoss, (name, parameters.index("labels") - 1))
    _try_two_tokens(model, head)
    return Finding("loss", "linear_cross_entropy", _why_left)


class _Backbone:
    """Stands in for the model beneath the head, and for its outputs: two tokens of zeros, and nothing else."""

    def __init__(self, module: torch.nn.Module, hidden: Tensor) -> None:
        self.module, self.last_hidden_state = module, hidden

    def __call__(self, *_: Any, **__: Any) -> "_Backbone":
        return self

    def __getitem__(self, index: Any) -> Any:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.module, name, None)
        return _Backbone(value, self.last_hidden_state) if isinstance(value, torch.nn.Module) else value


def _try_two_tokens(model: Any, head: Any) -> None:
    """Learns what the model does with its logits, for `explain`. If this fails, the first real step tells."""
    if model.base_model is model or has_hooks(head):
        return
    with probing.probe():
        ids = torch.ones(1, 2, dtype=torch.int64, device=head.weight.device)
        hidden = torch.zeros(1, 2, head.weight.shape[1], dtype=head.weight.dtype, device=ids.device)
        copy = probing.stand_in(
            model, _fused=model._fused, **{model.base_model_prefix: _Backbone(model.base_model, hidden)}
        )
        _with_deferred_logits(copy, type(copy).forward, (), {"input_ids": ids, "labels": ids})
        model._why_unfused = copy._why_unfused


def _why_left(model: FusedLoss) -> str | None:
    return _why_not_deferred(model.get_submodule(model._fused[0])) or model._why_unfused
