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


def from_e8m0(exponents: Tensor) -> Tensor:
    """Each byte `e` as `2 ** (e - 127)` in bf16, whose exponent has the same bias. 255 becomes infinity."""
    bits = exponents.view(torch.uint8).to(torch.int16) << 7
    return bits.masked_fill(bits == 0, 0x40).view(torch.bfloat16)  # The smallest is a subnormal.


def to_e8m0(powers_of_two: Tensor) -> Tensor:
    return (powers_of_two.bfloat16().view(torch.int16) >> 7).to(torch.uint8)
