// The GEMM without TMA: the producer's 128 threads copy 16 bytes at a time by cp.async, and work
// out the addresses and the swizzle themselves.

#include <cuda_pipeline.h>

#include "gemm.cuh"

namespace snippets::tma {

using namespace gemm;

constexpr uint32_t kStages = 4;
constexpr uint32_t kInFlight = 1;  // stages

/// Starts to copy rows of 64 values, which are `stride` apart.
template <int kTiles>
__device__ void copy(Tile (&to)[kTiles], const bf16* from, int64_t stride) {
  const int thread = threadIdx.x % kWarpgroupSize, column = thread % 8 * 8;
#pragma unroll
  for (int i = 0; i < 4 * kTiles; ++i) {
    const int row = 16 * (i % 4) + thread / 8;
    __pipeline_memcpy_async(to[i / 4].bytes + Tile::offset(row, column),
                            from + (i / 4 * 64 + row) * stride + column, 16);
  }
}

__device__ void produce_by_hand(const Problem& p, Ring<kStages>& ring, const bf16* a,
                                const bf16* b) {
  uint32_t step = 0;
  const auto end_step = [&] {  // Hands over the oldest stage in flight.
    __pipeline_commit();
    __pipeline_wait_prior(kInFlight);
    publish_tiles();
    if (step >= kInFlight) ring.full.arrive(step - kInFlight);
    ++step;
  };
  for_each_tile(p, [&](int2 corner) {
    for (int k = 0; k < p.k; k += Tile::kSide) {
      Stage& stage = ring.stages[step % kStages];
      ring.empty.wait(step - kStages);
      copy(stage.a, a + int64_t{corner.x} * p.k + k, p.k);
      copy(stage.b, b + int64_t{corner.y} * p.k + k, p.k);
      end_step();
    }
  });
  for (uint32_t i = 0; i < kInFlight; ++i) end_step();
}

__global__ void __launch_bounds__(kThreads, 1)
    without_tma(const __grid_constant__ Problem p, bf16* a, bf16* b) {
  auto& ring = make_ring<kStages>(kWarpgroupSize);
  if (uniform_warp() < 4 * kConsumers) {
    take_registers<200>();
    consume(p, ring);
  } else {
    give_up_registers<104>();
    produce_by_hand(p, ring, a, b);
  }
}

void run() {
  Product product(4096, 4096, 4096);
  product.run("cp.async", [&] {
    product.launch<kStages>(without_tma, {}, product.a.device(), product.b.device());
  });
  product.run("TMA", [&] { product.launch<kStages>(kernel<kStages>); });
}

const Program program("tma", run);

}  // namespace snippets::tma
