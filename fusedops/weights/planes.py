"""How codes of five to eight bits are dealt among bytes. Each function works along the last dimension of uint8."""

import torch
from torch import Tensor


def _nibbles(codes: Tensor) -> Tensor:
    """`[..., 2, 4]` codes of four bits as `[..., 4]` bytes."""
    return codes[..., 0, :] | codes[..., 1, :] << 4


def _split_nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], -2)


def _fields(parts: Tensor, bits: int, dim: int) -> Tensor:
    """Joins the parts along `dim`, lowest first."""
    joined, *others = parts.unbind(dim)
    for index, part in enumerate(others, 1):
        joined = joined | part << index * bits
    return joined


def _split_fields(joined: Tensor, bits: int, count: int, dim: int, mask: int) -> Tensor:
    return torch.stack([joined >> index * bits & mask for index in range(count)], dim)


def pack_for_cpu(codes: Tensor, bits: int) -> Tensor:
    """See Int5Format and Int6Format in csrc/cpu/gemm/integer_formats.h. Four bytes at a time are a word."""
    if bits == 5:
        operands = codes.view(torch.int32).unflatten(-1, (-1, 8))
        low = _fields((operands & 0x0F0F0F0F).unflatten(-1, (4, 2)), 4, -1)
        words = torch.cat([low, _fields(operands >> 4 & 0x01010101, 1, -1)[..., None]], -1)
    else:
        *firsts, last = codes.view(torch.int32).unflatten(-1, (-1, 4)).unbind(-1)
        words = torch.stack([first | (last >> 2 * i & 0x03030303) << 6 for i, first in enumerate(firsts)], -1)
    return words.flatten(-2).view(torch.uint8)


def unpack_from_cpu(packed: Tensor, bits: int) -> Tensor:
    words = packed.unflatten(-1, (-1, 5 if bits == 5 else 3, 4))
    if bits == 5:
        low = _split_nibbles(words[..., :4, :]).flatten(-3, -2)
        return (low | _split_fields(words[..., 4, :], 1, 8, -2, 1) << 4).flatten(-3)
    return torch.cat([words & 63, _fields(words >> 6, 2, -2)[..., None, :]], -2).flatten(-3)


def pack_for_gpu(codes: Tensor, bits: int) -> Tensor:
    """See csrc/gpu/gemm/planes.h. A step has four pieces, and each of those an octet for each of four lanes."""
    octets, high_bits = codes.unflatten(-1, (-1, 4, 4, 2, 4)), bits - 4
    words = [_nibbles(octets & 15).transpose(-3, -2)]
    if high_bits:
        words.append(_fields(_nibbles(octets >> 4).unflatten(-3, (high_bits, -1)), high_bits, -3))
    return torch.cat(words, -3).flatten(-4)


def unpack_from_gpu(packed: Tensor, bits: int) -> Tensor:
    words, high_bits = packed.unflatten(-1, (-1, bits, 4, 4)), bits - 4
    octets = _split_nibbles(words[..., :4, :, :].transpose(-3, -2))
    if high_bits:
        high = _split_fields(words[..., 4:, :, :], high_bits, 4 // high_bits, -3, ((1 << high_bits) - 1) * 0x11)
        octets = octets | _split_nibbles(high.flatten(-4, -3)) << 4
    return octets.flatten(-5)
