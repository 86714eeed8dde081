// rope_repeat for whole heads that rotate in halves, as in Llama and Qwen.
#pragma once

#include <bit>

#include "gpu/typed_rows.h"

namespace fusedops::gpu {

// A thread has an octet from each half of a head, at one position. It takes them through a KV head's k and v and all
// its query heads, and so reads the tables once for them all.
template <typename T, typename Table>
struct LeanRopeRepeat {
  static constexpr int kThreads = 128, kBlocksPerSm = 4;

  TypedRows<T> q, k, v, q_out, k_out, v_out;
  TypedRows<Table> cos, sin;
  int positions, group, copies;
  int half_shift;    // The logarithm of the octets in half a head.
  int second_table;  // From the tables' octet for the first half to that for the second.

  FUSEDOPS_DEVICE void run(Grid block) const {
    let_next_kernel_start();
    const int thread = block.x * kThreads + thread_index(), position = thread >> half_shift;
    const int first = thread - (position << half_shift), second = first + (1 << half_shift);
    const int kv_head = block.y, batch = block.z;
    wait_for_previous_kernel();
    if (position >= positions) return;

    struct Halves {
      Word first, second;
    };
    const auto fetch = [&](const TypedRows<T>& source, int head) -> Halves {
      return {source.at(first, batch, head, position), source.at(second, batch, head, position)};
    };
    const auto put = [&](const TypedRows<T>& target, int head, const Halves& halves) {
      target.at(first, batch, head, position) = halves.first;
      target.at(second, batch, head, position) = halves.second;
    };
    Halves query = fetch(q, kv_head * group), key = fetch(k, kv_head), value = {};
    if (v.data) value = fetch(v, kv_head);
    const Octet cos_first = cos.load(first, batch, position),
                cos_second = cos.load(first + second_table, batch, position);
    const Octet sin_first = sin.load(first, batch, position),
                sin_second = sin.load(first + second_table, batch, position);
    const auto rotated = [&](const Halves& x) -> Halves {
      const Octet a = widened<T>(x.first), b = widened<T>(x.second);
      return {rounded<T>(a * cos_first + b * sin_first * -1), rounded<T>(b * cos_second + a * sin_second)};
    };

    key = rotated(key);
    FUSEDOPS_NO_UNROLL
    for (int i = 0; i < group; ++i) {
      const Halves current = query;
      if (i + 1 < group) query = fetch(q, kv_head * group + i + 1);
      if (i < copies) put(k_out, kv_head * copies + i, key);
      if (i < copies && v.data) put(v_out, kv_head * copies + i, value);
      put(q_out, kv_head * group + i, rotated(current));
    }
  }
};

inline bool try_lean_rope_repeat(const RopeRepeatParams& p, const Queue& queue) {
  if (!queue.lean.any) return false;
  const Rotary& rotary = p.rotary;
  const int64_t half_octets = p.head_dim / (2 * kOctet), threads = p.positions * half_octets;
  const auto fits = [&](const View& view, int64_t heads) {
    return has_lean_rows(view, {p.batch, heads, p.positions}, p.head_dim);
  };
  const int64_t table_width = rotary.per_pair ? rotary.dim / 2 : rotary.dim;
  if (!p.q || !p.k || size_of(p.q.dtype) != 2 || rotary.interleaved || rotary.dim != p.head_dim ||
      !std::has_single_bit<uint64_t>(p.head_dim) || half_octets == 0 || p.heads % p.kv_heads != 0 ||
      larger(p.batch, p.kv_heads) > kMaxGridHeight || threads > kMaxBlocks * kLanes || !fits(p.q, p.heads) ||
      !fits(p.k, p.kv_heads) || !fits(p.v, p.kv_heads) || !fits(p.q_out, p.heads) ||
      !has_lean_rows(rotary.cos, {p.batch, p.positions}, table_width) ||
      !has_lean_rows(rotary.sin, {p.batch, p.positions}, table_width)) {
    return false;
  }
  const int positions = p.positions, group = p.heads / p.kv_heads, copies = p.copies;
  const int half_shift = std::countr_zero<uint64_t>(half_octets), second_table = rotary.per_pair ? 0 : half_octets;
  visit_16_bit(p.q.dtype, [&]<typename T>() {
    visit_fp32_or<T>(rotary.cos.dtype, [&]<typename Table>() {
      const LeanRopeRepeat<T, Table> kernel = {p.q,     p.k,        p.v,         p.q_out,   p.k_out,
                                               p.v_out, rotary.cos, rotary.sin,  positions, group,
                                               copies,  half_shift, second_table};
      launch_lean(queue, kernel, ceil_div(threads, kernel.kThreads), p.kv_heads, p.batch);
    });
  });
  return true;
}

}  // namespace fusedops::gpu
