"""Small fields within bytes, as checkpoints and the public API hold them."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def split_nibbles(packed: Tensor) -> Tensor:
    """Integers of any width as uint8 from 0 to 15, along the last dimension, lowest nibble first."""
    pairs = packed.contiguous().view(torch.uint8) if packed.element_size() > 1 else packed.view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def join_nibbles(nibbles: Tensor) -> Tensor:
    """The inverse, as uint8. An odd row is padded with a zero."""
    even = pad(nibbles, (0, nibbles.shape[-1] % 2))
    return (even[..., 0::2] | even[..., 1::2] << 4).contiguous()


def split_fields(packed: Tensor, bits: int) -> Tensor:
    """Bytes as fields of fewer than 8 bits, which lie end to end, lowest first. Eight fields take `bits` bytes."""
    return _regrouped(packed, 8, bits)


def join_fields(fields: Tensor, bits: int) -> Tensor:
    """The inverse. Both pad a row with zeros to a multiple of eight fields."""
    return _regrouped(fields, bits, 8)


def _regrouped(parts: Tensor, old_bits: int, new_bits: int) -> Tensor:
    def shifts(count: int, bits: int) -> Tensor:
        return torch.arange(count, device=parts.device) * bits

    groups = pad(parts, (0, -parts.shape[-1] % new_bits)).unflatten(-1, (-1, new_bits))
    joined = (groups.long() << shifts(new_bits, old_bits)).sum(-1, keepdim=True)
    return (joined >> shifts(old_bits, new_bits) & (1 << new_bits) - 1).to(torch.uint8).flatten(-2)


def from_e8m0(exponents: Tensor) -> Tensor:
    """Each byte `e` as `2 ** (e - 127)` in bf16, whose exponent has the same bias. 255 becomes infinity."""
    bits = exponents.view(torch.uint8).to(torch.int16) << 7
    return bits.masked_fill(bits == 0, 0x40).view(torch.bfloat16)  # The smallest is a subnormal.


def to_e8m0(powers_of_two: Tensor) -> Tensor:
    return (powers_of_two.bfloat16().view(torch.int16) >> 7).to(torch.uint8)
