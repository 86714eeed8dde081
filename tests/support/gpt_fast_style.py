"""A block in the manner of gpt-fast: joined QKV, interleaved RoPE on [B, S, H, D], and a preallocated cache."""

import torch
from torch import nn
from torch.nn import functional as F

HEADS, KV_HEADS, HEAD_DIM, HIDDEN, CAPACITY = 6, 2, 16, 80, 24


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(HIDDEN) + 0.5)

    def forward(self, x):
        wide = x.float()
        return (wide * torch.rsqrt(torch.mean(wide * wide, dim=-1, keepdim=True) + 1e-5)).type_as(x) * self.gain


def turn(x, table):
    pairs = x.float().reshape(*x.shape[:-1], -1, 2)
    table = table.view(1, pairs.size(1), 1, pairs.size(3), 2)
    real = pairs[..., 0] * table[..., 0] - pairs[..., 1] * table[..., 1]
    imaginary = pairs[..., 1] * table[..., 0] + pairs[..., 0] * table[..., 1]
    return torch.stack([real, imaginary], -1).flatten(3).type_as(x)


class Block(nn.Module):
    def __init__(self, batch):
        super().__init__()
        self.norms = nn.ModuleList([Norm(), Norm()])
        self.qkv = nn.Linear(HIDDEN, (HEADS + 2 * KV_HEADS) * HEAD_DIM, bias=False)
        self.out = nn.Linear(HEADS * HEAD_DIM, HIDDEN, bias=False)
        self.gate, self.up, self.down = nn.Linear(HIDDEN, 200), nn.Linear(HIDDEN, 200), nn.Linear(200, HIDDEN)
        self.register_buffer("keys", torch.zeros(batch, KV_HEADS, CAPACITY, HEAD_DIM))
        self.register_buffer("values", torch.zeros(batch, KV_HEADS, CAPACITY, HEAD_DIM))
        self.register_buffer("table", torch.view_as_real(torch.exp(1j * torch.randn(CAPACITY, HEAD_DIM // 2))))
        self.register_buffer("causal", torch.ones(CAPACITY, CAPACITY, dtype=torch.bool).tril())

    def forward(self, x, positions):
        batch, tokens, _ = x.shape
        parts = self.qkv(self.norms[0](x)).split([HEADS * HEAD_DIM, *[KV_HEADS * HEAD_DIM] * 2], -1)
        q, k, v = (part.view(batch, tokens, -1, HEAD_DIM) for part in parts)
        table = self.table[positions]
        q, k, v = (heads.transpose(1, 2) for heads in (turn(q, table), turn(k, table), v))
        self.keys[:, :, positions], self.values[:, :, positions] = k, v
        k, v = (cache.repeat_interleave(HEADS // KV_HEADS, dim=1) for cache in (self.keys, self.values))
        attended = F.scaled_dot_product_attention(q, k, v, attn_mask=self.causal[None, None, positions], dropout_p=0.0)
        x = x + self.out(attended.transpose(1, 2).contiguous().view(batch, tokens, -1))
        normed = self.norms[1](x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))
