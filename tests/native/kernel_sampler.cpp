// Runs every CPU kernel on seeded inputs without torch, and writes the results to standard output. Built for two
// processors, it lets test_arm.py hold the emulated one to the one that the rest of the suite checks.
#include <cstdio>
#include <deque>
#include <random>
#include <string>

#include "cpu/runtime.h"

namespace fusedops {

namespace cpu::portable {
extern const Kernels kKernels;
}

const cpu::Kernels& cpu::kernels() { return portable::kKernels; }
int64_t cpu::thread_count() { return 1; }
void cpu::run_on_threads(int64_t, void (*work)(void*), void* context) { work(context); }

namespace {

using enum Dtype;
constexpr int64_t kRows = 20, kDim = 74, kOutputs = 83, kInputs = 580, kKeys = 600;

std::mt19937 random_bits(0);
std::deque<std::vector<std::byte>> buffers;

// A contiguous [a, b, c] of either sign. Floats span eight binades, and FP8 has every code but NaN.
View random_view(Dtype dtype, int64_t a, int64_t b = 1, int64_t c = 1) {
  const int64_t size = size_of(dtype);
  std::byte* data = buffers.emplace_back(a * b * c * size).data();
  for (int64_t i = 0; i < a * b * c; ++i) {
    uint32_t bits = random_bits();
    if (dtype == kFloat32) bits = (bits & 0x83ffffff) | 0x3c000000;
    if (dtype == kBFloat16) bits = (bits & 0x83ff) | 0x3c00;
    if (dtype == kFloat16) bits = (bits & 0x9fff) | 0x2000;
    if (dtype == kFloat8 && (bits & 0x7f) == 0x7f) bits = 0;
    std::memcpy(data + i * size, &bits, size);
  }
  return {data, dtype, {b * c * size, c * size, size}};
}

// The same, as the only entry of a leading dimension.
View one_page(Dtype dtype, int64_t a, int64_t b, int64_t c) {
  const View view = random_view(dtype, a, b, c);
  return {view.data, dtype, {0, view.byte_strides[0], view.byte_strides[1]}};
}

void emit(const std::string& name, const View& view) {
  const auto buffer = std::ranges::find(buffers, view.data, [](auto& bytes) { return bytes.data(); });
  std::printf("%s %d %zu\n", name.c_str(), static_cast<int>(view.dtype), buffer->size());
  std::fwrite(view.data, 1, buffer->size(), stdout);
}

void sample_gemm(WeightFormat format, Dtype dtype, int64_t rows) {
  const FormatTraits traits = traits_of(format);
  const int64_t panels = ceil_div(kOutputs, kPanelWidth), depth = round_up(kInputs, kDepthAlignment);
  GemmParams p = {.m = rows, .n = kOutputs, .k = kInputs, .x = random_view(kBFloat16, rows, kInputs), .format = format};
  p.weight = format == WeightFormat::kPlain ? random_view(dtype, kOutputs, kInputs)
                                            : random_view(dtype, panels, depth * 2 * traits.bits / size_of(dtype));
  if (traits.groups) {
    p.weight_group = 32;
    p.weight_scale = random_view(traits.bf16_scales ? kBFloat16 : kFloat32, panels, depth / 32, kPanelWidth);
  }
  p.residual = random_view(kFloat16, rows, kOutputs);
  p.out = random_view(kFloat32, rows, kOutputs);
  cpu::kernels().gemm(p);
  emit("gemm", p.out);
  p.n -= 1;
  p.swiglu = true;
  p.residual = {};
  p.out = random_view(kFloat32, rows, p.out_width());
  cpu::kernels().gemm(p);
  emit("swiglu_gemm", p.out);
}

void sample_cache(Dtype dtype) {
  KvCache cache = {one_page(dtype, 2, kKeys, kDim), one_page(dtype, 2, kKeys, kDim), {}, {}, 2, kKeys, kDim, 1};
  const View q = random_view(kBFloat16, kRows, 6, kDim), out = random_view(kFloat32, kRows, 6, kDim);
  const float scale = dtype == kFloat8 ? 1e-3f : 0.1f;
  AttentionParams attention = {.batch = kRows,
                               .tokens = kRows,
                               .heads = 6,
                               .capacity = kKeys,
                               .q = q,
                               .cache = cache,
                               .scale = scale,
                               .out = out};
  cpu::kernels().attention(attention);
  emit("decode_attention", out);
  int32_t q_starts[] = {0, kRows};
  attention.batch = 1;
  attention.window = 70;
  attention.q_starts = {reinterpret_cast<std::byte*>(q_starts), kInt32, {4}};
  cpu::kernels().attention(attention);
  emit("prefill_attention", out);

  const View table = one_page(kFloat32, kRows, 1, kDim / 2), slots = random_view(kInt32, kRows);
  for (int32_t i = 0; i < kRows; ++i) slots.get<int32_t>(i) = 3 * i;
  const View weight = random_view(kFloat16, kDim);
  cpu::kernels().cache_write(
      {kRows, 6, q, q, q, weight, weight, 1e-6f, {table, table, kDim, true, false}, {}, slots, cache, out});
  emit("cache_write", out);
  emit("cache_write", cache.k);
}

void sample_rows(Dtype dtype) {
  const auto heads = [&] { return one_page(dtype, 4, kRows, kDim); };
  const View table = one_page(kFloat32, kRows, 1, kDim);
  const RopeRepeatParams rope = {
      1, 4, 2, 2, kRows, kDim, heads(), heads(), heads(), heads(), heads(), heads(), {table, table, kDim, false, true}};
  for (const auto kernel : {cpu::kernels().rope_repeat, cpu::kernels().rope_repeat_backward}) {
    kernel(rope);
    emit("rope", rope.k_out);
  }

  const auto rows = [&] { return random_view(dtype, kRows, kInputs); };
  const View x = rows(), out = rows(), x_grad = random_view(dtype, kRows, 2 * kInputs);
  cpu::kernels().rms_norm({kRows, kInputs, x, rows(), out, 1e-6f});
  emit("rms_norm", out);
  const Fp8Output fp8 = {random_view(kFloat8, kRows, kInputs), random_view(kFloat32, kRows, 5), 128, false};
  cpu::kernels().fp8_quant({kRows, kInputs, x, fp8});
  emit("fp8_quant", fp8.codes);
  const SwigluInputs inputs = {kRows, kInputs, x, rows(), 1.5f, {}, 2.0f, {}, -1, 1};
  cpu::kernels().swiglu({inputs, {}, fp8, {}});
  emit("swiglu", fp8.codes);
  emit("swiglu", fp8.scales);
  cpu::kernels().swiglu_backward({inputs, {}, rows(), x_grad, {}, {}, out});
  emit("swiglu_backward", x_grad);
}

void sample_experts(Dtype dtype) {
  constexpr int64_t kExperts = 5, kTopK = 2, kRoutes = kRows * kTopK;
  const View x = random_view(dtype, kRows, kDim), rows = random_view(dtype, kRoutes, kDim),
             weights = random_view(kFloat32, kRoutes);
  const View sizes = random_view(kInt32, kExperts), places = random_view(kInt32, kRoutes);
  cpu::kernels().route(
      {kRows, kDim, kExperts, kTopK, true, x, random_view(kFloat32, kRows, kExperts), rows, weights, sizes, places});
  emit("route", weights);
  const View out = random_view(kFloat32, kRows, kDim), weight_grad = random_view(kFloat32, kExperts, kDim, kDim);
  cpu::kernels().combine({kRows, kDim, kTopK, x, out, rows, {places.data, kInt32, {4 * kTopK, 4}}});
  emit("combine", out);
  cpu::kernels().wgrad({kRoutes, kDim, kDim, rows, random_view(dtype, kRoutes, kDim), sizes, kExperts, weight_grad});
  emit("wgrad", weight_grad);
}

void sample_delta_rule(Dtype dtype, int64_t tokens) {
  const auto heads = [&] { return random_view(dtype, tokens, 2, kDim); };
  const View out = random_view(kFloat32, tokens, 2, kDim), g = random_view(kFloat32, tokens, 2),
             beta = random_view(kFloat32, tokens, 2);
  for (int64_t i = 0; i < 2 * tokens; ++i) g.get<float>(i / 2, i % 2) = -0.1f, beta.get<float>(i / 2, i % 2) = 0.5f;
  const DeltaRuleParams p = {
      {1, tokens, {}, tokens, 1}, 2, 2, kDim, kDim, heads(), heads(), heads(), out, g, beta, {}, {}, {}, {}, 1, true};
  cpu::kernels().delta_rule(p);
  emit("delta_rule", out);
}

void sample_tokens() {
  std::vector<cpu::SampleFilters> filters;
  for (int64_t row = 0; row < kRows; ++row)
    filters.push_back({row % 5 * 0.25f, row % 3 * 20.0f, row % 2 ? 0.9f : 1.0f, 0.01f, (row + 0.5f) / kRows});
  const View logits = random_view(kFloat32, kRows, kInputs), tokens = random_view(kFloat32, kRows);
  int32_t chosen[kRows];
  cpu::kernels().sample({kRows, kInputs, reinterpret_cast<const float*>(logits.data), filters.data(), chosen});
  for (int64_t row = 0; row < kRows; ++row) tokens.get<float>(row) = chosen[row];
  emit("sample", tokens);
}

}  // namespace
}  // namespace fusedops

int main() {
  using namespace fusedops;
  for (int64_t rows = 1; rows <= 14; ++rows) {
    for (const Dtype dtype : {kFloat32, kBFloat16, kFloat16}) sample_gemm(WeightFormat::kPlain, dtype, rows);
    sample_gemm(WeightFormat::kBFloat16, kBFloat16, rows);
    sample_gemm(WeightFormat::kFloat16, kFloat16, rows);
    sample_gemm(WeightFormat::kFloat32, kFloat32, rows);
    sample_gemm(WeightFormat::kFloat8, kFloat8, rows);
    sample_gemm(WeightFormat::kInt8, kInt8, rows);
    sample_gemm(WeightFormat::kInt4, kInt8, rows);
    sample_gemm(WeightFormat::kUint4, kInt8, rows);
    sample_gemm(WeightFormat::kMxfp4, kInt8, rows);
  }
  for (const Dtype dtype : {kFloat32, kBFloat16, kFloat16, kFloat8}) sample_cache(dtype);
  for (const Dtype dtype : {kFloat32, kBFloat16, kFloat16}) {
    sample_rows(dtype);
    sample_experts(dtype);
    sample_delta_rule(dtype, 35);
  }
  sample_tokens();
}
