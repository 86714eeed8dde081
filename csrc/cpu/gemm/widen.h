// Reads a packed weight of any format back as fp32 vectors, for the kernels that widen a block before they use it.
//
// Each function calls visit(k, v, first, second, scale) for inputs k and k + 1 of vector v of a panel. `first` and
// `second` times `scale` are the real weights. For a float format, they are the stored values.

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
                                         const float* offsets, const Visit& visit) {
  for (int v = 0; v < kPanelVectors; ++v) {
    const Vec stored = load(scales + v * kLanes), scale = scale_from<Format>(stored) * Format::kUnit;
    const Vec offset = load(offsets + v * kLanes);
    const std::byte* block = line + v * sizeof(Vec);
    for (int64_t k = begin; k < end; k += Format::kBlockDepth, block += Format::kBlockLines * kCacheLine) {
      const auto value = [&](int i) FUSEDOPS_INLINE_LAMBDA {
        return fma(__builtin_convertvector(Format::code(block, i, stored), Vec), scale, offset);
      };
#pragma GCC unroll 4
      for (int i = 0; i < Format::kBlockDepth; i += 2) visit(k + i, v, value(i), value(i + 1), splat(1));
    }
  }
}

// For inputs [begin, end), which are multiples of kDepthAlignment.
template <typename Visit>
void visit_weight_pairs(const GemmParams& p, int64_t panel, int64_t begin, int64_t end, const Visit& visit) {
  const int64_t group = scaled_group(p, end);
  const ScaleLines lines = p.scale_lines;
  for (int64_t k = begin, stop; k < end; k = stop) {
    stop = std::min(end, round_up(k + 1, group));
    const std::byte* const line = p.weight.at(panel).data + packed_bytes(p, k);
    SegmentScales run;
    float *const scales = run.lines[lines.halves && k % 32], *const offsets = run.lines[run.kOffsets];
    std::fill_n(scales, kPanelWidth, 1.0f), std::fill_n(offsets, kPanelWidth, 0.0f);
    if (lines.fp16) {
      scale_widener(lines)(p, p.weight_scale.at(panel).data, k / 32 * 32, k / 32 * 32 + 32, run);
    } else if (p.weight_scale) {
      load_row(scales, p.weight_scale.at(panel) + k / group * kPanelWidth, kPanelWidth);
    }
    switch (traits_of(p.format).codes) {
      case Codes::kNone: break;
      case Codes::kBFloat16: visit_float_pairs<BFloat16>(line, k, stop, scales, visit); break;
      case Codes::kFloat16: visit_float_pairs<Float16>(line, k, stop, scales, visit); break;
      case Codes::kFloat32: visit_float_pairs<float>(line, k, stop, scales, visit); break;
      case Codes::kFloat8: visit_float_pairs<Float8>(line, k, stop, scales, visit); break;
      case Codes::kInt8: visit_integer_pairs<Int8Format>(line, k, stop, scales, offsets, visit); break;
      case Codes::kInt4: visit_integer_pairs<Int4Format>(line, k, stop, scales, offsets, visit); break;
      case Codes::kUint4: visit_integer_pairs<Uint4Format>(line, k, stop, scales, offsets, visit); break;
      case Codes::kMxfp4: visit_integer_pairs<Mxfp4Format>(line, k, stop, scales, offsets, visit); break;
      case Codes::kInt5: visit_integer_pairs<Int5Format>(line, k, stop, scales, offsets, visit); break;
      case Codes::kInt6: visit_integer_pairs<Int6Format>(line, k, stop, scales, offsets, visit); break;
      case Codes::kIq4: visit_integer_pairs<Iq4AsBytes<0>>(line, k, stop, scales, offsets, visit); break;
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
