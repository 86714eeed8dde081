// What a binding hands to a kernel: checked sizes and raw pointers, with no torch types.
#pragma once

#include "activations.h"
#include "delta_params.h"
#include "views.h"
#include "weight_formats.h"

namespace fusedops {

// Consecutive runs of rows. Weight j serves run first + j.
struct RowGroups {
  View sizes;  // [count]
  int64_t count;
  int64_t first, weights;
  int64_t weight_bytes, weight_scale_bytes;  // From one weight to the next.
};

struct GemmParams {
  int64_t m, n, k;
  View x;        // [m, k]
  View x_scale;  // [m, groups], for 8-bit x
  int64_t x_group;
  WeightFormat format;
  View weight;        // [n, k] with any strides if plain, else [panels, words, ...]
  View weight_scale;  // [panels, groups, kPanelWidth], for quantised weights
  int64_t weight_group;
  // These two repeat the format's traits, which a GPU's kernels would otherwise look up in each step.
  ScaleLines scale_lines;
  int plane_bits;  // 0 unless it has planes.
  View bias;       // [n], or [weights, n] if it is grouped
  View residual;   // [m, n]; may be `out` itself
  View out;        // [m, n]
  bool grouped;
  RowGroups groups;
  bool swiglu;    // The first half of the n outputs are gates, the rest their ups, and `out` is [m, n / 2].
  Gating gating;  // For `swiglu`.
  bool frozen;    // Nothing writes the weight any more.
  bool fp8_rows;  // Only on a GPU: the FP8 values lie as contiguous [n, k], which the vendor's GEMM reads in place.

  constexpr bool has_rows() const { return format == WeightFormat::kPlain || fp8_rows; }
  constexpr int64_t out_width() const { return swiglu ? n / 2 : n; }
  constexpr bool scales_x_along_k() const { return x_scale && x_group < k; }
};

// out[g] = grad[rows]^T * x[rows], for the rows of each group g.
struct WgradParams {
  int64_t m, n, k;
  View x, grad;  // [m, k] and [m, n]
  View sizes;    // [groups]
  int64_t groups;
  View out;  // [groups, n, k]
};

constexpr int64_t kMaxHeadDim = 256;

struct KvCache {
  View k, v;              // [pages, kv_heads, page_size, head_dim]
  View k_scale, v_scale;  // One fp32 each, for an FP8 cache.
  int64_t kv_heads, page_size, head_dim, pages;
};

// Consecutive positions of a sequence.
struct KeyRange {
  int64_t begin, end;
};

// A row of the batch is one sequence, and its queries are its last positions. In decode it has one.
struct AttentionParams {
  int64_t batch, tokens, heads;
  int64_t capacity;            // Positions that a row can address.
  int64_t window = INT64_MAX;  // Keys that a query sees, its own included.
  View q;                      // [tokens, heads, head_dim]
  KvCache cache;
  View q_starts;              // [batch + 1]; without it, row b has query b
  View seq_lens, seq_starts;  // [batch]
  View mask;                  // [batch, capacity]
  View block_table;           // [batch, blocks]; without it, row b is page b
  float scale;
  View sinks;  // [heads] of fp32: for each, one more logit in the softmax, which has no value
  View out;    // [tokens, heads, head_dim]
  View lse;    // [tokens, heads], or absent
  // Only the CPU's kernels take these two, and then nothing else limits what a query sees.
  View query_keys;  // [tokens] of KeyRange
  View query_mask;  // [batch, a row's queries, capacity], if a query's range has gaps
  bool is_prefill;  // The caller's bound on a row's queries is above 1.

  constexpr int64_t most_keys() const { return window < capacity ? window : capacity; }
  FUSEDOPS_HOST_DEVICE int64_t begin(int64_t row) const { return seq_starts ? seq_starts.index(row) : 0; }
  FUSEDOPS_HOST_DEVICE int64_t end(int64_t row) const { return seq_lens ? seq_lens.index(row) : capacity; }
  FUSEDOPS_HOST_DEVICE bool attends(int64_t row, int64_t position) const {
    return !mask || mask.get<bool>(row, position);
  }

  // The next two clamp what they read, since an accelerator does not check it. Row `batch` stands for the queries
  // that no row owns.
  FUSEDOPS_HOST_DEVICE QuerySpan queries_of(int64_t row) const {
    if (!q_starts) return {row, row < batch};
    const int64_t first = row == 0 ? 0 : clamped(q_starts.index(row), 0, tokens);
    return {first, (row == batch ? tokens : clamped(q_starts.index(row + 1), first, tokens)) - first};
  }

  // What the query sees that has `later` of the row's queries after it.
  FUSEDOPS_HOST_DEVICE KeyRange keys_of(int64_t row, int64_t later) const {
    if (row >= batch || cache.pages == 0) return {0, 0};
    const int64_t last = larger(clamped(end(row), 0, capacity) - later, 0);
    return {clamped(larger(begin(row), last - window), 0, last), last};
  }

  struct Slot {
    int64_t page, offset;
  };

  FUSEDOPS_HOST_DEVICE Slot slot_of(int64_t row, int64_t position) const {
    if (!block_table) return {row, position};
    const int64_t block = position / cache.page_size;
    return {clamped(block_table.index(row, block), 0, cache.pages - 1), position - block * cache.page_size};
  }
};

// `forward` has the query's ranges, and the results of the forward pass. Every row has the same number of queries.
struct AttentionBackwardParams {
  AttentionParams forward;
  View grad, q_grad;    // [tokens, heads, head_dim]
  View k_grad, v_grad;  // [batch, capacity, kv_heads, head_dim]
};

struct Rotary {
  View cos, sin;  // [batch, positions, width]; the batch stride is 0 for a shared table
  int64_t dim;
  bool per_pair;  // The width is dim / 2 rather than dim.
  bool interleaved;
};

// Forward, k and v are stored `copies` times. Backward, their `copies` gradients are summed.
struct RopeRepeatParams {
  int64_t batch, heads, kv_heads, copies, positions, head_dim;
  View q, k, v;              // [batch, heads, positions, head_dim]
  View q_out, k_out, v_out;  // Likewise, and contiguous.
  Rotary rotary;
};

struct CacheWriteParams {
  int64_t tokens, heads;
  View q, k, v;  // [tokens, heads, head_dim]
  View q_weight, k_weight;
  float eps;
  Rotary rotary;
  View positions, slots;  // [tokens]
  KvCache cache;
  View q_out;
  int64_t table_rows;
};

// A decode step's cache write, and then its attention. The second reads the queries that the first gives.
struct AttentionStepParams {
  CacheWriteParams write;
  AttentionParams attend;
  View arrivals;  // [batch * heads] int32 zeros, with which a GPU's blocks count each other. They end as zeros.
};

struct RmsNormParams {
  int64_t rows, width;
  View x, weight, out;
  View residual;  // If it is present, it is added to the normalised rows.
  float eps;
};

// `sum` gets x + residual, and `out` the norm of that, once it is rounded.
struct AddRmsNormParams : RmsNormParams {
  View sum;
};

// The weight's gradient is summed over so many rows at a time, whatever the threads, and the caller adds up the parts.
constexpr int64_t kNormGradRows = 64;

struct RmsNormBackwardParams {
  int64_t rows, width;
  View x, weight, grad;
  View added_grad;  // If it is present, it is added to x's gradient.
  float eps;
  View x_grad;
  View weight_grads;  // [ceil(rows / kNormGradRows), width] of fp32, or absent
};

// Where rows quantised to e4m3 in groups go.
struct Fp8Output {
  View codes;   // [rows, width]
  View scales;  // [rows, groups] of fp32, or [rows, groups / 4] of int32 for packed exponents
  int64_t group;
  bool round_scale;
};

struct Fp8QuantParams {
  int64_t rows, width;
  View x;
  Fp8Output out;
};

struct SwigluInputs {
  int64_t rows, width;
  View gate, up;  // [rows, width]
  Gating gating;
  View weights;  // [rows]
  float routed_scale;
  View expert_ends;  // [experts], contiguous
  int64_t experts;   // -1 if no row is padding.
  int64_t expert_alignment;
};

// Has either `out` or `quantised`.
struct SwigluParams : SwigluInputs {
  View out;
  Fp8Output quantized;
  View clamp_counts;  // [4]
};

struct SwigluBackwardParams : SwigluInputs {
  View x_scales;  // [rows, 2 * width / quantised.group], if gate and up are FP8
  View grad;      // [rows, width]
  View x_grad;    // [rows, 2 * width]
  Fp8Output quantized;
  View weights_grad, y;
};

struct RouteParams {
  int64_t tokens, width, experts, top_k;
  bool normalize;
  View x, logits;      // [tokens, width] and [tokens, experts]
  View rows, weights;  // [tokens * top_k, width] and [tokens * top_k], sorted by expert
  View sizes, places;  // [experts] and [tokens * top_k]
};

// A token's choice of one expert.
struct Route {
  int32_t expert;
  float weight;
};

// An integer that is larger for a higher logit, or for the earlier of two equals. Even NaNs get distinct ones.
FUSEDOPS_HOST_DEVICE inline uint64_t rank_of(float logit, uint32_t index) {
  uint32_t bits = 0;  // Also for -0.
  if (logit != 0) __builtin_memcpy(&bits, &logit, sizeof bits);
  return uint64_t{bits >> 31 ? ~bits : bits | 0x80000000} << 32 | ~index;
}

constexpr int32_t index_of(uint64_t rank) { return ~static_cast<uint32_t>(rank); }

struct CombineParams {
  int64_t tokens, width, top_k;
  View residual, out;  // [tokens, width]
  View rows, places;   // [tokens * top_k, width] and [tokens, top_k]
  View weights;        // [tokens * top_k] of fp32, or absent
};

// One row's settings, and its random number. A top_k of 0 keeps all tokens.
struct SampleFilters {
  float temperature, top_k, top_p, min_p, uniform;
};

struct SampleParams {
  int64_t rows, vocab;
  View logits;   // [rows, vocab]
  View filters;  // [rows] of SampleFilters
  View allowed;  // [rows, ceil(vocab / 32)], or absent. Token t may be chosen if bit t % 32 of word t / 32 is set.
  View tokens;   // [rows]
};

// Every kernel and its params. The CPU and the GPUs each define a function of each name.
// clang-format off
#define FUSEDOPS_EACH_KERNEL(KERNEL) \
  KERNEL(gemm, GemmParams) \
  KERNEL(wgrad, WgradParams) \
  KERNEL(attention, AttentionParams) \
  KERNEL(attention_step, AttentionStepParams) \
  KERNEL(rope_repeat, RopeRepeatParams) \
  KERNEL(rope_repeat_backward, RopeRepeatParams) \
  KERNEL(cache_write, CacheWriteParams) \
  KERNEL(rms_norm, RmsNormParams) \
  KERNEL(add_rms_norm, AddRmsNormParams) \
  KERNEL(rms_norm_backward, RmsNormBackwardParams) \
  KERNEL(swiglu, SwigluParams) \
  KERNEL(swiglu_backward, SwigluBackwardParams) \
  KERNEL(fp8_quant, Fp8QuantParams) \
  KERNEL(route, RouteParams) \
  KERNEL(combine, CombineParams) \
  KERNEL(delta_rule, DeltaRuleParams) \
  KERNEL(delta_rule_backward, DeltaRuleBackwardParams) \
  KERNEL(delta_net, DeltaNetParams) \
  KERNEL(causal_conv, CausalConvParams) \
  KERNEL(gate, GateParams) \
  KERNEL(sample, SampleParams)
// clang-format on

// A backend's kernels. Each takes its params, and then whatever the backend needs to run it.
template <typename... Context>
struct KernelTable {
#define FUSEDOPS_DECLARE_KERNEL(name, Params) void (*name)(const Params&, Context...);
  FUSEDOPS_EACH_KERNEL(FUSEDOPS_DECLARE_KERNEL)
};

// An accelerator leaves attention without a cache to its vendor's library.
struct CpuKernelTable : KernelTable<> {
  void (*attention_backward)(const AttentionBackwardParams&);
};

// Initialises a KernelTable with the functions of the current namespace.
#define FUSEDOPS_NAME_KERNEL(name, Params) name,
#define FUSEDOPS_KERNEL_TABLE {FUSEDOPS_EACH_KERNEL(FUSEDOPS_NAME_KERNEL)}

}  // namespace fusedops
