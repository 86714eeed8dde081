"""Builds this rank's share of each layer from a checkpoint."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fusedops.models.checkpoints import row_orders
from fusedops.models.checkpoints.checkpoint import Checkpoint
from fusedops.models.checkpoints.packing import Block, Packer
from fusedops.models.config import Config
from fusedops.models.decoder import Layer
from fusedops.models.devices import traits_of
from fusedops.models.layers.attention import Attention
from fusedops.models.layers.delta_net import DeltaNet
from fusedops.models.layers.experts import Experts
from fusedops.models.layers.mlp import MLP
from fusedops.models.layers.projection import Joined, Projection
from fusedops.models.parallel import Ranks


@dataclass
class Reader:
    checkpoint: Checkpoint
    config: Config  # Of the whole model.
    ranks: Ranks
    packer: Packer
    quant: str | None
    vectors: dict[str, Tensor] = field(default_factory=dict)  # All that it has read, as they were stored.

    def layer(self, index: int) -> Layer:
        prefix = f"model.layers.{index}."
        return Layer(
            attention_norm=self.norm(prefix + "input_layernorm.weight"),
            attention=self._delta_net(prefix + "linear_attn.")
            if self.config.recurrent[index]
            else self._attention(prefix + "self_attn.", self.config.windows[index]),
            mlp_norm=self.norm(prefix + "post_attention_layernorm.weight"),
            mlp=(self._experts if self.config.sparse[index] else self._mlp)(prefix + "mlp."),
        )

    def vector(self, name: str) -> Tensor:
        if name not in self.vectors:
            self.vectors[name] = self.checkpoint.vectors[name].read(name)
        return self.vectors[name].to(self.packer.device, torch.float32)

    def whole(self, layer: str, quant: str | None) -> Projection:
        return self.packer.pack([self._block(layer)], quant)

    def norm(self, name: str) -> Tensor:
        """In fp32, which holds 1 + weight without losing its low bits."""
        return self.vector(name) + 1 if self.config.zero_centred_norms else self.vector(name)

    def _attention(self, prefix: str, window: int | None) -> Attention:
        config, features, dim = self.config, row_orders.head_features(self.config), self.config.head_dim
        heads, kv_heads, stride = (
            self.ranks.part(config.heads),
            self.ranks.part(config.kv_heads),
            dim * (1 + config.gated_attention),
        )
        rows = [
            ("q", row_orders.of_heads(heads, stride, features)),
            ("k", row_orders.of_heads(kv_heads, dim, features)),
            ("v", row_orders.of_heads(kv_heads, dim, [range(dim)])),
            ("q", row_orders.of_heads(heads, stride, [range(dim)], dim) if config.gated_attention else []),
        ]
        q_norm, k_norm = (
            _taken(self.norm(f"{prefix}{part}_norm.weight"), features) if config.qk_norm else None for part in "qk"
        )
        return Attention(
            qkv=self._column_parallel(
                [self._block(f"{prefix}{part}_proj", own) for part, each in rows for own in each]
            ),
            q_norm=q_norm,
            k_norm=k_norm,
            out=self._row_parallel(prefix + "o_proj"),
            heads=config.heads // self.ranks.count,
            kv_heads=config.kv_heads // self.ranks.count,
            head_dim=config.head_dim,
            window=window,
            eps=config.eps,
            is_gated=config.gated_attention,
        )

    def _delta_net(self, prefix: str) -> DeltaNet:
        config, (wide, narrow) = self.config, row_orders.delta_inputs(self.config, self.ranks)
        blocks = [self._block(prefix + layer, rows) for layer, rows in wide]
        blocks += [self._block(prefix + layer, rows)._replace(is_sensitive=True) for layer, rows in narrow]
        conv_weight = _taken(self.vector(prefix + "conv1d.weight"), row_orders.conv_channels(config, self.ranks))
        a_log, dt_bias = (
            _taken(self.vector(prefix + name), [self.ranks.part(config.delta.heads)]) for name in ("A_log", "dt_bias")
        )
        return DeltaNet(
            inputs=self._column_parallel(blocks),
            conv_weight=conv_weight[:, 0].T.contiguous(),
            a_log=a_log,
            dt_bias=dt_bias,
            norm=self.vector(prefix + "norm.weight"),
            out=self._row_parallel(prefix + "out_proj"),
            sizes=self.ranks.share_of(config).delta,
            eps=config.eps,
        )

    def _mlp(self, prefix: str) -> MLP:
        gate_up = self._column_parallel([self._own_rows(f"{prefix}{half}_proj") for half in ("gate", "up")])
        down = self._row_parallel(prefix + "down_proj")
        return MLP(gate_up, down, self._has_fp8_activations(down))

    def _experts(self, prefix: str) -> Experts:
        count, pack = self.config.experts, self.packer.pack
        gates, ups, downs = zip(*(self._expert(f"{prefix}experts", expert) for expert in range(count)), strict=True)
        pairs = list(zip(gates, ups, strict=True))
        is_joined = all(gate.joins(up, self.quant) for gate, up in pairs)
        parts = [[block for pair in pairs for block in pair]] if is_joined else [list(gates), list(ups)]
        down = pack(downs, self.quant, count)
        routers = ["gate", "shared_expert_gate"] if self.config.shared_intermediate else ["gate"]
        return Experts(
            router=self._column_parallel([self._block(prefix + name)._replace(is_sensitive=True) for name in routers]),
            shared=self._mlp(prefix + "shared_expert.") if self.config.shared_intermediate else None,
            gate_up=tuple(pack(part, self.quant, count) for part in parts),
            down=down,
            top_k=self.config.top_k,
            normalise=self.config.normalise_top_k,
            fp8_activations=self._has_fp8_activations(down),
        )

    def _expert(self, prefix: str, expert: int) -> tuple[Block, Block, Block]:
        gate, up, down = (f"{prefix}.{expert}.{part}_proj" for part in ("gate", "up", "down"))
        if not self.checkpoint.stacks_experts:
            return self._own_rows(gate), self._own_rows(up), self._own_columns(down)
        gate_ups, downs = (self.checkpoint.matrices[f"{prefix}.{part}_proj"] for part in ("gate_up", "down"))
        hidden, width = range(self.config.hidden), self.config.expert_intermediate
        own = self.ranks.part(width)
        return (
            Block(gate_ups, own, hidden, gate, own.start, (expert,)),
            Block(gate_ups, self.ranks.part(width, offset=width), hidden, up, own.start, (expert,)),
            Block(downs, hidden, own, down, 0, (expert,)),
        )

    def _has_fp8_activations(self, down: Projection) -> bool:
        """A GPU's decode kernels multiply in 16 bits, so there they would only cost a launch and some accuracy."""
        return self.quant == "fp8" and not traits_of(self.packer.device).is_gpu and down.order is None

    def _block(self, layer: str, rows: range | None = None) -> Block:
        matrix = self.checkpoint.matrices[f"{layer}.weight"]
        rows = rows or range(matrix.shape[0])
        return Block(matrix, rows, range(matrix.shape[1]), layer, rows.start)

    def _own_rows(self, layer: str) -> Block:
        return self._block(layer, self.ranks.part(len(self._block(layer).rows)))

    def _own_columns(self, layer: str) -> Block:
        block = self._block(layer)
        return block._replace(columns=self.ranks.part(len(block.columns)))

    def _bias(self, block: Block) -> Tensor | None:
        name = f"{block.layer}.bias"
        return self.vector(name)[block.rows.start : block.rows.stop] if name in self.checkpoint.vectors else None

    def _column_parallel(self, blocks: Sequence[Block]) -> Joined:
        """Projections of the residual, as few as their formats allow. Ranks share out their outputs."""
        parts = [[blocks[0]]]
        for block in blocks[1:]:
            if not block.joins(parts[-1][0], self.quant):
                parts.append([])
            parts[-1].append(block)

        def projection(part: list[Block]) -> Projection:
            biases = [self._bias(block) for block in part]
            packed = self.packer.pack(part, self.quant)
            if len(parts) == 1 and all(bias is None for bias in biases):
                return packed
            zeros = [torch.zeros(len(block.rows), dtype=torch.float32, device=self.packer.device) for block in part]
            return dataclasses.replace(
                packed, bias=torch.cat([z if b is None else b for z, b in zip(zeros, biases, strict=True)])
            )

        return Joined(tuple(map(projection, parts)))

    def _row_parallel(self, layer: str) -> Projection:
        """A projection back to the residual. Ranks share out its inputs, and their sum must hold the bias once."""
        block = self._own_columns(layer)
        return dataclasses.replace(
            self.packer.pack([block], self.quant), bias=self._bias(block) if self.ranks.rank == 0 else None
        )


def _taken(tensor: Tensor, rows: Sequence[range]) -> Tensor:
    return torch.cat([tensor[part.start : part.stop] for part in rows])
