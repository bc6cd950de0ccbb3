// H[m, n] = silu(X G^T) * (X U^T) in bf16, for X[m, 256] and G, U[n, 256]. The two products go
// through memory to a second kernel, or are combined while they are in registers.

#include "core/warp.cuh"
#include "harness.h"
#include "sm90/signal.cuh"
#include "sm90/tma.cuh"
#include "sm90/wgmma.cuh"

namespace snippets::epilogue_fusion {

using namespace dropforge;
using namespace dropforge::sm90;

constexpr int kDepth = 4;  // tiles along k

struct Shared {
  Tile x[kDepth], gate[kDepth], up[kDepth];
  Tile out[2];
  Signal<1> loaded;
};

struct Problem {
  TileMap x, gate, up;
  TileMap h, second;
};

__device__ float silu(float x) { return __fdividef(x, 1.0F + __expf(-x)); }

__device__ void stage(Tile& tile, const float (&d)[32]) {
  uint32_t rounded[16];
  to_operand<bf16>(d, rounded);
  for (int i = 0; i < 4; ++i) {  // stmatrix
    store_block(tile.block(threadIdx.x / 32 * 16, 16 * i, threadIdx.x % 32), rounded + 4 * i);
  }
}

template <bool kFused>
__global__ void __launch_bounds__(kWarpgroupSize) project(const __grid_constant__ Problem p) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const int warp = uniform_warp();
  const int row = blockIdx.y * Tile::kSide, column = blockIdx.x * Tile::kSide;
  shared.loaded.init(threadIdx.x, 1);
  publish_tiles();
  __syncthreads();

  if (warp == 0 && elect_one()) {
    uint64_t* barrier = shared.loaded.barrier(0);
    shared.loaded.arrive_expecting(0, 3 * kDepth * sizeof(Tile));
    for (int i = 0; i < kDepth; ++i) {
      load_tile(shared.x[i], {p.x, i * Tile::kSide, row, 0, 0}, barrier);
      load_tile(shared.gate[i], {p.gate, i * Tile::kSide, column, 0, 0}, barrier);
      load_tile(shared.up[i], {p.up, i * Tile::kSide, column, 0, 0}, barrier);
    }
  }

  float gate[32], up[32];
  shared.loaded.wait(0);
  wgmma_begin();
  wgmma_nt<bf16, 4 * kDepth>(gate, Operand(shared.x), Operand(shared.gate));
  wgmma_nt<bf16, 4 * kDepth>(up, Operand(shared.x), Operand(shared.up));
  wgmma_commit();
  wgmma_wait<0>(gate, up);

  if constexpr (kFused) {
    // Accumulators of one shape have one layout, so a gate and its partner are in the same thread.
    for (int i = 0; i < 32; ++i) up[i] *= silu(gate[i]);
  } else {
    stage(shared.out[1], gate);
  }
  stage(shared.out[0], up);
  publish_tiles();  // fence.proxy.async, by every thread that wrote
  __syncthreads();
  if (warp == 0 && elect_one()) {
    store_tile({p.h, column, row, 0, 0}, shared.out[0]);  // clipped at the matrix's edges
    if (!kFused) store_tile({p.second, column, row, 0, 0}, shared.out[1]);
    await_stores();
  }
}

__global__ void activate(const uint4* gates, uint4* h) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  const auto pair = [](uint32_t gate_bits, uint32_t up_bits) {
    const float2 gate = unpack<bf16>(gate_bits), up = unpack<bf16>(up_bits);
    return pack<bf16>(silu(gate.x) * up.x, silu(gate.y) * up.y);
  };
  const uint4 g = gates[i], u = h[i];
  h[i] = {pair(g.x, u.x), pair(g.y, u.y), pair(g.z, u.z), pair(g.w, u.w)};
}

void run() {
  constexpr int m = 8192, n = 2048, k = kDepth * Tile::kSide;
  Trial trial;
  const auto x = trial.random<bf16>(m * k);
  const auto g = trial.random<bf16>(n * k, -0.25, 0.25), u = trial.random<bf16>(n * k, -0.25, 0.25);
  const auto gates = trial.workspace<bf16>(m * n);
  const auto h = trial.output<bf16>(m * n, 1.3e-2, [&](size_t i) {  // Unfused, it rounds thrice.
    double gate = 0, up = 0;
    for (int j = 0; j < k; ++j) {
      gate += float(x.host[i / n * k + j]) * float(g.host[i % n * k + j]);
      up += float(x.host[i / n * k + j]) * float(u.host[i % n * k + j]);
    }
    return gate / (1 + exp(-gate)) * up;
  });
  const auto launch = [&](auto kernel) {
    const auto map = [](const Array<bf16>& matrix, int rows, int width) {
      return make_tile_map(matrix.device(), sizeof(bf16), {width, rows, 1, 1},
                           {width, width, width});
    };
    const Problem p{map(x, m, k), map(g, n, k), map(u, n, k), map(h, m, n), map(gates, m, n)};
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared));
    kernel<<<dim3(n / Tile::kSide, m / Tile::kSide), kWarpgroupSize, sizeof(Shared)>>>(p);
  };
  trial.run("a second kernel", [&] {
    launch(project<false>);
    activate<<<m * n / 8 / 256, 256>>>(gates.device<uint4>(), h.device<uint4>());
  });
  trial.run("fused", [&] { launch(project<true>); });
}

const Program program("epilogue_fusion", run);

}  // namespace snippets::epilogue_fusion
