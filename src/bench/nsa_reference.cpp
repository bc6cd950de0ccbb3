#include "bench/nsa_reference.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <optional>
#include <set>
#include <string>

#include "bench/heads.h"
#include "bench/random.h"
#include "core/dtype.h"
#include "dropforge/error.h"

namespace dropforge::bench {
namespace {

constexpr std::int64_t kGroupSize = 128;
/// How far a right solution's rank may stray. By fp32 arithmetic, as a share of the rank; and by
/// rounding an operand to bf16, at about five deviations, as a share of each product.
constexpr double kSumSlack = 1e-5;
constexpr double kProductSlack = 0x1p-7;

using Rows = std::vector<Doubles>;
using Numbers = std::vector<std::int64_t>;

Doubles softmax(const Doubles& q, std::span<const Doubles> keys, double scale) {
  Doubles weights;
  for (const Doubles& key : keys) weights.push_back(scale * dot(q, key));
  if (weights.empty()) return weights;
  const double peak = *std::ranges::max_element(weights);
  double total = 0;
  for (double& weight : weights) total += weight = std::exp(weight - peak);
  for (double& weight : weights) weight /= total;
  return weights;
}

struct Rank {
  std::int64_t block;
  double sum = 0;
  double slack = 0;
};

/// One key head of one sequence.
class KeyHead {
 public:
  KeyHead(const sparse::NsaArgs& args, const PeriodOf& period_of, Span sequence, std::int64_t head)
      : args_(args),
        q_(args.q, period_of(args.q)),
        k_(args.k, period_of(args.k)),
        v_(args.v, period_of(args.v)),
        sequence_(sequence),
        head_(head),
        group_(q_.heads() / k_.heads()),
        mean_keys_(means(k_)),
        mean_values_(means(v_)) {}

  /// The results of its query heads, one after another; or nothing at a near tie.
  [[nodiscard]] std::optional<Doubles> solve(std::int64_t position) const {
    const std::int64_t token = sequence_.first + position, size = args_.block_size;
    Rows queries(group_, Doubles(q_.width()));
    for (std::int64_t i = 0; i < group_; ++i) q_.read(0, token, head_ * group_ + i, queries[i]);
    const auto complete = std::span(mean_keys_).first((position + 1) / size);
    const std::optional<Numbers> blocks = choose(queries, complete, position / size);
    if (!blocks) return std::nullopt;

    Doubles out(group_ * v_.width());
    const auto add = [&](const Tensor& gate, std::span<const Doubles> keys, const Rows& values) {
      for (std::int64_t i = 0; i < group_; ++i) {
        const Doubles weights = softmax(queries[i], keys, *args_.scale);
        const double factor = float_at(gate, 0, token, head_ * group_ + i);
        for (std::size_t key = 0; key < weights.size(); ++key) {
          for (std::int64_t c = 0; c < v_.width(); ++c) {
            out[i * v_.width() + c] += factor * weights[key] * values[key][c];
          }
        }
      }
    };
    Numbers selected, window;
    for (std::int64_t p = 0; p <= position; ++p) {
      if (std::ranges::binary_search(*blocks, p / size)) selected.push_back(p);
      if (position - p < args_.window_size) window.push_back(p);
    }
    add(*args_.g_cmp, complete, mean_values_);
    add(*args_.g_slc, rows(k_, selected), rows(v_, selected));
    add(*args_.g_swa, rows(k_, window), rows(v_, window));
    return out;
  }

 private:
  [[nodiscard]] Rows rows(const HeadReader& t, const Numbers& positions) const {
    Rows all(positions.size(), Doubles(t.width()));
    for (std::size_t i = 0; i < all.size(); ++i) {
      t.read(0, sequence_.first + positions[i], head_, all[i]);
    }
    return all;
  }

  [[nodiscard]] Rows means(const HeadReader& t) const {
    const std::int64_t size = args_.block_size;
    Rows all(sequence_.size / size, Doubles(t.width()));
    Doubles row(t.width());
    for (std::int64_t p = 0; p < std::ssize(all) * size; ++p) {
      t.read(0, sequence_.first + p, head_, row);
      std::ranges::transform(all[p / size], row, all[p / size].begin(), std::plus());
    }
    for (Doubles& mean : all) {
      for (double& x : mean) x = round_to(args_.q.dtype, x / size);
    }
    return all;
  }

  /// Of the blocks between the pinned ones, highest first.
  [[nodiscard]] std::vector<Rank> rank(const Rows& queries, std::span<const Doubles> keys,
                                       std::int64_t own) const {
    std::vector<Rank> ranks;
    for (std::int64_t block = 1; block < own - 1; ++block) ranks.push_back({block});
    Doubles variances(keys.size());
    for (const Doubles& q : queries) {
      const Doubles weights = softmax(q, keys, *args_.scale);
      for (Rank& r : ranks) {
        r.sum += weights[r.block];
        for (std::size_t c = 0; c < q.size(); ++c) {
          const double term = weights[r.block] * *args_.scale * q[c] * keys[r.block][c];
          variances[r.block] += term * term;
        }
      }
    }
    for (Rank& r : ranks)
      r.slack = kSumSlack * r.sum + kProductSlack * std::sqrt(variances[r.block]);
    std::ranges::sort(ranks, std::greater(), &Rank::sum);
    return ranks;
  }

  /// In rising order, or nothing if a block that is left out could pass one that is taken.
  [[nodiscard]] std::optional<Numbers> choose(const Rows& queries, std::span<const Doubles> keys,
                                              std::int64_t own) const {
    Numbers blocks(own + 1);
    std::iota(blocks.begin(), blocks.end(), 0);
    if (own < args_.max_blocks) return blocks;

    const std::vector<Rank> ranks = rank(queries, keys, own);
    const std::size_t taken = args_.max_blocks - kPinnedBlocks;
    double rival = 0;
    for (const Rank& r : std::span(ranks).subspan(taken)) rival = std::max(rival, r.sum + r.slack);
    blocks = {0, own - 1, own};
    for (const Rank& r : std::span(ranks).first(taken)) {
      if (r.sum - r.slack <= rival) return std::nullopt;
      blocks.push_back(r.block);
    }
    std::ranges::sort(blocks);
    return blocks;
  }

  const sparse::NsaArgs& args_;
  HeadReader q_, k_, v_;
  Span sequence_;
  std::int64_t head_, group_;
  Rows mean_keys_, mean_values_;
};

/// One key head's tokens: the ends of each sequence, and its share of about 10^9 multiplications.
std::set<std::int64_t> picks_of(const sparse::NsaArgs& args, Span sequence,
                                const RandomStream& random) {
  const double size = args.block_size, length = sequence.size;
  const double keys = std::min(args.max_blocks * size + args.window_size, length) + length / size;
  const double work = keys * args.q.shape[1] * (args.q.shape[2] + args.v.shape[2]);
  const double all = std::clamp(1e9 / (1 + work), 64.0, 8192.0);
  return spread_picks(sequence.size, std::ceil(all * length / args.q.shape[0]), random);
}

}  // namespace

std::vector<Span> sequences_of(const sparse::NsaArgs& args) {
  const Tensor& offsets = *args.offsets;
  std::vector<Span> sequences;
  std::int64_t end = 0;
  for (std::int64_t i = 1; i < offsets.shape[0]; ++i) {
    if (index_at(offsets, i - 1) != end || index_at(offsets, i) < end) break;
    sequences.push_back({end, index_at(offsets, i) - end});
    end += sequences.back().size;
  }
  if (std::ssize(sequences) + 1 == offsets.shape[0] && end == args.q.shape[0]) return sequences;
  throw ArgumentError("offsets: expected them to rise from 0 to q's tokens");
}

Reference sample_nsa(const sparse::NsaArgs& args, const PeriodOf& period_of, std::uint64_t seed) {
  constexpr std::int64_t kStandIns = 8;
  const std::vector<Span> sequences = sequences_of(args);
  const std::int64_t heads = args.q.shape[1], kv_heads = args.k.shape[1], width = args.v.shape[2];
  const std::vector<Span> spans = cut(heads / kv_heads, (kGroupSize + width - 1) / width);

  std::vector<std::vector<Group>> found(sequences.size() * kv_heads);
#pragma omp parallel for schedule(dynamic)
  for (std::size_t i = 0; i < found.size(); ++i) {
    const Span sequence = sequences[i / kv_heads];
    const std::int64_t kv_head = i % kv_heads;
    const KeyHead key_head(args, period_of, sequence, kv_head);
    std::set<std::int64_t> picks = picks_of(args, sequence, RandomStream(seed + i, "tokens"));
    std::int64_t ties = 0;
    for (const std::int64_t position : picks) {  // It meets the stand-ins that it adds.
      const std::optional<Doubles> out = key_head.solve(position);
      ties = out ? 0 : ties + 1;
      if (!out) {
        if (ties % kStandIns != 0 && position + 1 < sequence.size) picks.insert(position + 1);
        continue;
      }
      const std::int64_t token = sequence.first + position;
      for (const auto [first, size] : spans) {
        const Span own{kv_head * heads / kv_heads + first, size};
        found[i].push_back(
            {(token * heads + own.first) * width, 1, size * width, 0,
             "token " + std::to_string(token) + ", " + own.text("head"),
             Doubles(out->begin() + first * width, out->begin() + (first + size) * width)});
      }
    }
  }

  Reference reference{.groups_in_all = args.q.shape[0] * kv_heads * std::ssize(spans)};
  std::vector<Group>& groups = reference.groups["out"];
  for (auto& some : found) std::ranges::move(some, std::back_inserter(groups));
  reference.groups_checked = std::ssize(groups);
  return reference;
}

}  // namespace dropforge::bench
