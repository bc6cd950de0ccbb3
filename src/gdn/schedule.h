// How the chunked kernel's work is cut into jobs. The rules are shared by the host, which tests
// them, and the kernel that applies them to the lengths on the device.
//
// A head's chunks are serial, so a sequence that outlasts the others leaves SMs idle. One that is
// well over an SM's share of the batch counts as long: its chunks are solved ahead, by all SMs.
// The others solve their own, which moves the fewest bytes. A long sequence then gets SMs in
// proportion to its length, and uses them in one of three ways:
//
//   whole    one SM per head, like a short sequence
//   halves   two, each with 64 of the state's value rows
//   lanes    2 L, with the sequence cut into L + 1 segments. A segment acts on the
//            state as S -> S A + E. First, lane 0 runs segment 0 while lanes 1..L-1 find A and E of
//            their own segments. Then lane l folds these into its start and runs segment l + 1.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "core/host_device.h"
#include "core/integers.h"
#include "gdn/sequence.h"

namespace dropforge::gdn {

constexpr int kChunk = 64;

/// Below this, solving ahead does not repay its kernel.
constexpr int kMinLongChunks = 8;

/// A long sequence's chunks have the places in the workspace from this one on, so finding them
/// needs no sum over the sequences before it. The slack holds its last, partial chunk.
DROPFORGE_HOST_DEVICE int first_place(int begin) {
  return begin / (kChunk - kChunk / kMinLongChunks);
}

/// An SM's time for each kind of work, in units of 0.1 us on an H200.
namespace cost {
constexpr int kWholeChunk = 27;  ///< solving included
constexpr int kHalfChunk = 10;   ///< also a chunk of A or of E
constexpr int kRecord = 11;      ///< solving a chunk ahead
// In a relay, fewer SMs share the memory.
constexpr int kRelayedChunk = 9;
constexpr int kRelayedRecord = 9;
constexpr int kLoneRecord = 13;  ///< sharing no product with other heads
constexpr int kNorms = 4;        ///< of its q and k
constexpr int kRelay = 40;       ///< what its first records take longer
constexpr int kFold = 9;
constexpr int kJob = 25;       ///< moving the state in and out
constexpr int kHandOver = 80;  ///< from a lane's first segment to its second
constexpr int kSchedule = 15;  ///< drawing the first ticket
constexpr int kSort = 30;      ///< writing the schedule, with no solving to hide it
}  // namespace cost

enum class JobKind : std::uint8_t {
  kWhole,
  kLowHalf,
  kHighHalf,
  kCarry,       ///< E: the segment's final state from a zero one
  kTransition,  ///< A: its final state from the identity, with v = 0
  kPadding,     ///< zeroes its output rows
};

constexpr int kNoLane = -1;
constexpr int kNoPlace = -1;

/// A run of tokens, which is done once for each value head.
struct alignas(16) Job {
  std::int64_t source;  ///< the slot to start from, or kNoSlot
  std::int64_t target;  ///< the slot to finish in, or kNoSlot
  int sequence;
  int begin;
  int end;
  int place;                ///< of its first chunk, or kNoPlace if the job solves its own
  std::int16_t first_lane;  ///< start from this lane's summary instead, or kNoLane,
  std::int16_t folds;       ///< and fold in the summaries of this many lanes after it
  std::int16_t lane;        ///< finish in this lane's summary instead, or kNoLane
  JobKind kind;
  bool continues = false;  ///< a leg that takes the state as the leg before left it
  bool saves = false;      ///< a leg whose target is a checkpoint's slot

  [[nodiscard]] DROPFORGE_HOST_DEVICE bool is_half() const {
    return kind == JobKind::kLowHalf || kind == JobKind::kHighHalf;
  }
  [[nodiscard]] DROPFORGE_HOST_DEVICE bool has_output() const {
    return kind == JobKind::kWhole || is_half();
  }
};

DROPFORGE_HOST_DEVICE int chunks_of(const Sequence& s) { return ceil_div(s.end - s.begin, kChunk); }

/// Says which sequences are long.
struct LongRule {
  std::int64_t per_chunk = 0;
  std::int64_t per_token = 0;

  /// Whether this many chunks are long in a batch of this many tokens.
  [[nodiscard]] DROPFORGE_HOST_DEVICE bool holds(int chunks, int tokens) const {
    return chunks >= kMinLongChunks && chunks * per_chunk >= tokens * per_token;
  }
  [[nodiscard]] DROPFORGE_HOST_DEVICE bool holds(const Sequence& s, int tokens) const {
    return s.slots.live && holds(chunks_of(s), tokens);
  }
};

/// The tokens that the sequences have, as far as the outer offsets tell. A captured graph's
/// buffers may be far larger.
DROPFORGE_HOST_DEVICE int tokens_in_use(const Params& p) {
  const int first = offset_at(p, 0);
  const int last = offset_at(p, p.sequences);
  return first >= 0 && last > first ? last - first : p.tokens;
}

/// Whether a span changes anything. An empty sequence may still have a state to copy, clear or
/// save.
DROPFORGE_HOST_DEVICE bool has_work(const Params& p, const Sequence& s) {
  if (s.end > s.begin) return true;
  const Pool& from = p.source;
  const Pool& to = p.target;
  const bool in_place = s.slots.source == s.slots.target && from.data == to.data &&
                        from.slot_stride == to.slot_stride && from.key_stride == to.key_stride;
  return s.slots.live && ((s.slots.target != kNoSlot && !in_place) || has_checkpoints(p));
}

DROPFORGE_HOST_DEVICE Job job_of(int n, const Sequence& s, bool is_long, JobKind kind) {
  if (!s.slots.live) kind = JobKind::kPadding;
  return {s.slots.source,
          s.slots.target,
          n,
          s.begin,
          s.end,
          is_long ? first_place(s.begin) : kNoPlace,
          kNoLane,
          0,
          kNoLane,
          kind};
}

DROPFORGE_HOST_DEVICE std::int64_t whole_cost(int chunks, int sequences = 1) {
  return std::int64_t{chunks} * cost::kWholeChunk + std::int64_t{sequences} * cost::kJob;
}

DROPFORGE_HOST_DEVICE std::int64_t halves_cost(int chunks) {
  return std::int64_t{chunks} * cost::kHalfChunk + cost::kJob;
}

DROPFORGE_HOST_DEVICE std::int64_t lanes_cost(int chunks, int lanes) {
  return halves_cost(2 * ceil_div(chunks, lanes + 1)) + cost::kHandOver + (lanes - 1) * cost::kFold;
}

/// How a long sequence is run: whole (0), in halves (1), or on this many lanes (2 and up).
/// `total_cost` sums whole_cost over the batch. The lanes of a batch never need more than `sms`.
DROPFORGE_HOST_DEVICE int lanes_for(int chunks, std::int64_t total_cost, int heads, int sms) {
  const std::int64_t own = whole_cost(chunks) * sms;
  const std::int64_t all = total_cost * heads;
  if (4 * own < 7 * all) return 0;
  if (own < 4 * all) return 1;
  // Past this many segments, another adds more folding than it takes off the length.
  const auto segments = static_cast<int>(
      std::sqrt(static_cast<float>(chunks) * (2.0F * cost::kHalfChunk / cost::kFold)));
  const int lanes = std::min(segments - 1, static_cast<int>(own / (2 * all)));
  return lanes > 1 && lanes_cost(chunks, lanes) < halves_cost(chunks) ? lanes : 1;
}

/// The same for a call. Where a sequence is cut depends on its batch, and changes its last bits.
DROPFORGE_HOST_DEVICE int lanes_for(const Params& p, int chunks, std::int64_t total_cost, int sms) {
  const int lanes = lanes_for(chunks, total_cost, p.value_heads, sms);
  return p.batch_invariant ? std::min(lanes, 1) : lanes;
}

DROPFORGE_HOST_DEVICE int max_summaries(int sms) { return sms / 2; }

/// The most tokens that one job of padding zeroes.
constexpr int kPaddingPerJob = 1024;

/// Whether the SMs can take a batch's sequences in turn, if none has more chunks than this: then
/// the best order would gain less than finding it costs.
DROPFORGE_HOST_DEVICE bool needs_no_schedule(const Params& p, const LongRule& rule, int chunks,
                                             int sms) {
  const int tokens = tokens_in_use(p);
  if (rule.holds(chunks, tokens) || p.tokens - tokens > kPaddingPerJob) return false;
  const int waves = ceil_div(p.sequences * p.value_heads, sms);
  const std::int64_t all = whole_cost(tokens / kChunk, p.sequences) * p.value_heads;
  return waves == 1 || (waves * whole_cost(chunks) - cost::kSort) * sms <= all;
}

/// Long sequences add at most two jobs per SM.
DROPFORGE_HOST_DEVICE std::int64_t max_jobs(const Params& p, int sms) {
  return std::int64_t{span_count(p)} + p.tokens / kPaddingPerJob + std::int64_t{2} * sms;
}

/// Job `part` (0 or 1) of `lane`'s `phase` (0 or 1), for sequence `n`, whose lanes
/// start at `first`.
DROPFORGE_HOST_DEVICE Job lane_job(int n, const Sequence& s, int first, int lanes, int lane,
                                   int phase, int part) {
  const int segment = lane + phase;
  const auto cut = [&](int i) {
    const int chunk = i * (chunks_of(s) / (lanes + 1)) + std::min(i, chunks_of(s) % (lanes + 1));
    return i > lanes ? s.end : s.begin + chunk * kChunk;
  };
  Job job = job_of(n, s, true, part == 0 ? JobKind::kLowHalf : JobKind::kHighHalf);
  job.begin = cut(segment);
  job.end = cut(segment + 1);
  job.place += (job.begin - s.begin) / kChunk;
  if (segment > 0) job.source = kNoSlot;
  if (segment < lanes) job.target = kNoSlot;
  if (phase == 0) {
    job.lane = static_cast<std::int16_t>(first + lane);
    if (lane > 0) job.kind = part == 0 ? JobKind::kCarry : JobKind::kTransition;
  } else {
    job.first_lane = static_cast<std::int16_t>(first);
    job.folds = static_cast<std::int16_t>(lane);
  }
  return job;
}

}  // namespace dropforge::gdn
