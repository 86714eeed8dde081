"""Runs a trial on the kernels and on the references, and compares the two."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from fusedops import gpu
from fusedops.ops.registry import OPS

# It makes small random inputs on the device, calls some ops, and returns their results.
Trial = Callable[[torch.device], Sequence[Tensor]]

# These allow for several roundings to bf16. The tests hold each kernel to far tighter bounds.
_ERROR_OF_NORM, _ERROR_OF_PEAK = 0.03, 0.08


class References(TorchDispatchMode):
    """Inside, each op runs as its formula in plain PyTorch."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first call imports Dynamo, which takes a second.

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        is_ours = op.namespace == "fusedops" and op._opname in OPS
        return OPS[op._opname].reference(*args) if is_ours else op(*args, **(kwargs or {}))


@contextlib.contextmanager
def last_entries() -> Iterator[None]:
    """Inside, no table chooses an entry that is still to be checked."""
    with contextlib.ExitStack() as stack:
        for name, table in gpu.TABLES.items():
            stack.enter_context(gpu.forced(name, table.last.name))
        yield


def randn(device: torch.device, *shape: int, dtype: torch.dtype = torch.float32, scale: float = 1) -> Tensor:
    return (torch.randn(shape) * scale).to(dtype).to(device)


def results_of(trial: Trial, device: torch.device) -> list[Tensor]:
    torch.default_generator.manual_seed(0)
    with torch.no_grad():
        return [result.detach().float().cpu() for result in trial(device)]


@functools.cache
def expected_of(trial: Trial, device: torch.device) -> list[Tensor]:
    with last_entries(), References():
        return results_of(trial, device)


def compare(results: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    for index, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        error = result - wanted
        of_norm, of_peak = float(error.norm() / wanted.norm()), float(error.abs().max() / wanted.abs().max())
        if not (of_norm <= _ERROR_OF_NORM and of_peak <= _ERROR_OF_PEAK):
            raise ArithmeticError(f"result {index} is wrong by {of_norm:.0%} of its norm and {of_peak:.0%} of its peak")
