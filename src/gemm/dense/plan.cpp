#include "gemm/dense/plan.h"

#include <algorithm>
#include <limits>

#include "core/clusters.h"
#include "core/integers.h"

namespace dropforge::dense {
namespace {

/// Fewer steps than this repay neither a part of their own nor a cluster.
constexpr int kFewSteps = 4;

struct Sms {
  int all;
  int allowed;

  [[nodiscard]] bool capped() const { return allowed < all; }
};

Sms sms_of(const Call& call, const DeviceFacts& card) {
  const int all = card.multiprocessors;
  return {all, call.max_sms > 0 ? std::min(call.max_sms, all) : all};
}

bool is_fp8(const Params& p) { return p.a.dtype == DType::kFloat8E4M3; }

/// With a block for each job.
Schedule cut(const Params& p, Sides span, bool swapped = false) {
  const Matrix out = swapped ? p.out.transposed() : p.out;
  Schedule s{.span = span,
             .grid = {ceil_div(out.rows, span.left), ceil_div(out.columns, span.right)},
             .steps = ceil_div(p.a.columns, kStepBytes / dtype_size(p.a.dtype))};
  s.clusters = s.jobs();
  return s;
}

/// The same jobs for clusters of `blocks`, on at most `sms` blocks in all.
Schedule confine(Schedule s, int blocks, int sms) {
  s.cluster = blocks;
  s.clusters = std::min(s.jobs(), sms / blocks);
  return s;
}

/// The jobs of the busiest cluster.
std::int64_t turns(const Schedule& s) { return ceil_div(s.jobs(), s.clusters); }

/// How many results come of these rows of weights.
int results_of(const Params& p, int rows) { return p.gated ? rows / 2 : rows; }

Plan plan_general(const Params& p, Sms sms) {
  const Schedule s = cut(p, {kGeneralRows, results_of(p, kGeneralRows)});
  return {.schedule = sms.capped() ? confine(s, 1, sms.allowed) : s};
}

bool stores_pieces(const Params& p) {
  return dtype_size(p.out.dtype) == 2 && has_aligned_rows(p.out) && p.out.columns % 8 == 0;
}

bool suits_slim_tiles(const Params& p, int sms) {
  return !p.gated && p.beta == 0 && has_aligned_rows(p.b) && stores_pieces(p) &&
         cut(p, {kLeftRows, kSlim}).jobs() <= sms;
}

/// The width whose last wave wastes least. A gate needs an even number of slabs, and FP8 room for a
/// second accumulator.
int choose_width(const Params& p, int sms) {
  if (is_fp8(p)) return 128;
  if (suits_slim_tiles(p, sms)) return kSlim;
  constexpr int kOverhead = 32;  // in rows of R: a narrower tile loads more for each product
  int best = 0;
  std::int64_t least = std::numeric_limits<std::int64_t>::max();
  for (const int width : {256, 192, 128}) {
    if (p.gated && width == 192) continue;
    const Schedule s = confine(cut(p, {kLeftRows, results_of(p, width)}), 1, sms);
    if (const std::int64_t time = turns(s) * (width + kOverhead); time < least) {
      least = time;
      best = width;
    }
  }
  return best;
}

Plan plan_wide(const Params& p, Sms sms) {
  const int width = choose_width(p, sms.all);
  Schedule s = confine(cut(p, {kLeftRows, results_of(p, width)}), 1, sms.allowed);
  if (width != kSlim && sms.allowed >= 2 && s.grid.left >= 2 && s.steps >= kFewSteps) {
    // Pairs share R, which is worth a few more turns in a hundred.
    const Schedule paired = confine(cut(p, {2 * kLeftRows, s.span.right}), 2, sms.allowed);
    if (100 * turns(paired) <= 104 * turns(s)) s = paired;
  }
  return {.path = Path::kWide, .width = width, .schedule = s};
}

/// K in as many parts as leave each block an SM. Where that is one, halves of the lightest tile
/// still end more evenly than whole ones.
int choose_parts(const Schedule& s, int sms) {
  constexpr int kLongPart = 32;  // steps
  for (int parts = std::min(s.steps / kFewSteps, kMaxParts); parts > 1; --parts) {
    if (s.jobs() <= resident_clusters(parts, 1, sms)) return parts;
  }
  return blocks_per_sm(s.span.right) > 1 && s.steps > kLongPart ? 2 : 1;
}

Schedule cut_narrow(const Params& p, int width, bool swapped, int sms) {
  Schedule s = cut(p, {results_of(p, kLeftRows), width}, swapped);
  s.parts = s.cluster = choose_parts(s, sms);
  return s;
}

/// In the rows that an SM loads, with a tile's results as so many steps of R.
std::int64_t cost(const Schedule& s, int sms) {
  constexpr int kStepsToEnd = 8;
  const std::int64_t each = std::int64_t{ceil_div(s.steps, s.parts)} * (kLeftRows + s.span.right);
  return ceil_div(s.blocks(), sms) * (each + std::int64_t{kStepsToEnd} * s.span.right);
}

Plan plan_narrow(const Params& p, Sms sms) {
  const bool swapped = p.gated || p.a.rows <= p.b.rows;
  const Matrix& right = swapped ? p.a : p.b;
  // A transposed slab is never less than 64 rows.
  int width = right.rows <= 16 && has_aligned_rows(right) ? 16 : 64;
  Schedule s = cut_narrow(p, width, swapped, sms.all);
  if (right.rows > 64) {
    const Schedule wider = cut_narrow(p, 128, swapped, sms.all);
    if (cost(wider, sms.all) < cost(s, sms.all)) s = wider, width = 128;
  }
  if (sms.capped()) {
    const Schedule alone = confine(s, 1, sms.allowed);
    const bool shares =
        sms.allowed >= s.parts && turns(confine(s, s.parts, sms.allowed)) < turns(alone) * s.parts;
    s = shares ? confine(s, s.parts, sms.allowed) : alone;
  }
  return {.path = Path::kNarrow, .width = width, .swapped = swapped, .schedule = s};
}

bool is_narrow(const Params& p, int sms) {
  const int shorter = p.gated ? p.a.rows : std::min(p.a.rows, p.b.rows);
  // FP8 in parts takes three accumulators, which only the narrowest tile has registers for.
  if (is_fp8(p)) return shorter <= 16;
  return shorter <= kSlabRows || cut(p, {kLeftRows, results_of(p, 128)}).jobs() <= sms / 2;
}

}  // namespace

Plan make_plan(const Call& call, const DeviceFacts& card) {
  const Params& p = call.params;
  const Sms sms = sms_of(call, card);
  Plan plan = !suits_hopper(call, card) ? plan_general(p, sms)
              : is_narrow(p, sms.all)   ? plan_narrow(p, sms)
                                        : plan_wide(p, sms);
  plan.stores_pieces = stores_pieces(p);
  plan.capped = sms.capped();
  return plan;
}

Plan plan_copy(const Copy& copy, const Call& call, const DeviceFacts& card) {
  const Sms sms = sms_of(call, card);
  const Sides span{kCopyRows, kCopyBytes / dtype_size(copy.to.dtype)};
  const Schedule s{
      .span = span,
      .grid = {ceil_div(copy.to.rows, span.left), ceil_div(copy.to.columns, span.right)}};
  return {.capped = sms.capped(), .schedule = confine(s, 1, sms.capped() ? sms.allowed : s.jobs())};
}

}  // namespace dropforge::dense
