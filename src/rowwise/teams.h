// The skeleton of every row-wise operator. A call is a list of jobs, such as rows, and a team of
// threads does each: a few lanes of a warp or a whole block on a card, and one thread on the CPU.
//
// An operator is written once, for any team. It uses these of one:
//
//   rank, size   the thread's place in the team
//   Sum          the type in which a thread adds up its share of a row
//   await()      to be called before the job touches memory; what comes earlier is done while the
//                previous kernel ends
//   hint(p, n)   asks the L2 for n bytes, in aligned pieces; it may come before await
//   total(x)     the sum of x over the team, in a fixed order; at most once in a job
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "core/host_device.h"
#include "core/integers.h"
#include "rowwise/rows.h"

namespace dropforge::rowwise {

/// How a card does a call. It follows from the width and the layout, and never from the number of
/// rows.
struct Teams {
  static constexpr int kLanes = 32;
  static constexpr int kMostThreads = 1024;
  static constexpr int kSharedThreads = 128;  ///< of a block that several teams share

  struct Seat {
    unsigned job;  ///< The last block may have seats past the last job.
    int rank;
  };

  int jobs = 0;
  int size = 1;   ///< a power of two within a warp, or whole warps
  int shift = 0;  ///< from a thread's number to its team's in the block
  int per_block = kSharedThreads;

  /// The smallest teams, up to `most` threads, that hold `pieces` with `each` in a thread.
  static constexpr Teams holding(int jobs, std::int64_t pieces, int each, int most = kMostThreads) {
    const int wanted = std::clamp<std::int64_t>(ceil_div<std::int64_t>(pieces, each), 1, most);
    const int shift = std::bit_width<unsigned>(wanted - 1);
    if (wanted > kLanes) return {jobs, ceil_div(wanted, kLanes) * kLanes, shift, 1};
    return {jobs, 1 << shift, shift, kSharedThreads >> shift};
  }

  [[nodiscard]] constexpr int threads() const { return per_block * size; }
  [[nodiscard]] constexpr int blocks() const { return ceil_div(jobs, per_block); }
  [[nodiscard]] constexpr Seat seat(unsigned block, int thread) const {
    return {block * per_block + (thread >> shift), thread & ((1 << shift) - 1)};
  }
};

/// The CPU's team. Its share is the whole row, which is too long a sum for a float.
struct Alone {
  using Sum = double;
  static constexpr int rank = 0;
  static constexpr int size = 1;

  static void await() {}
  static void hint(const void* /*from*/, int /*bytes*/) {}

  template <class T>
  static T total(T x) {
    return x;
  }
};

/// A thread's share of the columns from `begin`: kCount pieces of N, with neighbouring threads on
/// neighbouring pieces. All of them are asked for before the first is used.
template <int N, int kCount, class Loaded>
class Batch {
 public:
  template <class Team, class Load>
  DROPFORGE_HOST_DEVICE Batch(const Team& team, int begin, int end, Load load)
      : first_(begin + team.rank * N), step_(team.size * N), end_(end) {
    DROPFORGE_UNROLL
    for (int k = 0; k < kCount; ++k) {
      if (column(k) < end_) held_[k] = load(column(k));
    }
  }

  /// Of the whole team.
  [[nodiscard]] DROPFORGE_HOST_DEVICE int columns() const { return kCount * step_; }

  template <class Use>
  DROPFORGE_HOST_DEVICE void each(Use use) const {
    DROPFORGE_UNROLL
    for (int k = 0; k < kCount; ++k) {
      if (column(k) < end_) use(column(k), held_[k]);
    }
  }

 private:
  [[nodiscard]] DROPFORGE_HOST_DEVICE int column(int k) const { return first_ + k * step_; }

  int first_, step_, end_;
  std::array<Loaded, kCount> held_{};
};

/// Calls use(column, load(column)) for the thread's pieces from `begin` to `end`, in rising order.
template <int N, int kCount, class Team, class Load, class Use>
DROPFORGE_HOST_DEVICE void sweep(const Team& team, int begin, int end, Load load, Use use) {
  DROPFORGE_KEEP_ROLLED
  for (; begin < end; begin += kCount * team.size * N) {
    Batch<N, kCount, decltype(load(0))>(team, begin, end, load).each(use);
  }
}

}  // namespace dropforge::rowwise
