#include "bench/moe_layer_reference.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <string>

#include "bench/random.h"
#include "core/dtype.h"

namespace dropforge::bench {
namespace {

/// A few large gated values can be much of a token's error, so groups are large.
constexpr std::int64_t kGroupSize = 512;
/// The seeded tokens meet about so many weights in all.
constexpr double kSeededWeights = 4e8;

float rounded(double x) { return round_to(DType::kBFloat16, static_cast<float>(x)); }

std::set<std::int64_t> sample_tokens(const Layer& layer,
                                     const std::vector<std::vector<Slot>>& slots,
                                     std::uint64_t seed) {
  const Tensor& ids = std::get<moe::RouteArgs>(layer.args.routing).ids;
  const double weights = 3.0 * ids.shape[1] * layer.down.rows() * layer.down.columns();
  const auto seeded = static_cast<std::int64_t>(std::clamp(kSeededWeights / weights, 2.0, 64.0));
  std::set<std::int64_t> tokens = spread_picks(ids.shape[0], seeded, RandomStream(seed, "tokens"));
  std::vector<std::int64_t> tails;
  for (const std::vector<Slot>& own : slots) {
    if (!own.empty()) tails.push_back(own.back().token);
  }
  if (!tails.empty()) tokens.insert({tails.front(), tails.back()});
  return tokens;
}

/// The input of the second product, for each of these tokens.
std::vector<Doubles> activate(const Layer& layer, std::int64_t expert,
                              const std::vector<Doubles>& tokens) {
  using enum gemm::Gate::Order;
  const moe::Experts& experts = layer.args.experts;
  const gemm::Gate& gate = experts.gate;
  const double limit = gate.limit;
  const std::int64_t size = layer.down.columns();
  std::vector<std::vector<float>> gated(tokens.size(), std::vector<float>(size));
#pragma omp parallel for schedule(static)
  for (std::int64_t i = 0; i < size; ++i) {
    const bool paired = gate.order == kInterleaved;
    const std::int64_t gate_row = paired ? 2 * i : i + (gate.order == kUpFirst ? size : 0);
    const std::int64_t up_row = paired ? 2 * i + 1 : i + (gate.order == kUpFirst ? 0 : size);
    const Doubles gates = layer.gate_up.row(expert, gate_row);
    const Doubles ups = layer.gate_up.row(expert, up_row);
    for (std::size_t t = 0; t < tokens.size(); ++t) {
      const double g =
          std::min(dot(tokens[t], gates) + bias_of(experts.gate_up_bias, expert, gate_row), limit);
      const double up = dot(tokens[t], ups) + bias_of(experts.gate_up_bias, expert, up_row);
      gated[t][i] = rounded(g / (1 + std::exp(-gate.alpha * g)) *
                            (std::clamp(up, -limit, limit) + gate.offset));
    }
  }
  std::vector<Doubles> inputs;
  inputs.reserve(gated.size());
  for (const std::vector<float>& row : gated) inputs.push_back(quantized_as(row, experts.quantize));
  return inputs;
}

/// Adds the expert's share to each sampled token that chose it.
void add_expert(const Layer& layer, std::int64_t expert, const std::vector<Slot>& slots,
                std::map<std::int64_t, Doubles>& sums) {
  const moe::LayerArgs& args = layer.args;
  std::vector<Slot> sampled;
  std::vector<Doubles> tokens;
  for (const Slot slot : slots) {
    if (!sums.contains(slot.token)) continue;
    sampled.push_back(slot);
    tokens.push_back(token_of(args.x, args.experts.quantize, 0, slot.token));
  }
  if (sampled.empty()) return;
  const std::vector<Doubles> inputs = activate(layer, expert, tokens);
#pragma omp parallel for schedule(static)
  for (std::int64_t column = 0; column < layer.down.rows(); ++column) {
    const Doubles weights = layer.down.row(expert, column);
    const double bias = bias_of(args.experts.down_bias, expert, column);
    for (std::size_t i = 0; i < sampled.size(); ++i) {
      sums.at(sampled[i].token)[column] +=
          sampled[i].weight * rounded(dot(inputs[i], weights) + bias);
    }
  }
}

}  // namespace

std::vector<std::vector<Slot>> slots_by_expert(const Layer& layer) {
  moe::RouteArgs router = std::get<moe::RouteArgs>(layer.args.routing);
  const std::int64_t top_k = router.ids.shape[1];
  std::vector<std::int32_t> ids(router.ids.shape[0] * top_k);
  std::vector<float> weights(ids.size());
  router.ids.data = ids.data();
  router.weights.data = weights.data();
  moe::route(router);

  std::vector<std::vector<Slot>> slots(layer.down.experts());
  for (std::int64_t i = 0; i < std::ssize(ids); ++i) {
    const int expert = ids[i] - layer.args.first_expert;
    if (expert >= 0 && expert < std::ssize(slots)) slots[expert].push_back({i / top_k, weights[i]});
  }
  return slots;
}

Reference sample_layer(const Layer& layer, std::uint64_t seed) {
  const std::vector<std::vector<Slot>> slots = slots_by_expert(layer);
  const std::int64_t hidden = layer.down.rows();
  std::map<std::int64_t, Doubles> sums;
  for (const std::int64_t token : sample_tokens(layer, slots, seed)) sums[token].resize(hidden);
  for (std::int64_t expert = 0; expert < std::ssize(slots); ++expert) {
    add_expert(layer, expert, slots[expert], sums);
  }

  const std::vector<Span> strips = cut(hidden, kGroupSize);
  Reference reference{.groups_in_all = layer.args.out.shape[0] * std::ssize(strips)};
  std::vector<Group>& groups = reference.groups["out"];
  for (const auto& [token, sum] : sums) {
    for (const Span strip : strips) {
      const auto first = sum.begin() + strip.first;
      groups.push_back({token * hidden + strip.first, 1, strip.size, 0,
                        "token " + std::to_string(token) + ", " + strip.text("column"),
                        Doubles(first, first + strip.size)});
    }
  }
  reference.groups_checked = std::ssize(groups);
  return reference;
}

}  // namespace dropforge::bench
