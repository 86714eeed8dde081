// Rotary position embedding, and rope_repeat with its gradient.
#pragma once

#include "gpu/rope_lean.h"

namespace fusedops::gpu {

// A thread's piece of a head is two octets. With rotate-half RoPE they are rotated with each other, with interleaved
// RoPE each is rotated within itself, and past rotary_dim they are only copied.
struct HeadPiece {
  int64_t start[2], count[2];
  bool rotates;

  static constexpr int64_t per_head(const Rotary& rotary, int64_t head_dim) {
    return ceil_div(rotary.dim, 2 * kOctet) + ceil_div(head_dim - rotary.dim, 2 * kOctet);
  }

  FUSEDOPS_DEVICE HeadPiece(const Rotary& rotary, int64_t head_dim, int64_t index) {
    const int64_t rotating = ceil_div(rotary.dim, 2 * kOctet), half = rotary.dim / 2;
    rotates = index < rotating;
    const bool halves = rotates && !rotary.interleaved;
    start[0] = halves ? index * kOctet : rotates ? 2 * index * kOctet : rotary.dim + 2 * (index - rotating) * kOctet;
    start[1] = start[0] + (halves ? half : kOctet);
    count[0] = (halves ? half : rotates ? rotary.dim : head_dim) - start[0];
    count[1] = count[0] - (halves ? 0 : kOctet);
  }

  FUSEDOPS_DEVICE void load_from(Span head, Octet (&values)[2]) const {
    const RawOctet first = fetch(head + start[0], count[0]), second = fetch(head + start[1], count[1]);
    values[0] = widen(first, head.dtype);
    values[1] = widen(second, head.dtype);
  }

  template <Dtypes Allowed = kFloats>
  FUSEDOPS_DEVICE void store_to(Span head, const Octet (&values)[2]) const {
    store<Allowed>(head + start[0], values[0], count[0]);
    store<Allowed>(head + start[1], values[1], count[1]);
  }
};

// One position's rotation of a piece, as y = x * cos + partner(x) * sin, whatever the form of the tables.
class Rotation {
 public:
  FUSEDOPS_DEVICE Rotation(const Rotary& rotary, const HeadPiece& piece, int64_t batch, int64_t position)
      : interleaved_(rotary.interleaved) {
    FUSEDOPS_UNROLL
    for (int side = 0; side < 2; ++side) {
      const bool doubles = rotary.per_pair && interleaved_;
      const int64_t column =
          doubles ? piece.start[side] / 2 : piece.start[side] - rotary.per_pair * side * (rotary.dim / 2);
      const int64_t count = piece.rotates ? piece.count[side] / (doubles ? 2 : 1) : 0;
      const auto read = [&](const View& table) {
        Octet values = load(table.at(batch, position) + column, count);
        FUSEDOPS_UNROLL
        for (int i = kOctet - 1; i > 0; --i) values.at[i] = choose(doubles, values.at[i / 2], values.at[i]);
        return values;
      };
      cos_[side] = read(rotary.cos);
      sin_[side] = read(rotary.sin) * octet_of([&](int i) { return (interleaved_ ? i % 2 : side) ? 1.0f : -1.0f; });
    }
  }

  // Turns the rotation into the map from the gradient of y to that of x.
  FUSEDOPS_DEVICE void transpose() {
    const Octet first = partners(sin_, 0);
    sin_[1] = partners(sin_, 1);
    sin_[0] = first;
  }

  FUSEDOPS_DEVICE void apply(Octet (&x)[2]) const {
    const Octet first = x[0] * cos_[0] + partners(x, 0) * sin_[0];
    x[1] = x[1] * cos_[1] + partners(x, 1) * sin_[1];
    x[0] = first;
  }

 private:
  FUSEDOPS_DEVICE Octet partners(const Octet (&x)[2], int side) const {
    return octet_of([&](int i) { return choose(interleaved_, x[side].at[i ^ 1], x[1 - side].at[i]); });
  }

  // The compiler turns a conditional between two elements into a variable index, which would move the array from
  // registers to local memory.
  static FUSEDOPS_DEVICE float choose(bool first, float a, float b) {
    const uint32_t mask = first ? ~0u : 0;
    return bit_cast<float>((bit_cast<uint32_t>(a) & mask) | (bit_cast<uint32_t>(b) & ~mask));
  }

  Octet cos_[2], sin_[2];
  bool interleaved_;
};

// A thread takes one piece through a few of the heads of q, k and v, so that it reads the tables once for them all.
template <bool Backward>
struct RopeRepeat {
  static constexpr int kThreads = kBlockThreads;

  RopeRepeatParams p;
  int64_t pieces, heads, heads_per_thread;

  FUSEDOPS_DEVICE void run(int64_t block) const {
    int64_t batch = grid_thread(block);
    const HeadPiece piece(p.rotary, p.head_dim, take(batch, pieces));
    const int64_t position = take(batch, p.positions);
    const int64_t first = take(batch, ceil_div(heads, heads_per_thread)) * heads_per_thread;
    if (batch >= p.batch) return;
    Rotation rotation(p.rotary, piece, batch, position);
    if (Backward) rotation.transpose();

    FUSEDOPS_NO_UNROLL
    for (int64_t index = first; index < smaller(first + heads_per_thread, heads); ++index) {
      const bool is_q = index < p.heads, is_v = index >= p.heads + p.kv_heads;
      const int64_t head = is_q ? index : index - p.heads - is_v * p.kv_heads, copies = is_q ? 1 : p.copies;
      const auto of_this_kind = [&](const View& q, const View& k, const View& v, int64_t which) {
        return (is_q ? q : is_v ? v : k).at(batch, which, position);
      };

      Octet values[2] = {};
      if (!Backward) piece.load_from(of_this_kind(p.q, p.k, p.v, head), values);
      for (int64_t copy = 0; Backward && copy < copies; ++copy) {
        Octet more[2];
        piece.load_from(of_this_kind(p.q, p.k, p.v, head * copies + copy), more);
        values[0] = values[0] + more[0];
        values[1] = values[1] + more[1];
      }
      if (piece.rotates && !is_v) rotation.apply(values);
      const int64_t stores = Backward ? 1 : copies;
      for (int64_t copy = 0; copy < stores; ++copy) {
        piece.store_to(of_this_kind(p.q_out, p.k_out, p.v_out, head * stores + copy), values);
      }
    }
  }
};

template <bool Backward>
void launch_rope_repeat(const RopeRepeatParams& p, const Queue& queue) {
  if (!Backward && try_lean_rope_repeat(p, queue)) return;
  const int64_t pieces = HeadPiece::per_head(p.rotary, p.head_dim), heads = p.heads + (p.v_out ? 2 : 1) * p.kv_heads;
  const int64_t per_head = p.batch * p.positions * pieces;
  // Sharing the tables pays only once there are threads enough to fill the chip.
  const int64_t heads_per_thread = clamped(per_head * heads / (2048 * multiprocessors(queue)), 1, 8);
  launch_threads(queue, RopeRepeat<Backward>{p, pieces, heads, heads_per_thread},
                 per_head * ceil_div(heads, heads_per_thread));
}

inline void rope_repeat(const RopeRepeatParams& p, const Queue& queue) { launch_rope_repeat<false>(p, queue); }
inline void rope_repeat_backward(const RopeRepeatParams& p, const Queue& queue) { launch_rope_repeat<true>(p, queue); }

}  // namespace fusedops::gpu
