// The denominator of a row's softmax while keys are still coming, and how a row ends.
#pragma once

#include <cmath>
#include <limits>
#include <numbers>

#include "attention/heads.h"
#include "core/approximate.h"
#include "dropforge/attention.h"

namespace dropforge::attention {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

/// sum * 2^peak. A row's sums of values have the same factor.
struct Total {
  float peak = -kInfinity;
  float sum = 0.0F;

  /// What each side's sums of values are to be multiplied by.
  struct Shares {
    float own;
    float other;
  };

  DROPFORGE_HOST_DEVICE Shares add(Total other) {
    const float top = std::fmax(peak, other.peak);
    const float base = top == -kInfinity ? 0.0F : top;
    const Shares shares{std::exp2(peak - base), std::exp2(other.peak - base)};
    *this = {top, sum * shares.own + other.sum * shares.other};
    return shares;
  }
};

struct Ending {
  Heads lse;  ///< Either's data may be null.
  Heads sinks;
  LseForm form;

  /// What turns a row's sums of values into its result.
  [[nodiscard]] DROPFORGE_HOST_DEVICE float factor(Total total, int head) const {
    if (total.sum == 0) return 0.0F;
    const float sink =
        sinks.data == nullptr ? 0.0F : std::exp2(sinks.value({}, head) * kLog2E - total.peak);
    return 1 / (total.sum + sink);
  }

  DROPFORGE_HOST_DEVICE void store_lse(Total total, Place at, int head) const {
    if (lse.data == nullptr) return;
    const float bits = total.peak + std::log2(total.sum);
    static_cast<float*>(lse.data)[lse.index(at, head)] =
        total.sum == 0 ? form.empty : bits * (form.base_2 ? 1.0F : std::numbers::ln2_v<float>);
  }
};

}  // namespace dropforge::attention
