// The kernels that prepare operands for the vendor's libraries, and finish their results. The entries in
// fusedops/gpu/ call the libraries in between.
#pragma once

#include "gpu/attention/task.h"
#include "gpu/gemm/gemm.h"

namespace fusedops::gpu {

// Writes some columns of a packed weight as plain rows. A warp has 16 columns and one step along K.
template <typename T, Weights Kind>
struct ExpandWeights {
  using Step = MatrixStep<T, Kind, false>;
  static constexpr int kThreads = kBlockThreads;

  VendorGemmParams chunk;
  int64_t steps;

  FUSEDOPS_DEVICE void run(int64_t block) const {
    const GemmParams& p = chunk.gemm;
    int64_t panel = grid_thread(block) / kLanes;
    const int step = take(panel, steps);
    if (panel * kPanelWidth >= chunk.columns) return;
    typename Step::Panel source;
    source.open(p, {}, chunk.first_column + panel * kPanelWidth);
    const typename Step::Loaded loaded = source.template load<true>(p, step, true);
    FUSEDOPS_UNROLL
    for (int i = 0; i < kFragmentRows; ++i) {
      const int64_t column = panel * kPanelWidth + fragment_row(i);
      Word* const row = reinterpret_cast<Word*>(chunk.scratch.at(column).data);
      const int octets = column < chunk.columns ? Step::octets(p) : 0;
      if (Kind == Weights::kFloat8 && chunk.scratch.dtype == Dtype::kFloat8) {
        if (Step::octet(step, 0) < octets) row[Step::octet(step, 0) / 2] = loaded.words.rows[i];
        continue;
      }
      FUSEDOPS_UNROLL
      for (int piece = 0; piece < Step::kPieces; ++piece) {
        const GroupScale scale = Step::weight_scale(p, loaded, i, piece / Step::kRunPieces);
        Word word = Step::widened(loaded.words.rows[i], piece, scale);
        if (Step::kQuantized && p.weight_group) word = round_to_word<T>(widen_word<T>(word) * Step::factor(scale));
        if (Step::octet(step, piece) < octets) row[Step::octet(step, piece)] = word;
      }
    }
  }
};

template <typename T, Weights Kind>
void launch_expand_weights(const VendorGemmParams& chunk, const Queue& queue) {
  // 16-bit weights are copied without any conversion.
  using Moved = std::conditional_t<Kind == Weights::k16Bit, BFloat16, T>;
  const int64_t steps = ceil_div(chunk.gemm.k, WeightWords<T, Kind>::kDepth);
  launch_threads(queue, ExpandWeights<Moved, Kind>{chunk, steps},
                 ceil_div(chunk.columns, kPanelWidth) * steps * kLanes);
}

// The same for a format that has planes, with a thread for each octet.
struct ExpandPlanes {
  static constexpr int kThreads = kBlockThreads;

  VendorGemmParams chunk;

  FUSEDOPS_DEVICE void run(int64_t block) const {
    const GemmParams& p = chunk.gemm;
    int64_t column = grid_thread(block);
    const int64_t k = take(column, ceil_div(p.k, kOctet)) * kOctet;
    if (column >= chunk.columns) return;
    store(chunk.scratch.at(column) + k, Planes{p}.real(0, weight_row(chunk.first_column + column, p.n, p.swiglu), k),
          kOctet);
  }
};

inline void expand_weights(const VendorGemmParams& chunk, const Queue& queue) {
  if (chunk.gemm.plane_bits)
    return launch_threads(queue, ExpandPlanes{chunk}, chunk.columns * ceil_div(chunk.gemm.k, kOctet));
  visit_16_bit(chunk.scratch.dtype, [&]<typename T>() {
    visit_weights(chunk.gemm.format, [&](auto kind) { launch_expand_weights<T, kind.value>(chunk, queue); });
  });
}

inline void expand_inputs(const VendorGemmParams& chunk, const Queue& queue) {
  const GemmParams& p = chunk.gemm;
  const AlignInputs kernel = {p.x, chunk.scratch, p.m, p.k, p.scales_x_along_k() ? p.x_scale : View{}, p.x_group};
  launch_threads(queue, kernel, p.m * ceil_div(p.k, kOctet));
}

// A warp for each row, which it reads twice.
struct QuantizeRows {
  static constexpr int kThreads = kBlockThreads;

  QuantizeRowsParams p;

  FUSEDOPS_DEVICE void run(int64_t block) const {
    const int64_t row = grid_thread(block) / kLanes;
    if (row >= p.rows) return;
    float peak = 1e-4f;  // As in fp8_quant. A NaN leaves it alone, and stays a NaN among the codes.
#pragma unroll 4
    for (int64_t column = lane_index() * kOctet; column < p.width; column += kLanes * kOctet) {
      const Octet values = load(p.x.at(row) + column, p.width - column);
      FUSEDOPS_UNROLL
      for (const float value : values.at) peak = larger(peak, larger(value, -value));
    }
    peak = max_lanes(peak);
    if (lane_index() == 0) p.scales.get<float>(row) = peak / kFloat8Max;
#pragma unroll 4
    for (int64_t column = lane_index() * kOctet; column < p.width; column += kLanes * kOctet) {
      const Octet values = load(p.x.at(row) + column, p.width - column) * (kFloat8Max / peak);
      put<kAnyDtype>(p.codes.at(row) + column, round_to_float8(values), p.width - column);
    }
  }
};

inline void quantize_rows(const QuantizeRowsParams& p, const Queue& queue) {
  launch_threads(queue, QuantizeRows{p}, p.rows * kLanes);
}

// The epilogue on the vendor's sums, with the scales that cover a whole row of x or of the weight.
struct FinishVendorGemm {
  static constexpr int kThreads = kBlockThreads;

  VendorGemmParams chunk;

  constexpr int64_t row_octets() const { return ceil_div(chunk.columns >> chunk.gemm.swiglu, kOctet); }

  FUSEDOPS_DEVICE void run(int64_t block) const {
    const GemmParams& p = chunk.gemm;
    int64_t row = grid_thread(block);
    const int64_t within = take(row, row_octets()) * kOctet, output = (chunk.first_column >> p.swiglu) + within;
    if (row >= chunk.rows) return;
    const int64_t count = p.out_width() - output;
    // An expanded weight's gates alternate with their ups, and a weight in rows has all its gates first.
    const bool alternates = p.swiglu && !p.has_rows();
    finish_outputs(p, chunk.first_row + row, output, [&](int octet) {
      const int64_t column = alternates ? 2 * within + octet * kOctet : within + octet * p.out_width();
      Octet sums = load(chunk.scratch.at(row) + column, count);
      if (p.weight_scale && !p.weight_group)
        sums = sums * load(p.weight_scale.at() + output + octet * p.out_width(), count);
      return p.x_scale && !p.scales_x_along_k() ? sums * p.x_scale.get<float>(chunk.first_row + row) : sums;
    });
  }
};

inline void finish_vendor_gemm(const VendorGemmParams& chunk, const Queue& queue) {
  const FinishVendorGemm kernel = {chunk};
  launch_threads(queue, kernel, chunk.rows * kernel.row_octets());
}

// One warp runs this. It writes 0 and then the running totals of `count` sizes, none above `limit`. The vendor's
// kernels trust such offsets, so this is where bad sizes are clamped.
template <typename SizeOf>
FUSEDOPS_DEVICE void write_offsets(int32_t* offsets, int64_t count, int64_t limit, SizeOf size_of) {
  if (lane_index() == 0) offsets[0] = 0;
  int64_t total = 0;
  for (int64_t first = 0; first < count; first += kLanes) {
    const int64_t i = first + lane_index(), size = i < count ? clamped(size_of(i), 0, limit) : 0;
    const int64_t end = smaller(total + sum_earlier_lanes(size) + size, limit);
    if (i < count) offsets[i + 1] = end;
    total = shuffle(end, kLanes - 1);
  }
}

struct GroupOffsets {
  static constexpr int kThreads = kLanes;

  GroupOffsetsParams p;

  FUSEDOPS_DEVICE void run(int64_t) const {
    write_offsets(p.offsets, p.groups.count, p.rows, [&](int64_t group) { return p.groups.sizes.index(group); });
  }
};

inline void group_offsets(const GroupOffsetsParams& p, const Queue& queue) { launch(queue, GroupOffsets{p}, 1); }

struct ZeroTail {
  static constexpr int kThreads = kBlockThreads;

  ZeroTailParams p;
  int64_t blocks;

  FUSEDOPS_DEVICE void run(int64_t block) const {
    const int64_t row_words = p.rows.byte_strides[0] / sizeof(Word);
    for (int64_t i = *p.first_row * row_words + grid_thread(block); i < p.count * row_words; i += blocks * kThreads) {
      reinterpret_cast<Word*>(p.rows.data)[i] = {};
    }
  }
};

inline void zero_tail(const ZeroTailParams& p, const Queue& queue) {
  const int64_t blocks = multiprocessors(queue);
  launch(queue, ZeroTail{p, blocks}, blocks);
}

// The keys that any query of a row sees.
FUSEDOPS_DEVICE KeyRange keys_of_row(const AttentionParams& p, int64_t row) {
  const int64_t queries = p.queries_of(row).count;
  return queries == 0 ? KeyRange{} : KeyRange{p.keys_of(row, queries - 1).begin, p.keys_of(row, 0).end};
}

struct AttentionOffsets {
  static constexpr int kThreads = kLanes;

  GatherKeysParams gather;

  FUSEDOPS_DEVICE void run(int64_t) const {
    const AttentionParams& p = gather.attention;
    write_offsets(gather.q_offsets, p.batch, p.tokens, [&](int64_t row) { return p.queries_of(row).count; });
    write_offsets(gather.key_offsets, p.batch, gather.most_keys, [&](int64_t row) {
      const KeyRange keys = keys_of_row(p, row);
      return keys.end - keys.begin;
    });
  }
};

// Copies each row's keys and values out of their pages, end to end. A block has one position of one row.
struct GatherKeys {
  static constexpr int kThreads = 128;

  GatherKeysParams gather;

  FUSEDOPS_DEVICE void run(int64_t row) const {
    const AttentionParams& p = gather.attention;
    const KvCache& cache = p.cache;
    const int64_t index = take(row, p.capacity);
    const KeyRange keys = keys_of_row(p, row);
    if (index >= gather.key_offsets[row + 1] - gather.key_offsets[row]) return;
    const auto [page, offset] = p.slot_of(row, keys.begin + index);
    const int head_octets = cache.head_dim / kOctet;
    for (int i = thread_index(); i < cache.kv_heads * head_octets; i += kThreads) {
      const int head = i / head_octets, feature = i % head_octets * kOctet;
      const auto copy = [&](const View& source, const View& scale, const View& target) {
        const Octet values = load<kAnyDtype>(source.at(page, head, offset) + feature, kOctet) * scale.scalar_or(1);
        store(target.at(gather.key_offsets[row] + index, head) + feature, values, kOctet);
      };
      copy(cache.k, cache.k_scale, gather.keys);
      copy(cache.v, cache.v_scale, gather.values);
    }
  }
};

inline void gather_keys(const GatherKeysParams& p, const Queue& queue) {
  launch(queue, AttentionOffsets{p}, 1);
  launch(queue, GatherKeys{p}, p.attention.batch * p.attention.capacity);
}

}  // namespace fusedops::gpu
