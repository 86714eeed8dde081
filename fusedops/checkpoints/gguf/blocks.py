"""Takes apart the blocks of GGUF's quantised types. Each reader takes uint8 `[rows, blocks, bytes]`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fusedops.weights.formats import GGUF_FORMATS, WeightFormat


class Blocks(NamedTuple):
    codes: Tensor  # uint8 [rows, blocks, ...], which count from 0.
    floats: Tensor  # The bytes of each block's fp16 scale, and of any offset.
    multipliers: Tensor | None = None  # [rows, blocks, 8 runs, 2]. See weights/scale_lines.py.


def _nibbles(data: Tensor, span: int) -> Tensor:
    """In each span of bytes, the low nibbles come first and then the high ones."""
    spans = data.unflatten(-1, (-1, span))
    return torch.stack([spans & 15, spans >> 4], -2).flatten(-3)


def _fields(data: Tensor, bits: int, dim: int) -> Tensor:
    """Each byte's fields of so many bits, lowest first, along a new dimension."""
    return torch.stack([data >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], dim)


def _four_bits(blocks: Tensor) -> Blocks:
    return Blocks(_nibbles(blocks[..., -16:], 16), blocks[..., :-16])


def _five_bits(blocks: Tensor) -> Blocks:
    fifth = _fields(blocks[..., -20:-16], 1, -1).flatten(-2)
    return Blocks(_nibbles(blocks[..., -16:], 16) | fifth << 4, blocks[..., :-20])


def _eight_bits(blocks: Tensor) -> Blocks:
    return Blocks(blocks[..., 2:] ^ 128, blocks[..., :2])


def _q4_k(blocks: Tensor) -> Blocks:
    """Twelve bytes hold eight scales and eight minimums of six bits. A minimum is taken off, so it is negated here."""
    scales, minimums, rest = blocks[..., 4:16].split(4, -1)
    first = torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], -1)
    second = torch.cat([minimums & 63, rest >> 4 | minimums >> 6 << 4], -1)
    floats = blocks[..., :4] ^ blocks.new_tensor([0, 0, 0, 128])
    return Blocks(_nibbles(blocks[..., -128:], 32), floats, torch.stack([first, second], -1))


def _q5_k(blocks: Tensor) -> Blocks:
    low = _q4_k(blocks)
    return low._replace(codes=low.codes | _fields(blocks[..., 16:48], 1, -2).flatten(-2) << 4)


def _q6_k(blocks: Tensor) -> Blocks:
    high = _fields(blocks[..., 128:192].unflatten(-1, (2, 32)), 2, -2).flatten(-3)
    return Blocks(
        _nibbles(blocks[..., :128], 64) | high << 4, blocks[..., 208:], blocks[..., 192:208].unflatten(-1, (8, 2))
    )


def _iq4_xs(blocks: Tensor) -> Blocks:
    scales = (_fields(blocks[..., 4:8], 4, -1).flatten(-2) | _fields(blocks[..., 2:4], 2, -1).flatten(-2) << 4) - 32
    return Blocks(_nibbles(blocks[..., 8:], 16), blocks[..., :2], torch.stack([scales, torch.zeros_like(scales)], -1))


_BY_NAME = {
    **dict.fromkeys(("Q4_0", "Q4_1", "IQ4_NL"), _four_bits),
    **dict.fromkeys(("Q5_0", "Q5_1"), _five_bits),
    "Q8_0": _eight_bits, "Q4_K": _q4_k, "Q5_K": _q5_k, "Q6_K": _q6_k, "IQ4_XS": _iq4_xs,
}  # fmt: skip
READERS: dict[WeightFormat, Callable[[Tensor], Blocks]] = {GGUF_FORMATS[name]: read for name, read in _BY_NAME.items()}


def mxfp4_codes_and_exponents(data: Tensor) -> tuple[Tensor, Tensor]:
    """Takes whole rows of bytes. A block is its exponent, and then 32 codes."""
    blocks = data.unflatten(-1, (-1, 17))
    return _nibbles(blocks[..., 1:], 16).flatten(-2), blocks[..., 0]


def values_of_low_bits(data: Tensor, bits: int) -> Tensor:
    """Takes whole rows of Q1_0 or Q2_0. A block is an fp16 scale, and then codes for ±1, or for -1 to 2."""
    blocks = data.unflatten(-1, (-1, 18))
    codes = _fields(blocks[..., 2:], bits, -1).flatten(-2).float()
    scales = blocks[..., :2].contiguous().view(torch.float16)
    return (scales * (2 * codes - 1 if bits == 1 else codes - 1)).flatten(-2)
