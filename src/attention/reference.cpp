#include "attention/reference.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace dropforge::attention {
namespace {

/// Rows of one key head that share each key's decoding.
constexpr int kRows = 16;

void decode(const Heads& t, Place at, int head, double* to) {
  for (int i = 0; i < t.width; ++i) to[i] = at.outer == kNoPage ? 0 : t.value(at, head, i);
}

class Row {
 public:
  Row(const Params& p, const Request& r, int kv_head, int row)
      : query_(p.query(r, kv_head, row)),
        keys_(p.requests.visible(r, query_.token)),
        q_(p.q.width + p.q_rotary.width),
        values_(p.v.width) {
    decode(p.q, query_.place, query_.head, q_.data());
    decode(p.q_rotary, query_.place, query_.head, q_.data() + p.q.width);
    const double scale = p.score_scale(r, kv_head);
    for (double& x : q_) x *= scale;
  }

  [[nodiscard]] Range keys() const { return keys_; }

  void add(const std::vector<double>& k, const std::vector<double>& v, double softcap) {
    double score = 0;
#pragma omp simd reduction(+ : score)
    for (std::size_t i = 0; i < k.size(); ++i) score += q_[i] * k[i];
    if (softcap > 0) score = softcap * std::tanh(score / softcap);
    if (score == -kInfinity) return;
    const double kept = score > peak_ ? std::exp(peak_ - score) : 1;
    peak_ = std::max(peak_, score);
    const double weight = std::exp(score - peak_);
    sum_ = sum_ * kept + weight;
    for (std::size_t i = 0; i < v.size(); ++i) values_[i] = values_[i] * kept + weight * v[i];
  }

  void finish(const Params& p, double value_scale) const {
    const auto& [lse, sinks, form] = p.ending;
    const double sink = std::exp(sinks.value_or(-kInfinity, {}, query_.head) - peak_);
    for (int i = 0; i < p.v.width; ++i) {
      const double y = sum_ == 0 ? 0 : values_[i] * value_scale / (sum_ + sink);
      p.out.set(query_.place, query_.head, i, static_cast<float>(y));
    }
    if (lse.data == nullptr) return;
    const double logarithm = (peak_ + std::log(sum_)) * (form.base_2 ? std::numbers::log2e : 1);
    lse.set(query_.place, query_.head, 0, sum_ == 0 ? form.empty : static_cast<float>(logarithm));
  }

 private:
  Query query_;
  Range keys_;
  std::vector<double> q_;
  std::vector<double> values_;
  double peak_ = -kInfinity;
  double sum_ = 0;
};

void attend_rows(const Params& p, const Request& r, int kv_head, int first) {
  std::vector<Row> rows;
  for (int row = first; row < std::min(first + kRows, p.rows(r)); ++row)
    rows.emplace_back(p, r, kv_head, row);
  std::vector<double> k(p.k.width + p.k_rotary.width);
  std::vector<double> v(p.v.width);
  for (int key = rows.front().keys().begin; key < rows.back().keys().end; ++key) {
    const Place at = p.requests.locate(r, key);
    decode(p.k, at, kv_head, k.data());
    decode(p.k_rotary, at, kv_head, k.data() + p.k.width);
    decode(p.v, at, kv_head, v.data());
    for (Row& row : rows) {
      if (key >= row.keys().begin && key < row.keys().end) row.add(k, v, p.softcap);
    }
  }
  for (const Row& row : rows) row.finish(p, p.value_scale(r, kv_head));
}

}  // namespace

void run_reference(const Params& p) {
#pragma omp parallel
  for (int b = 0; b < p.requests.count; ++b) {
    const Request r = p.requests.at(b);
    const int tiles = ceil_div(p.rows(r), kRows);
#pragma omp for schedule(dynamic) nowait
    for (int i = 0; i < tiles * p.k.heads; ++i) attend_rows(p, r, i / tiles, i % tiles * kRows);
  }
}

}  // namespace dropforge::attention
