#include "bench/grouped_reference.h"

#include <algorithm>
#include <iterator>
#include <string>

#include "bench/heads.h"
#include "bench/random.h"

namespace dropforge::bench {
namespace {

constexpr std::int64_t kGroupSize = 128;
constexpr std::int64_t kSeededRows = 6;
/// Of all experts together, about so many strips of columns are checked.
constexpr std::int64_t kStrips = 256;

struct Strip {
  std::int64_t expert;
  Span columns;
};

/// Each of the strip's weights is decoded once, for all its rows.
std::vector<Group> solve_strip(const gemm::GroupedArgs& args, const Bank& bank, Strip strip,
                               const std::vector<Place>& places, const RandomStream& random) {
  const auto [expert, columns] = strip;
  std::vector<Group> groups;
  std::vector<Doubles> tokens;
  for (const std::int64_t i : spread_picks(std::ssize(places), kSeededRows, random)) {
    const auto [matrix, token, result] = places[i];
    tokens.push_back(token_of(args.a, args.quantize, matrix, token));
    groups.push_back({result * bank.rows() + columns.first, 1, columns.size, 0,
                      "expert " + std::to_string(expert) + ", row " + std::to_string(result) +
                          ", " + columns.text("column")});
  }
  for (std::int64_t column = columns.first; column < columns.first + columns.size; ++column) {
    const Doubles weights = bank.row(expert, column);
    for (std::size_t i = 0; i < groups.size(); ++i) {
      groups[i].values.push_back(dot(tokens[i], weights) + bias_of(args.bias, expert, column));
    }
  }
  return groups;
}

/// Where `out` is in place: padding must stay as it was, and no other row may.
void add_whole_rows(const gemm::GroupedArgs& args, const std::vector<std::vector<Place>>& places,
                    Reference& reference) {
  const Tensor& out = args.out;
  std::vector<bool> used(out.shape[0] * (out.rank == 3 ? out.shape[1] : 1));
  for (const std::vector<Place>& own : places) {
    for (const Place& place : own) used[place.result] = true;
  }
  const std::int64_t n = out.shape[out.rank - 1];
  std::vector<Group>& kept = reference.kept["out"];
  std::vector<Group>& rewritten = reference.rewritten["out"];
  for (std::int64_t row = 0; row < std::ssize(used) && n != 0; ++row) {
    (used[row] ? rewritten : kept).push_back({row * n, 1, n, 0, "row " + std::to_string(row)});
  }
}

}  // namespace

std::vector<std::vector<Place>> rows_by_expert(const gemm::GroupedArgs& args,
                                               std::int64_t experts) {
  std::vector<std::vector<Place>> places(experts);
  const auto add = [&](std::int64_t expert, Place place) {
    if (expert >= 0 && expert < experts) places[expert].push_back(place);
  };
  const std::int64_t rows = args.out.shape[args.out.rank - 2];
  const auto within = [&](std::int64_t row) { return std::clamp<std::int64_t>(row, 0, rows); };
  if (const auto* choices = std::get_if<gemm::Choices>(&args.groups)) {
    const std::int64_t top_k = choices->ids.shape[1];
    for (std::int64_t slot = 0; slot < rows; ++slot) {
      add(index_at(choices->ids, slot / top_k, slot % top_k), {0, slot / top_k, slot});
    }
  } else if (const auto* blocks = std::get_if<gemm::Contiguous>(&args.groups)) {
    for (std::int64_t row = 0; row < rows; ++row) {
      const std::int64_t expert = index_at(blocks->row_experts, row);
      if (expert == index_at(blocks->row_experts, row - row % blocks->alignment)) {
        add(expert, {0, row, row});
      }
    }
  } else if (const auto* masked = std::get_if<gemm::Masked>(&args.groups)) {
    for (std::int64_t e = 0; e < experts; ++e) {
      const std::int64_t count = within(index_at(masked->counts, e));
      for (std::int64_t row = 0; row < count; ++row) add(e, {e, row, e * rows + row});
    }
  } else {
    const Tensor& offsets = std::get<gemm::Offsets>(args.groups).offsets;
    for (std::int64_t e = 0; e < experts; ++e) {
      const std::int64_t end = within(index_at(offsets, e + 1));
      for (std::int64_t row = within(index_at(offsets, e)); row < end; ++row) add(e, {0, row, row});
    }
  }
  return places;
}

Reference sample_grouped(const gemm::GroupedArgs& args, const Bank& bank, std::uint64_t seed) {
  const std::vector<std::vector<Place>> places = rows_by_expert(args, bank.experts());
  const std::vector<Span> spans = cut(bank.rows(), kGroupSize);
  const std::int64_t count = std::ssize(spans);
  Reference reference;
  std::vector<std::int64_t> busy;
  for (std::int64_t expert = 0; expert < bank.experts(); ++expert) {
    if (!places[expert].empty()) busy.push_back(expert);
    reference.groups_in_all += std::ssize(places[expert]) * count;
  }

  // An expert's strips lie evenly from a seeded start.
  const RandomStream starts(seed, "strips");
  std::vector<Strip> strips;
  for (const std::int64_t expert : busy) {
    const bool is_end = expert == busy.front() || expert == busy.back();
    const std::int64_t share = is_end ? count : std::min(kStrips / std::ssize(busy) + 1, count);
    for (std::int64_t i = 0; i < share; ++i) {
      strips.push_back({expert, spans[(starts.bits(expert) % count + i * count / share) % count]});
    }
  }

  std::vector<std::vector<Group>> solved(strips.size());
#pragma omp parallel for schedule(dynamic)
  for (std::size_t i = 0; i < strips.size(); ++i) {
    solved[i] = solve_strip(args, bank, strips[i], places[strips[i].expert],
                            RandomStream(seed + i, "rows"));
  }
  std::vector<Group>& groups = reference.groups["out"];
  for (std::vector<Group>& some : solved) std::ranges::move(some, std::back_inserter(groups));
  reference.groups_checked = std::ssize(groups);
  if (std::holds_alternative<gemm::Contiguous>(args.groups) ||
      std::holds_alternative<gemm::Masked>(args.groups)) {
    add_whole_rows(args, places, reference);
  }
  return reference;
}

}  // namespace dropforge::bench
