// Reads a packed weight of any format back as fp32 vectors, for the kernels that widen a block before they use it.
//
// Each function calls visit(k, v, first, second, scale) for inputs k and k + 1 of vector v of a panel. `first` and
// `second` are the stored values less any zero point, and the real weights are those times `scale`.

template <typename T, typename Visit>
FUSEDOPS_INLINE void visit_float_pairs(const std::byte* line, int64_t begin, int64_t end, const float* scales,
                                       const Visit& visit) {
  constexpr int kLineDepth = Panel<T>::kLineDepth, kStep = std::max(kLineDepth, 2);
  for (int64_t k = begin; k < end; k += kStep, line += kStep / kLineDepth * kCacheLine) {
    Vec values[kStep][kPanelVectors];
    FUSEDOPS_UNROLL
    for (int i = 0; i < kStep; ++i) Panel<T>::widen(line + i / kLineDepth * kCacheLine, i % kLineDepth, values[i]);
    FUSEDOPS_UNROLL
    for (int at = 0; at < kStep / 2 * kPanelVectors; ++at) {
      const int i = at / kPanelVectors * 2, v = at % kPanelVectors;
      visit(k + i, v, values[i][v] * Panel<T>::kUnit, values[i + 1][v] * Panel<T>::kUnit, load(scales + v * kLanes));
    }
  }
}

template <typename Format, typename Visit>
FUSEDOPS_INLINE void visit_integer_pairs(const std::byte* line, int64_t begin, int64_t end, const float* scales,
                                         const Visit& visit) {
  for (int v = 0; v < kPanelVectors; ++v) {
    const Vec stored = load(scales + v * kLanes), scale = scale_from<Format>(stored) * Format::kUnit;
    const std::byte* words = line + v * sizeof(Vec);
    for (int64_t k = begin; k < end; k += Format::kWordDepth, words += kCacheLine) {
      const auto value = [&, word = load_bits<Words>(words)](int i) FUSEDOPS_INLINE_LAMBDA {
        return __builtin_convertvector(Format::code(word, i, stored), Vec);
      };
      FUSEDOPS_UNROLL
      for (int i = 0; i < Format::kWordDepth; i += 2) visit(k + i, v, value(i), value(i + 1), scale);
    }
  }
}

// For inputs [begin, end), which are multiples of kDepthAlignment.
template <typename Visit>
void visit_weight_pairs(const GemmParams& p, int64_t panel, int64_t begin, int64_t end, const Visit& visit) {
  const int64_t group = p.weight_group ? p.weight_group : end;
  for (int64_t k = begin, stop; k < end; k = stop) {
    stop = std::min(end, round_up(k + 1, group));
    const std::byte* const line = p.weight.at(panel).data + packed_bytes(p, k);
    float scales[kPanelWidth];
    std::fill_n(scales, kPanelWidth, 1.0f);
    if (p.weight_scale) load_row(scales, p.weight_scale.at(panel) + k / group * kPanelWidth, kPanelWidth);
    switch (p.format) {
      case WeightFormat::kPlain: break;
      case WeightFormat::kBFloat16: visit_float_pairs<BFloat16>(line, k, stop, scales, visit); break;
      case WeightFormat::kFloat16: visit_float_pairs<Float16>(line, k, stop, scales, visit); break;
      case WeightFormat::kFloat32: visit_float_pairs<float>(line, k, stop, scales, visit); break;
      case WeightFormat::kFloat8: visit_float_pairs<Float8>(line, k, stop, scales, visit); break;
      case WeightFormat::kInt8: visit_integer_pairs<Int8Format>(line, k, stop, scales, visit); break;
      case WeightFormat::kInt4: visit_integer_pairs<Int4Format>(line, k, stop, scales, visit); break;
      case WeightFormat::kUint4: visit_integer_pairs<Uint4Format>(line, k, stop, scales, visit); break;
      case WeightFormat::kMxfp4: visit_integer_pairs<Mxfp4Format>(line, k, stop, scales, visit); break;
    }
  }
}

// Writes a packed weight's real values, transposed, for another library to multiply.
inline void expand_weight(const ExpandWeightParams& expansion) {
  const GemmParams& p = expansion.gemm;
  parallel_for(ceil_div(p.n, kPanelWidth), 4, [&](int64_t begin, int64_t end) {
    visit_floats(p.out.at(), [&]<typename T>(T* out) {
      const int64_t stride = p.out.byte_strides[0] / sizeof(T);
      for (int64_t first = expansion.begin; first < expansion.end; first += kDepthAlignment) {
        for (int64_t panel = begin; panel < end; ++panel) {
          visit_weight_pairs(p, panel, first, first + kDepthAlignment,
                             [&](int64_t k, int v, Vec a, Vec b, Vec scale) FUSEDOPS_INLINE_LAMBDA {
                               T* const target =
                                   out + (k - expansion.begin) * stride + panel * kPanelWidth + v * kLanes;
                               store(target, a * scale), store(target + stride, b * scale);
                             });
        }
      }
    });
  });
}
