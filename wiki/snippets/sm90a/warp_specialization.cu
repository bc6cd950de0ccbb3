// The GEMM without a producer: a consumer's thread starts the loads, between its products. Both
// kernels get a block for each tile, so that only the roles differ.

#include "gemm.cuh"

namespace snippets::warp_specialization {

using namespace gemm;

constexpr uint32_t kStages = 4;

__global__ void __launch_bounds__(kThreads, 1) one_role(const __grid_constant__ Problem p) {
  auto& ring = make_ring<kStages>();
  const int2 corner = tile_corner(blockIdx.x, p.m / kRows, p.n / kColumns, p.band);
  const int warp = uniform_warp();
  int next = 0;
  const auto load_next = [&] {  // Its warp, and so its warpgroup, waits for the stage to be empty.
    const int k = next * Tile::kSide;
    if (warp == 0 && k < p.k && elect_one()) load_stage(p, ring, next, corner, k);
    ++next;
  };
  while (next < kStages - 1) load_next();
  uint32_t step = 0;
  multiply_tile(p, ring, step, corner, load_next);
}

void run() {
  Product product(4096, 4096, 4096);
  const int blocks = product.tiles();
  product.run("the consumers load", [&] {
    product.launch<kStages>(one_role, {blocks, kConsumers * kWarpgroupSize});
  });
  product.run("a producer loads", [&] { product.launch<kStages>(kernel<kStages>, {blocks}); });
}

const Program program("warp_specialization", run);

}  // namespace snippets::warp_specialization
