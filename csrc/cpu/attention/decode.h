// Single queries against their cached keys. A task takes one split of one KV head's keys, for all the
// query heads of the group, and a second pass merges the splits.
//
// Splits are counted from the start of a row's range and their length follows from its length, so a row's result
// depends on neither the batch around it nor the thread count.

constexpr int64_t kSplitKeys = 512;  // At most.
constexpr int64_t kValueBlock = 16;  // Values that stay in L1 while each slice of their features is summed.
constexpr int64_t kKeyLookahead = 8;

// Eight splits from 256 keys on, so that 8 KV heads can keep 64 threads busy.
inline int64_t keys_per_split(int64_t keys) {
  return std::clamp<int64_t>(round_up(keys / 8, kValueBlock), 2 * kValueBlock, kSplitKeys);
}

inline float score_scale(const AttentionParams& p) { return p.scale * p.cache.k_scale.scalar_or(1); }

inline bool is_all_bf16(const AttentionParams& p) {
  return p.q.dtype == Dtype::kBFloat16 && p.cache.k.dtype == Dtype::kBFloat16;
}

// Where the keys and values of a split lie. Masked positions are left out, so they are never read.
struct KeyList {
  int64_t count = 0;
  // Past `count`, entries repeat the last one, for whole tiles of keys and for prefetching.
  const std::byte* keys[kSplitKeys + kValueBlock];
  const std::byte* values[kSplitKeys + kValueBlock];

  void fill(const AttentionParams& p, int64_t row, int64_t kv_head, int64_t begin, int64_t end) {
    count = 0;
    // The four quarters are interleaved, to read four streams at once. Softmax ignores the order.
    const int64_t quarter = ceil_div(end - begin, 4);
    for (int64_t i = 0; i < quarter; ++i) {
      for (int64_t position = begin + i; position < end; position += quarter) {
        if (!p.attends(row, position)) continue;
        const auto [page, offset] = p.slot_of(row, position);
        keys[count] = p.cache.k.at(page, kv_head, offset).data;
        values[count++] = p.cache.v.at(page, kv_head, offset).data;
      }
    }
    if (count == 0) return;
    std::fill_n(keys + count, kValueBlock, keys[count - 1]);
    std::fill_n(values + count, kValueBlock, values[count - 1]);
  }
};

// One query head's result over one split: an unnormalised output, then the softmax's maximum and sum.
struct Partial {
  float* output;
  int64_t width;

  static int64_t size(int64_t width) { return width + kCacheLine / sizeof(float); }
  float& peak() const { return output[width]; }
  float& total() const { return output[width + 1]; }
};

// Replaces scores by exp(score - peak).
inline void exponentiate(float* scores, int64_t count, const Partial& partial) {
  const int64_t padded = round_up(count, kLanes);
  std::fill(scores + count, scores + padded, -kInfinity);
  Vec peaks = splat(std::numeric_limits<float>::lowest()), totals = {};
  for (int64_t i = 0; i < padded; i += kLanes) peaks = max(peaks, load(scores + i));
  const float peak = max_lanes(peaks);
  for (int64_t i = 0; i < padded; i += kLanes) {
    const Vec weights = exp(load(scores + i) - peak);
    store(scores + i, weights);
    totals += weights;
  }
  partial.peak() = peak;
  partial.total() = sum_lanes(totals);
}

template <int Heads, int Vectors>
FUSEDOPS_INLINE void add_to_outputs(float* outputs, int64_t stride, const Vec (&sums)[Heads][Vectors]) {
  FUSEDOPS_UNROLL
  for (int at = 0; at < Heads * Vectors; ++at) {
    float* const output = outputs + at / Vectors * stride + at % Vectors * kLanes;
    store(output, load(output) + sums[at / Vectors][at % Vectors]);
  }
}

// The most query heads in a tile, which has four vectors of sums for each.
constexpr int kTileHeads = kRegisters / 8;

// Calls body<Heads>(first) on runs of a KV head's query heads.
template <typename Body>
FUSEDOPS_INLINE void for_each_head_tile(int64_t group, const Body& body) {
  int64_t first = 0;
  for (; first + kTileHeads <= group; first += kTileHeads) body.template operator()<kTileHeads>(first);
  if (kTileHeads > 2 && first + 2 <= group) body.template operator()<2>(std::exchange(first, first + 2));
  if (first < group) body.template operator()<1>(first);
}

// The two products with a cache of T, in fp32. Queries, scores and outputs have a row for each head.
template <typename T>
struct FmaHeads {
  using Element = T;

  static void load_query(float* target, Span query, int64_t head_dim) { load_row(target, query, head_dim); }
  static void prepare_weights(float*, int64_t) {}
  static void finish_output(float*, int64_t) {}

  // scores[head][0..4) = scale * dot(queries[head], keys[0..4))
  template <int Heads>
  static FUSEDOPS_INLINE void score_keys(const float* queries, int64_t width, const std::byte* const* keys,
                                         int64_t head_dim, float scale, float* scores) {
    Vec sums[Heads][4] = {};
    for_each_vector(head_dim, [&](int64_t d, int lanes) FUSEDOPS_INLINE_LAMBDA {
      FUSEDOPS_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Vec key = load(reinterpret_cast<const T*>(keys[i]) + d, lanes);
        FUSEDOPS_UNROLL
        for (int h = 0; h < Heads; ++h) sums[h][i] = fma(key, load(queries + h * width + d), sums[h][i]);
      }
    });
    FUSEDOPS_UNROLL
    for (int h = 0; h < Heads; ++h) {
      store_bits(scores + h * kSplitKeys, sum_each(sums[h][0], sums[h][1], sums[h][2], sums[h][3]) * scale);
    }
  }

  // outputs[head] += weights[head][i] * values[i]
  template <int Heads>
  static void sum_values(const float* weights, const std::byte* const* values, int64_t count, int64_t head_dim,
                         float* outputs, int64_t output_stride) {
    const auto sum_slice = [&]<int Vectors>(int64_t d, int lanes) FUSEDOPS_INLINE_LAMBDA {
      Vec sums[Heads][Vectors] = {};
      for (int64_t i = 0; i < count; ++i) {
        prefetch(reinterpret_cast<const T*>(values[i + kValueBlock]) + d);
        FUSEDOPS_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          const Vec value = load(reinterpret_cast<const T*>(values[i]) + d + v * kLanes, lanes);
          FUSEDOPS_UNROLL
          for (int h = 0; h < Heads; ++h) sums[h][v] = fma(value, splat(weights[h * kSplitKeys + i]), sums[h][v]);
        }
      }
      add_to_outputs(outputs + d, output_stride, sums);
    };
    int64_t d = 0;
    for (; d + 4 * kLanes <= head_dim; d += 4 * kLanes) sum_slice.template operator()<4>(d, kLanes);
    for_each_vector(head_dim - d, [&](int64_t i, int lanes)
                                      FUSEDOPS_INLINE_LAMBDA { sum_slice.template operator()<1>(d + i, lanes); });
  }
};

// Fills the group's Partials, which lie one after another from `partials`. A short split would spend most of its time
// waiting for its first keys, so each prefetches the start of the thread's `next`.
template <typename Products>
void attend_split(const AttentionParams& p, int64_t token, int64_t kv_head, const KeyList& list, const KeyList& next,
                  float* partials) {
  const int64_t group = p.heads / p.cache.kv_heads, head_dim = p.cache.head_dim;
  const int64_t width = round_up(head_dim, kLanes), stride = Partial::size(width);
  const int64_t key_bytes = head_dim * sizeof(typename Products::Element);
  const float scale = score_scale(p);
  float* const scores = task_scratch(group * (kSplitKeys + width));
  float* const queries = scores + group * kSplitKeys;

  std::fill_n(partials, group * stride, 0.0f);
  std::fill_n(queries, group * width, 0.0f);
  for (int64_t h = 0; h < group; ++h) {
    Products::load_query(queries + h * width, p.q.at(token, kv_head * group + h), head_dim);
  }

  for (int64_t i = 0; i < list.count; i += 4) {
    for (int64_t ahead = i + kKeyLookahead; ahead < i + kKeyLookahead + 4; ++ahead) {
      prefetch_bytes(ahead < list.count ? list.keys[ahead] : list.values[ahead - list.count], key_bytes);
    }
    for (int64_t ahead = i; ahead < std::min({i + 4, kValueBlock, next.count}); ++ahead) {
      prefetch_bytes(next.keys[ahead], key_bytes);
      prefetch_bytes(next.values[ahead], key_bytes);
    }
    for_each_head_tile(group, [&]<int Heads>(int64_t h) FUSEDOPS_INLINE_LAMBDA {
      Products::template score_keys<Heads>(queries + h * width, width, list.keys + i, head_dim, scale,
                                           scores + h * kSplitKeys + i);
    });
  }

  for (int64_t h = 0; h < group; ++h) {
    exponentiate(scores + h * kSplitKeys, list.count, {partials + h * stride, width});
    Products::prepare_weights(scores + h * kSplitKeys, list.count);
  }

  for (int64_t i = 0; i < list.count; i += kValueBlock) {
    for_each_head_tile(group, [&]<int Heads>(int64_t h) FUSEDOPS_INLINE_LAMBDA {
      Products::template sum_values<Heads>(scores + h * kSplitKeys + i, list.values + i,
                                           std::min(kValueBlock, list.count - i), head_dim, partials + h * stride,
                                           stride);
    });
  }
  for (int64_t h = 0; h < group; ++h) Products::finish_output(partials + h * stride, head_dim);
}

// Turns a head's weighted sum of values into its result. `total` is the sum of exp(score - peak).
inline void finish_head(const AttentionParams& p, int64_t token, int64_t head, float* output, float peak, float total) {
  float kept = 1;
  if (const float sink = p.sinks ? p.sinks.get<float>(head) : -kInfinity; sink != -kInfinity) {
    const float raised = std::max(peak, sink);
    kept = std::exp(peak - raised);
    total = total * kept + std::exp(sink - raised);
    peak = raised;
  }
  if (total != 0) scale_row(output, p.cache.v_scale.scalar_or(1) * kept / total, p.cache.head_dim);
  store_row(p.out.at(token, head), output, p.cache.head_dim);
  if (p.lse) p.lse.get<float>(token, head) = peak + std::log(total);
}

// Merges one query head's splits, which lie `stride` apart.
inline void merge_splits(const AttentionParams& p, int64_t token, int64_t head, float* partials, int64_t splits,
                         int64_t stride) {
  const int64_t width = round_up(p.cache.head_dim, kLanes);
  float peak = -kInfinity, total = 0;
  for (int64_t s = 0; s < splits; ++s) peak = std::max(peak, Partial{partials + s * stride, width}.peak());

  alignas(kCacheLine) float output[kMaxHeadDim];
  std::fill_n(output, width, 0.0f);
  for (int64_t s = 0; s < splits; ++s) {
    const Partial partial = {partials + s * stride, width};
    const Vec weight = exp(splat(partial.peak() - peak));
    total += weight[0] * partial.total();
    for (int64_t d = 0; d < width; d += kLanes) {
      store(output + d, fma(load(partial.output + d), weight, load(output + d)));
    }
  }
  finish_head(p, token, head, output, peak, total);
}

struct SingleQuery {
  int64_t token, row;
  KeyRange keys;

  int64_t split_length() const { return keys_per_split(keys.end - keys.begin); }
  int64_t splits() const { return ceil_div(keys.end - keys.begin, split_length()); }
};

inline void attend_singly(const AttentionParams& p, const std::vector<SingleQuery>& queries) {
  if (queries.empty()) return;
  const int64_t kv_heads = p.cache.kv_heads, group = p.heads / kv_heads, count = std::ssize(queries);
  const int64_t head_floats = Partial::size(round_up(p.cache.head_dim, kLanes));
  const int64_t task_floats = group * head_floats;

  // Tasks are numbered by query, then KV head, then split.
  std::vector<int64_t> first_task(count + 1);
  for (int64_t i = 0; i < count; ++i) first_task[i + 1] = first_task[i] + kv_heads * queries[i].splits();
  float* const partials = call_scratch(first_task.back() * task_floats);

  SplitFunction attend = nullptr;
  if (const auto choose = extended_tiles().split_function) attend = choose(p);
  if (!attend) visit_floats_or_fp8(p.cache.k.at(), [&]<typename T>(T*) { attend = attend_split<FmaHeads<T>>; });

  struct Task {
    int64_t token, kv_head;
    KeyList list;
  };
  const auto prepare = [&](int64_t number, Task& task) {
    const int64_t i = std::upper_bound(first_task.begin(), first_task.end(), number) - first_task.begin() - 1;
    const SingleQuery& query = queries[i];
    const int64_t index = number - first_task[i];
    const int64_t begin = query.keys.begin + index % query.splits() * query.split_length();
    task.token = query.token, task.kv_head = index / query.splits();
    task.list.fill(p, query.row, task.kv_head, begin, std::min(begin + query.split_length(), query.keys.end));
  };
  parallel_for(first_task.back(), 1, [&](int64_t first, int64_t last) {
    Task tasks[2];
    prepare(first, tasks[first % 2]);
    for (int64_t number = first; number < last; ++number) {
      Task &task = tasks[number % 2], &next = tasks[1 - number % 2];
      next.list.count = 0;
      if (number + 1 < last) prepare(number + 1, next);
      attend(p, task.token, task.kv_head, task.list, next.list, partials + number * task_floats);
    }
  });

  const int64_t mean_splits = first_task.back() / (count * kv_heads);
  parallel_for(count * p.heads, grain_for(mean_splits * head_floats), [&](int64_t first, int64_t last) {
    for (int64_t index = first; index < last; ++index) {
      const int64_t i = index / p.heads, head = index % p.heads, splits = queries[i].splits();
      const int64_t task = first_task[i] + head / group * splits;
      float* const head_partials = partials + task * task_floats + head % group * head_floats;
      merge_splits(p, queries[i].token, head, head_partials, splits, task_floats);
    }
  });
}
