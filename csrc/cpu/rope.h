// Rotary position embedding, and rope_repeat with its gradient.

// One position's rotation as y[i] = x[i] * cos[i] + x[partner(i)] * sin[i], whatever the form of the tables.
class Rotation {
 public:
  static int64_t floats(const Rotary& rotary) { return 2 * rotary.dim; }

  Rotation(const Rotary& rotary, float* storage) : rotary_(rotary), cos_(storage), sin_(storage + rotary.dim) {}

  void set_position(int64_t batch, int64_t position) const {
    load_table(cos_, rotary_.cos.at(batch, position));
    load_table(sin_, rotary_.sin.at(batch, position));
    const int64_t step = rotary_.interleaved ? 2 : 1;
    for (int64_t pair = 0; pair < rotary_.dim / 2; ++pair) sin_[pair * step] = -sin_[pair * step];
  }

  // Turns the rotation into the map from the gradient of y to that of x.
  void transpose() const {
    const int64_t half = rotary_.dim / 2;
    if (!rotary_.interleaved) return void(std::swap_ranges(sin_, sin_ + half, sin_ + half));
    for (int64_t pair = 0; pair < half; ++pair) std::swap(sin_[2 * pair], sin_[2 * pair + 1]);
  }

  // Features past the rotary dimension are only converted. `y` may be `x`.
  template <typename In, typename Out>
  void apply(const In* x, Out* y, int64_t head_dim) const {
    const int64_t dim = rotary_.dim, half = dim / 2;
    const float *cos = cos_, *sin = sin_;
    const auto rotate = [&](int64_t i, int lanes, Vec own, Vec partner) FUSEDOPS_INLINE_LAMBDA {
      store(y + i, fma(own, load(cos + i, lanes), partner * load(sin + i, lanes)), lanes);
    };
    if (rotary_.interleaved) {
      for_each_vector(dim, [&](int64_t i, int lanes) FUSEDOPS_INLINE_LAMBDA {
        const Vec pairs = load(x + i, lanes);
        rotate(i, lanes, pairs, swap_pairs(pairs));
      });
    } else {
      for_each_vector(half, [&](int64_t i, int lanes) FUSEDOPS_INLINE_LAMBDA {
        const Vec first = load(x + i, lanes), second = load(x + half + i, lanes);
        rotate(i, lanes, first, second);
        rotate(half + i, lanes, second, first);
      });
    }
    for_each_vector(head_dim - dim, [&](int64_t i, int lanes) FUSEDOPS_INLINE_LAMBDA {
      store(y + dim + i, load(x + dim + i, lanes), lanes);
    });
  }

 private:
  // Leaves a value for each feature.
  void load_table(float* target, Span row) const {
    const int64_t half = rotary_.dim / 2;
    load_row(target, row, rotary_.per_pair ? half : rotary_.dim);
    if (!rotary_.per_pair) return;
    if (rotary_.interleaved) {
      for (int64_t i = rotary_.dim - 1; i > 0; --i) target[i] = target[i / 2];
    } else {
      std::copy_n(target, half, target + half);
    }
  }

  const Rotary& rotary_;
  float *cos_, *sin_;
};

// The rotations of this many positions stay in L1 while the heads pass, and each head's outputs for them
// are one run of memory.
constexpr int64_t kRopePositions = 16;

// Calls body(batch, first, count, rotation_of) on blocks of positions, where rotation_of(i) is the rotation
// of position first + i.
template <typename Body>
void for_each_position_block(const RopeRepeatParams& p, const Body& body) {
  const int64_t floats = Rotation::floats(p.rotary);
  parallel_for(p.batch * p.positions, grain_for(p.heads * p.head_dim), [&](int64_t begin, int64_t end) {
    float* const storage = task_scratch(kRopePositions * floats);
    const auto rotation_of = [&](int64_t i) { return Rotation(p.rotary, storage + i * floats); };
    while (begin < end) {
      const int64_t batch = begin / p.positions, first = begin % p.positions;
      const int64_t count = std::min({kRopePositions, end - begin, p.positions - first});
      for (int64_t i = 0; i < count; ++i) rotation_of(i).set_position(batch, first + i);
      body(batch, first, count, rotation_of);
      begin += count;
    }
  });
}

inline void rope_repeat(const RopeRepeatParams& p) {
  const int64_t head_bytes = p.head_dim * size_of(p.q.dtype);
  for_each_position_block(p, [&](int64_t batch, int64_t first, int64_t count, const auto& rotation_of) {
    const auto rotate = [&](const View& x, int64_t head, const View& out, int64_t out_head) {
      visit_floats(out.at(batch, out_head, first), [&]<typename T>(T* y) {
        for (int64_t i = 0; i < count; ++i) {
          const auto* source = reinterpret_cast<const T*>(x.at(batch, head, first + i).data);
          rotation_of(i).apply(source, y + i * p.head_dim, p.head_dim);
        }
      });
    };
    const auto repeat = [&](const View& out, int64_t head) {
      for (int64_t copy = 1; copy < p.copies; ++copy) {
        std::memcpy(out.at(batch, head + copy, first).data, out.at(batch, head, first).data, count * head_bytes);
      }
    };

    for (int64_t head = 0; head < p.heads; ++head) rotate(p.q, head, p.q_out, head);
    for (int64_t head = 0; head < p.kv_heads && p.copies > 0; ++head) {
      const int64_t out_head = head * p.copies;
      rotate(p.k, head, p.k_out, out_head);
      repeat(p.k_out, out_head);
      if (!p.v) continue;
      for (int64_t position = first; position < first + count; ++position) {
        std::memcpy(p.v_out.at(batch, out_head, position).data, p.v.at(batch, head, position).data, head_bytes);
      }
      repeat(p.v_out, out_head);
    }
  });
}

inline void rope_repeat_backward(const RopeRepeatParams& p) {
  for_each_position_block(p, [&](int64_t batch, int64_t first, int64_t count, const auto& rotation_of) {
    std::vector<float> sum(p.head_dim);
    const auto pass_back = [&](const View& grad, const View& out, int64_t heads, int64_t copies, bool rotated) {
      for (int64_t head = 0; head < heads; ++head) {
        for (int64_t i = 0; i < count; ++i) {
          std::fill(sum.begin(), sum.end(), 0.0f);
          for (int64_t copy = 0; copy < copies; ++copy) {
            add_row(sum.data(), grad.at(batch, head * copies + copy, first + i), p.head_dim);
          }
          if (rotated) rotation_of(i).apply(sum.data(), sum.data(), p.head_dim);
          store_row(out.at(batch, head, first + i), sum.data(), p.head_dim);
        }
      }
    };

    for (int64_t i = 0; i < count; ++i) rotation_of(i).transpose();
    pass_back(p.q, p.q_out, p.heads, 1, true);
    pass_back(p.k, p.k_out, p.kv_heads, p.copies, true);
    if (p.v_out) pass_back(p.v, p.v_out, p.kv_heads, p.copies, false);
  });
}
