#include "attention/plan.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <optional>
#include <tuple>
#include <utility>

#include "core/carver.h"

namespace dropforge::attention {
namespace {

constexpr int kSwizzleRows = 8;
constexpr int kMostRowGroups = 4;
constexpr int kMostHeadsInSection = 8;

bool is_latent(const Params& p) {
  const auto layout = [](const Heads& t) {
    return std::tuple(t.data, t.outer_stride, t.row_stride, t.head_stride);
  };
  return layout(p.k) == layout(p.v) && p.k.dtype == p.q.dtype && p.v.width == kLatentWidth &&
         (p.k.width == kLatentWidth ? p.k_rotary.width <= kRotaryWidth
                                    : p.k.width > kLatentWidth && p.k_rotary.width == 0);
}

std::optional<Width> choose_width(const Params& p) {
  if (is_latent(p)) return Width::kLatent;
  if (p.k_rotary.width != 0) return std::nullopt;
  for (const Width w : {Width::k64, Width::k128, Width::k192, Width::k256}) {
    if (p.k.width <= key_columns(w) && p.v.width <= value_columns(w)) return w;
  }
  return std::nullopt;
}

bool all_suit_hopper(const Params& p) {
  const auto all = {&p.q, &p.k, &p.v, &p.out, &p.q_rotary, &p.k_rotary};
  return p.q.dtype != DType::kFloat32 &&
         std::ranges::all_of(all, [](const Heads* t) { return suits_hopper(*t); });
}

int choose_box(const Params& p, Width width, int keys) {
  if (!suits_tma(p.k) || !suits_tma(width == Width::kLatent ? p.k_rotary : p.v)) return 0;
  const int box = p.requests.is_paged() ? std::gcd(p.requests.k_rows, keys) : keys;
  return box % kSwizzleRows == 0 ? box : 0;
}

/// Prefill never splits keys. With tiles for a quarter of the SMs it is slower than decode on all.
bool starves_prefill(const Params& p, int rows, int sms) {
  constexpr int kLongContext = 2048;
  const std::int64_t tiles = std::int64_t{p.requests.count} * p.k.heads *
                             ceil_div(rows, tile_of(Kernel::kPrefill, Width::k128).rows);
  return 4 * tiles <= sms && p.requests.capacity >= std::max(kLongContext, rows / p.group_size * 4);
}

int largest_divisor(int n, int most, auto suits) {
  int divisor = std::min(n, most);
  while (divisor > 1 && (n % divisor != 0 || !suits(divisor))) --divisor;
  return divisor;
}

/// For one key head, in all requests together.
std::int64_t most_tiles_of_rows(const Params& p, int rows) {
  const int all = p.q.rows * p.group_size;
  if (p.requests.q_offsets.exist()) return all / rows + std::min(p.requests.count, p.q.rows);
  return std::min<std::int64_t>(std::int64_t{p.requests.count} * ceil_div(all, rows),
                                kMaxTiles + 1);
}

/// These return the most tiles that there can be.
std::int64_t plan_prefill(int sms, Plan& plan, Carver& carver) {
  const Params& p = plan.params;
  const std::int64_t tiles =
      most_tiles_of_rows(p, tile_of(plan.kernel, plan.width).rows) * p.k.heads;
  plan.blocks = static_cast<int>(std::min<std::int64_t>(tiles, sms));
  if (tiles > kDealtRounds * std::int64_t{sms}) plan.counter = carver.take<int>(1);
  // Tiles that run together should share keys in the L2, and the shortest should come last.
  const bool even = p.requests.right == kNoBound;
  plan.section =
      even ? 1 : largest_divisor(p.k.heads, kMostHeadsInSection, [](int) { return true; });
  return tiles;
}

std::int64_t plan_split(const Call& call, int sms, Plan& plan, Carver& carver) {
  const Params& p = plan.params;
  const Tile tile = tile_of(plan.kernel, plan.width, dtype_size(p.k.dtype));
  const int rows = call.max_queries * p.group_size;
  Split& s = plan.split;
  s.rows = plan.kernel == Kernel::kLatent
               ? tile.rows
               : std::clamp<int>(std::bit_ceil<unsigned>(rows), 16, tile.rows);
  // A pass is a whole request if all have the same few rows. Otherwise it is about one token, so
  // that a short request beside long ones leaves no sibling idle.
  const bool even = !p.requests.q_offsets.exist() && !p.requests.q_lengths.exist() &&
                    rows <= kMostRowGroups * s.rows;
  const int row_groups = ceil_div(even ? rows : p.group_size, s.rows);
  const int units = row_groups * p.k.heads;
  s.pass_rows = row_groups * s.rows;
  s.siblings = largest_divisor(units, sms, [&](int n) { return 10 * (sms % n) <= sms; });
  s.rounds = units / s.siblings;
  const std::int64_t window =
      std::int64_t{p.requests.left} + p.requests.right + s.rows / p.group_size + 2;
  s.window_tiles =
      static_cast<int>(std::min<std::int64_t>(window, p.requests.capacity) / tile.keys + 2);
  const std::int64_t tiles =
      std::min<std::int64_t>(most_tiles_of_rows(p, s.pass_rows) * s.rounds, kMaxTiles) *
      s.window_tiles;
  s.shares = static_cast<int>(std::min<std::int64_t>({sms / s.siblings, tiles, kMaxParts}));
  s.reads_once = rows <= s.rows;
  s.by_row_groups = Divisor(row_groups);
  s.by_pass_rows = Divisor(s.pass_rows);
  s.by_siblings = Divisor(s.siblings);
  s.by_rounds = Divisor(s.rounds);
  s.by_shares = Divisor(s.shares);
  plan.blocks = s.shares * s.siblings;
  const std::int64_t slots = 2 * std::int64_t{sms};
  s.parts = carver.take<Part>(slots);
  s.logs = carver.take<float>(slots * s.rows);
  s.outs = carver.take<std::uint16_t>(slots * s.rows * p.v.width);
  return tiles;
}

}  // namespace

bool suits_hopper(const Heads& t) {
  constexpr std::int64_t kMaxBytes = (std::int64_t{1} << 36) - 16;
  const std::int64_t last = t.index({t.outer - 1, t.rows - 1}, t.heads - 1);
  return t.width == 0 || (t.is_in_pieces() && last < kMaxBytes / dtype_size(t.dtype));
}

bool suits_tma(const Heads& t) {
  const auto steps = [](int size, std::int64_t stride) {
    return size == 1 || (size > 1 && stride > 0);
  };
  return t.width > 0 && steps(t.outer, t.outer_stride) && steps(t.rows, t.row_stride) &&
         steps(t.heads, t.head_stride);
}

void part_rotary_columns(Heads& whole, Heads& rotary) {
  if (whole.width <= kLatentWidth) return;
  rotary = whole;
  rotary.data = static_cast<std::uint16_t*>(whole.data) + kLatentWidth;
  rotary.width -= whole.width = kLatentWidth;
}

Plan make_plan(const Call& call, const DeviceFacts* card, void* workspace) {
  const Plan general{.params = call.params};
  const bool hopper =
      card != nullptr && card->compute_capability == 90 && call.backend == Backend::kAuto;
  const std::optional<Width> width = choose_width(call.params);
  if (call.has_no_work() || !hopper || !width || !all_suit_hopper(call.params)) return general;

  const int sms =
      call.max_sms > 0 ? std::min(call.max_sms, card->multiprocessors) : card->multiprocessors;
  Plan plan{.width = *width, .params = call.params};
  Params& p = plan.params;
  const int rows = call.max_queries * p.group_size;
  const bool fp8 = p.k.dtype == DType::kFloat8E4M3;
  if (plan.width == Width::kLatent) {
    part_rotary_columns(p.q, p.q_rotary);
    part_rotary_columns(p.k, p.k_rotary);
    plan.kernel =
        rows <= tile_of(Kernel::kDecode, plan.width).rows ? Kernel::kDecode : Kernel::kLatent;
  } else if (fp8 || rows <= tile_of(Kernel::kDecode, Width::k128).rows ||
             starves_prefill(p, rows, sms)) {
    plan.kernel = Kernel::kDecode;
    if (plan.width == Width::k192) plan.width = Width::k256;
    if (plan.width == Width::k64 && fp8) plan.width = Width::k128;
  } else {
    plan.kernel = Kernel::kPrefill;
  }
  plan.box =
      choose_box(p, plan.width, tile_of(plan.kernel, plan.width, dtype_size(p.k.dtype)).keys);

  const auto lay_out = [&](void* start) {
    Carver carver(start);
    const std::int64_t tiles = plan.kernel == Kernel::kPrefill
                                   ? plan_prefill(sms, plan, carver)
                                   : plan_split(call, sms, plan, carver);
    return std::pair(tiles, carver.measured_bytes());
  };
  const auto [tiles, bytes] = lay_out(nullptr);
  if (tiles > kMaxTiles) return general;
  plan.workspace_bytes = bytes;
  if (bytes != 0) lay_out(workspace);
  return plan;
}

}  // namespace dropforge::attention
