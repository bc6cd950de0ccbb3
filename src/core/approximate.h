// A card's special functions, one instruction each. They are good to an ulp or two, and flush what
// would be subnormal, which the standard ones spend three more instructions on. Host code gets
// those.
#pragma once

#include <cmath>
#include <numbers>

#include "core/host_device.h"

namespace dropforge {

constexpr float kLog2E = std::numbers::log2e_v<float>;

#ifdef __CUDA_ARCH__
#define DROPFORGE_APPROXIMATE(instruction, x, on_host)  \
  asm(instruction ".approx.ftz.f32 %0, %0;" : "+f"(x)); \
  return x
#else
#define DROPFORGE_APPROXIMATE(instruction, x, on_host) return on_host
#endif

DROPFORGE_HOST_DEVICE float fast_exp2(float x) { DROPFORGE_APPROXIMATE("ex2", x, std::exp2(x)); }
DROPFORGE_HOST_DEVICE float fast_log2(float x) { DROPFORGE_APPROXIMATE("lg2", x, std::log2(x)); }
DROPFORGE_HOST_DEVICE float fast_sqrt(float x) { DROPFORGE_APPROXIMATE("sqrt", x, std::sqrt(x)); }
DROPFORGE_HOST_DEVICE float fast_reciprocal(float x) { DROPFORGE_APPROXIMATE("rcp", x, 1 / x); }

#undef DROPFORGE_APPROXIMATE

DROPFORGE_HOST_DEVICE float fast_exp(float x) { return fast_exp2(x * kLog2E); }

/// 1 / (1 + e^(-slope x))
DROPFORGE_HOST_DEVICE float logistic(float x, float slope = 1.0F) {
  return fast_reciprocal(1.0F + fast_exp2(x * (slope * -kLog2E)));
}

}  // namespace dropforge
