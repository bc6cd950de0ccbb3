// The warps that fill the ring. They take whole stages in turn, so each can wait for its own loads.
//
// Weights come by TMA. Tokens are scattered over A, so eight lanes copy 128 bytes of each. Rows of
// a stage past the tile's tokens keep what they had: a token is a column of the sums, and those
// columns are dropped.
#pragma once

#include "core/launch.cuh"
#include "gemm/convert/pairs.h"
#include "gemm/cuda/copies.cuh"
#include "gemm/cuda/products.cuh"
#include "gemm/grouped/cuda/ring.cuh"

namespace dropforge::gemm::grouped {

template <class C>
class Feeder {
 public:
  __device__ Feeder(const Arguments& args, Shared<C>& shared, int lane)
      : args_(args), shared_(shared), lane_(lane) {}

  __device__ __forceinline__ void run(int feeder) const {
    uint32_t turn = feeder;
    int step = feeder;
    shared_.for_each_ticket([&](const Ticket<C::kTokens>& ticket, int tokens, uint32_t /*n*/) {
      const Tile tile{ticket.sources, tokens, __shfl_sync(kAllLanes, ticket.expert, 0),
                      __shfl_sync(kAllLanes, ticket.row, 0)};
#pragma unroll 1
      for (; step < args_.steps(); step += kFeeders, turn += kFeeders) feed(tile, step, turn);
      step -= args_.steps();
    });
  }

 private:
  static constexpr int kPieces = 8;  ///< of 16 bytes, in a row of a stage
  static constexpr int kTokensAtOnce = kWarpSize / kPieces;
  static constexpr bool kMayQuantize = C::kScaling == Scaling::kEachStep && C::kShape == kShort;

  struct Tile {
    const int* sources;
    int tokens;
    int expert;
    int row;
  };

  __device__ __forceinline__ void feed(const Tile& tile, int step, uint32_t turn) const {
    shared_.released.wait_lap_before(turn);
    if (sm90::elect_one()) load_weights(tile, step, turn);
    if (turn < kFeeders) await_previous_kernel();
    if (kMayQuantize && args_.feeders_quantize) {
      quantize_tokens(tile, step, turn);
      sm90::publish_tiles();
      shared_.loaded.arrive(turn);
    } else {
      gather_tokens(tile, step, turn);
      shared_.loaded.arrive_after_gathers(turn);
      if constexpr (C::kScaling != Scaling::kAtTheEnd) gather_factors(tile, step, turn);
    }
    if constexpr (C::kScaling != Scaling::kAtTheEnd) shared_.prepared.arrive(turn);
  }

  __device__ __forceinline__ void load_weights(const Tile& tile, int step, uint32_t turn) const {
    shared_.loaded.arrive_expecting(turn, sizeof(typename C::Panels));
    // With short tiles most experts have one, so their weights need not stay in the L2.
    const cuda::Load copy{shared_.loaded.barrier(turn),
                          C::kShape == kShort ? sm90::Reuse::kNever : sm90::Reuse::kLikely};
#pragma unroll
    for (int i = 0; i < C::kSlabs; ++i) {
      C::Weights::fetch(shared_.ring.weights[turn % C::kDepth][i], args_,
                        {tile.expert, tile.row + i * kPanelRows, step}, copy);
    }
  }

  __device__ const char* matrix_of(const Tile& tile) const {
    return args_.a + args_.g.batch(tile.expert) * args_.a_batch_stride;
  }
  __device__ uint64_t offset_of(const Tile& tile, int token) const {
    return uint64_t{args_.a_row_stride} * static_cast<uint32_t>(tile.sources[token]);
  }

  __device__ __forceinline__ void gather_tokens(const Tile& tile, int step, uint32_t turn) const {
    const int piece = lane_ % kPieces;
    const int first_byte = step * (C::kParts * 128) + piece * 16;
    const int bytes_left = args_.p.b.extent.columns * int{sizeof(typename C::Element)} - first_byte;
    const char* first = matrix_of(tile) + first_byte;
    auto& stage = shared_.ring.tokens[turn % C::kDepth];
#pragma unroll 4
    for (int token = lane_ / kPieces; token < tile.tokens; token += kTokensAtOnce) {
      const char* from = first + offset_of(tile, token);
#pragma unroll
      for (int i = 0; i < C::kParts; ++i) {
        sm90::gather(stage[i].piece(token, piece), from + 128 * i,
                     std::clamp(bytes_left - 128 * i, 0, 16));
      }
    }
  }

  /// The weights' scale in each set of factors: those of the two panels, or of the two halves of B.
  __device__ __forceinline__ auto weight_scales(const Tile& tile, int step) const {
    std::array<float, C::kSets> scales;
    const int n = args_.p.b.extent.rows;
#pragma unroll
    for (int set = 0; set < C::kSets; ++set) {
      const int row = min(tile.row + set * (args_.in_halves ? 1 : kPanelRows), n - 1);
      scales[set] = !C::kDirect ? 1.0F
                                : args_.b_block_scales.at(tile.expert, args_.g.weight_row(row, n),
                                                          step * kStep);
    }
    return scales;
  }

  __device__ float& factor(uint32_t turn, int set, int token) const {
    return reinterpret_cast<float*>(shared_.factors[turn % C::kDepth][set])[cuda::factor_at(token)];
  }

  __device__ __forceinline__ void gather_factors(const Tile& tile, int step, uint32_t turn) const {
    constexpr int kSlices = C::kScaling == Scaling::kEachSlice ? C::kSets : 1;
    constexpr int kMine = C::kTokens / kWarpSize;
    const int l = args_.g.batch(tile.expert);
#pragma unroll(kMine == 1 ? kSlices : 1)
    for (int slice = 0; slice < kSlices; ++slice) {
      const int column = min(step * kStep + slice * kSlice, args_.p.b.extent.columns - 1);
      uint32_t stored[kMine];
#pragma unroll
      for (int i = 0; i < kMine; ++i) {
        const int token = min(lane_ + i * kWarpSize, tile.tokens - 1);
        stored[i] = args_.a_scales.fetch(l, tile.sources[token], column);
      }
      const auto weights = weight_scales(tile, step);
#pragma unroll
      for (int i = 0; i < kMine; ++i) {
#pragma unroll
        for (int set = 0; set < C::kSets / kSlices; ++set) {
          factor(turn, slice + set, lane_ + i * kWarpSize) =
              args_.a_scales.value(stored[i]) * weights[set];
        }
      }
    }
  }

  /// With the bits of gemm::quantize. A lane rounds 16 values, and fetches the next 16 meanwhile.
  __device__ __forceinline__ void quantize_tokens(const Tile& tile, int step, uint32_t turn) const {
    const int piece = lane_ % kPieces;
    const int column = step * kStep + piece * 16;
    const char* first = matrix_of(tile) + 2 * column;
    const auto fetch = [&](int token) {
      using Half = Vector<uint32_t, 4>;
      const bool exists = token < tile.tokens && column < args_.p.b.extent.columns;
      if (!exists) return std::array<Half, 2>{};
      return *reinterpret_cast<const std::array<Half, 2>*>(first + offset_of(tile, token));
    };
    auto next = fetch(lane_ / kPieces);
    const auto weights = weight_scales(tile, step);
#pragma unroll 1
    for (int token = lane_ / kPieces; token - lane_ / kPieces < tile.tokens;
         token += kTokensAtOnce) {
      const auto pairs =
          std::bit_cast<std::array<uint32_t, 8>>(std::exchange(next, fetch(token + kTokensAtOnce)));
      uint4& codes = shared_.ring.tokens[turn % C::kDepth][0].piece(token, piece);
      const float scale = args_.p.a.dense.dtype == DType::kBFloat16
                              ? round_block<DType::kBFloat16>(pairs, codes)
                              : round_block<DType::kFloat16>(pairs, codes);
      if (piece < C::kSets)
        factor(turn, piece, token) = scale * (piece == 0 ? weights[0] : weights.back());
    }
  }

  /// By the eight lanes that hold a block of 128. Returns its scale.
  template <DType kType>
  static __device__ __forceinline__ float round_block(const std::array<uint32_t, 8>& pairs,
                                                      uint4& codes) {
    uint32_t peaks = 0;
#pragma unroll
    for (const uint32_t pair : pairs) peaks = __vmaxu2(peaks, pair & 0x7FFF7FFF);
    uint32_t peak = max(peaks >> 16, peaks & 0xFFFF);
#pragma unroll
    for (int bit = 1; bit < kPieces; bit *= 2)
      peak = max(peak, __shfl_xor_sync(kAllLanes, peak, bit));
    const BlockScale scale =
        fp8_scale(magnitude_bits(convert::from_16_bits(peak, kType).low), Rule::kFree);
    const auto two = [&](int i) {
      const convert::Pair x = convert::from_16_bits(pairs[i], kType);
      return convert::to_e4m3_pair({x.low * scale.multiplier, x.high * scale.multiplier});
    };
    codes = {two(0) | two(1) << 16, two(2) | two(3) << 16, two(4) | two(5) << 16,
             two(6) | two(7) << 16};
    return __uint_as_float(scale.bits);
  }

  const Arguments& args_;
  Shared<C>& shared_;
  int lane_;
};

}  // namespace dropforge::gemm::grouped
