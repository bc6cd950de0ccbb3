// FP8 weights in blocks, for many tokens: A B^T as it stands, and not its transpose.
//
// In the transpose a thread's sums span 32 tokens, and reading their scales at each step takes a
// third of shared memory's time. Nothing is widened here, so the operands can change places: the
// ring's panels hold 256 tokens, and its other side 128 weight rows. A thread then has four tokens
// and one block of weights. Results lie as `out` has them, and leave by TMA.

#include <cuda_fp8.h>

#include "gemm/cuda/kernels.h"
#include "gemm/cuda/pipeline.cuh"

namespace dropforge::gemm::cuda {
namespace {

struct TokenPanels {
  using Element = __nv_fp8_e4m3;
  using Panel = sm90::Rows<kPanelRows>;

  static constexpr int helper_warps(int /*tokens*/) { return 0; }

  template <class Copy>
  static __device__ __forceinline__ void fetch(Panel& to, const Arguments& args, Corner at,
                                               Copy copy) {
    copy(to, {args.panels, at.step * kStep, at.row, at.batch, 0});
  }
};

struct Upright : Config<TokenPanels, std::size(kTileShapes) - 1> {
  static constexpr bool kMayPair = true;
  /// A fourth stage gains less than room for all results, which then leave during the next tile.
  static constexpr uint32_t kDepth = 3;
  using Outbox = sm90::Tile[2][2];  ///< [slab][64 weight rows]
};
static_assert(Upright::kShape == TileShape{kPanelRows, 2});

/// The products of A's and B's scales. The lanes of a quad have the same tokens, so each fetches
/// one step in four, a round ahead.
class Factors {
 public:
  static constexpr int kRound = 4;
  static constexpr int kTokens = 4;

  __device__ Factors(const Params& p, const Work& work, int token, int lane)
      : p_(p), steps_left_(work.last_step - lane % kRound) {
    const Matrix& a = p.a.quantized;
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      const int row = min(token + i / 2 * kSlabRows + i % 2 * 8, a.extent.rows - 1);
      from_[i] = scale_of(a, work.batch, row, lane % kRound);
    }
    const int block = min(work.token, p.b.extent.rows - 1) / kPanelRows;
    from_[kTokens] = scale_of(p.b, work.batch, block, lane % kRound);
    fetch();
  }

  /// For each slab, those of its upper and lower token. Steps come in order.
  __device__ __forceinline__ void get(float (&factors)[kTokens], int step) {
    const bool first = step % kRound == 0;
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      if (first) mine_[i] = fetched_[i] * fetched_[kTokens];
      factors[i] = __shfl_sync(kAllLanes, mine_[i], step, kRound);
    }
    if (first) fetch();
  }

 private:
  static __device__ const float* scale_of(const Matrix& m, int l, int row, int step) {
    return static_cast<const float*>(m.scales) + m.scale_strides.at(l, row, step);
  }

  __device__ __forceinline__ void fetch() {
#pragma unroll
    for (int i = 0; i <= kTokens; ++i) {
      if (steps_left_ > 0) fetched_[i] = *from_[i];
      from_[i] += kRound * (i < kTokens ? p_.a.quantized : p_.b).scale_strides.column;
    }
    steps_left_ -= kRound;
  }

  const Params& p_;
  int steps_left_;
  const float* from_[kTokens + 1];  ///< the last is B's
  float fetched_[kTokens + 1] = {};
  float mine_[kTokens] = {};
};

__device__ __forceinline__ void add_bias(Upright::Sums& sums, const Params& p, const Work& work,
                                         int lane) {
#pragma unroll
  for (int i = 0; i < 64; ++i) {
    if (i % 4 >= 2) continue;
    const int row = min(work.token + i / 4 * 8 + lane % 4 * 2 + i % 2, p.b.extent.rows - 1);
    const float bias = p.bias.value(work.batch, 0, row);
#pragma unroll
    for (auto& d : sums) d[i] += bias, d[i + 2] += bias;
  }
}

template <class Out>
__device__ __forceinline__ void lay_out(sm90::Tile (&tiles)[2], const float (&sums)[64],
                                        int thread) {
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    uint32_t block[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      block[i] = dropforge::pack<Out>(sums[8 * j + 2 * i], sums[8 * j + 2 * i + 1]);
    }
    sm90::store_block(tiles[j / 4].block(thread / kWarpSize * 16, j % 4 * 16, thread % kWarpSize),
                      block);
  }
}

/// Takes the place of the pipeline's own. Here work.row is the first token, and work.token the
/// first weight row.
__device__ __forceinline__ void consume(const Arguments& args, Shared<Upright>& shared,
                                        const Work& work, uint32_t turn, int group, int thread) {
  const int first_token = work.row + group * kPanelRows;
  Factors factors(args.p, work, first_token + Seat{0, thread}.row(), thread);
  Upright::Sums sums = {};
  float part[64] = {};
#pragma unroll 1
  for (int step = 0; step < work.last_step; ++step, ++turn) {
    const uint32_t slot = turn % Upright::kDepth;
    const uint64_t b = sm90::describe_rows(shared.ring.tokens[slot][0]);
    float by[Factors::kTokens];
    shared.await(turn);
#pragma unroll
    for (int s = 0; s < 2; ++s) {
      const uint64_t a = sm90::describe_rows(shared.ring.weights[slot][group], s * kSlabRows);
      sm90::wgmma_begin(part);
      sm90::wgmma_fp8<false>(part, a, b);
#pragma unroll
      for (int i = 1; i < 4; ++i) {
        sm90::wgmma_fp8<true>(part, a + i * sm90::kNextSlice, b + i * sm90::kNextSlice);
      }
      sm90::wgmma_commit();
      if (s == 0) factors.get(by, step);
      sm90::wgmma_wait<0>(part);
      if (s == 1) shared.released.arrive(turn);
#pragma unroll
      for (int i = 0; i < 64; ++i) sums[s][i] += part[i] * by[2 * s + i / 2 % 2];
      sm90::pin(sums[s]);
    }
  }
  if (args.p.bias.data != nullptr) add_bias(sums, args.p, work, thread);

  const bool stores = uniform_warp() % 4 == 0;
  if (stores && sm90::elect_one()) sm90::await_stores();
  sync_threads<sm90::kWarpgroupSize>(kGroupBarrier + group);
#pragma unroll
  for (int s = 0; s < 2; ++s) {
    auto& tiles = shared.outboxes[group][s];
    args.p.out.dtype == DType::kBFloat16 ? lay_out<bf16>(tiles, sums[s], thread)
                                         : lay_out<fp16>(tiles, sums[s], thread);
    sm90::publish_tiles();
    sync_threads<sm90::kWarpgroupSize>(kGroupBarrier + group);
    if (stores && sm90::elect_one()) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        sm90::store_tile(
            {args.other, work.token + 64 * i, first_token + s * kSlabRows, work.batch, 0},
            tiles[i]);
      }
    }
  }
}

/// The block stays until TMA has read its last results.
__device__ __forceinline__ void finish(Shared<Upright>& /*shared*/) {
  if (sm90::elect_one()) sm90::await_stores();
}

/// Factors counts steps and panels of 128. A scale that covers its whole axis must stay put.
Params with_whole_axes_pinned(Params p) {
  for (Matrix* m : {&p.a.quantized, &p.b}) {
    if (m->block_columns >= m->extent.columns) m->scale_strides.column = 0;
    if (m->block_rows >= m->extent.rows) m->scale_strides.row = 0;
  }
  return p;
}

}  // namespace

void launch_upright(const Plan& plan, Device device, const DeviceFacts& card, Stream stream) {
  const Params p = with_whole_axes_pinned(plan.params);
  Arguments args{.panels = map_codes(p.a.quantized, {kPanelRows}),
                 .other = map_values(p.out, {}),
                 .p = p,
                 .schedule = plan.schedule};
  map_tokens<Upright>(args, p.b.extent.rows, [&](sm90::Box box) { return map_codes(p.b, box); });
  launch_kernel<Upright>(args, device, card, stream);
}

}  // namespace dropforge::gemm::cuda
