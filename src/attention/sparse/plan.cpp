#include "attention/sparse/plan.h"

#include <algorithm>
#include <bit>
#include <optional>
#include <span>
#include <tuple>

#include "core/clusters.h"

namespace dropforge::sparse {
namespace {

using attention::kLatentWidth;
using attention::suits_hopper;

constexpr int kBandRows = 16;

std::span<const Source> sources_of(const Params& p) {
  return std::span(p.sources).first(p.sources[1].width == 0 ? 1 : 2);
}

bool is_packed(const Source& s) { return s.k.format.bytes != 0; }

/// Whether the source has its values in its keys, as 16-byte pieces of bfloat16 or of codes.
bool is_latent(const Source& s) {
  const auto layout = [](const Heads& t) {
    return std::tuple(t.data, t.dtype, t.outer_stride, t.row_stride, t.head_stride,
                      t.column_stride);
  };
  const Heads& k = s.k.heads;
  if (layout(k) != layout(s.v.heads)) return false;
  if (s.v.format.bytes != s.k.format.bytes || s.v.width() > s.k.width()) return false;
  if (is_packed(s)) {
    const bool aligned = (reinterpret_cast<std::intptr_t>(k.data) | k.outer_stride) % 16 == 0;
    const bool countable = k.outer_stride >= 0 && k.index({k.outer - 1, k.rows}, 0) + k.width <
                                                      (std::int64_t{kScaleUnit} << 32) - 16;
    return aligned && countable && s.k.width() >= kLatentWidth && s.k_rotary.width == 0;
  }
  const bool rotary_fits = s.k_rotary.width == 0 ||
                           (s.k_rotary.dtype == DType::kBFloat16 &&
                            s.k_rotary.width <= attention::kRotaryWidth && k.width <= kLatentWidth);
  return k.dtype == DType::kBFloat16 && suits_hopper(k) && rotary_fits && suits_hopper(s.k_rotary);
}

std::optional<Width> choose_width(const Params& p) {
  const DType cache = p.sources[0].k.heads.dtype;
  const auto is_plain = [&](const Source& s) {
    return !is_packed(s) && s.k.heads.dtype == cache && s.v.heads.dtype == cache &&
           suits_hopper(s.k.heads) && suits_hopper(s.v.heads);
  };
  const bool brain = p.q.dtype == DType::kBFloat16;
  const int width = std::max(p.q.width, p.out.width);
  if (width <= 256 && p.q_rotary.width == 0 && std::ranges::all_of(sources_of(p), is_plain)) {
    if (cache == p.q.dtype) return width <= 128 ? Width::k128 : Width::k256;
    if (cache == DType::kFloat8E4M3 && brain) return Width::k256;
  }
  if (!brain || !std::ranges::all_of(sources_of(p), is_latent)) return std::nullopt;
  if (p.q_rotary.width != 0 && p.q_rotary.dtype != p.q.dtype) return std::nullopt;
  return p.q.width > kLatentWidth || p.q_rotary.width != 0 ? Width::kLatentAndRotary
                                                           : Width::kLatent;
}

/// Whether its runs fill TMA's boxes, and it has units for all seats.
bool suits_runs(const Plan& plan, int sms) {
  const Params& p = plan.params;
  const Source& s = p.sources[0];
  const std::int64_t bands =
      std::int64_t{p.tokens()} * (p.q.heads / p.group_size) * ceil_div(p.group_size, kBandRows);
  return plan.width == Width::k128 && plan.sources == 1 && bands >= kSeats * sms &&
         std::min(s.run, s.k.heads.rows) >= kRunTile && attention::suits_tma(s.k.heads) &&
         attention::suits_tma(s.v.heads);
}

/// The most that a unit can have, but for repeats.
std::int64_t most_keys(const Params& p) {
  std::int64_t keys = 0;
  for (const Source& s : sources_of(p)) {
    keys += std::min(s.width * s.run, std::max(s.width, s.k.slots()));
  }
  return keys;
}

/// The cut that ends soonest. Time is counted in keys.
int choose_parts(int units, std::int64_t keys, int sms) {
  constexpr int kToStartUnit = 64;
  constexpr int kToStartAndJoinPart = 192;
  const auto time = [&](int parts) {
    const int at_once = std::max(resident_clusters(parts, 1, sms), 1);
    return ceil_div(units, at_once) *
           (keys / parts + (parts == 1 ? kToStartUnit : kToStartAndJoinPart));
  };
  int best = 1;
  for (int parts = 2; parts <= kMostParts; parts *= 2) {
    if (time(parts) < time(best)) best = parts;
  }
  return best;
}

}  // namespace

Plan make_plan(const Params& p, const DeviceFacts& card) {
  const Plan general{.params = p};
  const std::optional<Width> width = choose_width(p);
  if (card.compute_capability != 90 || !width) return general;
  if (p.q.dtype == DType::kFloat32 || p.out.dtype != p.q.dtype) return general;
  if (!suits_hopper(p.q) || !suits_hopper(p.q_rotary) || !suits_hopper(p.out)) return general;
  if (!(p.scale > 0)) return general;  // The highest product must have the highest score.

  Plan plan{.width = *width, .params = p, .sources = static_cast<int>(sources_of(p).size())};
  const int values = value_columns(plan.width);
  const bool plain_end = p.gate.data == nullptr && !p.accumulate;
  if (suits_runs(plan, card.multiprocessors)) {
    plan.kernel = Kernel::kRuns;
    plan.rows = kBandRows;
  } else if (values == kLatentWidth && p.group_size > kBandRows && plain_end) {
    plan.kernel = Kernel::kWide;
    plan.rows = tile_of(attention::Kernel::kLatent, attention::Width::kLatent).rows;
  } else {
    plan.kernel = Kernel::kNarrow;
    plan.coded = std::ranges::all_of(
        sources_of(p), [](const Source& s) { return s.k.format.bytes == kFormats[0].bytes; });
    plan.rows = std::clamp<int>(std::bit_ceil<unsigned>(p.group_size), kBandRows,
                                attention::decode_tile(values, 2).rows);
  }
  attention::part_rotary_columns(plan.params.q, plan.params.q_rotary);
  for (Source& s : plan.params.sources) {
    if (!is_packed(s)) attention::part_rotary_columns(s.k.heads, s.k_rotary);
  }

  const int row_groups = ceil_div(p.group_size, plan.rows);
  const std::int64_t units = std::int64_t{p.tokens()} * (p.q.heads / p.group_size) * row_groups;
  if (units > kMostIndices / kMostParts) return general;
  plan.units = static_cast<int>(units);
  if (plan.kernel != Kernel::kRuns)
    plan.parts = choose_parts(plan.units, most_keys(p), card.multiprocessors);
  plan.clusters = plan.parts > 1 ? plan.units : std::min(plan.units, card.multiprocessors);
  plan.by_row_groups = Divisor(row_groups);
  plan.by_tokens = Divisor(p.tokens());
  plan.by_queries = Divisor(p.q.rows);
  return plan;
}

}  // namespace dropforge::sparse
