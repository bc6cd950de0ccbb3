// Sorts a router's choices into tiles of rows that each belong to one expert, as a grouped GEMM
// wants them. A slot is token * top_k + choice, and one whose expert is out of range is dropped.
//
// It is one block of 1024 threads, for at most 1024 experts. `sorted` has room for
// slots + experts * (kTileRows - 1) entries, and `tile_experts` for one to each kTileRows of them.

#include <algorithm>
#include <cub/block/block_scan.cuh>

#include "harness.h"

namespace snippets::expert_tiles {

constexpr int kThreads = 1024, kTileRows = 16;

__global__ void __launch_bounds__(kThreads)
    sort_into_tiles(const unsigned* slot_experts, int slots, unsigned experts, int* sorted,
                    int* tile_experts, int* tile_count) {
  __shared__ int counts[kThreads], next[kThreads];
  const int thread = threadIdx.x;
  counts[thread] = 0;
  __syncthreads();
  for (int slot = thread; slot < slots; slot += kThreads)
    if (slot_experts[slot] < experts) atomicAdd(&counts[slot_experts[slot]], 1);
  __syncthreads();

  // Thread e lays out expert e.
  const int tiles = (counts[thread] + kTileRows - 1) / kTileRows;
  int first_tile, total;
  cub::BlockScan<int, kThreads>().ExclusiveSum(tiles, first_tile, total);
  for (int tile = 0; tile < tiles; ++tile) tile_experts[first_tile + tile] = thread;
  next[thread] = first_tile * kTileRows;
  for (int i = counts[thread]; i < tiles * kTileRows; ++i) sorted[next[thread] + i] = slots;
  if (thread == 0) *tile_count = total;
  __syncthreads();

  for (int slot = thread; slot < slots; slot += kThreads)
    if (slot_experts[slot] < experts) sorted[atomicAdd(&next[slot_experts[slot]], 1)] = slot;
}

void run() {
  constexpr int kSlots = 32768, kExperts = 256, kRoom = kSlots + kExperts * (kTileRows - 1);
  Trial trial;
  const auto experts = trial.input<unsigned>(kSlots, [] { return random_bits() % (kExperts + 8); });
  std::vector<std::vector<int>> rows(kExperts);
  for (int slot = 0; slot < kSlots; ++slot) {
    if (experts.host[slot] < kExperts) rows[experts.host[slot]].push_back(slot);
  }
  std::vector<int> owners;
  for (int expert = 0; expert < kExperts; ++expert) {
    while (rows[expert].size() % kTileRows != 0) rows[expert].push_back(kSlots);
    owners.insert(owners.end(), rows[expert].size() / kTileRows, expert);
  }

  const auto sorted = trial.output<int>(kRoom);
  const auto tile_experts =
      trial.output<int>(owners.size(), 0, [&](size_t i) { return owners[i]; });
  const auto tile_count = trial.output<int>(1, 0, [&](size_t) { return owners.size(); });
  trial.run("32768 slots, 256 experts", [&] {
    sort_into_tiles<<<1, kThreads>>>(experts.device(), kSlots, kExperts, sorted.device(),
                                     tile_experts.device(), tile_count.device());
  });
  auto next = sorted.host.begin();
  for (const auto& expected : rows) {  // The order within an expert is free.
    require(std::is_permutation(expected.begin(), expected.end(), next), "an expert's rows differ");
    next += expected.size();
  }
}

const Program program("expert_tiles", run);

}  // namespace snippets::expert_tiles
