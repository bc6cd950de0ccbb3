// C[m, n] = A[m, k] B[n, k]^T in bf16, as a persistent, warp-specialised kernel. m, n and k are
// multiples of 128, 256 and 64. Several programs each take one technique out of it.
#pragma once

#include "core/warp.cuh"
#include "harness.h"
#include "sm90/signal.cuh"
#include "sm90/tma.cuh"
#include "sm90/wgmma.cuh"

namespace snippets::gemm {

using namespace dropforge;
using namespace dropforge::sm90;

constexpr int kRows = 128, kColumns = 256;  // of an output tile
constexpr int kConsumers = 2;
constexpr int kThreads = (kConsumers + 1) * kWarpgroupSize;

struct Problem {
  TileMap a, b;
  bf16* c;
  int m, n, k;
  int band;
};

struct Stage {
  Tile a[2], b[4];  // 64 rows each, 64 deep
};

template <uint32_t kStages>
struct Ring {
  Stage stages[kStages];
  Signal<4> full, empty;  // A power of two, so that kStages need not be one.
};

/// A stage will be full when `loaders` threads have arrived.
template <uint32_t kStages>
__device__ Ring<kStages>& make_ring(int loaders = 1) {
  extern __shared__ Tile memory[];
  auto& ring = *reinterpret_cast<Ring<kStages>*>(memory);
  ring.full.init(threadIdx.x, loaders);
  ring.empty.init(threadIdx.x, kConsumers * kWarpgroupSize);
  publish_tiles();  // TMA has to see the barriers too.
  __syncthreads();
  return ring;
}

/// Walks bands of tile rows column by column, so that the tiles that run together share their
/// operands in the L2.
__device__ inline int2 tile_corner(int index, int tiles_m, int tiles_n, int band) {
  const int first_row = index / (band * tiles_n) * band;
  const int rows = min(band, tiles_m - first_row);
  const int within = index - first_row * tiles_n;
  return {(first_row + within % rows) * kRows, within / rows * kColumns};
}

/// Every role runs this same loop, so they agree on the tiles without telling each other.
template <class Visit>
__device__ void for_each_tile(const Problem& p, Visit visit) {
  const int tiles_m = p.m / kRows, tiles_n = p.n / kColumns;
  for (int index = blockIdx.x; index < tiles_m * tiles_n; index += gridDim.x) {
    visit(tile_corner(index, tiles_m, tiles_n, p.band));
  }
}

/// With no L2 policy: even createpolicy's evict_normal slows the loads that many SMs share.
__device__ inline void load(Tile& to, const TileAt& from, uint64_t* barrier) {
  namespace ptx = cuda::ptx;
  ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, &to, from.map, from.at, barrier);
}

/// Run by one thread.
template <uint32_t kStages>
__device__ void load_stage(const Problem& p, Ring<kStages>& ring, uint32_t step, int2 corner,
                           int k) {
  Stage& stage = ring.stages[step % kStages];
  ring.empty.wait(step - kStages);
  ring.full.arrive_expecting(step, sizeof(Stage));
  for (int i = 0; i < 2; ++i) {
    load(stage.a[i], {p.a, k, corner.x + 64 * i, 0, 0}, ring.full.barrier(step));
  }
  for (int i = 0; i < 4; ++i) {
    load(stage.b[i], {p.b, k, corner.y + 64 * i, 0, 0}, ring.full.barrier(step));
  }
}

/// Passes from one tile to the next without waiting for the epilogue.
template <uint32_t kStages>
__device__ void produce(const Problem& p, Ring<kStages>& ring) {
  uint32_t step = 0;
  for_each_tile(p, [&](int2 corner) {
    for (int k = 0; k < p.k; k += Tile::kSide) load_stage(p, ring, step++, corner, k);
  });
}

// clang-format off
#define FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SIXTEEN(i) FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12)
#define SIXTY_FOUR(i) SIXTEEN(i), SIXTEEN(i + 16), SIXTEEN(i + 32), SIXTEEN(i + 48)

/// D[64, 256] += A[64, 16] B[256, 16]^T, with both operands in shared memory.
__device__ inline void multiply_add(float (&d)[128], uint64_t a, uint64_t b) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 {"
      "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"
      "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,"
      "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,"
      "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,"
      "%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,"
      "%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,"
      "%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,"
      "%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
      "}, %128, %129, 1, 1, 1, 0, 0;"  // keep D; the signs of A and B; neither is transposed
      : SIXTY_FOUR(0), SIXTY_FOUR(64) : "l"(a), "l"(b));
}

#undef FOUR
#undef SIXTEEN
#undef SIXTY_FOUR
// clang-format on

/// Stores a warp's accumulator of 16 rows. Of each 16 columns a lane has two pairs, and trades one
/// with its neighbour, so that a row's four lanes write a whole sector.
template <int kCount>
__device__ void store(const Problem& p, const float (&d)[kCount], int top, int left) {
  const int lane = threadIdx.x % kWarpSize, odd = lane % 2;
  bf16* const first = p.c + int64_t{top + lane / 4} * p.n + left + odd * 8 + lane % 4 / 2 * 4;
#pragma unroll
  for (int i = 0; i < kCount; i += 8) {
    for (int half = 0; half < 2; ++half) {
      const float* pairs = d + i + 2 * half;
      const uint32_t low = pack<bf16>(pairs[0], pairs[1]), high = pack<bf16>(pairs[4], pairs[5]);
      const uint32_t got = __shfl_xor_sync(kAllLanes, odd ? low : high, 1);
      *reinterpret_cast<uint2*>(first + 8 * half * p.n + 2 * i) =
          odd ? uint2{got, high} : uint2{low, got};
    }
  }
}

/// Run by a warpgroup, for 64 rows of a tile. `meanwhile` is called while each step's products run.
template <uint32_t kStages, class Meanwhile>
__device__ void multiply_tile(const Problem& p, Ring<kStages>& ring, uint32_t& step, int2 corner,
                              Meanwhile meanwhile) {
  const int warp = uniform_warp();
  float d[128] = {};
  for (int k = 0; k < p.k; k += Tile::kSide, ++step) {
    const Stage& stage = ring.stages[step % kStages];
    const Operand a(&stage.a[warp / 4]), b(stage.b);
    ring.full.wait(step);
    wgmma_begin(d);
    for (int i = 0; i < 4; ++i) multiply_add(d, a.columns(i), b.columns(i));
    wgmma_commit();
    wgmma_wait<1>();  // This step's products run on; the last step's are done with their stage.
    if (k > 0) ring.empty.arrive(step - 1);
    meanwhile();
  }
  wgmma_wait<0>(d);
  ring.empty.arrive(step - 1);
  store(p, d, corner.x + 16 * warp, corner.y);
}

template <uint32_t kStages>
__device__ void consume(const Problem& p, Ring<kStages>& ring) {
  uint32_t step = 0;
  for_each_tile(p, [&](int2 corner) { multiply_tile(p, ring, step, corner, [] {}); });
}

template <uint32_t kStages>
__global__ void __launch_bounds__(kThreads, 1) kernel(const __grid_constant__ Problem p) {
  auto& ring = make_ring<kStages>();
  const int warp = uniform_warp();
  if (warp < 4 * kConsumers) {
    take_registers<232>();
    consume(p, ring);
  } else {
    give_up_registers<40>();
    if (warp == 4 * kConsumers && elect_one()) produce(p, ring);
  }
}

/// What a program may vary about a launch.
struct Launch {
  int blocks = multiprocessors();
  int threads = kThreads;
  int band = 8;
};

/// A product of random matrices.
struct Product : Trial {
  int m, n, k;
  Array<bf16> a = random<bf16>(size_t(m) * k), b = random<bf16>(size_t(n) * k);
  Array<bf16> c = output<bf16>(size_t(m) * n, 4e-3, [this](size_t i) {
    const bf16 *row = &a.host[i / n * k], *column = &b.host[i % n * k];
    double sum = 0;
    for (int j = 0; j < k; ++j) sum += float(row[j]) * float(column[j]);
    return sum;
  });

  Product(int rows, int columns, int depth) : m(rows), n(columns), k(depth) {}

  int tiles() const { return m / kRows * (n / kColumns); }

  template <uint32_t kStages, class... More>
  void launch(void (*function)(Problem, More...), Launch how = {}, More... more) const {
    const auto map = [&](const Array<bf16>& matrix, int rows) {
      return make_tile_map(matrix.device(), sizeof(bf16), {k, rows, 1, 1}, {k, k, k});
    };
    constexpr int kBytes = sizeof(Ring<kStages>);
    cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes);
    const Problem p{map(a, m), map(b, n), c.device(), m, n, k, how.band};
    function<<<how.blocks, how.threads, kBytes>>>(p, more...);
  }
};

}  // namespace snippets::gemm
