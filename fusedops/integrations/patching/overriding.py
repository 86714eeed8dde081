"""Changes how one module computes, and leaves its identity, its state and all other instances as they are.

The module gets a subclass of its own class, under the same name. A `forward` set on the instance would instead stay
bound to the original in the replicas that `DataParallel` makes.
"""

import functools
import inspect
import types
from collections.abc import Callable, Hashable
from typing import Any, ClassVar

import torch


class Override(torch.nn.Module):
    """A mixin that goes in front of a module's class, whose methods it reaches through `super()`."""

    _fused: ClassVar[Any]  # The settings that were given to `override`.
    _recipe: ClassVar[tuple[type, type["Override"], Hashable]]

    @classmethod
    def members_for(cls, stock: Any) -> dict[str, Any]:
        """Any further members of the subclass, which are made from the stock class."""
        return {}

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickle cannot find the subclass by its name."""
        return _new_instance, self._recipe, self.__getstate__()


def override(module: Any, mixin: Any, settings: Hashable = None) -> None:
    """`mixin` is a subclass of `Override`. It replaces any earlier one."""
    _set_class(module, _subclass(stock_class(module), mixin, settings))


def restore(module: Any) -> None:
    _set_class(module, stock_class(module))


def stock_class(module: Any) -> Any:
    """The class that the module had before it was overridden."""
    kind = type(module)
    return vars(kind)["_recipe"][0] if "_recipe" in vars(kind) else kind


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_foreign_forward(module: Any) -> bool:
    """Whether a library has put a `forward` on the instance, which would hide that of an override."""
    return "forward" in vars(module) and not _is_wrapped_by_accelerate(module)


def _is_wrapped_by_accelerate(module: Any) -> bool:
    """Its wrapper moves the inputs between devices, and then calls the method that it keeps in `_old_forward`."""
    return getattr(vars(module).get("_old_forward"), "__func__", None) is type(module).forward


def _set_class(module: Any, kind: Any) -> None:
    is_wrapped = _is_wrapped_by_accelerate(module)
    module.__class__ = kind
    if is_wrapped:
        module._old_forward = types.MethodType(kind.forward, module)


@functools.cache
def _subclass(stock: Any, mixin: type[Override], settings: Hashable) -> type:
    names = {name: getattr(stock, name) for name in ("__module__", "__qualname__", "__doc__")}
    members = {"_fused": settings, "_recipe": (stock, mixin, settings), **mixin.members_for(stock)}
    return type(stock)(stock.__name__, (mixin, stock), names | members)


def _new_instance(*recipe: Any) -> Any:
    return object.__new__(_subclass(*recipe))


def globals_named_by(function: Callable[..., Any]) -> dict[str, Any]:
    """The globals that the function's own code uses, beneath its decorators."""
    inner = inspect.unwrap(function)
    if not inspect.isfunction(inner):
        return {}
    return {name: inner.__globals__[name] for name in inner.__code__.co_names if name in inner.__globals__}


def with_globals(function: Any, replacements: dict[str, Any]) -> Callable[..., Any]:
    """A copy of a function, with its decorators, in which some global names have other values.

    So a layer runs transformers' own code on our ops, while other models of its family are untouched.
    """
    scope, cells = function.__globals__, function.__closure__
    if (wrapped := getattr(function, "__wrapped__", None)) is None:
        # With `__name__`, Dynamo would look each name up in the real module.
        scope = {name: value for name, value in scope.items() if name != "__name__"} | replacements
    else:
        inner = with_globals(wrapped, replacements)
        cells = tuple(types.CellType(inner) if cell.cell_contents is wrapped else cell for cell in cells or ())
    # Dynamo keeps what it compiles on the code object, so the copy needs its own.
    copy = types.FunctionType(function.__code__.replace(), scope, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(copy, function)
    if wrapped is None:
        del vars(copy)["__wrapped__"]
    else:
        vars(copy)["__wrapped__"] = inner
    return copy
