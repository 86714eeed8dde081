"""Logits that are not computed until something other than their cross-entropy needs them.

A model's own code runs on this object, and so does transformers' loss. It notes what they do: a scale, a soft cap, a
reshape, a choice of tokens. So the shift, `num_items_in_batch` and any auxiliary loss stay transformers' own.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


class Transform(NamedTuple):
    """The logits are `outer * tanh(inner * z)` of the head's output z, or without a cap `inner * z`."""

    inner: float = 1.0
    outer: float | None = None

    def times(self, factor: float) -> "Transform":
        return Transform(self.inner * factor) if self.outer is None else Transform(self.inner, self.outer * factor)

    def as_options(self) -> dict[str, Any]:
        """For `linear_cross_entropy`. Since tanh is odd, a negative factor may move inside it."""
        if self.outer is None:
            return {"logit_scale": self.inner}
        return {"logit_scale": self.inner * self.outer, "softcap": abs(self.outer)}

    def __call__(self, z: Tensor) -> Tensor:
        return z * self.inner if self.outer is None else self.outer * torch.tanh(z * self.inner)


class DeferredHead:
    """Stands in for the head during one forward pass."""

    def __init__(self, head: Any, loss_of: Callable[..., Tensor]) -> None:
        self.head, self.loss_of = head, loss_of
        self.has_fused = False
        self.needed_by: str | None = None  # The first operation for which the logits had to be computed.

    def __call__(self, hidden: Tensor) -> "DeferredLogits":
        return DeferredLogits(self, hidden, Transform(), None, lambda: self.head(hidden))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.head, name)


class DeferredLogits:
    def __init__(
        self, source: DeferredHead, hidden: Tensor, transform: Transform, dtype: torch.dtype | None,
        compute: Callable[[], Tensor],
    ) -> None:  # fmt: skip
        self._source, self._hidden, self._transform, self._dtype = source, hidden, transform, dtype
        self._compute = compute
        self._values: Tensor | None = None

    def values(self, needed_by: str) -> Tensor:
        """Calls the head, and repeats what the model did to its result."""
        if self._values is None:
            self._source.needed_by = self._source.needed_by or needed_by
            self._values = self._compute()
        return self._values

    def _then(self, name: str, step: Callable[[Tensor], Tensor], **changes: Any) -> Any:
        """Once the logits exist they may be changed in place, so nothing more is deferred."""
        if self._source.needed_by is not None or not changes:
            return step(self.values(name))
        fields: dict[str, Any] = {"hidden": self._hidden, "transform": self._transform, "dtype": self._dtype} | changes
        return DeferredLogits(self._source, **fields, compute=lambda: step(self.values(name)))

    # What a model may ask of its logits.

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self._hidden.shape[:-1], self._source.head.weight.shape[0]))

    @property
    def dtype(self) -> torch.dtype:
        return self._dtype or self._hidden.dtype

    @property
    def device(self) -> torch.device:
        return self._source.head.weight.device

    @property
    def ndim(self) -> int:
        return self._hidden.dim()

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    # What it may do to them.

    def to(self, *args: Any, **kwargs: Any) -> Any:
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        is_kept = like.device == self.device and like.is_floating_point()
        return self._then("to", lambda z: z.to(*args, **kwargs), **{"dtype": like.dtype} if is_kept else {})

    def float(self) -> Any:
        return self._then("float", lambda z: z.float(), dtype=torch.float32)

    def contiguous(self) -> Any:
        return self._then("contiguous", lambda z: z.contiguous(), dtype=self._dtype)

    def __mul__(self, factor: Any) -> Any:
        changes = {"transform": self._transform.times(factor)} if _is_factor(factor) else {}
        return self._then("mul", lambda z: z * _real(factor, "mul"), **changes)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Any:
        changes = {"transform": self._transform.times(1 / divisor)} if _is_factor(divisor) else {}
        return self._then("div", lambda z: z / _real(divisor, "div"), **changes)

    def tanh(self) -> Any:
        changes = {"transform": Transform(self._transform.inner, 1.0)} if self._transform.outer is None else {}
        return self._then("tanh", torch.tanh, **changes)

    def reshape(self, *shape: Any) -> Any:
        shape = tuple(shape[0]) if len(shape) == 1 and isinstance(shape[0], (tuple, list)) else shape
        if len(shape) < 2 or shape[-1] != self.shape[-1]:
            return self._then("reshape", lambda z: z.reshape(shape))
        hidden = self._hidden.reshape(*shape[:-1], self._hidden.shape[-1])
        return self._then("reshape", lambda z: z.reshape(shape), hidden=hidden)

    view = reshape

    def __getitem__(self, index: Any) -> Any:
        changes = {"hidden": self._hidden[index]} if _picks_only_tokens(index, self.ndim) else {}
        return self._then("indexing", lambda z: z[index], **changes)

    def _cross_entropy(self, target: Tensor, **options: Any) -> Tensor | None:
        """Gives None for a loss that `linear_cross_entropy` does not have."""
        settings = {
            name: options.pop(name) for name in ("ignore_index", "reduction", "label_smoothing") if name in options
        }
        is_plain = (
            all(value is None for value in options.values()) and self.ndim == 2 and not target.is_floating_point()
        )
        if not is_plain or self._source.needed_by is not None:
            return None
        self._source.has_fused = True
        return self._source.loss_of(self._source.head, self._hidden, target, self._transform, settings)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, DeferredLogits):
            if func is torch.tanh and not kwargs:
                return first.tanh()
            if func is torch.nn.functional.cross_entropy and len(args) == 2:
                loss = first._cross_entropy(args[1], **kwargs)
                if loss is not None:
                    return loss
        args, kwargs = _real((args, kwargs), func.__name__)
        return func(*args, **kwargs)

    # Anything else gets the real logits.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.values(name), name)


def _on_real_logits(name: str) -> Callable[..., Any]:
    def method(self: DeferredLogits, *args: Any) -> Any:
        return getattr(self.values(name), f"__{name}__")(*_real(args, name))

    return method


_OPERATORS = "add radd sub rsub rtruediv pow rpow matmul rmatmul neg abs lt le gt ge setitem len"
for _name in _OPERATORS.split():
    setattr(DeferredLogits, f"__{_name}__", _on_real_logits(_name))


def _real(tree: Any, needed_by: str) -> Any:
    return tree_map_only(DeferredLogits, operator.methodcaller("values", needed_by), tree)


def _is_factor(value: Any) -> bool:
    return isinstance(value, (int, float)) and 0 < abs(value) < math.inf


def _picks_only_tokens(index: Any, dims: int) -> bool:
    """Whether the index leaves the last dimension, which is the vocabulary, whole and last."""
    parts = index if isinstance(index, tuple) else (index,)
    if any(part is None or isinstance(part, (list, bool)) for part in parts):
        return False
    if parts and isinstance(parts[-1], slice) and parts[-1] == slice(None):
        return True
    used = sum(part.dim() if isinstance(part, Tensor) and part.dtype == torch.bool else 1 for part in parts)
    return used < dims and not any(part is Ellipsis for part in parts)
