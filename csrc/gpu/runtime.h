// Between the bindings, which see torch, and the GPU kernels, which see the vendor's headers.
#pragma once

#include <functional>

#include "params.h"

namespace fusedops::gpu {

// Which lean kernels may run. The first-use check switches off those that fail on the user's GPU.
struct LeanKernels {
  bool any = true, planes = true, cache_write = true;
};

// Where an op's kernels run. Its device is the current one.
struct Queue {
  int device;
  void* stream;
  // Uninitialised memory, aligned for any load, for the kernels that this op puts on the stream.
  std::function<std::byte*(int64_t bytes)> workspace;
  LeanKernels lean = {};
};

// The dtype that both operands are multiplied in.
inline Dtype product_dtype(const GemmParams& p) {
  const Dtype dtype = p.format == WeightFormat::kPlain ? p.weight.dtype : traits_of(p.format).dtype;
  if (size_of(dtype) > 1) return dtype;
  return size_of(p.x.dtype) == 1 ? Dtype::kFloat16 : p.x.dtype;
}

// A GEMM kernel's columns are the rows of the weight, except with SwiGLU. There eight gates alternate with their eight
// ups, so that a tile holds both.
constexpr int64_t column_count(const GemmParams& p) { return p.swiglu ? 2 * round_up(p.n / 2, 8) : p.n; }

// Some rows and columns of a GEMM that the vendor's library multiplies.
struct VendorGemmParams {
  GemmParams gemm;
  int64_t first_row, rows, first_column, columns;
  View scratch;  // The expanded x or weights, or the sums.
};

struct GroupOffsetsParams {
  RowGroups groups;
  int64_t rows;
  int32_t* offsets;  // [groups + 1]
};

// Zeroes the rows from *first_row on. They are contiguous, and a multiple of 16 bytes.
struct ZeroTailParams {
  View rows;
  int64_t count;
  const int32_t* first_row;
};

struct GatherKeysParams {
  AttentionParams attention;
  int64_t most_keys;
  View keys, values;                 // [most_keys, kv_heads, head_dim]
  int32_t *q_offsets, *key_offsets;  // [batch + 1]
};

// Rounds each row of x to FP8 with one scale, which is the form that the vendor's FP8 product takes.
struct QuantizeRowsParams {
  int64_t rows, width;
  View x, codes, scales;
};

// How the Hopper GEMM cuts up its work. fusedops/gpu/hopper.py chooses it.
struct HopperGemmParams {
  GemmParams gemm;
  int height;        // The rows of x in a tile.
  int warpgroups;    // Each multiplies four panels of the weight.
  int splits;        // Of K.
  int shared_bytes;  // That a block may take.
  int blocks;        // At most. Each walks tiles a grid apart.
};

// The further kernels are those of gpu/vendor_support.h.
struct Kernels : KernelTable<const Queue&> {
  void (*expand_inputs)(const VendorGemmParams&, const Queue&);
  void (*expand_weights)(const VendorGemmParams&, const Queue&);
  void (*finish_vendor_gemm)(const VendorGemmParams&, const Queue&);
  void (*group_offsets)(const GroupOffsetsParams&, const Queue&);
  void (*zero_tail)(const ZeroTailParams&, const Queue&);
  void (*gather_keys)(const GatherKeysParams&, const Queue&);
  void (*quantize_rows)(const QuantizeRowsParams&, const Queue&);
};

const Kernels& kernels();

}  // namespace fusedops::gpu
