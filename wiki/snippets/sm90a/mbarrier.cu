// Each thread sums its point's distances from its block's keys, and each warp skips the tiles of
// keys that its mask leaves out, as in block-sparse attention. A buffer goes back to the producer
// at a barrier where all wait, or at an mbarrier where only the producer does.

#include "core/warp.cuh"
#include "harness.h"
#include "sm90/signal.cuh"
#include "sm90/tma.cuh"

namespace snippets::mbarrier {

using namespace dropforge;
using namespace dropforge::sm90;

constexpr int kWarps = 4, kPoints = kWarps * kWarpSize, kThreads = kPoints + kWarpSize;
constexpr int kTile = 256, kSteps = 64, kStages = 8;

template <bool kMbarrier>
__global__ void distances(const float* points, const float* keys, const uint64_t* masks,
                          float* sums) {
  __shared__ alignas(16) float tiles[kStages][kTile];
  __shared__ Signal<kStages> full, empty;
  full.init(threadIdx.x, 1);
  empty.init(threadIdx.x, kPoints);
  publish_tiles();
  __syncthreads();

  const int warp = uniform_warp();
  if (warp == kWarps) {
    keys += blockIdx.x * kSteps * kTile;
    for (int step = 0; step < kSteps; ++step) {
      if (step >= kStages) kMbarrier ? empty.wait(step - kStages) : sync_threads<kThreads>(1);
      if (elect_one()) {
        full.arrive_expecting(step, sizeof(tiles[0]));
        load_bytes(tiles[step % kStages], keys + step * kTile, sizeof(tiles[0]),
                   full.barrier(step));
      }
    }
    return;
  }

  const float point = points[blockIdx.x * kPoints + threadIdx.x];
  const uint64_t mask = masks[blockIdx.x * kWarps + warp];
  float sum = 0;
  for (int step = 0; step < kSteps; ++step) {
    full.wait(step);
    if (mask >> step & 1) {
      for (const float key : tiles[step % kStages]) sum += fabsf(point - key);
    }
    publish_tiles();  // The reads end before TMA writes here again.
    if (step + kStages < kSteps) kMbarrier ? empty.arrive(step) : sync_threads<kThreads>(1);
  }
  sums[blockIdx.x * kPoints + threadIdx.x] = sum;
}

void run_with(const std::string& name, uint64_t (*draw_mask)()) {
  const int blocks = multiprocessors();
  Trial trial;
  const auto points = trial.random<float>(blocks * kPoints);
  const auto keys = trial.random<float>(blocks * kSteps * kTile);
  const auto masks = trial.input<uint64_t>(blocks * kWarps, draw_mask);
  const auto sums = trial.output<float>(blocks * kPoints, 1e-4, [&](size_t i) {
    double sum = 0;
    for (int step = 0; step < kSteps; ++step) {
      if ((masks.host[i / kWarpSize] >> step & 1) == 0) continue;
      const auto tile = keys.host.subspan((i / kPoints * kSteps + step) * kTile, kTile);
      for (const float key : tile) sum += fabsf(points.host[i] - key);
    }
    return sum;
  });
  const auto launch = [&](auto kernel) {
    kernel<<<blocks, kThreads>>>(points.device(), keys.device(), masks.device(), sums.device());
  };
  trial.run(name + ", bar.sync", [&] { launch(distances<false>); });
  trial.run(name + ", mbarrier", [&] { launch(distances<true>); });
}

void run() {
  run_with("half the tiles", [] { return uint64_t{random_bits()} << 32 | random_bits(); });
  run_with("every tile", [] { return ~uint64_t{0}; });
}

const Program program("mbarrier", run);

}  // namespace snippets::mbarrier
