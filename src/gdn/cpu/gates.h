// A token's decay and write strength, from whichever form the caller holds.
#pragma once

#include <cmath>

#include "core/dtype.h"
#include "gdn/params.h"

namespace dropforge::gdn::cpu {

/// The gates of one value head.
class HeadGates {
 public:
  HeadGates(const Params& p, int head) : p_(p), head_(head), rate_(std::exp(fetch(p.a_log, 0))) {}

  [[nodiscard]] float log_decay(int token, int key) const {
    const float g = fetch(p_.g, token, key);
    if (p_.decay_form == DecayForm::kLog) return g;
    if (p_.decay_form == DecayForm::kLinear) return std::log(g);
    const float x = g + fetch(p_.dt_bias, 0, key);
    if (p_.decay_form == DecayForm::kBounded) return p_.lower_bound / (1.0F + std::exp(-rate_ * x));
    return -rate_ * (x > 20.0F ? x : std::log1p(std::exp(x)));
  }

  [[nodiscard]] float decay(int token, int key) const {
    if (p_.decay_form == DecayForm::kLinear) return fetch(p_.g, token, key);
    return std::exp(log_decay(token, key));
  }

  [[nodiscard]] float beta(int token) const {
    if (p_.beta.data == nullptr) return 1.0F;
    const float beta = fetch(p_.beta, token);
    if (p_.beta_form == BetaForm::kLinear) return beta;
    return (p_.beta_form == BetaForm::kSigmoid ? 1.0F : 2.0F) / (1.0F + std::exp(-beta));
  }

 private:
  [[nodiscard]] float fetch(const Gate& gate, int token, int key = 0) const {
    if (gate.data == nullptr) return 0.0F;
    return load_float(gate.data, gate.dtype, gate_index(gate, token, head_, key));
  }

  const Params& p_;
  int head_;
  float rate_;
};

}  // namespace dropforge::gdn::cpu
