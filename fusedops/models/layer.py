"""A decoder layer. A decode step is recorded and replayed, so it may use only fused ops and views.

Several ranks also use PyTorch's, so on the CPU their steps are not recorded. A block may overwrite its residual.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fusedops.models.config import Config
from fusedops.models.feed_forward import MLP, Experts, Projection
from fusedops.models.parallel import Ranks
from fusedops.models.step import Step
from fusedops.ops import attention_step  # noqa: F401
from fusedops.ops.cache_write import qk_norm_rope_cache
from fusedops.ops.gemm import out_proj_residual, preshuffle_gemm
from fusedops.ops.norm import rms_norm


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Tensor
    qkv: Projection
    q_norm: Tensor | None
    k_norm: Tensor | None
    window: int | None
    out: Projection
    mlp_norm: Tensor
    mlp: MLP | Experts
    ranks: Ranks

    def weight_bytes(self, tokens: int | None = None) -> int:
        """What a step of so many tokens reads, or with None all that the layer holds."""
        return self.qkv.weight.nbytes + self.out.weight.nbytes + self.mlp.weight_bytes(tokens)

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
        attended, addend = step.attend(q, *cache, self.window).flatten(1), self.ranks.addend(residual)
        return self.ranks.sum(out_proj_residual(attended, self.out.weight, addend, bias=self.out.bias))

    def feed_forward(self, residual: Tensor, config: Config, dtype: torch.dtype) -> Tensor:
        """Returns the residual with the MLP's or the experts' result added."""
        x = rms_norm(residual, self.mlp_norm, eps=config.eps, out_dtype=dtype)
        return self.ranks.sum(self.mlp(x, self.ranks.addend(residual)))
