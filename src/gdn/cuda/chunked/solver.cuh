// All of a chunk that needs no state, done by one warpgroup.
//
// With G the running sum of log decay in a chunk of 64 tokens, for its tokens s and t:
//
//   M[t,s] = (k_t . k_s) exp(G_t - G_s) beta_s   for s <  t
//   P[t,s] = (q_t . k_s) exp(G_t - G_s) beta_s   for s <= t
//
// Each value head gets a Record with (I + M)^-1, P and a few factors per token, into which the
// gates, the norms and the scale all vanish. The heads of a key head share its two products.
#pragma once

#include "gdn/cuda/chunked/factors.cuh"
#include "gdn/cuda/chunked/inverse.cuh"
#include "sm90/tma.cuh"

namespace dropforge::gdn::cuda::chunked {

constexpr int kKeySteps = kTunedHeadSize / 16;  ///< of a product over the keys

template <int kMaxHeads>
struct SolverScratch {
  InverseScratch inverse;
  Weights weights[kMaxHeads];

  /// By a warpgroup, before publish_tiles and a barrier.
  __device__ void init(int thread) {
    for (int i = thread; i < sizeof(Tile) / sizeof(uint4); i += sm90::kWarpgroupSize) {
      reinterpret_cast<uint4*>(&inverse.z)[i] = {};
    }
  }
};

template <class Element, int kMaxHeads>
class Solver {
 public:
  /// `barrier` is a named barrier that this warpgroup has to itself.
  __device__ Solver(const Params& p, SolverScratch<kMaxHeads>& scratch, int barrier, int warp,
                    int lane)
      : p_(p), scratch_(scratch), barrier_(barrier), warp_(warp), lane_(lane) {}

  /// Writes the records of `heads` value heads for a chunk of `count` tokens. `q` and `k` are two
  /// tiles each; tiles_free() is called once no warp needs them or the gates.
  template <class TilesFree>
  __device__ void run(Tile* q, Tile* k, int count, int heads, const ChunkGates* gates,
                      Record* records, TilesFree tiles_free) const {
    // A thread looks after one row of q or k.
    const bool key = warp_ < 2;
    const int token = warp_ % 2 * kWarpSize + lane_;
    const float norm = p_.l2_norm ? normalise(key ? k : q, key, token, count) : 1.0F;

    float kk[32], qk[32];
    sm90::wgmma_begin();
    sm90::wgmma_nt<Element, kKeySteps>(kk, sm90::Operand(k), sm90::Operand(k));
    sm90::wgmma_nt<Element, kKeySteps>(qk, sm90::Operand(q), sm90::Operand(k));
    sm90::wgmma_commit();
#pragma unroll 1
    for (int head = 0; head < heads; ++head) {
      if (key) {
        make_key_factors(gates[head], token, norm, scratch_.weights[head], records[head]);
      } else {
        make_query_factors(gates[head], token, norm * p_.scale, scratch_.weights[head],
                           records[head]);
      }
    }
    sm90::wgmma_wait<0>(kk, qk);
    sync();
    tiles_free();

    const Inverter<Element> inverter(scratch_.inverse, barrier_, warp_, lane_);
#pragma unroll 1
    for (int head = 0; head < heads; ++head) {
      if (head > 0) sync();
      inverter.run(kk, qk, scratch_.weights[head], records[head]);
    }
  }

 private:
  __device__ void sync() const { sync_threads<sm90::kWarpgroupSize>(barrier_); }

  /// What is left to multiply a row by. The tiles stay as they came, except for keys in fp16, where
  /// a factor far from 1 would push the operands that carry it out of range.
  __device__ float normalise(Tile* tiles, bool key, int token, int count) const {
    const float squares = sum_of_squares<Element>(tiles, token);
    const float factor = token < count ? norm_factor(p_, squares) : 1.0F;
    if (std::is_same_v<Element, bf16>) return factor;
    if (key) {
      scale_row<Element>(tiles, token, factor);
      sm90::publish_tiles();
    }
    sync();
    return key ? 1.0F : factor;
  }

  const Params& p_;
  SolverScratch<kMaxHeads>& scratch_;
  int barrier_;
  int warp_;
  int lane_;
};

}  // namespace dropforge::gdn::cuda::chunked
