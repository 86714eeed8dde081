// SwiGLU as the GEMM's epilogue. A task computes some gates and then their ups into scratch memory that stays in the
// cache, and combines them there.

// The floats of scratch memory for the gates, and again for the ups. One row has room for long runs of panels.
constexpr int64_t kGateFloats = 192 * kBlockPanels * kPanelWidth;

inline void multiply_panels(const GemmParams& p, const WideRows& x, int64_t first_panel, int64_t panels) {
  (p.format == WeightFormat::kPlain ? multiply_plain : multiply_packed)(p, x, first_panel, panels);
}

// Computes outputs [begin, end) of the product, with their bias, into `scratch`. The kernels start only at a panel's
// first output, so this returns a view that skips any outputs before `begin`.
inline View multiply_into_scratch(GemmParams p, WideRows x, int64_t begin, int64_t end, float* scratch,
                                  int64_t stride) {
  const int64_t panel = begin / kPanelWidth, first = panel * kPanelWidth;
  p.n = end - first;
  p.weight.data = p.weight.at(p.format == WeightFormat::kPlain ? first : panel).data;
  if (p.weight_scale) p.weight_scale.data = p.weight_scale.at(panel).data;
  if (p.bias) p.bias.data = p.bias.at(first).data;
  p.out = {reinterpret_cast<std::byte*>(scratch), Dtype::kFloat32, {4 * stride, 4}};
  x.first = 0;
  multiply_panels(p, x, 0, ceil_div(p.n, kPanelWidth));
  p.out.data = p.out.at(0, begin - first).data;
  return p.out;
}

// `first_panel` and `panels` count the gates' panels.
inline void multiply_with_swiglu(const GemmParams& p, const WideRows& x, int64_t first_panel, int64_t panels) {
  thread_local Scratch scratch;
  const int64_t width = p.out_width(), last = std::min(width, (first_panel + panels) * kPanelWidth);
  constexpr int64_t kTileWidth = kWidePanels * kPanelWidth;
  const int64_t step = kGateFloats / (x.count * kTileWidth) * kTileWidth, stride = step + kPanelWidth;
  float* const sums = scratch.reserve(2 * x.count * stride);
  for (int64_t begin = first_panel * kPanelWidth; begin < last; begin += step) {
    const int64_t end = std::min(last, begin + step);
    const View gates = multiply_into_scratch(p, x, begin, end, sums, stride);
    const View ups = multiply_into_scratch(p, x, width + begin, width + end, sums + x.count * stride, stride);
    for (int64_t r = 0; r < x.count; ++r) {
      if (r + kRowsAhead < x.count) prefetch_outputs(p, x.first + r + kRowsAhead, begin, end - begin);
      for (int64_t i = 0; i < end - begin; i += kChunk) {
        alignas(kCacheLine) float y[kChunk];
        const int64_t count = std::min(kChunk, end - begin - i);
        swiglu_chunk(&gates.get<float>(r, i), &ups.get<float>(r, i), count, p.gating, 1, y);
        store_row(p.out.at(x.first + r) + begin + i, y, count);
      }
    }
  }
}
