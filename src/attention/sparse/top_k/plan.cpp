#include "attention/sparse/top_k/plan.h"

#include <algorithm>
#include <bit>

#include "core/clusters.h"

namespace dropforge::sparse::cuda {
namespace {

constexpr int kLeastThreads = 128;
constexpr int kReservedBytes = 1024;  ///< by the card, for each block
/// Fewer runs than this do not repay a block the cluster's barriers.
constexpr int kLeastShare = 512;

/// A block has no more winners than k, and no more than it holds keys.
int bytes_for(int capacity, int k) {
  return kFixedBytes + capacity * kRunBytes + std::min(k, capacity * kRun) * kWinnerBytes;
}

int capacity_of(int bytes, int k) {
  const int free = bytes - kFixedBytes;
  const int runs =
      std::max((free - k * kWinnerBytes) / kRunBytes, free / (kRunBytes + kRun * kWinnerBytes));
  return runs & -kRun;
}

/// Room for all of a share, or else for its runs' best merits and then for the sifted runs.
int capacity_for(int share, int sifted) {
  return ceil_div(std::min(share, std::max(share / kRun, sifted)), kRun) * kRun;
}

}  // namespace

LongRowPlan plan_long_rows(int rows, int keys, int k, const DeviceFacts& card) {
  k = std::min(k, keys);
  const int runs = ceil_div(keys + kRun - 1, kRun);  // wherever in a run the row starts
  const int sms = card.multiprocessors, sm_bytes = most_shared_bytes(card) + kReservedBytes;
  const auto room = [&](int to_an_sm) {
    return capacity_of(sm_bytes / to_an_sm - kReservedBytes, k);
  };

  LongRowPlan plan;
  const auto needed = [&] { return capacity_for(plan.share(runs), k); };
  while (card.compute_capability == 90 && plan.blocks < kMostBlocks) {
    const int more = plan.blocks + 1;
    const bool idle = rows <= resident_clusters(more, 1, sms) && runs / more >= kLeastShare;
    if (!idle && needed() <= room(1)) break;
    plan.blocks = more;
    plan.by_blocks = Divisor(more);
  }

  // Where blocks queue, an SM takes two or more, so that one reads while another selects.
  const bool queue = rows > sms / plan.blocks;
  const int share = plan.share(runs);
  const int ideal = plan.repays_sifting(runs, k) ? capacity_for(share, most_sifted(k)) : share;
  plan.capacity = std::min(ideal, room(queue && needed() <= room(2) ? 2 : 1));
  plan.shared_bytes = bytes_for(plan.capacity, k);
  const int to_an_sm = queue ? sm_bytes / (plan.shared_bytes + kReservedBytes) : 1;
  const int threads = std::bit_floor<unsigned>(std::min(kMostThreads / to_an_sm, share));
  plan.threads = std::max(threads, kLeastThreads);
  return plan;
}

}  // namespace dropforge::sparse::cuda
