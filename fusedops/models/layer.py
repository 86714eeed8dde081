"""A decoder layer. A decode step is recorded and replayed, so it may use only fused ops and views."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fusedops.models.config import Config
from fusedops.models.step import Step
from fusedops.ops.cache_write import qk_norm_rope_cache
from fusedops.ops.gemm import down_proj_writeback, out_proj_residual, preshuffle_gemm
from fusedops.ops.norm import rms_norm
from fusedops.ops.packed_weight import PackedWeight
from fusedops.ops.swiglu import swiglu, swiglu_fp8_quant


class Projection(NamedTuple):
    weight: PackedWeight
    bias: Tensor | None


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Tensor
    qkv: Projection
    q_norm: Tensor | None
    k_norm: Tensor | None
    window: int | None
    out: Projection
    mlp_norm: Tensor
    gate_up: Projection
    down: Projection
    fp8_activations: bool

    @property
    def weight_bytes(self) -> int:
        return sum(projection.weight.nbytes for projection in (self.qkv, self.out, self.gate_up, self.down))

    def attention(
        self, residual: Tensor, step: Step, cache: tuple[Tensor, Tensor], config: Config, dtype: torch.dtype
    ) -> Tensor:
        """Returns the fp32 `[T, hidden]` residual with attention's result added."""
        x = rms_norm(residual, self.attention_norm, eps=config.eps, out_dtype=dtype)
        qkv = preshuffle_gemm(x, self.qkv.weight, bias=self.qkv.bias, out_dtype=torch.float32)
        heads = qkv.view(x.shape[0], -1, config.head_dim)
        q, k, v = heads.split_with_sizes((config.heads, config.kv_heads, config.kv_heads), 1)
        q = qk_norm_rope_cache(
            q, k, v, step.cos, step.sin, *cache, step.slots,
            q_weight=self.q_norm, k_weight=self.k_norm, eps=config.eps, out_dtype=dtype,
        )  # fmt: skip
        attended = step.attend(q, *cache, self.window)
        return out_proj_residual(attended.flatten(1), self.out.weight, residual, bias=self.out.bias)

    def mlp(self, residual: Tensor, config: Config, dtype: torch.dtype) -> Tensor:
        """Adds the MLP's result to the residual, in place."""
        x = rms_norm(residual, self.mlp_norm, eps=config.eps, out_dtype=dtype)
        gate_up = preshuffle_gemm(x, self.gate_up.weight, bias=self.gate_up.bias, out_dtype=torch.float32)
        y, scales = swiglu_fp8_quant(gate_up) if self.fp8_activations else (swiglu(gate_up, out_dtype=dtype), None)
        return down_proj_writeback(y, self.down.weight, residual, x_scale=scales, bias=self.down.bias)
