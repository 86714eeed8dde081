"""The C++ kernels that the tables launch. csrc/bindings/gpu/entries.cpp implements them, and trusts their arguments."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops.dtypes import FP8
from fusedops.weights.formats import FORMATS, WHOLE_ROW, WeightFormat

library = torch.library.Library("fusedops_gpu", "DEF")


class Gemm(NamedTuple):
    """One checked call of a GEMM op, dense or grouped. `out`, `residual` and `x` are matrices, with contiguous rows."""

    out: Tensor
    residual: Tensor | None  # It may be `out` itself.
    activation: int | None  # With one, this is SwiGLU, and `out` has n / 2 columns.
    clamp: float | None
    group_sizes: Tensor | None
    group_offset: int
    x: Tensor
    x_scale: Tensor | None
    bias: Tensor | None
    weight: Tensor
    weight_scale: Tensor | None
    format: int
    n: int
    k: int
    group: int
    frozen: bool

    @property
    def m(self) -> int:
        return self.x.shape[0]

    @property
    def is_plain(self) -> bool:
        return self.format == WeightFormat.PLAIN

    @property
    def has_rows(self) -> bool:
        """Whether the weight lies as `[N, K]`, so that the vendor's GEMM can read it in place."""
        return self.is_plain or self.weight.dtype == FP8

    @property
    def weight_dtype(self) -> torch.dtype:
        return self.weight.dtype if self.is_plain else FORMATS[self.format].dtype

    @property
    def scales_x_along_k(self) -> bool:
        return self.x_scale is not None and self.x_scale.shape[1] > 1

    @property
    def has_row_scales(self) -> bool:
        """Whether a scale covers a whole row of x or of the weight. Those wait for the fp32 accumulators."""
        weight_has = self.weight_scale is not None and self.group == WHOLE_ROW
        return weight_has or (self.x_scale is not None and not self.scales_x_along_k)


def is_aligned(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.data_ptr() % 16 == 0


def define(schema: str) -> Any:
    return getattr(torch.ops.fusedops_gpu, library.define(schema)).default


_GEMM = (
    "Tensor(a!) out, Tensor? residual, int? activation, float? clamp, Tensor? group_sizes, int group_offset, Tensor x,"
    " Tensor? x_scale, Tensor? bias, Tensor weight, Tensor? weight_scale, int format, int n, int k, int group,"
    " bool frozen"
)

general_gemm = define(f"general_gemm({_GEMM}) -> ()")
hopper_gemm = define(
    f"hopper_gemm({_GEMM}, int launcher, int height, int warpgroups, int splits, int shared_bytes, int blocks) -> ()"
)
# These two convert x, or some columns of a packed weight, to plain rows. They apply the scales that change along K.
expand_inputs = define(f"expand_inputs({_GEMM}, Tensor(b!) inputs) -> ()")
expand_weights = define(f"expand_weights({_GEMM}, Tensor(b!) rows, int first_column) -> ()")
# Applies the other scales and the epilogue to a part of the product.
finish_gemm = define(f"finish_gemm({_GEMM}, Tensor sums, int first_row, int first_column) -> ()")

# Gives 0 and the running totals as int32, clamped so that the vendor's kernels may trust them.
group_offsets = define("group_offsets(Tensor group_sizes, int rows) -> Tensor")
# Zeroes the rows from the last offset on.
zero_tail = define("zero_tail(Tensor(a!) rows, Tensor offsets) -> ()")
# Gives the keys and the values that the queries see, end to end, and the offsets of each sequence's queries and keys.
gather_keys = define(
    "gather_keys(Tensor q, Tensor k_cache, Tensor v_cache, Tensor? k_scale, Tensor? v_scale, Tensor q_starts,"
    " Tensor seq_lens, Tensor? block_table, int? window, int? max_keys, int most_keys)"
    " -> (Tensor, Tensor, Tensor, Tensor)"
)
# Rounds each row to FP8, with one scale.
quantize_rows = define("quantize_rows(Tensor x) -> (Tensor, Tensor)")
torch.library.register_fake(
    quantize_rows, lambda x: (x.new_empty(x.shape, dtype=FP8), x.new_empty(len(x), 1, dtype=torch.float32)), lib=library
)
