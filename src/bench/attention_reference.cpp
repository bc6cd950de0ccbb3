#include "bench/attention_reference.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <set>
#include <vector>

#include "bench/heads.h"
#include "bench/random.h"
#include "bench/requests.h"

namespace dropforge::bench {
namespace {

constexpr std::int64_t kGroupSize = 128;
/// The seeded picks take about so many multiplications, within these counts.
constexpr double kWork = 1e9;
constexpr double kLeastPicks = 64;
constexpr double kMostPicks = 8192;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

class Solver {
 public:
  Solver(const attention::Args& args, const PeriodOf& period_of)
      : args_(args),
        q_(args.q, period_of(args.q)),
        k_(args.k, period_of(args.k)),
        v_(args.v, period_of(args.v)) {
    if (!args.rotary) return;
    q_rotary_.emplace(args.rotary->q, period_of(args.rotary->q));
    k_rotary_.emplace(args.rotary->k, period_of(args.rotary->k));
  }

  [[nodiscard]] std::int64_t heads() const { return q_.heads(); }
  [[nodiscard]] std::int64_t key_width() const {
    return q_.width() + (q_rotary_ ? q_rotary_->width() : 0);
  }
  [[nodiscard]] std::int64_t value_width() const { return v_.width(); }

  /// Appends a head's results to `out`, and returns its LSE.
  double solve(const Request& request, std::int64_t query, std::int64_t head, Doubles& out) const {
    const std::int64_t kv_head = head / (heads() / k_.heads());
    const Span keys = request.visible(query, args_.window);
    const Doubles scores = scores_of(request, query, head, keys);
    Doubles sums(value_width());
    double lse = args_.lse_form.empty;
    if (keys.size != 0) {
      const double peak = std::ranges::max(scores);
      double total = 0;
      for (const double score : scores) total += std::exp(score - peak);
      lse = (peak + std::log(total)) * (args_.lse_form.base_2 ? std::numbers::log2e : 1);
      total += std::exp(float_at(args_.sinks, -kInfinity, head) - peak);
      const double factor = float_at(args_.v_scales, 1, request.index, kv_head) / total;
      Doubles v(sums.size());
      for (std::int64_t j = 0; j < keys.size; ++j) {
        const std::optional<KeyPlace> place = locate(args_, request, keys.first + j);
        if (!place) continue;
        v_.read(place->outer, place->row, kv_head, v);
        const double weight = factor * std::exp(scores[j] - peak);
        for (std::size_t i = 0; i < v.size(); ++i) sums[i] += weight * v[i];
      }
    }
    out.insert(out.end(), sums.begin(), sums.end());
    return lse;
  }

 private:
  static void read_joined(const HeadReader& first, const std::optional<HeadReader>& rotary,
                          KeyPlace place, std::int64_t head, std::span<double> to) {
    first.read(place.outer, place.row, head, to.first(first.width()));
    if (rotary) rotary->read(place.outer, place.row, head, to.subspan(first.width()));
  }

  [[nodiscard]] Doubles scores_of(const Request& request, std::int64_t query, std::int64_t head,
                                  Span keys) const {
    const std::int64_t kv_head = head / (heads() / k_.heads());
    Doubles q(key_width());
    Doubles k(key_width());
    const KeyPlace own = args_.q_offsets ? KeyPlace{0, request.queries.first + query}
                                         : KeyPlace{request.index, query};
    read_joined(q_, q_rotary_, own, head, q);
    const double scale = args_.scale.value() * float_at(args_.k_scales, 1, request.index, kv_head);
    const double cap = args_.softcap;
    Doubles scores(keys.size);
    for (std::int64_t j = 0; j < keys.size; ++j) {
      const std::optional<KeyPlace> place = locate(args_, request, keys.first + j);
      if (!place) continue;
      read_joined(k_, k_rotary_, *place, kv_head, k);
      const double score = scale * dot(q, k);
      scores[j] = cap > 0 ? cap * std::tanh(score / cap) : score;
    }
    return scores;
  }

  const attention::Args& args_;
  HeadReader q_, k_, v_;
  std::optional<HeadReader> q_rotary_, k_rotary_;
};

struct Token {
  const Request* request;
  std::int64_t query;
};

/// Each is a token's index times `spans`, plus one of its spans of heads.
std::set<std::int64_t> choose(const std::vector<Token>& tokens, attention::Window window,
                              std::int64_t spans, double work_for_a_key, std::uint64_t seed) {
  const RandomStream ends(seed, "ends");
  std::set<std::int64_t> picks;
  double keys = 0;
  for (std::int64_t t = 0; t < std::ssize(tokens); ++t) {
    const auto [request, query] = tokens[t];
    const std::int64_t seen = request->visible(query, window).size;
    keys += seen;
    if (query == 0 || query == request->queries.size - 1) {
      picks.insert(t * spans + ends.bits(t) % spans);
    }
    for (std::int64_t span = 0; span < spans && seen == 0; ++span) picks.insert(t * spans + span);
  }
  const double work_for_a_pick = 1 + work_for_a_key * keys / std::max<double>(tokens.size(), 1);
  const double count = std::clamp(kWork / work_for_a_pick, kLeastPicks, kMostPicks);
  picks.merge(spread_picks(std::ssize(tokens) * spans, static_cast<std::int64_t>(count),
                           RandomStream(seed, "rows")));
  return picks;
}

}  // namespace

Reference sample_attention(const attention::Args& args, const PeriodOf& period_of,
                           const std::string& out_name, std::uint64_t seed) {
  const Solver solver(args, period_of);
  const std::vector<Request> requests = requests_of(args);
  std::vector<Token> tokens;
  for (const Request& request : requests) {
    for (std::int64_t i = 0; i < request.queries.size; ++i) tokens.push_back({&request, i});
  }
  const std::int64_t width = solver.value_width();
  const std::int64_t least_heads = (kGroupSize + width - 1) / width;
  const std::vector<Span> spans = cut(solver.heads(), least_heads);
  const std::set<std::int64_t> chosen = choose(tokens, args.window, std::ssize(spans),
                                               least_heads * (solver.key_width() + width), seed);
  const std::vector<std::int64_t> picks(chosen.begin(), chosen.end());

  std::vector<Group> groups(picks.size());
  std::vector<Doubles> lses(picks.size());
#pragma omp parallel for schedule(dynamic)
  for (std::size_t i = 0; i < picks.size(); ++i) {
    const auto [request, query] = tokens[picks[i] / spans.size()];
    const Span heads = spans[picks[i] % spans.size()];
    const std::int64_t first = (request->queries.first + query) * solver.heads() + heads.first;
    groups[i] = {first * width, 1, heads.size * width, 0,
                 "request " + std::to_string(request->index) + ", token " + std::to_string(query) +
                     ", " + heads.text("head")};
    for (std::int64_t head = heads.first; head < heads.first + heads.size; ++head) {
      lses[i].push_back(solver.solve(*request, query, head, groups[i].values));
    }
  }

  Reference reference{.groups_checked = std::ssize(groups),
                      .groups_in_all = std::ssize(tokens) * std::ssize(spans)};
  if (args.lse) {
    std::vector<Sample> samples;
    for (std::size_t i = 0; i < groups.size(); ++i) {
      std::int64_t place = groups[i].first / width;
      for (const double lse : lses[i]) samples.push_back({place++, lse});
    }
    reference.groups["lse"] = group_samples(samples);
  }
  reference.groups[out_name] = std::move(groups);
  return reference;
}

}  // namespace dropforge::bench
