// The per-token scalars of a chunk: the norms of q and k, and each value head's gates.
#pragma once

#include "core/approximate.h"
#include "core/warp.cuh"
#include "gdn/cuda/gates.cuh"
#include "gdn/workspace.h"
#include "sm90/tma.cuh"

namespace dropforge::gdn::cuda::chunked {

using sm90::Tile;

/// Calls visit(8 elements) along a token's row of q or k.
template <class Visit>
__device__ __forceinline__ void for_each_piece(Tile* tiles, int token, Visit visit) {
#pragma unroll 2
  for (int column = 0; column < Tile::kSide; column += 8) {
    for (int i = 0; i < 2; ++i) visit(tiles[i].at<Vector<uint32_t, 4>>(0, token, column));
  }
}

template <class Element>
__device__ __forceinline__ float sum_of_squares(Tile* tiles, int token) {
  float sums[4] = {};
  for_each_piece(tiles, token, [&](const Vector<uint32_t, 4> piece) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 x = unpack<Element>(piece.at[i]);
      sums[i] = x.y * x.y + (x.x * x.x + sums[i]);
    }
  });
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

template <class Element>
__device__ __forceinline__ void scale_row(Tile* tiles, int token, float factor) {
  for_each_piece(tiles, token, [&](Vector<uint32_t, 4>& piece) {
    for (uint32_t& pair : piece.at) {
      const float2 x = unpack<Element>(pair);
      pair = pack<Element>(x.x * factor, x.y * factor);
    }
  });
}

/// One value head's gates over a chunk.
struct ChunkGates {
  alignas(16) float2 tokens[kChunk];  ///< G, the running sum of log2 decay, and beta
};

/// The same as loaded by a warp, two neighbouring tokens to a lane.
struct PendingGates {
  GateBits bits[2];
};

__device__ __forceinline__ PendingGates load_chunk_gates(const Params& p, sm90::TokenRun run,
                                                         int lane) {
  const GateBits even = load_gates(p, run.first + min(2 * lane, run.count - 1), run.head);
  const int odd = run.first + min(2 * lane + 1, run.count - 1);
  return {{even,
           {load_gate(p.g, odd, run.head), load_gate(p.beta, odd, run.head), even.a_log,
            even.dt_bias}}};
}

/// This lane's piece of ChunkGates.
__device__ __forceinline__ float4 sum_gates(const Params& p, const PendingGates& pending, int count,
                                            int lane) {
  // A decay of 2^-64 forgets all that fp32 can tell, and keeps G finite and its differences exact
  // enough. A NaN fails the comparison and stays a NaN.
  constexpr float kLowestLog2Decay = -64.0F;
  float steps[2], beta[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float log2_decay = kLog2E * log_decay_of(p, pending.bits[i]);
    steps[i] = log2_decay < kLowestLog2Decay ? kLowestLog2Decay : log2_decay;
    beta[i] = beta_of(p, pending.bits[i]);
    if (2 * lane + i >= count) steps[i] = beta[i] = 0.0F;  // It neither decays nor writes.
  }
  const float through = lane_prefix_sum(steps[0] + steps[1], lane);
  return {through - steps[1], beta[0], through, beta[1]};
}

__device__ __forceinline__ void store_gates(float4 piece, int lane, ChunkGates& gates) {
  reinterpret_cast<float4*>(gates.tokens)[lane] = piece;
}

/// What M and P are weighted with. rq and rk normalise q and k.
struct Weights {
  alignas(16) float2 column[kChunk];  ///< G, and beta rk
  float2 row[kChunk];                 ///< G + log2 rk, and 1 / rk
  float query[kChunk];                ///< rq scale
};

__device__ __forceinline__ void make_key_factors(const ChunkGates& gates, int token, float rk,
                                                 Weights& weights, Record& record) {
  const auto [sum, beta] = gates.tokens[token];
  const float decay = fast_exp2(sum);
  weights.column[token] = {sum, beta * rk};
  weights.row[token] = {sum + __log2f(rk), __fdividef(1.0F, rk)};
  record.recall[Record::position(token)] = -decay * rk;
  record.write[Record::position(token)] = fast_exp2(gates.tokens[kChunk - 1].x - sum) * beta * rk;
  if (token == kChunk - 1) record.decay = decay;
}

__device__ __forceinline__ void make_query_factors(const ChunkGates& gates, int token,
                                                   float scaled_rq, Weights& weights,
                                                   Record& record) {
  weights.query[token] = scaled_rq;
  record.read[Record::position(token)] = fast_exp2(gates.tokens[token].x) * scaled_rq;
}

}  // namespace dropforge::gdn::cuda::chunked
