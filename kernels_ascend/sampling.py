"""sample_tokens has no kernel of its own on Ascend. It is a composition of the vendor's ops."""

from typing import Any

from torch import Tensor

from fusedops.ops.sampling import sample_with_torch


def sample_tokens(tokens: Tensor, *args: Any) -> None:
    tokens.copy_(sample_with_torch(*args))
