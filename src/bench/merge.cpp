#include "bench/merge.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <string>
#include <tuple>
#include <vector>

#include "bench/heads.h"
#include "bench/random.h"
#include "bench/rows.h"
#include "core/dtype.h"
#include "dropforge/attention.h"
#include "dropforge/error.h"

namespace dropforge::bench {
namespace {

constexpr std::int64_t kGroupSize = 128;
constexpr std::int64_t kSeededGroups = 4096;

/// One index of the first axis.
Tensor part_of(Tensor t, std::int64_t part) {
  t.data = static_cast<std::byte*>(t.data) + part * t.strides[0] * dtype_size(t.dtype);
  std::shift_left(t.shape.begin(), t.shape.end(), 1);
  std::shift_left(t.strides.begin(), t.strides.end(), 1);
  --t.rank;
  return t;
}

std::vector<attention::Partial> partials_of(const Arguments& x) {
  const Tensor outs = x.shaped("outs", {-1, -1, -1, -1});
  const auto [parts, tokens, heads] = std::tuple(outs.shape[0], outs.shape[1], outs.shape[2]);
  const Tensor lses = x.shaped("lses", {parts, tokens, heads});
  if (parts < 1 || parts > attention::kMaxPartials || outs.shape[3] == 0) {
    throw ArgumentError("outs: expected 1 to " + std::to_string(attention::kMaxPartials) +
                        " parts, and heads that are not empty");
  }
  std::vector<attention::Partial> partials;
  for (std::int64_t i = 0; i < parts; ++i) partials.push_back({part_of(outs, i), part_of(lses, i)});
  return partials;
}

attention::MergeArgs results_of(const Arguments& x) {
  const auto shape = x.tensor("outs").shape;
  attention::MergeArgs args{.out = x.shaped("out", {shape[1], shape[2], shape[3]}),
                            .lse = x.shaped("lse", {shape[1], shape[2]})};
  if (x.find("sinks")) args.sinks = x.shaped("sinks", {shape[2]});
  return args;
}

Call bind(const Arguments& x, Backend /*backend*/) {
  return {0, [partials = partials_of(x), args = results_of(x)](Workspace, Stream stream) mutable {
            args.partials = partials;
            attention::merge(args, stream);
          }};
}

Cost cost(const Arguments& x) {
  const double parts = partials_of(x).size();
  const attention::MergeArgs args = results_of(x);
  return {.bytes = (parts + 1) * (bytes_of(args.out) + bytes_of(args.lse))};
}

/// Appends a head's results to `out`, and returns its LSE.
double merge_head(const std::vector<attention::Partial>& partials, double sink, std::int64_t token,
                  std::int64_t head, Doubles& out) {
  Doubles lses;
  for (const auto& partial : partials) lses.push_back(float_at(partial.lse, 0, token, head));
  double peak = -std::numeric_limits<double>::infinity();
  for (const double lse : lses) peak = std::isinf(lse) ? peak : std::max(peak, lse);

  Doubles sums(partials.front().out.shape[2]);
  Doubles values(sums.size());
  double total = 0;
  for (std::size_t part = 0; part < partials.size(); ++part) {
    if (std::isinf(lses[part])) continue;
    const double weight = std::exp(lses[part] - peak);
    total += weight;
    HeadReader(partials[part].out).read(0, token, head, values);
    for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += weight * values[i];
  }
  for (const double sum : sums)
    out.push_back(total == 0 ? 0 : sum / (total + std::exp(sink - peak)));
  return peak + std::log(total);
}

Reference reference(const Arguments& x, std::uint64_t seed) {
  const std::vector<attention::Partial> partials = partials_of(x);
  const attention::MergeArgs args = results_of(x);
  const auto [heads, width] = std::pair(args.out.shape[1], args.out.shape[2]);
  const std::vector<Span> spans = cut(heads, (kGroupSize + width - 1) / width);
  Reference reference{.groups_in_all = args.out.shape[0] * std::ssize(spans)};
  std::vector<Group>& groups = reference.groups["out"];
  std::vector<Sample> lses;
  for (const std::int64_t pick :
       spread_picks(reference.groups_in_all, kSeededGroups, RandomStream(seed, "rows"))) {
    const std::int64_t token = pick / std::ssize(spans);
    const Span span = spans[pick % spans.size()];
    groups.push_back({(token * heads + span.first) * width, 1, span.size * width, 0,
                      "token " + std::to_string(token) + ", " + span.text("head")});
    for (std::int64_t head = span.first; head < span.first + span.size; ++head) {
      const double sink = float_at(args.sinks, -std::numeric_limits<double>::infinity(), head);
      lses.push_back(
          {token * heads + head, merge_head(partials, sink, token, head, groups.back().values)});
    }
  }
  reference.groups_checked = std::ssize(groups);
  reference.groups["lse"] = group_samples(lses);
  return reference;
}

}  // namespace

const Operator* find_merge(std::string_view definition) {
  static constexpr Operator kMerge{
      .cost = cost,
      .bind = bind,
      .tensor_cores = [](const Arguments&, const Hardware*, Backend) { return false; },
      .reference = reference,
      .quick_limit = {.bytes = 4e6}};
  return definition == "attention_merge" ? &kMerge : nullptr;
}

}  // namespace dropforge::bench
