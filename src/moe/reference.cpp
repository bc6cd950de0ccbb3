#include "moe/reference.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "core/dtype.h"
#include "core/integers.h"

namespace dropforge::moe {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

float value_at(const Table& table, int row, int column) {
  return load_float(table.data, table.dtype, table.index(row, column));
}

std::vector<double> scores_of(Score score, const std::vector<float>& logits) {
  double peak = -kInfinity;
  for (const float x : logits) peak = std::fmax(peak, x);
  double sum = 0;
  for (const float x : logits) sum += std::exp(x - peak);
  std::vector<double> scores(logits.size());
  std::ranges::transform(logits, scores.begin(), [&](double x) {
    if (score == Score::kSoftmax) return std::exp(x - peak) / sum;
    if (score == Score::kSigmoid) return 1 / (1 + std::exp(-x));
    return std::sqrt(std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))));
  });
  return scores;
}

std::vector<int> run_of(int first, int count) {
  std::vector<int> ids(count);
  std::iota(ids.begin(), ids.end(), first);
  return ids;
}

/// The `count` of `ids` whose ranks are highest, the best first.
std::vector<int> best_of(std::vector<int> ids, std::span<const float> ranks, int count) {
  const auto place = [&](int id) { return std::pair(-std::fmax(ranks[id], -kInfinity), id); };
  std::ranges::partial_sort(ids, ids.begin() + count, {}, place);
  ids.resize(count);
  return ids;
}

std::vector<int> choose(const RouteParams& p, const std::vector<float>& ranks) {
  const int summed = std::min(p.bias.data != nullptr ? 2 : 1, p.group_size);
  std::vector<float> group_ranks(p.groups);
  for (int g = 0; g < p.groups; ++g) {
    for (const int e : best_of(run_of(g * p.group_size, p.group_size), ranks, summed)) {
      group_ranks[g] += std::fmax(ranks[e], -kInfinity);
    }
  }
  std::vector<int> eligible;
  for (const int g : best_of(run_of(0, p.groups), group_ranks, p.top_groups)) {
    for (const int e : run_of(g * p.group_size, p.group_size)) eligible.push_back(e);
  }
  return best_of(eligible, ranks, p.top_k);
}

void route_token(const RouteParams& p, int t) {
  const int experts = p.logits.columns;
  const auto write = [&](int j, int id, double weight) {
    p.ids.at<int>(t, j) = id;
    p.weights.at<float>(t, j) = static_cast<float>(weight);
  };
  if (p.is_padding.at(t, 0) != 0) {
    for (int j = 0; j < p.ids.columns; ++j) write(j, kNoExpert, 0);
    return;
  }
  std::vector<float> ranks(experts);
  for (int e = 0; e < experts; ++e) ranks[e] = value_at(p.logits, t, e);
  const std::vector<double> scores = scores_of(p.score, ranks);
  for (int e = 0; e < experts && p.bias.data != nullptr; ++e) {
    ranks[e] = static_cast<float>(scores[e]) + value_at(p.bias, 0, e);
  }
  const std::vector<int> chosen = choose(p, ranks);
  double sum = kLeastSum;
  for (const int e : chosen) sum += scores[e];
  for (int j = 0; j < p.top_k; ++j) {
    write(j, chosen[j], scores[chosen[j]] / (p.renormalize ? sum : 1) * p.scale);
  }
  if (p.top_k == p.ids.columns) return;
  const double logit =
      p.shared_logits.data == nullptr ? kInfinity : value_at(p.shared_logits, 0, t);
  write(p.top_k, experts, p.shared_weight / (1 + std::exp(-logit)));
}

}  // namespace

void run_reference(const RouteParams& p) {
#pragma omp parallel for schedule(static) if (p.logits.rows > 1)
  for (int t = 0; t < p.logits.rows; ++t) route_token(p, t);
}

void run_reference(const AlignParams& p) {
  std::vector<std::vector<int>> by_key(p.experts);
  for (int slot = 0; slot < p.slot_count(); ++slot) {
    const int key = p.key_of(p.id_of(slot));
    if (key != kNoExpert) by_key[key].push_back(slot);
    p.note_kept(slot, key);
  }
  int entries = 0;
  int blocks = 0;
  for (int key = 0; key < p.experts; ++key) {
    std::vector<int>& slots = by_key[key];
    const int count = ceil_div(static_cast<int>(slots.size()), p.block_size);
    slots.resize(static_cast<std::size_t>(count) * p.block_size, p.slot_count());
    for (const int slot : slots) p.slots.at<int>(0, entries++) = slot;
    for (int i = 0; i < count; ++i) p.block_experts.at<int>(0, blocks++) = p.label_of(key);
  }
  *p.total = entries;
  while (entries < p.slots.columns) p.slots.at<int>(0, entries++) = p.slot_count();
  while (blocks < p.block_experts.columns) p.block_experts.at<int>(0, blocks++) = kNoExpert;
}

}  // namespace dropforge::moe
