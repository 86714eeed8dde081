"""The trials of the C++ library and its tables. They are small, and together they reach each family of kernels."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedops.dtypes import FP8
from fusedops.gpu_check.comparison import Trial, randn
from fusedops.native import gpu
from fusedops.native.recording import Graph
from fusedops.ops.attention_step import qk_norm_rope_attention
from fusedops.ops.cache_write import qk_norm_rope_cache
from fusedops.ops.gemm import down_proj_writeback, out_proj_residual, preshuffle_gemm, swiglu_gemm
from fusedops.ops.grouped_gemm import grouped_gemm
from fusedops.ops.norm import rms_norm
from fusedops.ops.swiglu import swiglu
from fusedops.ops.varlen_attention import flash_varlen_attention
from fusedops.weights.formats import FORMATS, GGUF_FORMATS, SCALE_BLOCK, WeightFormat, WeightRows
from fusedops.weights.frozen_rows import FrozenRows
from fusedops.weights.packed_weight import PackedWeight, preshuffle

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
_HEAD_DIM, _HEADS, _KV_HEADS, _PAGE_SIZE = 64, 4, 2, 16


def _weight(device: torch.device, kind: str, shape: tuple[int, ...], dtype: torch.dtype) -> Any:
    """`kind` is "plain", "packed", a `quant`, one of GGUF's types, or "fp8" and then "blocks", "rows" or both."""
    *rows, k = shape
    if kind in GGUF_FORMATS:
        row = FORMATS[GGUF_FORMATS[kind]]
        values, group = (torch.randint(1 << row.bits, shape) + row.lowest_value).to(row.dtype), row.groups[-1]
        lines = (torch.rand(*rows, row.scale_count(k, group)) / 4096).half().view(torch.int16)
        stored = WeightRows(GGUF_FORMATS[kind], values, lines, group).to(device)
    elif kind.startswith("fp8 "):
        group = SCALE_BLOCK if "blocks" in kind else 0
        scales = (torch.rand(*rows, k // (group or k)) + 0.5) * k**-0.5
        stored = WeightRows(WeightFormat.FP8, torch.randn(shape).to(FP8), scales, group).to(device)
    else:
        plain = randn(device, *shape, dtype=dtype, scale=k**-0.5)
        return plain if kind == "plain" else preshuffle(plain, quant=None if kind == "packed" else kind)
    return (FrozenRows if "rows" in kind else PackedWeight)(rows, lambda i, j: stored.map(lambda each: each[i:j]))


def _gemms(kind: str, rows: int, dtype: torch.dtype, k: int, device: torch.device) -> list[Tensor]:
    """Each epilogue, on one weight."""
    n, scales = 96, None
    weight, x, bias = (
        _weight(device, kind, (n, k), BF16 if dtype == FP8 else dtype),
        randn(device, rows, k, dtype=dtype),
        randn(device, n),
    )
    if dtype == FP8:
        scales = (torch.rand(rows, k // SCALE_BLOCK if "blocks" in kind else 1) + 0.5).to(device)
    narrow = randn(device, rows, n, dtype=BF16 if dtype == FP8 else dtype)
    return [
        preshuffle_gemm(x, weight, x_scale=scales, bias=bias, out_dtype=FP32),
        swiglu_gemm(x, weight, x_scale=scales),
        out_proj_residual(x, weight, narrow, x_scale=scales),
        down_proj_writeback(x, weight, randn(device, rows, n), x_scale=scales),
    ]


def _grouped(kind: str, rows: int, device: torch.device) -> list[Tensor]:
    """One group is empty, and the last rows are in none."""
    sizes = torch.tensor([rows // 4, 0, rows // 2], dtype=torch.int32).to(device)
    weight, x = _weight(device, kind, (3, 48, 192), BF16), randn(device, rows, 192, dtype=BF16)
    if kind == "plain":  # A gradient multiplies by the transposed weight.
        return [grouped_gemm(x, weight, sizes), grouped_gemm(x[:, :48].contiguous(), weight.mT, sizes)]
    return [grouped_gemm(x, weight, sizes, bias=randn(device, 3, 48))]


def _indices(device: torch.device, values: list[Any]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32).to(device)


def _cache(device: torch.device, pages: int, dtype: torch.dtype = BF16) -> list[Tensor]:
    return [randn(device, pages, _KV_HEADS, _PAGE_SIZE, _HEAD_DIM, dtype=dtype) for _ in "kv"]


def _rotation(device: torch.device, tokens: int) -> list[Tensor]:
    angles = torch.randn(tokens, _HEAD_DIM // 2)
    return [angles.cos().to(device), angles.sin().to(device)]


def _prefill(
    queries: list[int], cached: int, device: torch.device, sinks: bool = False, **options: Any
) -> list[Tensor]:
    """Each sequence's queries follow so many cached keys. The last three queries are padding."""
    blocks, tokens = -(-(max(queries) + cached) // _PAGE_SIZE), sum(queries) + 3
    table = torch.randperm(len(queries) * blocks).view(-1, blocks).tolist()
    k_cache, v_cache = _cache(device, len(queries) * blocks)
    out = flash_varlen_attention(
        randn(device, tokens, _HEADS, _HEAD_DIM, dtype=BF16), k_cache, v_cache,
        _indices(device, [sum(queries[:i]) for i in range(len(queries) + 1)]),
        _indices(device, [count + cached for count in queries]), block_table=_indices(device, table),
        sinks=randn(device, _HEADS) if sinks else None, max_keys=blocks * _PAGE_SIZE, max_queries=max(queries),
        cached_keys=cached * len(queries), **options,
    )  # fmt: skip
    return [out]


def _cache_write(dtype: torch.dtype, cache_dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    q, k, v = (randn(device, 5, heads, _HEAD_DIM, dtype=dtype) for heads in (_HEADS, _KV_HEADS, _KV_HEADS))
    k_cache, v_cache = (each.zero_() for each in _cache(device, 2, cache_dtype))
    (cos, sin), norm, slots = _rotation(device, 5), randn(device, _HEAD_DIM), _indices(device, [17, 2, -1, 31, 0])
    q = qk_norm_rope_cache(q, k, v, cos, sin, k_cache, v_cache, slots, q_weight=norm, k_weight=norm, out_dtype=BF16)
    return [q, k_cache, v_cache]


def _decode_step(device: torch.device) -> list[Tensor]:
    """A decoder's layer, replayed on new inputs as a CUDA graph, in which its kernels overlap as a model's do."""
    hidden, width, lengths = _HEADS * _HEAD_DIM, 128, [300, 7]
    shapes = ((_HEADS + 2 * _KV_HEADS) * _HEAD_DIM, hidden), (hidden, hidden), (2 * width, hidden), (hidden, width)
    qkv, out, gate_up, down = (_weight(device, "packed", shape, BF16) for shape in shapes)
    (k_cache, v_cache), (cos, sin), norm = _cache(device, 40), _rotation(device, 2), randn(device, hidden)
    slots, seq_lens = _indices(device, [lengths[0] - 1, 20 * _PAGE_SIZE + lengths[1] - 1]), _indices(device, lengths)
    table, arrivals = _indices(device, torch.arange(40).view(2, 20).tolist()), _indices(device, [0] * 2 * _HEADS)
    inputs = randn(device, 2, hidden)

    def step() -> Tensor:
        residual = inputs + 0  # As the embedding does, this puts an ordinary kernel between two steps.
        projected = preshuffle_gemm(rms_norm(residual, norm, out_dtype=BF16), qkv, out_dtype=FP32)
        attended = qk_norm_rope_attention(
            projected.view(2, -1, _HEAD_DIM),
            cos,
            sin,
            k_cache,
            v_cache,
            slots,
            seq_lens,
            table,
            arrivals,
            out_dtype=BF16,
        )
        residual = out_proj_residual(attended.flatten(1), out, residual)
        return down_proj_writeback(swiglu_gemm(rms_norm(residual, norm, out_dtype=BF16), gate_up), down, residual)

    first = step()
    # The references wait for the device, which a capture cannot.
    replay = step if torch._C._len_torch_dispatch_stack() else Graph(step, device).replay
    inputs.copy_(randn(device, 2, hidden))
    gpu.settle_writes(device)
    return [first, replay()]


def _rows(device: torch.device) -> list[Tensor]:
    x = randn(device, 3, 256, dtype=BF16)
    return [rms_norm(x, randn(device, 256)), swiglu(x)]


_QUANTS = ("int8", "fp8", "int4", "uint4", "mxfp4")
_PLANES = ("int5", "int6", "Q4_0", "Q4_K", "Q5_K", "Q6_K", "Q8_0")

OF_PLANES: list[Trial] = [partial(_gemms, kind, 3, dtype, 512) for kind in _PLANES for dtype in (BF16, FP16)]
OF_CACHE_WRITE: list[Trial] = [partial(_cache_write, FP32, BF16), partial(_cache_write, BF16, FP8)]
OF_LEAN_KERNELS: list[Trial] = [
    *(partial(_gemms, kind, 3, BF16, 256) for kind in ("plain", *_QUANTS, "fp8 rows", "fp8 blocks rows")),
    partial(_grouped, "int4", 12),
    _rows,
    _decode_step,
]
OF_EVERY_KERNEL: list[Trial] = [
    *OF_LEAN_KERNELS,
    *(partial(_gemms, kind, 40, BF16, 256) for kind in ("packed", "int4", "Q4_K", "fp8 rows")),
    partial(_prefill, [20, 1], 9),
    OF_CACHE_WRITE[0],
]

BY_TABLE: dict[str, list[Trial]] = {
    "gemm": [
        partial(_gemms, "plain", 70, BF16, 256),
        partial(_gemms, "Q4_K", 70, BF16, 256),
        # K is long enough to be split, and to go round the Hopper GEMM's ring of stages.
        *(partial(_gemms, kind, 70, dtype, 1088) for kind in ("packed", *_QUANTS) for dtype in (BF16, FP16)),
        *(partial(_gemms, kind, 70, FP8, 384) for kind in ("fp8", "fp8 rows", "fp8 blocks", "fp8 blocks rows")),
    ],
    "grouped_gemm": [partial(_grouped, kind, 150) for kind in ("plain", "packed", "int8", "mxfp4")],
    "flash_varlen_attention": [
        partial(_prefill, [253], 0),
        partial(_prefill, [130, 70], 0, window=50),
        partial(_prefill, [130, 1], 40, scale=0.2, sinks=True),
    ],
}
