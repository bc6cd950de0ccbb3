// A strip's decays from its gates. This is gates.cuh for 128 times as many values, so it works in
// base 2 with one instruction for each function.
#pragma once

#include "gdn/cuda/chunked/factors.cuh"
#include "gdn/cuda/kda/strip.cuh"

namespace dropforge::gdn::cuda::kda {

/// A head's raw or bounded gate: log2 decay = height * f(slope * g + shift).
struct GateCurve {
  Quad shifts[kWarpSize];
  float slope;
  float height;

  /// By a warp.
  __device__ void load(const Params& p, int head, int lane) {
    if (p.a_log.data == nullptr) return;
    const Gate& bias = p.dt_bias;
    uint32_t biases[kLaneKeys] = {};
    for (int i = 0; i < kLaneKeys && bias.data != nullptr; ++i)
      biases[i] = load_bits(bias.data, bias.dtype, gate_index(bias, 0, head, kLaneKeys * lane + i));
    const float rate = expf(widen(load_gate(p.a_log, 0, head), p.a_log.dtype));
    const bool bounded = p.decay_form == DecayForm::kBounded;
    const float steepness = bounded ? -rate * kLog2E : kLog2E;
    shifts[lane] = Quad::of([&](int i) { return widen(biases[i], bias.dtype) * steepness; });
    if (lane == 0) slope = steepness, height = bounded ? p.lower_bound * kLog2E : -rate;
  }
};

/// log2(1 + 2^x), to 1e-4 of itself however small that is.
__device__ __forceinline__ float softplus2(float x) {
  const float small = fast_exp2(-fabsf(x));
  const float logarithm = fast_log2(1.0F + small);
  return fmaxf(x, 0.0F) + (small < 0x1p-6F ? small * (kLog2E - kLog2E / 2 * small) : logarithm);
}

/// 1 / (1 + 2^x)
__device__ __forceinline__ float logistic2(float x) { return fast_reciprocal(1.0F + fast_exp2(x)); }

/// g has two tiles, or four in fp32.
__device__ __forceinline__ void read_gates(Tile* g, DType dtype, int first, uint32_t lane,
                                           Quad (&rows)[kStrip]) {
  if (dtype == DType::kFloat32) {
    for (int t = 0; t < kStrip; ++t) rows[t] = g[lane / 8].at<Quad>(first, t, lane % 8 * 8);
  } else if (dtype == DType::kBFloat16) {
    for (int t = 0; t < kStrip; ++t) rows[t] = Quad::unpacked<bf16>(piece_of(g, first, t, lane));
  } else {
    for (int t = 0; t < kStrip; ++t) rows[t] = Quad::unpacked<fp16>(piece_of(g, first, t, lane));
  }
}

/// Turns gates into decays, which are 1 from token `count` on, and returns their product.
__device__ __forceinline__ Quad to_decays(DecayForm form, const GateCurve& curve, int count,
                                          uint32_t lane, Quad (&rows)[kStrip]) {
  const auto update = [&](auto value) {
#pragma unroll
    for (int t = 0; t < kStrip; ++t)
      rows[t] = Quad::of([&](int i) { return value(rows[t].at[i], t, i); });
  };
  const auto pad = [&](float neutral) {
    if (count < kStrip) update([&](float x, int t, int) { return t < count ? x : neutral; });
  };
  if (form == DecayForm::kLinear) {
    pad(1.0F);
    Quad total = rows[0];
    for (int t = 1; t < kStrip; ++t) total = total * rows[t];
    return total;
  }

  if (form == DecayForm::kLog) {
    update([](float g, int, int) { return g * kLog2E; });
  } else {
    const Quad shift = curve.shifts[lane];
    const float slope = curve.slope, height = curve.height;
    if (form == DecayForm::kBounded) {
      update([&](float g, int, int i) { return height * logistic2(slope * g + shift.at[i]); });
    } else {
      update([&](float g, int, int i) { return height * softplus2(slope * g + shift.at[i]); });
    }
  }
  pad(0.0F);
  // The state takes the product at every chunk. From the sum it is rounded once, not eight times.
  const Quad total = Quad::of([&](int i) {
    float sum = rows[0].at[i];
    for (int t = 1; t < kStrip; ++t) sum += rows[t].at[i];
    return fast_exp2(sum);
  });
  update([](float x, int, int) { return fast_exp2(x); });
  return total;
}

}  // namespace dropforge::gdn::cuda::kda
