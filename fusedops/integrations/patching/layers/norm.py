"""RMS norms, which families spell in many ways."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops.integrations.patching import probing, speed
from fusedops.integrations.patching.overriding import Override, override
from fusedops.integrations.patching.probing import Finding
from fusedops.ops.norm import normalized, rms_norm

_EPSILON_NAMES = ("variance_epsilon", "eps", "epsilon")


class _Formula(NamedTuple):
    epsilon_name: str
    is_zero_centred: bool  # The weight is stored less 1, as in Gemma.
    promotes: bool  # With an fp32 weight, a 16-bit input gives an fp32 result.


class RMSNorm(Override):
    def forward(self, hidden_states: Tensor) -> Tensor:
        x, formula = hidden_states, self._fused
        weight: Any = getattr(self, "weight", None)
        if weight is None:
            is_served = speed.fuses_elementwise(x)
        else:
            is_served = speed.fuses_elementwise(x, weight) and weight.dtype in (x.dtype, torch.float32)
        if not is_served:
            return super().forward(x)
        dtype = weight.dtype if formula.promotes else x.dtype
        weight = weight.float() + 1 if formula.is_zero_centred else weight
        return rms_norm(x, weight, eps=getattr(self, formula.epsilon_name), out_dtype=dtype)


def convert(module: Any) -> Iterator[Finding]:
    name = type(module).__name__
    if "Norm" not in name or module._modules or isinstance(module, torch.nn.LayerNorm):
        return
    if (formula := _find_formula(module)) is not None:
        override(module, RMSNorm, formula)
        yield Finding("RMSNorm", "rms_norm", speed.why_not_elementwise)
    elif "RMS" in name:
        yield Finding("RMSNorm", "rms_norm", "its formula is not that of `rms_norm`")


def _find_formula(module: Any) -> _Formula | None:
    name = next((name for name in _EPSILON_NAMES if isinstance(getattr(module, name, None), float)), None)
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    if name is None or set(tensors) - {"weight"} or not probing.takes_one_argument(module):
        return None
    with probing.probe():
        (width,) = tensors["weight"].shape if tensors else (96,)
        weight = torch.randn(width, dtype=torch.float32) if tensors else None
        norm = probing.stand_in(module, **{"weight": weight} if tensors else {})
        # The epsilon shows only in the small rows.
        x = torch.randn(2, 3, 2, width, dtype=torch.float32) * torch.tensor([[1e-3], [30]], dtype=torch.float32)
        result, promotes = norm.forward(x.clone()), norm.forward(x.bfloat16()).dtype == torch.float32
        if weight is None and promotes:
            return None
        if probing.agree(result, normalized(x, weight, getattr(module, name))):
            return _Formula(name, False, promotes)
        if weight is not None and probing.agree(result, normalized(x, weight + 1, getattr(module, name))):
            return _Formula(name, True, promotes)
    return None
