// The launch shapes of the top-k on CUDA.
#pragma once

#include "core/device.h"
#include "core/integers.h"

namespace dropforge::sparse::cuda {

/// The most keys of a row that one warp takes.
constexpr int kShortRow = 1024;

/// A longer row is cut into runs of so many keys, which in fp32 are a sector of memory.
constexpr int kRun = 8;
constexpr int kMostThreads = 1024;
constexpr int kMostBlocks = 8;

// A block's shared memory.
constexpr int kFixedBytes = 17 * 1024;
constexpr int kRunBytes = 4 * kRun + 2;  ///< its merits, and its number
constexpr int kWinnerBytes = 2;

/// All that any card since sm_80 has, and on Hopper as much as leaves the L1 room for the loads in
/// flight.
constexpr int most_shared_bytes(const DeviceFacts& card) {
  return (card.compute_capability == 90 ? 195 : 99) * 1024;
}

/// How many runs may be left after sifting. A few too many cost less than one more digit would.
constexpr int most_sifted(int wanted) { return wanted + wanted / 2; }

/// Sifting's own passes cost a block about as much as selecting among so many runs.
constexpr int kSiftingCost = 1024;

struct LongRowPlan {
  int blocks = 1;  ///< that share a row, as a cluster
  Divisor by_blocks;
  int threads = 0;
  int capacity = 0;  ///< runs that a block can hold; a multiple of kRun
  int shared_bytes = 0;

  /// Each block's part of a row's runs; a multiple of kRun too.
  [[nodiscard]] constexpr int share(int runs) const {
    return ((runs + blocks - 1) / by_blocks + kRun - 1) & -kRun;
  }

  [[nodiscard]] constexpr bool repays_sifting(int runs, int wanted) const {
    return runs - most_sifted(wanted) > blocks * kSiftingCost;
  }
};

LongRowPlan plan_long_rows(int rows, int keys, int k, const DeviceFacts& card);

}  // namespace dropforge::sparse::cuda
