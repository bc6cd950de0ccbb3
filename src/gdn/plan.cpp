#include "gdn/plan.h"

#include <algorithm>
#include <climits>
#include <cstdint>

#include "core/carver.h"
#include "core/dtype.h"

namespace dropforge::gdn {
namespace {

/// In a batch of at most this many chunks, no order of the jobs is much worse than another.
constexpr int kEvenEnoughChunks = 8;

/// Whether a tensor can be moved `bytes` at a time, by TMA too.
bool movable(const void* data, DType dtype, int bytes,
             std::initializer_list<std::int64_t> strides) {
  constexpr std::int64_t kMaxStride = std::int64_t{1} << 32;
  return reinterpret_cast<std::uintptr_t>(data) % bytes == 0 &&
         std::all_of(strides.begin(), strides.end(), [&](std::int64_t stride) {
           return stride <= kMaxStride && stride * dtype_size(dtype) % bytes == 0;
         });
}

bool movable(const Pool& pool, int bytes) {
  return pool.data == nullptr || (pool.slots <= INT_MAX &&
                                  movable(pool.data, pool.dtype, bytes,
                                          {pool.slot_stride, pool.head_stride, line_stride(pool)}));
}

bool movable_rows(const Params& p, int bytes) {
  const auto rows = {p.q, p.k, p.v, p.out};
  return std::all_of(rows.begin(), rows.end(), [&](const Rows& r) {
    return movable(r.data, p.dtype, bytes, {r.token_stride, r.head_stride});
  });
}

bool tuned_shape(const Params& p) {
  // Kernels count records, and up to a few parts of each head of each span, in an int.
  const std::int64_t places = std::int64_t{p.tokens} / kChunk + p.sequences + kGaps;
  const bool countable = places * p.value_heads < INT_MAX / 8;
  return p.backend == Backend::kAuto && p.dtype != DType::kFloat32 && countable &&
         p.key_size == kTunedHeadSize && p.value_size == kTunedHeadSize;
}

bool has_unit_keys(const Params& p) { return p.l2_norm && p.dtype == DType::kFloat16; }

Board carve(const Params& p, const ChunkedPlan& plan, Carver& carver) {
  Board board;
  const bool solves = plan.solve_blocks > 0;
  if (solves)
    board.records = carver.take<Record>(std::int64_t{first_place(p.tokens)} * p.value_heads);
  if (plan.relayed) board.turns = carver.take<int>(plan.solvers());
  if (solves && has_unit_keys(p)) {
    const std::int64_t row = std::int64_t{p.key_heads} * kTunedHeadSize;
    board.unit_keys = {carver.take<std::uint16_t>(p.tokens * row), row, kTunedHeadSize};
  }
  if (plan.scheduled) {
    board.queue = carver.take<Board::Queue>(1);
    board.summaries = carver.take<Summary>(max_summaries(plan.chain_blocks));
    board.jobs = carver.take<Job>(max_jobs(p, plan.chain_blocks));
  }
  return board;
}

int longest_chunks(const Params& p) {
  return ceil_div(p.offsets.data == nullptr ? p.uniform_length : p.tokens, kChunk);
}

/// Solving ahead pays where the card would otherwise stand a fifth idle: behind a sequence of 5/4
/// of an SM's share, or in a thin last wave of jobs.
LongRule long_rule(const Params& p, int sms) {
  const int pairs = p.sequences * p.value_heads;
  const bool thin_wave = pairs > sms && 5 * pairs < 4 * ceil_div(pairs, sms) * sms;
  return {std::int64_t{4} * kChunk * sms, thin_wave ? 0 : std::int64_t{5} * p.value_heads};
}

/// Offsets may give one sequence all the tokens in use, however few those are.
bool can_have_long(const Params& p, const LongRule& rule) {
  return rule.holds(longest_chunks(p), p.offsets.data == nullptr ? p.tokens : 0);
}

/// A relay hides the solving, if the SMs beside the chain keep up. Lanes must wait for it.
bool relay_pays(const Params& p, int sms, std::int64_t in_lanes) {
  const int chunks = longest_chunks(p);
  const std::int64_t records = std::int64_t{chunks} * p.value_heads;
  const std::int64_t in_halves = halves_cost(chunks);
  const std::int64_t relay = std::max(in_halves - chunks * (cost::kHalfChunk - cost::kRelayedChunk),
                                      records * cost::kRelayedRecord / (sms - 2 * p.value_heads));
  const std::int64_t chain = in_lanes < in_halves ? in_lanes - cost::kRelay : in_halves;
  return relay < chain + records * cost::kRecord / sms;
}

void plan_chain(const Params& p, int sms, ChunkedPlan& plan) {
  const int longest = longest_chunks(p);
  const int pairs = p.sequences * p.value_heads;
  plan.parts = 2 * pairs <= sms ? 2 : 1;
  const bool can_be_uneven =
      p.offsets.data != nullptr && plan.parts == 1 && longest > kEvenEnoughChunks;

  // Lanes pay most when one sequence has all the tokens. A uniform batch has known lengths.
  const std::int64_t total = whole_cost(longest) * (p.offsets.data == nullptr ? p.sequences : 1);
  const int lanes = can_have_long(p, plan.long_rule) ? lanes_for(p, longest, total, sms) : 1;
  const std::int64_t in_halves = halves_cost(longest);
  const std::int64_t in_lanes =
      lanes > 1 ? lanes_cost(longest, lanes) + cost::kSchedule : in_halves;
  plan.relayed = p.sequences == 1 && 2 * pairs < sms && can_have_long(p, plan.long_rule) &&
                 !has_unit_keys(p) && relay_pays(p, sms, in_lanes);
  plan.scheduled = !plan.relayed && (can_be_uneven || in_lanes < in_halves);
  plan.chain_blocks = plan.scheduled ? sms : std::min(pairs * plan.parts, sms);
}

void plan_solve(const Params& p, int sms, ChunkedPlan& plan) {
  if (!can_have_long(p, plan.long_rule)) return;
  int blocks = sms - (plan.relayed ? plan.chain_blocks : plan.scheduled ? 1 : 0);
  const int records = ceil_div(p.tokens, kChunk) * p.value_heads;
  const int each = cost::kLoneRecord + (p.l2_norm ? cost::kNorms : 0);
  const int enough = p.value_heads * each / (cost::kRelayedChunk - 1);
  const bool keeps_up = plan.relayed && enough <= blocks;
  // Solvers that ran far ahead of a relay's chain would push its records out of the L2.
  if (keeps_up && !plan.fits_cache) blocks = std::max(enough, blocks / 2);
  // Sharing a product saves work but lengthens a turn, so it waits until solvers are scarce.
  for (int heads = 2; heads <= kMaxHeadsPerSolve && !keeps_up; ++heads) {
    const bool divides = p.value_heads / p.key_heads % heads == 0;
    if (divides && records / plan.heads_per_solve > blocks * kSolversPerBlock)
      plan.heads_per_solve = heads;
  }
  const int spare = (p.sequences - 1) * p.value_heads;  // for partial chunks
  plan.solve_blocks = std::min((records + spare) / plan.heads_per_solve, blocks);
  plan.staggered = plan.relayed || records / plan.heads_per_solve > 2 * plan.solvers();
}

}  // namespace

bool fits_chunked(const Params& p, const DeviceFacts& device) {
  constexpr int kCopyBytes = 16;
  return device.compute_capability == 90 && p.tokens > 0 && p.sequences > 0 && tuned_shape(p) &&
         has_plain_tokens(p) && !has_drafts(p) && movable_rows(p, kCopyBytes) &&
         movable(p.source, kCopyBytes) && movable(p.target, kCopyBytes) &&
         movable(p.checkpoints.pool, kCopyBytes);
}

bool fits_tiles(const Params& p) {
  const Pool& source = p.source;
  const auto fits = [&](const Pool& pool) {
    const bool alike =
        pool.dtype == source.dtype && (pool.key_stride == 1) == (source.key_stride == 1);
    return pool.data == nullptr || (alike && movable(pool, 4 * dtype_size(pool.dtype)));
  };
  return tuned_shape(p) && p.update_rule == UpdateRule::kDelta && source.data != nullptr &&
         movable_rows(p, 4 * dtype_size(p.dtype)) && fits(source) && fits(p.target) &&
         fits(p.drafts.pool);
}

bool fits_verify(const Params& p) {
  // Each block reads the offsets before its own, which past this many outweighs its state.
  constexpr int kMaxOffsets = 1 << 16;
  return fits_tiles(p) && (p.offsets.data == nullptr || p.sequences <= kMaxOffsets);
}

bool fits_decode(const Params& p) {
  constexpr int kMaxGridRows = 65535;
  return fits_tiles(p) && p.journal.capacity == 0 && p.sequences <= kMaxGridRows;
}

ChunkedPlan plan_chunked(const Params& p, const DeviceFacts& device) {
  const std::int64_t rows = std::int64_t{p.tokens} * (2 * p.key_heads + p.value_heads);
  ChunkedPlan plan;
  plan.long_rule = long_rule(p, device.multiprocessors);
  plan.group = p.value_heads / p.key_heads;
  plan.fits_cache = rows * kTunedHeadSize * dtype_size(p.dtype) <= device.l2_bytes;
  plan_chain(p, device.multiprocessors, plan);
  plan_solve(p, device.multiprocessors, plan);
  return plan;
}

std::size_t workspace_bytes(const Params& p, const ChunkedPlan& plan) {
  Carver carver(nullptr);
  carve(p, plan, carver);
  return carver.measured_bytes();
}

Board place_board(const Params& p, const ChunkedPlan& plan, void* workspace) {
  Carver carver(workspace);
  return carve(p, plan, carver);
}

}  // namespace dropforge::gdn
