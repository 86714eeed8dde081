"""A gated delta net, from its input projections to its output projection."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fusedops.models.batch import Batch
from fusedops.models.families.family import DeltaSizes
from fusedops.models.layers.attention import Rotations
from fusedops.models.layers.projection import Joined, Projection
from fusedops.models.state import LayerState, PerSequence
from fusedops.ops.delta_net import Recurrence, causal_conv, delta_net


@dataclass(frozen=True, slots=True)
class DeltaNet:
    inputs: Joined  # q, k, v, z, b and a
    conv_weight: Tensor  # [taps, channels]
    a_log: Tensor
    dt_bias: Tensor
    norm: Tensor
    out: Projection
    sizes: DeltaSizes
    eps: float

    def state(self, cache_dtype: torch.dtype) -> tuple[PerSequence, ...]:
        """The convolution's last inputs, and each head's matrix."""
        sizes = self.sizes
        return PerSequence((sizes.taps - 1, sizes.channels)), PerSequence((sizes.heads, sizes.key_dim, sizes.value_dim))

    def weight_bytes(self) -> int:
        return self.inputs.nbytes + self.out.weight.nbytes

    def __call__(self, x: Tensor, residual: Tensor, batch: Batch, rotations: Rotations, state: LayerState) -> Tensor:
        """Takes the normalised tokens, and returns the fp32 residual with their result added."""
        assert batch.state_reads is not None
        assert batch.state_writes is not None
        sizes, recurrence = self.sizes, Recurrence(batch.q_starts, batch.state_reads, batch.state_writes)
        qkv, z, b, a = self.inputs(x).split_with_sizes((sizes.channels, sizes.values, sizes.heads, sizes.heads), 1)
        qkv = causal_conv(qkv, self.conv_weight, state[0], recurrence)
        y = delta_net(
            qkv, z, a, b, self.a_log, self.dt_bias, self.norm, state[1], recurrence, eps=self.eps, out_dtype=x.dtype
        )
        return self.out.added_to(residual, y)
