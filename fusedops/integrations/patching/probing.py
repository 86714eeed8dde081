"""Learns what a layer computes by running its code on seeded inputs, so that no list of families is needed."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops.integrations.patching.overriding import stock_class
from fusedops.ops.activations import ACTIVATIONS


@contextlib.contextmanager
def probe() -> Iterator[None]:
    """Probes run on the CPU, and leave the caller's random numbers alone.

    The code under test may raise anything on inputs that it was not written for. That only ends the probe.
    """
    with (
        contextlib.suppress(Exception),
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.no_grad(),
    ):
        torch.default_generator.manual_seed(0)
        yield


def spread(*shape: int) -> Tensor:
    """Values from 0.01 to 1000 of either sign, which reach any clamp."""
    return (
        10 ** (5 * torch.rand(shape, dtype=torch.float32) - 2) * (torch.rand(shape, dtype=torch.float32) - 0.5).sign()
    )


def stand_in(module: Any, **members: Any) -> Any:
    """A shallow copy of the module in training mode, with its stock code and with some members replaced."""
    copy = object.__new__(stock_class(module))
    vars(copy).update(vars(module), training=True, **members)
    vars(copy).pop("forward", None)  # accelerate's wrapper would call the original.
    return copy


def takes_one_argument(module: Any) -> bool:
    return len(inspect.signature(stock_class(module).forward).parameters) == 2


class Gating(NamedTuple):
    """The arguments of `swiglu` that give a layer's own formula."""

    activation: str
    clamp: float | None


def find_gating(module: Any, gate: Tensor, up: Tensor, result: Tensor) -> Gating | None:
    limits = (getattr(module, name, None) for name in ("limit", "swiglu_limit"))
    clamps = [None, *(float(limit) for limit in limits if isinstance(limit, (int, float)) and limit > 0)]
    for activation, clamp in itertools.product(ACTIVATIONS, clamps):
        g, u = (gate, up) if clamp is None else (gate.clamp_max(clamp), up.clamp(-clamp, clamp))
        if (
            g.shape == result.shape
            and ((activation(g, u) - result).abs() <= 1e-5 * (1 + g.abs()) * (1 + u.abs())).all()
        ):
            return Gating(activation.name, clamp)
    return None


def agree(actual: Tensor, expected: Tensor) -> bool:
    return actual.shape == expected.shape and torch.allclose(actual, expected, rtol=1e-4, atol=1e-5)


class Finding(NamedTuple):
    """What `patch` makes of one kind of work in a module."""

    kind: str
    op: str
    # Why PyTorch's code runs instead, or None. A function says it for the module's device and dtype as they are now.
    why_left: str | Callable[[Any], str | None] | None = None
