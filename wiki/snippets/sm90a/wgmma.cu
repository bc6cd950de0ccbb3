// The GEMM without wgmma: each of the eight consumer warps takes 64 x 64 of the tile, and feeds
// mma.sync from registers.

#include "gemm.cuh"

namespace snippets::wgmma {

using namespace gemm;

constexpr uint32_t kStages = 4;

/// D[16, 8] += A[16, 16] B[8, 16]^T
__device__ void mma(float* d, const uint32_t (&a)[4], uint32_t b_low, uint32_t b_high) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high));
}

/// D[64, 64] += A B^T
__device__ void multiply(float (&d)[4][32], const Tile& a_tile, const Tile& b_tile) {
  const int lane = threadIdx.x % kWarpSize;
#pragma unroll
  for (int k = 0; k < Tile::kSide; k += 16) {
    uint32_t a[4][4], b[4][4];
    for (int i = 0; i < 4; ++i) load_block(a[i], a_tile.block(16 * i, k, lane));  // ldmatrix
    for (int j = 0; j < 4; ++j) load_block(b[j], b_tile.block(16 * j, k, lane));
    for (int i = 0; i < 4; ++i) {
      for (int j = 0; j < 8; ++j) mma(d[i] + 4 * j, a[i], b[j / 2][j % 2], b[j / 2][j % 2 + 2]);
    }
  }
}

__device__ void consume_by_warps(const Problem& p, Ring<kStages>& ring, int warp) {
  const int top = warp / 4 * 64, left = warp % 4 * 64;
  uint32_t step = 0;
  for_each_tile(p, [&](int2 corner) {
    float d[4][32] = {};
    for (int k = 0; k < p.k; k += Tile::kSide, ++step) {
      const Stage& stage = ring.stages[step % kStages];
      ring.full.wait(step);
      multiply(d, stage.a[top / 64], stage.b[left / 64]);
      publish_tiles();  // Or the arrival can pass the last ldmatrix, and TMA overwrite its rows.
      ring.empty.arrive(step);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) store(p, d[i], corner.x + top + 16 * i, corner.y + left);
  });
}

__global__ void __launch_bounds__(kThreads, 1) without_wgmma(const __grid_constant__ Problem p) {
  auto& ring = make_ring<kStages>();
  const int warp = uniform_warp();
  if (warp < 4 * kConsumers) {
    take_registers<232>();
    consume_by_warps(p, ring, warp);
  } else {
    give_up_registers<40>();
    if (warp == 4 * kConsumers && elect_one()) produce(p, ring);
  }
}

void run() {
  Product product(4096, 4096, 4096);
  product.run("mma.sync", [&] { product.launch<kStages>(without_wgmma); });
  product.run("wgmma", [&] { product.launch<kStages>(kernel<kStages>); });
}

const Program program("wgmma", run);

}  // namespace snippets::wgmma
