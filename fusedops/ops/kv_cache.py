"""The KV cache arguments, for the ops that read a cache and the op that writes one."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusedops.checker import Checker
from fusedops.dtypes import FP8


class CacheArguments(NamedTuple):
    k: Tensor
    v: Tensor
    k_scale: Tensor | None
    v_scale: Tensor | None

    def check(self, check: Checker, head_dim: int, allowed: Sequence[torch.dtype]) -> None:
        check.rank("k_cache", self.k, 4, "[B, Hkv, S, D] or [pages, Hkv, page_size, D]")
        check.shape("k_cache", self.k, [*self.k.shape[:3], head_dim], "the head size of q")
        dtype = check.dtype("k_cache", self.k.dtype, allowed)
        check.tensor("v_cache", self.v, self.k.shape, "that of k_cache", [dtype])
        for side, cache, scale in (("k", self.k, self.k_scale), ("v", self.v, self.v_scale)):
            adjacent = cache.stride(3) == 1 or head_dim <= 1 or cache.numel() == 0
            check.that(adjacent, side, "_cache must have stride 1 in its last dimension, got ", cache.stride(3))
            if scale is None:
                continue
            if dtype != FP8:
                check.fail(side, "_scale must be None unless the cache is float8_e4m3fn, got a cache of ", dtype)
            if scale.numel() != 1 or scale.dtype != torch.float32:
                check.fail(side, "_scale must be one float32 value, got shape ", scale, " of ", scale.dtype)


def scale_argument(scale: float | Tensor | None, cache: Tensor) -> Tensor | None:
    """Scales are tensors in the schemas, since torch.compile recompiles for each value of a float."""
    if scale is None or isinstance(scale, Tensor):
        return scale
    return torch.ones((), dtype=torch.float32, device=cache.device) * scale


def real_values(stored: Tensor, scale: Tensor | None) -> Tensor:
    return stored.float() if scale is None else stored.float() * scale.reshape(())
