#include "bench/sparse_reference.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <set>
#include <string>

#include "bench/heads.h"
#include "bench/packed.h"
#include "bench/random.h"
#include "bench/rows.h"
#include "core/dtype.h"

namespace dropforge::bench {
namespace {

constexpr std::int64_t kGroupSize = 128;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// Of `count` groups, enough for about 10^9 multiplications.
std::set<std::int64_t> seeded_picks(std::int64_t count, double work_each, std::uint64_t seed) {
  const double picks = std::clamp(1e9 / (1 + work_each), 64.0, 8192.0);
  return spread_picks(count, static_cast<std::int64_t>(picks), RandomStream(seed, "rows"));
}

std::byte* page_of(const Tensor& packed, std::int64_t page) {
  return static_cast<std::byte*>(packed.data) + page * packed.strides[0];
}

/// `to` has the cache's width.
void read_slot(const Tensor& cache, std::size_t period, std::int64_t slot, std::int64_t head,
               Doubles& to) {
  const auto [page, row] = std::pair(slot / cache.shape[1], slot % cache.shape[1]);
  if (cache.dtype == DType::kUInt8) {
    Packing(cache.shape[3], cache.shape[1]).read(page_of(cache, page), row, to);
  } else {
    HeadReader(cache, period).read(page, row, head, to);
  }
}

class Attention {
 public:
  Attention(const sparse::Args& args, const PeriodOf& period_of)
      : args_(args), q_(args.q, period_of(args.q)) {
    const auto add = [&](const sparse::Selection& keys) {
      sources_.push_back({&keys, period_of(keys.k), period_of(keys.v.value_or(keys.k))});
    };
    add(args.keys);
    if (args.extra_keys) add(*args.extra_keys);
    if (args.gate) gate_.emplace(args.gate->values, period_of(args.gate->values));
  }

  [[nodiscard]] std::int64_t count_keys(std::int64_t token) const {
    std::int64_t count = 0;
    for (const Source& source : sources_) count += std::ssize(chosen_slots(*source.keys, token));
    return count;
  }

  /// Appends a head's results to `out`, and returns its LSE.
  double solve(std::int64_t token, std::int64_t head, Doubles& out) const {
    const std::int64_t kv_head = head / (q_.heads() / args_.keys.k.shape[2]);
    Doubles q(q_.width()), row(q_.width()), scores;
    q_.read(0, token, head, q);
    double peak = -kInfinity;
    for (const Source& source : sources_) {
      for (const std::int64_t slot : chosen_slots(*source.keys, token)) {
        read_slot(source.keys->k, source.k_period, slot, kv_head, row);
        peak = std::max(peak, scores.emplace_back(*args_.scale * dot(q, row)));
      }
    }
    double total = 0;
    for (const double score : scores) total += std::exp(score - peak);
    const double whole = total + std::exp(float_at(args_.sinks, -kInfinity, head) - peak);

    Doubles sums(args_.out.shape[2]);
    auto score = scores.begin();
    for (const auto& [keys, k_period, v_period] : sources_) {
      for (const std::int64_t slot : chosen_slots(*keys, token)) {
        read_slot(keys->v ? *keys->v : keys->k, v_period, slot, kv_head, row);
        const double weight = std::exp(*score++ - peak) / whole;
        for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += weight * row[i];
      }
    }
    if (gate_) {
      gate_->read(0, token, head, row);
      for (std::size_t i = 0; i < sums.size(); ++i) {
        sums[i] = round_to(args_.out.dtype, sums[i]) / (1 + std::exp(-row[i]));
      }
    }
    out.insert(out.end(), sums.begin(), sums.end());
    return peak + std::log(total);
  }

 private:
  struct Source {
    const sparse::Selection* keys;
    std::size_t k_period, v_period;
  };

  const sparse::Args& args_;
  HeadReader q_;
  std::optional<HeadReader> gate_;
  std::vector<Source> sources_;
};

/// Fills a group of scores that are all within their row's length.
void score_group(const sparse::Indexer& indexer, std::int64_t width, Group& group) {
  const std::int64_t row = group.first / width;
  const HeadReader reader(indexer.q);
  Doubles key(reader.width());
  std::vector<Doubles> q(reader.heads(), key);
  for (std::int64_t head = 0; head < reader.heads(); ++head) reader.read(0, row, head, q[head]);
  for (std::int64_t i = 0; i < group.row_size; ++i) {
    const std::int64_t slot = slot_of(indexer, row, group.first % width + i);
    double& score = group.values.emplace_back(slot < 0 ? -kInfinity : 0);
    if (slot < 0) continue;
    read_slot(indexer.k, 0, slot, 0, key);
    for (std::int64_t head = 0; head < reader.heads(); ++head) {
      score += float_at(indexer.weights, 1, row, head) *
               std::max(indexer.scale * dot(q[head], key), 0.0);
    }
  }
}

/// The places of the k highest, rising. Of equals, the first are taken.
Doubles places_of_best(const Doubles& scores, std::int64_t k) {
  const auto beats = [](double a, double b) { return !std::isnan(b) && !(a <= b); };
  k = std::min<std::int64_t>(k, std::ssize(scores));
  if (k == 0) return {};
  Doubles places, ranked = scores;
  std::nth_element(ranked.begin(), ranked.begin() + k - 1, ranked.end(), beats);
  const double cut = ranked[k - 1];
  std::int64_t ties = k - std::ranges::count_if(scores, [&](double x) { return beats(x, cut); });
  for (std::size_t i = 0; i < scores.size(); ++i) {
    if (beats(scores[i], cut) || (!beats(cut, scores[i]) && ties-- > 0)) places.push_back(i);
  }
  return places;
}

}  // namespace

std::int64_t length_at(const std::optional<Tensor>& lengths, std::int64_t row, std::int64_t most) {
  return lengths ? std::clamp<std::int64_t>(index_at(*lengths, row), 0, most) : most;
}

std::int64_t keys_at(const sparse::Ranges& ranges, std::int64_t row, std::int64_t most) {
  return length_at(ranges.lengths, row, most * ranges.group) / ranges.group;
}

std::vector<std::int64_t> chosen_slots(const sparse::Selection& keys, std::int64_t token) {
  Tensor lists = keys.indices;
  lists.strides[1] = lists.strides[2];
  const std::int64_t length = length_at(keys.lengths, token, lists.shape[2]);
  std::vector<std::int64_t> slots;
  for (std::int64_t i = 0; i < length; ++i) {
    const std::int64_t slot = index_at(lists, token, i);
    if (slot >= 0 && slot < keys.k.shape[0] * keys.k.shape[1]) slots.push_back(slot);
  }
  return slots;
}

std::int64_t slot_of(const sparse::Indexer& indexer, std::int64_t row, std::int64_t key) {
  const Tensor& table = indexer.paging->table;
  const std::int64_t size = indexer.k.shape[1];
  const std::int64_t page =
      index_at(table, row / (indexer.q.shape[0] / table.shape[0]), key / size);
  return page >= 0 && page < indexer.k.shape[0] ? page * size + key % size : -1;
}

Reference sample_sparse_attention(const sparse::Args& args, const PeriodOf& period_of,
                                  std::uint64_t seed) {
  const Attention attention(args, period_of);
  const std::int64_t tokens = args.out.shape[0], heads = args.out.shape[1];
  const std::int64_t width = args.out.shape[2], least_heads = (kGroupSize + width - 1) / width;
  const std::vector<Span> spans = cut(heads, least_heads);
  const std::int64_t each = std::ssize(spans);
  std::set<std::int64_t> chosen;
  double mean_keys = 0;
  for (std::int64_t token = 0; token < tokens; ++token) {
    const double keys = attention.count_keys(token);
    mean_keys += keys / tokens;
    for (std::int64_t i = 0; i < each && keys == 0; ++i) chosen.insert(token * each + i);
  }
  chosen.merge(
      seeded_picks(tokens * each, mean_keys * least_heads * (args.q.shape[2] + width), seed));
  const std::vector<std::int64_t> picks(chosen.begin(), chosen.end());

  Reference reference{.groups_checked = std::ssize(picks), .groups_in_all = tokens * each};
  std::vector<Group>& groups = reference.groups["out"];
  groups.resize(picks.size());
  std::vector<std::vector<Sample>> lses(picks.size());
#pragma omp parallel for schedule(dynamic)
  for (std::size_t i = 0; i < picks.size(); ++i) {
    const std::int64_t token = picks[i] / each;
    const Span span = spans[picks[i] % each];
    groups[i] = {(token * heads + span.first) * width, 1, span.size * width, 0,
                 "token " + std::to_string(token) + ", " + span.text("head")};
    for (std::int64_t head = span.first; head < span.first + span.size; ++head) {
      lses[i].push_back({token * heads + head, attention.solve(token, head, groups[i].values)});
    }
  }
  if (args.lse) {
    std::vector<Sample> samples;
    for (const auto& some : lses) samples.insert(samples.end(), some.begin(), some.end());
    reference.groups["lse"] = group_samples(samples);
  }
  return reference;
}

Reference sample_scores(const sparse::Indexer& indexer, const sparse::Ranges& ranges,
                        std::int64_t width, std::uint64_t seed) {
  // Minus infinity passes only where a sample has it, so every group that has one is taken.
  std::vector<Group> inside, outside;
  std::set<std::int64_t> picks;
  for (std::int64_t row = 0; row < indexer.q.shape[0]; ++row) {
    const std::int64_t length = keys_at(ranges, row, width);
    const std::string label = "token " + std::to_string(row) + ", ";
    for (const Span keys : cut(length, kGroupSize)) {
      bool taken = keys.first + keys.size == length;
      for (std::int64_t i = 0; i < keys.size && !taken; ++i) {
        taken = slot_of(indexer, row, keys.first + i) < 0;
      }
      if (taken) picks.insert(std::ssize(inside));
      inside.push_back({row * width + keys.first, 1, keys.size, 0, label + keys.text("key")});
    }
    if (length == width) continue;
    outside.push_back({row * width + length, 1, width - length, 0, label + "past its length",
                       Doubles(width - length, -kInfinity)});
  }
  const double work = kGroupSize * indexer.q.shape[1] * indexer.q.shape[2];
  picks.merge(seeded_picks(std::ssize(inside), work, seed));

  Reference reference{.groups_checked = std::ssize(picks) + std::ssize(outside),
                      .groups_in_all = std::ssize(inside) + std::ssize(outside)};
  std::vector<Group>& groups = reference.groups["scores"] = std::move(outside);
  const std::size_t first = groups.size();
  for (const std::int64_t pick : picks) groups.push_back(std::move(inside[pick]));
#pragma omp parallel for schedule(dynamic)
  for (std::size_t i = first; i < groups.size(); ++i) score_group(indexer, width, groups[i]);
  return reference;
}

Reference solve_top_k(const Tensor& scores, const std::optional<Tensor>& lengths, std::int64_t k) {
  const std::int64_t rows = scores.shape[0];
  Reference reference{.groups_checked = rows, .groups_in_all = rows};
  std::vector<Group>& groups = reference.groups["indices"];
  groups.resize(rows);
#pragma omp parallel for schedule(dynamic)
  for (std::int64_t row = 0; row < rows; ++row) {
    Doubles values(length_at(lengths, row, scores.shape[1]));
    for (std::int64_t i = 0; i < std::ssize(values); ++i) {
      values[i] =
          load_float(scores.data, scores.dtype, row * scores.strides[0] + i * scores.strides[1]);
    }
    groups[row] = {row * k, 1, k, 0, "row " + std::to_string(row), places_of_best(values, k)};
    groups[row].values.resize(k, -1);
  }
  return reference;
}

Reference solve_append(const Tensor& x, const Tensor& slots, const Tensor& cache) {
  const std::int64_t rows = cache.shape[1], size = rows * cache.shape[3];
  const Packing packing(cache.shape[3], rows);
  std::map<std::int64_t, std::vector<std::byte>> written;
  std::vector<float> token(packing.width());
  for (std::int64_t t = 0; t < x.shape[0]; ++t) {
    const std::int64_t slot = index_at(slots, t);
    if (slot < 0 || slot >= cache.shape[0] * rows) continue;
    for (std::int64_t i = 0; i < std::ssize(token); ++i) token[i] = float_at(x, 0, t, i);
    const std::byte* old = page_of(cache, slot / rows);
    std::byte* page = written.try_emplace(slot / rows, old, old + size).first->second.data();
    packing.write(token, page, slot % rows);
  }

  const std::string name = "new_cache";
  Reference reference{.groups = {{name, {}}},
                      .groups_checked = cache.shape[0],
                      .groups_in_all = cache.shape[0],
                      .kept = {{name, {}}},
                      .rewritten = {{name, {}}}};
  for (std::int64_t page = 0; page < cache.shape[0]; ++page) {
    Group group{page * size, 1, size, 0, "page " + std::to_string(page)};
    const bool changed = written.contains(page);
    for (std::int64_t i = 0; i < size && changed; ++i) {
      group.values.push_back(std::to_integer<std::int8_t>(written[page][i]));
    }
    (changed ? reference.groups : reference.kept)[name].push_back(std::move(group));
  }
  return reference;
}

}  // namespace dropforge::bench
