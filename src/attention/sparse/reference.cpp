#include "attention/sparse/reference.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <vector>

namespace dropforge::sparse {
namespace {

using attention::kInfinity;
using Doubles = std::vector<double>;

/// One head of one query.
class Row {
 public:
  Row(const Params& p, Place token, int head) : token_(token), head_(head), values_(p.out.width) {
    for (const Heads* part : {&p.q, &p.q_rotary}) {
      for (int i = 0; i < part->width; ++i) q_.push_back(part->value(token, head, i));
    }
  }

  void add(const Doubles& k, const Doubles& v, double scale) {
    double dot = 0;
#pragma omp simd reduction(+ : dot)
    for (std::size_t i = 0; i < k.size(); ++i) dot += q_[i] * k[i];
    const double score = scale * dot;
    if (score == -kInfinity) return;
    const double kept = score > peak_ ? std::exp(peak_ - score) : 1;
    peak_ = std::max(peak_, score);
    const double weight = std::exp(score - peak_);
    sum_ = sum_ * kept + weight;
    for (std::size_t i = 0; i < v.size(); ++i) values_[i] = values_[i] * kept + weight * v[i];
  }

  void finish(const Params& p) const {
    const auto& [lse, sinks, form] = p.ending;
    const double whole = sum_ + std::exp(sinks.value_or(-kInfinity, {}, head_) - peak_);
    for (int i = 0; i < p.out.width; ++i)
      p.store(token_, head_, i, sum_ == 0 ? 0 : values_[i] / whole);
    if (p.max_logits.data != nullptr) p.max_logits.set(token_, head_, 0, peak_);
    const double logarithm = (peak_ + std::log(sum_)) * (form.base_2 ? std::numbers::log2e : 1);
    if (lse.data != nullptr) lse.set(token_, head_, 0, sum_ == 0 ? form.empty : logarithm);
  }

 private:
  Place token_;
  int head_;
  Doubles q_, values_;
  double peak_ = -kInfinity;
  double sum_ = 0;
};

void attend_group(const Params& p, Place token, int kv_head) {
  std::vector<Row> rows;
  rows.reserve(p.group_size);
  for (int i = 0; i < p.group_size; ++i) rows.emplace_back(p, token, kv_head * p.group_size + i);
  Doubles k(p.q.width + p.q_rotary.width), v(p.out.width);
  for (const Source& s : p.sources) {
    const KeyList keys(s, token, kv_head);
    for (int key = 0; key < keys.size(); ++key) {
      const Place at = s.k.place(keys.slot(key));
      if (at.outer == kNoPage) continue;
      for (int i = 0; i < p.q.width; ++i) k[i] = s.k.value(at, kv_head, i);
      for (int i = 0; i < p.q_rotary.width; ++i)
        k[p.q.width + i] = s.k_rotary.value(at, kv_head, i);
      for (int i = 0; i < p.out.width; ++i) v[i] = s.v.value(at, kv_head, i);
      for (Row& row : rows) row.add(k, v, p.scale);
    }
  }
  for (const Row& row : rows) row.finish(p);
}

}  // namespace

void run_reference(const Params& p) {
  const int kv_heads = p.q.heads / p.group_size;
#pragma omp parallel for collapse(2) schedule(dynamic)
  for (int token = 0; token < p.tokens(); ++token) {
    for (int head = 0; head < kv_heads; ++head) attend_group(p, p.token(token), head);
  }
}

}  // namespace dropforge::sparse
