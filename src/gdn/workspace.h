// What chunked prefill's solve kernel leaves for its chain kernel, and blocks for one another.
#pragma once

#include <cstdint>

#include "gdn/params.h"
#include "gdn/schedule.h"

namespace dropforge::gdn {

/// The K and V of the chunked and decode kernels.
constexpr int kTunedHeadSize = 128;

// The types below are images of shared memory, which kernels index as plain arrays.
// NOLINTBEGIN(modernize-avoid-c-arrays)

/// A lower-triangular 64 x 64 operand without its upper right quarter: slices of 32 rows by 16
/// columns, two for the upper rows and four for the lower. A slice is 8 x 8 matrices, down first.
struct Triangle {
  std::uint16_t slices[6][32 * 16];
};

/// One chunk of one value head. G is the running sum of log2 decay; rq and rk normalise q and k.
struct alignas(128) Record {
  Triangle inverse;      ///< (I + M)^-1 - I
  Triangle scores;       ///< P
  float recall[kChunk];  ///< -2^G rk
  float read[kChunk];    ///< 2^G rq scale
  float write[kChunk];   ///< 2^(G_last - G) beta rk
  float decay;           ///< 2^G_last

  /// Where a token's factors are. Of each 16, a lane's accumulators hold tokens 2t, 2t + 1, 2t + 8
  /// and 2t + 9, and it finds those side by side.
  static DROPFORGE_HOST_DEVICE int position(int token) {
    return token / 16 * 16 + token % 8 / 2 * 4 + token % 16 / 8 * 2 + token % 2;
  }
};

/// What one lane leaves for the lanes after it, for one head. A's diagonal stays out of the 16-bit
/// product, so a state is rounded only as far as the segment mixes it: hardly at all where the
/// segment keeps it, or forgets it.
struct alignas(128) Summary {
  static constexpr int kElements = kTunedHeadSize * kTunedHeadSize;

  std::uint16_t transition[kElements];  ///< the rest of A, as 8 x 8 matrices, across first
  float carry[kElements];               ///< E, as it will lie in registers
  float diagonal[kTunedHeadSize];
  int arrivals;  ///< warps that have written their part
};

// NOLINTEND(modernize-avoid-c-arrays)

/// The parts of the workspace. Those that a call does not need are null.
struct Board {
  static constexpr int kInTurn = -1;  ///< There are no jobs: blocks take the spans in turn.

  struct Queue {
    int next_ticket;  ///< ticket t is job t / HV for head t % HV
    int tickets;      ///< or kInTurn
  };

  Record* records = nullptr;  ///< [places, HV]
  /// In fp16, the keys of long sequences as the solver has normalised them.
  Rows unit_keys;
  int* turns = nullptr;  ///< in a relay, how many items each solver has finished
  Queue* queue = nullptr;
  Summary* summaries = nullptr;  ///< [lanes, HV]
  Job* jobs = nullptr;           ///< in the order in which to start them
};

}  // namespace dropforge::gdn
