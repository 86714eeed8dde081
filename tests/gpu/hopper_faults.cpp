// Runs one Hopper GEMM, from a source in which the test has planted faults. The argument names the one to switch on.
#include <cstdio>
#include <string_view>
#include <vector>

std::string_view fault;

#include "kernels_cuda/launch.h"
#include "kernels_cuda/tiles.h"

#include "kernels_cuda/sm90/gemm.h"

using namespace fusedops;
using namespace fusedops::gpu;

// Small integers, so that every sum is exact. K goes four times round a ring of two stages.
constexpr int kM = 20, kN = 64, kK = 512;
float x_at(int m, int k) { return (m * 7 + k * 3 + m * k / 5) % 11 - 5; }
float weight_at(int n, int k) { return (n * 5 + k + n * k / 3) % 13 - 6; }

int main(int, char** arguments) {
  fault = arguments[1];
  alignas(16) static uint16_t x[kM][kK], panels[kN / 16][kK / 8][16][8];
  static float out[kM][kN];
  for (int k = 0; k < kK; ++k) {
    for (int m = 0; m < kM; ++m) x[m][k] = round_pair<BFloat16>(x_at(m, k), 0);
    for (int n = 0; n < kN; ++n) panels[n / 16][k / 8][n % 16][k % 8] = round_pair<BFloat16>(weight_at(n, k), 0);
  }
  const auto view = [](auto& array, Dtype dtype) -> View {
    return {reinterpret_cast<std::byte*>(array), dtype, {sizeof array[0]}};
  };
  const GemmParams p = {.m = kM,
                        .n = kN,
                        .k = kK,
                        .x = view(x, Dtype::kBFloat16),
                        .format = WeightFormat::kBFloat16,
                        .weight = view(panels, Dtype::kInt8),
                        .out = view(out, Dtype::kFloat32),
                        .frozen = true};
  std::vector<Word> workspace(1 << 16);
  const Queue queue = {0, nullptr, [&](int64_t) { return reinterpret_cast<std::byte*>(workspace.data()); }};
  try {
    launch_hopper_gemm<BFloat16, Weights::k16Bit, 32>({p, 32, 1, 1, 0, 1}, queue);
  } catch (const std::exception& error) {
    return std::puts(error.what()), 0;
  }
  for (int at = 0; at < kM * kN; ++at) {
    float sum = 0;
    for (int k = 0; k < kK; ++k) sum += x_at(at / kN, k) * weight_at(at % kN, k);
    if (out[at / kN][at % kN] != sum) return std::puts("a wrong value"), 0;
  }
  std::puts("right");
}
