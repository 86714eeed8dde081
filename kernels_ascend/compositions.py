"""The ops that have no kernel of their own on Ascend. Each is a composition of other ops, ours or the vendor's."""

from typing import Any

from torch import Tensor

from fusedops.ops.sampling import sample_with_torch


def sample_tokens(tokens: Tensor, *args: Any) -> None:
    tokens.copy_(sample_with_torch(*args))
