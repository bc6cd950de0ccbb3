// A token's decay and write strength, from whichever form the caller holds.
#pragma once

#include "core/elements.cuh"
#include "core/launch.cuh"
#include "core/softplus.cuh"
#include "gdn/params.h"

namespace dropforge::gdn::cuda {

/// A token's gates as loaded. They get their meaning later, so that the loads can stay in flight.
struct GateBits {
  uint32_t g = 0;
  uint32_t beta = 0;
  uint32_t a_log = 0;
  uint32_t dt_bias = 0;
};

__device__ __forceinline__ uint32_t load_gate(const Gate& gate, int token, int head) {
  if (gate.data == nullptr) return 0;
  return load_bits(gate.data, gate.dtype, token * gate.token_stride + head * gate.head_stride);
}

__device__ __forceinline__ GateBits load_gates(const Params& p, int token, int head) {
  return {load_gate(p.g, token, head), load_gate(p.beta, token, head), load_gate(p.a_log, 0, head),
          load_gate(p.dt_bias, 0, head)};
}

/// What decays one key, whether or not the gates are per key.
__device__ __forceinline__ GateBits load_key_gates(const Params& p, int token, int head, int key) {
  const auto load = [&](const Gate& gate) -> uint32_t {
    if (gate.data == nullptr) return 0;
    return load_bits(gate.data, gate.dtype, gate_index(gate, token, head, key));
  };
  return {.g = load(p.g), .a_log = load(p.a_log), .dt_bias = load(p.dt_bias)};
}

__device__ __forceinline__ void hint_gates(const Params& p, int token, int head, int key = 0) {
  const auto hint = [&](const Gate& gate) {
    if (gate.data == nullptr) return;
    const int64_t index = gate_index(gate, token, head, key);
    hint_l2(static_cast<const char*>(gate.data) + index * (gate.dtype == DType::kFloat32 ? 4 : 2));
  };
  hint(p.g), hint(p.beta), hint(p.a_log), hint(p.dt_bias);
}

/// For a g that exists. With a constant `form` it has no branch either.
__device__ __forceinline__ float log_decay_in(DecayForm form, const Params& p, GateBits bits) {
  const float g = widen(bits.g, p.g.dtype);
  if (form == DecayForm::kLog) return g;
  if (form == DecayForm::kLinear) return logf(g);
  const float x = g + widen(bits.dt_bias, p.dt_bias.dtype);
  const float rate = expf(widen(bits.a_log, p.a_log.dtype));
  if (form == DecayForm::kBounded) return __fdividef(p.lower_bound, 1.0F + expf(-rate * x));
  return -rate * softplus(x);
}

__device__ __forceinline__ float log_decay_of(const Params& p, GateBits bits) {
  return p.g.data == nullptr ? 0.0F : log_decay_in(p.decay_form, p, bits);
}

/// expf is off by an ulp or so, always to the same side, and a slow decay would add that up. So
/// there it is Taylor's series.
__device__ __forceinline__ float exponentiate(float log_decay) {
  float series = 0.0F;
#pragma unroll
  for (int n = 8, factorial = 40320; n > 0; factorial /= n--) {
    series = fmaf(series, log_decay, 1.0F / factorial);
  }
  const float slow = fmaf(series, log_decay, 1.0F);
  const float fast = expf(log_decay);
  return fabsf(log_decay) < 0.5F ? slow : fast;
}

__device__ __forceinline__ float decay_in(DecayForm form, const Params& p, GateBits bits) {
  if (form == DecayForm::kLinear) return widen(bits.g, p.g.dtype);
  return exponentiate(log_decay_in(form, p, bits));
}

__device__ __forceinline__ float decay_of(const Params& p, GateBits bits) {
  return p.g.data == nullptr ? 1.0F : decay_in(p.decay_form, p, bits);
}

__device__ __forceinline__ float beta_of(const Params& p, GateBits bits) {
  if (p.beta.data == nullptr) return 1.0F;
  const float beta = widen(bits.beta, p.beta.dtype);
  if (p.beta_form == BetaForm::kLinear) return beta;
  return __fdividef(p.beta_form == BetaForm::kSigmoid ? 1.0F : 2.0F, 1.0F + expf(-beta));
}

/// What a q or k row with this sum of squares is multiplied by.
__device__ __forceinline__ float norm_factor(const Params& p, float sum_of_squares) {
  return p.l2_norm ? rsqrtf(sum_of_squares + p.l2_norm_eps) : 1.0F;
}

}  // namespace dropforge::gdn::cuda
