"""Each op at a model's shape, beside the best way we know to write it in plain PyTorch. All in bf16."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import fusedops
from fusedops.dtypes import FP8


class Shape(NamedTuple):
    batch: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    keys: int
    head_dim: int = 128


class Case(NamedTuple):
    name: str
    make_inputs: Callable[[], tuple[Any, ...]]
    fused: Callable[..., Any]
    plain: Callable[..., Any]
    moved_bytes: int
    flops: int = 0
    cold: int = 0  # So many leading inputs are weights or caches, which a model reads from memory.
    packs: bool = False  # The fused op gets the first input preshuffled.


def _random(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16).uniform_(-1, 1)


def _tables(positions: int, head_dim: int) -> tuple[Tensor, Tensor]:
    angles = torch.rand(positions, head_dim // 2).repeat(1, 2) * 6.28
    return angles.cos().bfloat16(), angles.sin().bfloat16()


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def _swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return functional.silu(gate) * up


def _swiglu_fp8_quant(x: Tensor) -> tuple[Tensor, Tensor]:
    groups = _swiglu(x.float()).unflatten(-1, (-1, 128))
    peak = groups.abs().amax(-1, keepdim=True).clamp_min(1e-4)
    return (groups * (448 / peak)).to(FP8).flatten(-2), peak.squeeze(-1) / 448


def gemm_cases(s: Shape) -> Iterator[Case]:
    def case(
        name: str, n: int, k: int, fused: Callable[..., Any], plain: Callable[..., Any], packs: bool = True
    ) -> Case:
        def make_inputs() -> tuple[Tensor, ...]:
            return _random(n, k).mul_(k**-0.5), _random(s.batch, k), _random(s.batch, n)

        moved = 2 * (n * k + s.batch * (n + k))
        return Case(name, make_inputs, fused, plain, moved, 2 * s.batch * n * k, cold=1, packs=packs)

    qkv = (s.heads + 2 * s.kv_heads) * s.head_dim
    for name, packs in (("preshuffle_gemm", True), ("  on a plain weight", False)):
        yield case(
            name,
            qkv,
            s.hidden,
            lambda w, x, _: fusedops.preshuffle_gemm(x, w, out_dtype=torch.float32),
            lambda w, x, _: functional.linear(x, w).float(),
            packs,
        )
    yield case(
        "out_proj_residual",
        s.hidden,
        s.heads * s.head_dim,
        lambda w, x, residual: fusedops.out_proj_residual(x, w, residual),
        lambda w, x, residual: functional.linear(x, w) + residual,
    )
    yield case(
        "down_proj_writeback",
        s.hidden,
        s.intermediate,
        lambda w, x, residual: fusedops.down_proj_writeback(x, w, residual),
        lambda w, x, residual: residual.add_(functional.linear(x, w)),
    )


def attention_case(s: Shape) -> Case:
    cache = (s.batch, s.kv_heads, s.keys, s.head_dim)

    def plain(k: Tensor, v: Tensor, q: Tensor) -> Tensor:
        # A group's heads as rows: many times faster than enable_gqa=True.
        return functional.scaled_dot_product_attention(q.unflatten(1, (s.kv_heads, -1)), k, v).flatten(1, 2)

    return Case(
        "flash_decode_attention",
        lambda: (_random(*cache), _random(*cache), _random(s.batch, s.heads, s.head_dim)),
        lambda k, v, q: fusedops.flash_decode_attention(q, k, v),
        plain,
        4 * torch.Size(cache).numel(),
        4 * s.batch * s.heads * s.keys * s.head_dim,
        cold=2,
    )


def cache_write_case(s: Shape) -> Case:
    def make_inputs() -> tuple[Tensor, ...]:
        heads = [_random(s.batch, count, s.head_dim) for count in (s.heads, s.kv_heads, s.kv_heads)]
        caches = [_random(s.batch, s.kv_heads, 16, s.head_dim) for _ in "kv"]
        return (*heads, *_tables(s.batch, s.head_dim), *caches, torch.arange(s.batch) * 16 + 15, _random(s.head_dim))

    def plain(*inputs: Tensor) -> Tensor:
        q, k, v, cos, sin, k_cache, v_cache, _, weight = inputs
        q, k = (_rotate(functional.rms_norm(x, [s.head_dim], weight, 1e-6), cos[:, None], sin[:, None]) for x in (q, k))
        k_cache[:, :, 15], v_cache[:, :, 15] = k, v
        return q

    def fused(*inputs: Tensor) -> Tensor:
        return fusedops.qk_norm_rope_cache(*inputs[:-1], q_weight=inputs[-1], k_weight=inputs[-1])

    return Case("qk_norm_rope_cache", make_inputs, fused, plain, 4 * s.batch * (s.heads + 2 * s.kv_heads) * s.head_dim)


def rope_case(batch: int, tokens: int, heads: int, kv_heads: int, head_dim: int = 128) -> Case:
    def make_inputs() -> tuple[Tensor, ...]:
        qkv = [_random(batch, count, tokens, head_dim) for count in (heads, kv_heads, kv_heads)]
        return *qkv, *_tables(tokens, head_dim)

    def repeat(x: Tensor) -> Tensor:
        return x[:, :, None].expand(-1, -1, heads // kv_heads, -1, -1).reshape(batch, heads, tokens, head_dim)

    def plain(q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        return _rotate(q, cos, sin), repeat(_rotate(k, cos, sin)), repeat(v)

    moved = 2 * batch * tokens * (4 * heads + 2 * kv_heads) * head_dim
    return Case("rope_repeat", make_inputs, fusedops.rope_repeat, plain, moved)


def swiglu_cases(rows: int, width: int) -> Iterator[Case]:
    def make_inputs() -> tuple[Tensor]:
        return (_random(rows, 2 * width) * 4,)

    yield Case("swiglu", make_inputs, fusedops.swiglu, _swiglu, 6 * rows * width)
    yield Case("swiglu_fp8_quant", make_inputs, fusedops.swiglu_fp8_quant, _swiglu_fp8_quant, 5 * rows * width)


def norm_case(rows: int, width: int) -> Case:
    return Case(
        "rms_norm",
        lambda: (_random(rows, width), _random(width)),
        fusedops.rms_norm,
        lambda x, weight: functional.rms_norm(x, [width], weight, 1e-6),
        4 * rows * width,
    )


def layer_cases(s: Shape) -> list[Case]:
    """One decode step of one layer."""
    return [
        *gemm_cases(s),
        attention_case(s),
        cache_write_case(s),
        rope_case(s.batch, 1, s.heads, s.kv_heads),
        *swiglu_cases(s.batch, s.intermediate),
        norm_case(s.batch, s.hidden),
    ]


_SMALL = Shape(1, 1024, 3072, 16, 8, 128)

# For each section of the benchmark, its tables by title.
TABLES = {
    "small": {
        "Qwen3-0.6B's layer: batch 1, hidden 1024, intermediate 3072, 16/8 heads of 128, 128 keys": layer_cases(_SMALL)
    },
    "large": {
        "A large layer: batch 16, hidden 8192, intermediate 25600, 64/8 heads of 128, 4096 keys": layer_cases(
            Shape(16, 8192, 25600, 64, 8, 4096)
        )
    },
    "long": {
        "4096 tokens: SwiGLU on 4096 x 8192 inputs, RoPE and norm at Llama-3-8B's shape": [
            *swiglu_cases(4096, 4096),
            rope_case(1, 4096, 32, 8),
            norm_case(4096, 4096),
        ]
    },
    "rows": {
        f"Qwen3-0.6B's layer, batch {rows}": layer_cases(_SMALL._replace(batch=rows)) for rows in (4, 16, 128, 2048)
    },
}
