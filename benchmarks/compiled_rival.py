"""Qwen3 in PyTorch as gpt-fast runs it: the vendor's GEMM, SDPA and Inductor, and on a GPU one graph for each step."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from fusedops.bench import engines
from fusedops.bench.timing import Machine
from fusedops.models.loader.config import read_config


class LayerWeights(NamedTuple):
    attention_norm: Tensor
    qkv: Tensor
    q_norm: Tensor
    k_norm: Tensor
    out: Tensor
    mlp_norm: Tensor
    gate_up: Tensor
    down: Tensor


class Weights:
    def __init__(self, folder: Path, device: torch.device) -> None:
        self.architecture, tensors = (
            read_config(folder).architecture,
            load_file(folder / "model.safetensors", str(device)),
        )
        self.embedding, self.final_norm = tensors["model.embed_tokens.weight"], tensors["model.norm.weight"]
        self.head = tensors.get("lm_head.weight", self.embedding)
        parts = [
            ["input_layernorm"],
            ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
            ["self_attn.q_norm"],
            ["self_attn.k_norm"],
            ["self_attn.o_proj"],
            ["post_attention_layernorm"],
            ["mlp.gate_proj", "mlp.up_proj"],
            ["mlp.down_proj"],
        ]
        self.layers = [
            LayerWeights(*(torch.cat([tensors.pop(f"model.layers.{i}.{n}.weight") for n in names]) for names in parts))
            for i in range(len(self.architecture.blocks))
        ]


def _norm(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x, [len(weight)], weight, 1e-6)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


def _layer(h: Tensor, w: LayerWeights, keys: Tensor, values: Tensor, cos: Tensor, sin: Tensor, at: Tensor) -> Tensor:
    """The cache is cut to the exact length, so attention needs no mask. That is to the rival's gain."""
    (batch, tokens, _), (_, kv_heads, _, head_dim) = h.shape, keys.shape
    heads = functional.linear(_norm(h, w.attention_norm), w.qkv).view(batch, tokens, -1, head_dim).transpose(1, 2)
    q, k, v = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    q, k = _rotate(_norm(q, w.q_norm), cos, sin), _rotate(_norm(k, w.k_norm), cos, sin)
    keys[:, :, at], values[:, :, at] = k, v
    attended = functional.scaled_dot_product_attention(q, keys, values, is_causal=tokens > 1, enable_gqa=True)
    h = h + functional.linear(attended.transpose(1, 2).flatten(2), w.out)
    gate, up = functional.linear(_norm(h, w.mlp_norm), w.gate_up).chunk(2, -1)
    return h + functional.linear(functional.silu(gate) * up, w.down)


class Rival:
    """An `engines.Engine`. Every decode step repeats the prompts' last position."""

    def __init__(self, weights: Weights, prompts: list[list[int]], machine: Machine, options: dict[str, Any]) -> None:
        attention, self._weights = weights.architecture.attentions[0], weights
        self._layer = torch.compile(_layer, dynamic=False, fullgraph=True, options=options)
        self._ids = torch.tensor(prompts, device=machine.device)
        self._positions = torch.arange(self._ids.shape[1], device=machine.device)
        angles = torch.outer(self._positions, attention.rope.frequencies.to(machine.device))
        self._cos, self._sin = angles.cos(), angles.sin()
        shape = len(prompts), attention.kv_heads, len(self._positions), attention.head_dim
        self._caches = [[weights.head.new_zeros(shape) for _ in "kv"] for _ in weights.layers]
        self._logits = weights.head.new_empty(len(prompts), weights.architecture.vocab)
        self._prefill = machine.prepared(lambda: self._forward(slice(None)))
        self._step = machine.prepared(lambda: self._forward(slice(-1, None)).argmax(-1))

    @torch.inference_mode()
    def _forward(self, columns: slice) -> Tensor:
        weights, at = self._weights, self._positions[columns]
        h = weights.embedding[self._ids[:, columns]]
        for layer, (keys, values) in zip(weights.layers, self._caches, strict=True):
            h = self._layer(h, layer, keys, values, self._cos[columns], self._sin[columns], at)
        return torch.mm(_norm(h[:, -1], weights.final_norm), weights.head.T, out=self._logits)

    def prefill(self) -> Tensor:
        self._prefill()
        return self._logits

    def decode(self) -> None:
        for _ in range(engines.STEPS):
            self._step()

    def decoded_logits(self) -> Tensor:
        self._step()
        return self._logits
