"""Modules for your own models. Their `state_dict` holds plain values and scales, never a packed layout."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedops.checker import Checker
from fusedops.ops.gemm import out_proj_residual, preshuffle_gemm, swiglu_gemm
from fusedops.ops.norm import rms_norm
from fusedops.ops.swiglu import swiglu
from fusedops.weights.packed_weight import PackedWeight, preshuffle

__all__ = ["Linear", "RMSNorm", "SwiGLUMLP"]


class Linear(torch.nn.Module):
    """`torch.nn.Linear` on a packed, frozen weight. Gradients reach the input, the residual and the bias.

    The state has `weight`, `weight_scale` if it is quantised, `weight_zero_point` for uint4, and `bias`. An unquantised
    `weight`, such as `torch.nn.Linear` saves, also loads into a quantised layer.
    """

    _awaits_weight = False

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        quant: str | None = None,
        group_size: int = 32,
        device: str | torch.device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        """Makes a layer for `load_state_dict` to fill. It cannot run before that."""
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        zero = torch.zeros((), device=device, dtype=dtype)
        self.weight = preshuffle(zero.expand(out_features, in_features), quant=quant, group_size=group_size)
        self.bias = torch.nn.Parameter(zero.repeat(out_features)) if bias else None
        self._group_size, self._awaits_weight = group_size, True

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "weight":
            self._awaits_weight = False

    def _loaded_weight(self) -> PackedWeight:
        if self._awaits_weight:
            raise RuntimeError(
                "this fusedops.nn.Linear has no weight yet, and a packed weight does not train; make the layer with "
                "from_linear, or fill it with load_state_dict"
            )
        return self.weight

    @classmethod
    def from_linear(cls, linear: torch.nn.Linear, *, quant: str | None = None, group_size: int = 32) -> "Linear":
        """A packed copy of `linear`."""
        return cls._from_tensors(linear.weight, linear.bias, quant, group_size)

    @classmethod
    def _from_tensors(cls, weight: Tensor, bias: Tensor | None, quant: str | None, group_size: int) -> "Linear":
        layer = cls(0, 0, bias=False, group_size=group_size)
        layer.out_features, layer.in_features = weight.shape
        layer.weight = preshuffle(weight, quant=quant, group_size=group_size)
        if bias is not None:
            layer.bias = torch.nn.Parameter(bias.detach().clone(), bias.requires_grad)
        return layer

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        *,
        x_scale: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        """`preshuffle_gemm`, or with a residual `out_proj_residual`."""
        weight = self._loaded_weight()
        if residual is None:
            return preshuffle_gemm(x, weight, x_scale=x_scale, bias=self.bias, out_dtype=out_dtype)
        return out_proj_residual(x, weight, residual, x_scale=x_scale, bias=self.bias, out_dtype=out_dtype)

    def extra_repr(self) -> str:
        return f"bias={self.bias is not None}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Linear":
        """A dtype cast must reach an unquantised weight, since that has to match the input."""
        super()._apply(fn, recurse)
        if self.weight.quant is None:
            dtype = fn(torch.empty(0, dtype=self.weight.dtype, device=self.weight.device)).dtype
            if dtype != self.weight.dtype:
                self.weight, self._awaits_weight = preshuffle(self.weight.unpack()[0].to(dtype)), self._awaits_weight
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[prefix + "weight"], scale = self.weight.unpack()
        if scale is not None:
            destination[prefix + "weight_scale"] = scale
        if (zero_point := self.weight.zero_point) is not None:
            destination[prefix + "weight_zero_point"] = zero_point
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        # load_state_dict hands each module a copy of the dict, so popping leaves the caller's alone.
        names = ("weight", "weight_scale", "weight_zero_point")
        values, scale, zero_point = (state_dict.pop(prefix + name, None) for name in names)
        if missing := self.weight._missing_from(values, scale, zero_point):
            missing_keys.extend(prefix + names[index] for index in missing)
        else:
            try:
                self.weight = self.weight._like(values, scale, zero_point, self._group_size)
            except ValueError as error:
                error_msgs.append(f"{prefix}weight: {error}")
        state_dict[prefix + "weight.values"] = self.weight  # This tells the weight that it has been seen to.
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


class RMSNorm(torch.nn.Module):
    """`rms_norm` with a trainable `weight`."""

    def __init__(
        self,
        features: int,
        eps: float = 1e-6,
        *,
        device: str | torch.device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(features, device=device, dtype=dtype))
        self.eps = eps

    def forward(self, x: Tensor, *, out_dtype: torch.dtype | None = None) -> Tensor:
        return rms_norm(x, self.weight, eps=self.eps, out_dtype=out_dtype)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}"


class SwiGLUMLP(torch.nn.Module):
    """`down(silu(gate(x)) * up(x))`, plus a residual if one is given, in two kernel calls."""

    def __init__(self, hidden: int, intermediate: int, bias: bool = False, **options: Any) -> None:
        """The options are those of `Linear`."""
        super().__init__()
        self.gate_up_proj = Linear(hidden, 2 * intermediate, bias, **options)
        self.down_proj = Linear(intermediate, hidden, bias, **options)

    @classmethod
    def from_linears(
        cls,
        gate: torch.nn.Linear,
        up: torch.nn.Linear,
        down: torch.nn.Linear,
        *,
        quant: str | None = None,
        group_size: int = 32,
    ) -> "SwiGLUMLP":
        """A packed copy of the three projections."""
        check = Checker("SwiGLUMLP")
        check.shape("up.weight", up.weight, gate.weight.shape, "that of gate.weight")
        check.that((gate.bias is None) == (up.bias is None), "gate and up must both have a bias, or neither")
        bias = None if gate.bias is None else torch.cat([gate.bias, up.bias])
        mlp = cls(0, 0)
        mlp.gate_up_proj = Linear._from_tensors(torch.cat([gate.weight, up.weight]), bias, quant, group_size)
        mlp.down_proj = Linear.from_linear(down, quant=quant, group_size=group_size)
        return mlp

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        joined = self.gate_up_proj
        if type(joined) is not Linear or joined._forward_hooks or joined._forward_pre_hooks:
            return self.down_proj(swiglu(joined(x)), residual)
        return self.down_proj(swiglu_gemm(x, joined._loaded_weight(), bias=joined.bias), residual)
