#include "bench/gemm_reference.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <string>
#include <vector>

#include "bench/narrow.h"
#include "bench/random.h"
#include "bench/rows.h"

namespace dropforge::bench {
namespace {

/// The groups of one strip of columns. Each of its weights is decoded once, for them all.
std::vector<Group> solve_strip(const gemm::Args& args, const std::optional<gemm::Quantized>& up,
                               std::int64_t l, Span strip, const std::vector<Span>& bands) {
  const std::int64_t m = args.out.shape[args.out.rank - 2];
  const std::int64_t n = args.out.shape[args.out.rank - 1];
  std::vector<Group> groups;
  std::vector<Doubles> tokens;
  for (const Span band : bands) {
    groups.push_back(
        {(l * m + band.first) * n + strip.first, band.size, strip.size, n,
         "matrix " + std::to_string(l) + ", " + band.text("token") + ", " + strip.text("column"),
         Doubles(band.size * strip.size)});
    for (std::int64_t t = 0; t < band.size; ++t)
      tokens.push_back(token_of(args.a, args.quantize, l, band.first + t));
  }
  for (std::int64_t i = 0; i < strip.size; ++i) {
    const std::int64_t column = strip.first + i;
    const Doubles weights = narrow::decode_row(std::get<gemm::Quantized>(args.b), l, column);
    const Doubles ups = up ? narrow::decode_row(*up, l, column) : Doubles();
    auto token = tokens.begin();
    for (Group& group : groups) {
      for (std::int64_t t = 0; t < group.rows; ++t, ++token) {
        const double y = dot(*token, weights) + bias_of(args.bias, l, column);
        group.values[t * strip.size + i] = up ? y / (1 + std::exp(-y)) * dot(*token, ups) : y;
      }
    }
  }
  return groups;
}

std::vector<Span> sample(const std::vector<Span>& bands, const RandomStream& random) {
  std::vector<Span> chosen;
  for (const std::int64_t i : spread_picks(std::ssize(bands), 32, random))
    chosen.push_back(bands[i]);
  return chosen;
}

}  // namespace

Reference sample_product(const gemm::Args& args, const std::optional<gemm::Quantized>& up,
                         std::uint64_t seed) {
  const Tensor& out = args.out;
  const std::int64_t batch = out.rank == 3 ? out.shape[0] : 1;
  const std::int64_t n = out.shape[out.rank - 1];
  // Among fewer gated results, one large one's rounding can be all the error.
  const std::int64_t least = up ? 512 : 128;
  const std::vector<Span> strips = cut(n, least);
  const std::vector<Span> bands = cut(out.shape[out.rank - 2], n == 0 ? 1 : (least + n - 1) / n);

  std::vector<std::vector<Group>> solved(batch * strips.size());
#pragma omp parallel for schedule(dynamic)
  for (std::int64_t i = 0; i < std::ssize(solved); ++i) {
    solved[i] = solve_strip(args, up, i / std::ssize(strips), strips[i % strips.size()],
                            sample(bands, RandomStream(seed + i, "tokens")));
  }
  Reference reference{.groups_in_all = std::ssize(solved) * std::ssize(bands)};
  std::vector<Group>& groups = reference.groups["out"];
  for (std::vector<Group>& some : solved) std::ranges::move(some, std::back_inserter(groups));
  reference.groups_checked = std::ssize(groups);
  return reference;
}

}  // namespace dropforge::bench
