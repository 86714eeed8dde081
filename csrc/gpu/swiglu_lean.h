// swiglu and swiglu_fp8_quant without clamp counts or padding rows. A thread has one octet of the result.
#pragma once

#include "gpu/fp8_quant.h"
#include "gpu/typed_rows.h"

namespace fusedops::gpu {

template <typename In, typename Out>
struct LeanSwiglu {
  static constexpr int kThreads = 128, kBlocksPerSm = 8;

  TypedRows<In> gate, up;
  TypedRows<Out> out;
  const float* weights;
  float routed_scale;
  Gating gating;
  int octets;
  // These serve an FP8 result.
  float* scales;
  uint32_t scale_row_stride, scale_group_stride;
  int group_shift;  // The logarithm of the octets, and so of the lanes, that share a scale.
  bool round_scale;

  FUSEDOPS_DEVICE void run(Grid block) const {
    let_next_kernel_start();
    const int row = block.y, octet = block.x * kThreads + thread_index();
    wait_for_previous_kernel();
    Stored<In> raw_gate = {}, raw_up = {};
    if (octet < octets) raw_gate = gate.at(octet, row), raw_up = up.at(octet, row);
    const float weight = weights ? weights[row] * routed_scale : routed_scale;
    const Octet g = widened<In>(raw_gate), u = widened<In>(raw_up);
    Octet y = octet_of([&](int i) { return fast_gated(gating, g.at[i], u.at[i]) * weight; });
    if constexpr (std::is_same_v<Out, Float8>) {
      const Fp8Scale scale = scale_of_group(octet < octets ? y : Octet{}, 1 << group_shift, round_scale);
      y = y * scale.inverse;
      const int group = octet >> group_shift;
      if (octet < octets && octet == group << group_shift) {
        scales[row * scale_row_stride + group * scale_group_stride] = scale.value;
      }
    }
    if (octet < octets) out.at(octet, row) = rounded<Out>(y);
  }
};

inline bool try_lean_swiglu(const SwigluParams& p, const Queue& queue) {
  if (!queue.lean.any) return false;
  const View &out = p.out ? p.out : p.quantized.codes, &scales = p.quantized.scales;
  const Dtype dtype = sole_16_bit_dtype({p.gate, out});
  if (!out || dtype == Dtype::kOther || p.clamp_counts || p.experts >= 0 || p.rows > kMaxGridHeight ||
      p.width > kMaxBlocks || (scales && scales.dtype != Dtype::kFloat32) ||
      !has_lean_rows(p.gate, {p.rows}, p.width) || !has_lean_rows(p.up, {p.rows}, p.width) ||
      !has_lean_rows(out, {p.rows}, p.width)) {
    return false;
  }
  visit_16_bit(dtype, [&]<typename T>() {
    visit_fp32_or<T>(p.gate.dtype, [&]<typename In>() {
      const auto launch_for = [&]<typename Out>() {
        const LeanSwiglu<In, Out> kernel = {
            .gate = p.gate,
            .up = p.up,
            .out = out,
            .weights = reinterpret_cast<const float*>(p.weights.data),
            .routed_scale = p.routed_scale,
            .gating = p.gating,
            .octets = static_cast<int>(p.width / kOctet),
            .scales = reinterpret_cast<float*>(scales.data),
            .scale_row_stride = static_cast<uint32_t>(scales.byte_strides[0] / sizeof(float)),
            .scale_group_stride = static_cast<uint32_t>(scales.byte_strides[1] / sizeof(float)),
            .group_shift = shift_for(p.quantized.group) - 3,
            .round_scale = p.quantized.round_scale,
        };
        launch_lean(queue, kernel, ceil_div(kernel.octets, kernel.kThreads), p.rows);
      };
      p.out ? visit_fp32_or<T>(out.dtype, launch_for) : launch_for.template operator()<Float8>();
    });
  });
  return true;
}

}  // namespace fusedops::gpu
