"""`FrozenWeight`, the parameter that holds a packed weight in a patched model.

Any op reads its real values. Asking for its gradient, or changing it in place, thaws it: the same Python object
becomes a plain `Parameter`, so that ties and an optimizer's references hold. Only `copy_` packs its values again.
"""

import copy
import operator
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import UnsupportedFakeTensorException, is_fake
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary, WeakIdRef

from fusedops.dtypes import FLOAT_DTYPES
from fusedops.integrations.patching.shared_weight import SharedWeight
from fusedops.weights.packed_weight import PackedWeight

aten = torch.ops.aten
_IN_PLACE_OPERATORS = ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__", "__setitem__")
_HOW_TO_WRITE = "Assign to `weight[index]` or to `weight.data`, or call `weight.requires_grad_()` first to unpack it"
_saved_from = WeakIdKeyDictionary()  # The packed data that each tensor of a state came from.


def _writes(name: str) -> bool:
    is_in_place = name.endswith("_") and not name.startswith("_")
    return (is_in_place and name not in ("requires_grad_", "detach_", "share_memory_")) or name in _IN_PLACE_OPERATORS


class FrozenWeight(Tensor):
    matrix: SharedWeight
    place: int
    _owner: Tensor | None  # For what `detach` and `data` give: the parameter, which a write must reach.

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, matrix: SharedWeight, place: int = 0, owner: Tensor | None = None) -> "FrozenWeight":
        with torch.inference_mode(False):
            weight = Tensor._make_wrapper_subclass(
                cls, matrix.shape(place), dtype=matrix.dtype, device=matrix.packed.device
            )
        # `_is_param` is how PyTorch marks a tensor subclass as a `Parameter`.
        vars(weight).update(matrix=matrix, place=place, _owner=owner, _is_param=owner is None)
        return weight

    @property
    def packed(self) -> PackedWeight:
        """What the ops take, as `linear_cross_entropy` does a head's weight."""
        if len(self.matrix.sizes) > 1:
            raise RuntimeError("this weight is packed together with those of the layers that read the same input")
        return self.matrix.packed

    @property
    def quant(self) -> str | None:
        return self.matrix.packed.quant

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The memory that it takes while packed."""
        return self.matrix.packed.nbytes * self.matrix.sizes[self.place] // sum(self.matrix.sizes)

    # Reading.

    def dequantize(self) -> Tensor:
        """The real values, in fp32."""
        return self.matrix.values(self.place)

    def _values(self) -> Tensor:
        if self._owner is not None and not isinstance(self._owner, FrozenWeight):
            return self._owner.detach()
        return self.dequantize().to(self.dtype)

    def _rows(self, ids: Tensor) -> Tensor:
        if self.dim() == 2 and not self.matrix.storage.transposed and self._owner is None:
            return self.matrix.rows(self.place, ids).to(self.dtype).contiguous()
        return self._values()[ids]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if func is aten.detach.default:
            return FrozenWeight(first.matrix, first.place, first if first._owner is None else first._owner)
        if func is aten.copy_.default and isinstance(first, FrozenWeight):
            return first._assign(args[1])
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        for argument in func._schema.arguments:
            is_written = argument.alias_info is not None and argument.alias_info.is_write
            if is_written and any(isinstance(each, FrozenWeight) for each in tree_leaves(given.get(argument.name))):
                raise RuntimeError(f"{func} cannot write into a packed weight. {_HOW_TO_WRITE}")
        if not func.is_view:
            args, kwargs = tree_map_only(FrozenWeight, FrozenWeight._values, (args, kwargs))
            return func(*args, **kwargs)
        if is_fake(first):
            # A graph could not refuse a write through the view, so this makes Dynamo run the op eagerly.
            raise UnsupportedFakeTensorException("a view of a packed weight")
        with torch.inference_mode(False):  # Autograd requires that of a parameter's view.
            if func is aten.slice.Tensor and given.get("dim", 0) == 0:  # Trainers read a large head in slices.
                span = slice(given.get("start"), given.get("end"), given.get("step"))
                return _read_only(first._rows(torch.arange(len(first), device=first.device)[span]))
            args, kwargs = tree_map_only(FrozenWeight, FrozenWeight._values, (args, kwargs))
            return tree_map_only(Tensor, _read_only, func(*args, **kwargs))

    def contiguous(self, *args: Any, **kwargs: Any) -> Tensor:
        """Callers ask for this before they hand a tensor's memory to a kernel or a file."""
        return _read_only(self._values().contiguous(*args, **kwargs))

    def tolist(self) -> list[Any]:
        return self._values().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self._values().numpy(force=force)
        array.flags.writeable = False
        return array

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"FrozenWeight(shape={list(self.shape)}, dtype={self.dtype}, quant={self.quant!r})"

    # Compiling. With PyTorch's protocol for wrapper subclasses, Dynamo traces the weight as a tensor. It requires that
    # of any parameter that it meets in two modules, as it does a tied one.

    # These getters are not Python functions, since torch 2.10 would try to compile those, and recurse without end.
    _panels = property(operator.attrgetter("matrix.packed._panels"))
    _scale_bits = property(operator.attrgetter("matrix.packed._scale_bits"))
    _displaced_bits = property(operator.attrgetter("matrix.packed._displaced_bits"))

    def __tensor_flatten__(self) -> tuple[list[str], tuple[int, Any]]:
        names, description = self.matrix.flattened()
        return names, (self.place, description)

    @staticmethod
    def __tensor_unflatten__(buffers: dict[str, Tensor], context: tuple[int, Any], *_: Any) -> "FrozenWeight":
        place, description = context
        return FrozenWeight(SharedWeight.unflattened(buffers, description), place)

    # Moving, copying and saving.

    def follow(self, fn: Callable[[Tensor], Tensor]) -> None:
        """What `Module._apply` does to a plain parameter."""
        self.matrix.follow(fn)
        if (self.dtype, self.device) != (self.matrix.dtype, self.matrix.packed.device):
            self._become(FrozenWeight(self.matrix, self.place))

    def for_state(self, state: dict[str, Any]) -> Tensor:
        """Tied layers save the very same tensor, since that is how `save_pretrained` knows a tie."""
        if vars(self).get("_is_tied"):
            for each in state.values():
                if isinstance(each, Tensor) and _saved_from.get(each) is self.matrix:
                    return each
        _saved_from[values := self._values()] = self.matrix
        return values

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if self._owner is not None:
            return self._values().clone()
        weight = memo[id(self)] = FrozenWeight(copy.deepcopy(self.matrix, memo), self.place)
        vars(weight).update(self._attributes())
        return weight

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._owner is not None:
            return self._values().__reduce_ex__(protocol)
        return _unpickle, (self.matrix, self.place, self._attributes())

    def _attributes(self) -> dict[str, Any]:
        """Those that libraries have put on this parameter."""
        return {
            name: value for name, value in vars(self).items() if name not in ("matrix", "place", "_owner", "_is_param")
        }

    # Training and writing.

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.requires_grad_(wanted)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        if requires_grad and self._owner is not None:
            raise RuntimeError(
                "a detached packed weight cannot have a gradient. Call `requires_grad_()` on the parameter itself to "
                "train it, or on `weight.clone()` for a copy"
            )
        if requires_grad:
            self._become(self._plain(self._values(), requires_grad=True))
        return self

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if self._owner is None and self._are_its_own(values):
            self.follow(lambda tensor: tensor.to(values.device, values.dtype))
        else:
            self._thaw_for_a_write(values)

    def _are_its_own(self, values: Tensor) -> bool:
        """Libraries cast or move a parameter by `weight.data = weight.data.to(...)`, as PEFT does before QLoRA."""
        if isinstance(values, FrozenWeight) and (values.matrix, values.place) == (self.matrix, self.place):
            return True
        if values.shape != self.shape or values.dtype not in FLOAT_DTYPES or values.is_meta:
            return False
        return torch.equal(values, self._values().to(values))

    def _assign(self, values: Tensor) -> Tensor:
        """As in `load_state_dict`, and in DDP's first broadcast. Rounding its own values again would change them."""
        if self._owner is not None and not isinstance(self._owner, FrozenWeight):
            self._owner.detach().copy_(values)
        elif not torch.equal(values := values.detach().to(self.device, self.dtype).expand(self.shape), self._values()):
            self.matrix.assign(self.place, values)
        return self

    def _thaw_for_a_write(self, values: Tensor | None = None) -> None:
        if self._owner is not None:
            if isinstance(owner := self._owner, FrozenWeight):
                owner._thaw_for_a_write()
            vars(self).clear()
            torch.utils.swap_tensors(self, owner.detach() if values is None else values.detach())
            return
        if self.quant is not None:
            warnings.warn(
                "a quantised weight was changed in place, so its layer now holds it in float. To keep a model "
                "quantised, merge or initialise its adapters before `fusedops.patch`",
                stacklevel=3,
            )
        self._become(self._plain(self._values() if values is None else values, requires_grad=False))

    @staticmethod
    def _plain(values: Tensor, requires_grad: bool) -> Tensor:
        with torch.inference_mode(False):
            return torch.nn.Parameter(values.detach().clone(), requires_grad)

    def _become(self, other: Tensor) -> None:
        vars(other).update(self._attributes())
        _evict_from_caches(self)
        try:
            torch.utils.swap_tensors(self, other)
        except RuntimeError as error:
            raise RuntimeError(
                "a packed weight cannot be unpacked, moved or cast while a compiled graph or a backward pass holds it. "
                "Do that first, or patch the model with frozen=False"
            ) from error


def _evict_from_caches(weight: Tensor) -> None:
    """A trace remembers its tensors by weak references, and `swap_tensors` refuses a tensor that has any.

    PyTorch's weak dictionaries are told that the weight is gone, as they would be if it had been replaced.
    """
    for reference in weakref.getweakrefs(weight):
        if isinstance(reference, WeakIdRef) and reference.__callback__ is not None:
            reference.__callback__(reference)


def _unpickle(matrix: SharedWeight, place: int, attributes: dict[str, Any]) -> FrozenWeight:
    weight = FrozenWeight(matrix, place)
    vars(weight).update(attributes)
    return weight


def _thawing(name: str) -> Callable[..., Any]:
    def method(self: FrozenWeight, *args: Any, **kwargs: Any) -> Any:
        self._thaw_for_a_write()
        return getattr(self, name)(*args, **kwargs)

    return method


for _name in filter(_writes, set(dir(Tensor)) - {"copy_"}):
    setattr(FrozenWeight, _name, _thawing(_name))


class _ReadOnly(Tensor):
    """A view of a frozen weight. It is really a copy, so a write into it would be lost."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        target = next(iter((*args, *kwargs.values())), None) if _writes(getattr(func, "__name__", "")) else None
        if any(isinstance(each, _ReadOnly) for each in tree_leaves((target, kwargs.get("out")))):
            raise RuntimeError(f"a view of a packed weight cannot be written. {_HOW_TO_WRITE}")
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
            is_view = args and isinstance(args[0], _ReadOnly) and type(result) is Tensor and _overlap(result, args[0])
            return _read_only(result) if is_view else result

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)


def _overlap(first: Tensor, second: Tensor) -> bool:
    return torch._C._is_alias_of(first, second)  # type: ignore[attr-defined]


def _read_only(values: Tensor) -> Tensor:
    return values.as_subclass(_ReadOnly)
