// The warps that fill the ring. They take whole stages in turn.
//
// Weights come by TMA. Tokens are scattered over A, so eight lanes copy 128 bytes of each. Rows of
// a stage past the tile's tokens may hold anything: a token is a column of the sums, and those
// columns are dropped. As in FlashMLA, the barrier alone hands those copies to wgmma: a proxy fence
// would make the feeder wait for them.
#pragma once

#include <array>
#include <utility>

#include "core/launch.cuh"
#include "gemm/cuda/copies.cuh"
#include "gemm/cuda/products.cuh"
#include "gemm/grouped/cuda/quantizer.cuh"

namespace dropforge::gemm::grouped {

template <class C>
class Feeder {
 public:
  __device__ Feeder(const Arguments& args, Shared<C>& shared, int feeder, int lane)
      : args_(args), shared_(shared), feeder_(feeder), lane_(lane), turn_(feeder), step_(feeder) {}

  __device__ __forceinline__ void run() {
    shared_.for_each_ticket([&](const Ticket<C::kTokens>& ticket, int count, uint32_t /*n*/) {
      expert_ = __shfl_sync(kAllLanes, ticket.expert, 0);
      row_ = __shfl_sync(kAllLanes, ticket.row, 0);
      tokens_ = {args_.a + args_.g.batch(expert_) * args_.a_batch_stride, args_.a_row_stride,
                 ticket.sources, count};
      if (step_ < args_.steps()) feed_tile();
      step_ -= args_.steps();
    });
  }

 private:
  static constexpr int kSlices = C::kScaling == Scaling::kEachSlice ? C::kSets : 1;

  /// Of a step, as stored.
  using WeightScales = std::array<uint32_t, C::kSets>;

  __device__ __forceinline__ void feed_tile() {
    open_stage();
    if (turn_ < kFeeders) await_previous_kernel();
    if constexpr (C::kHasInboxes) {
      if (args_.feeders_quantize) return quantize_stages();
    }
    do {
      gather_tokens();
      shared_.loaded.arrive_after_gathers(turn_);
      if constexpr (C::kScaling != Scaling::kAtTheEnd) gather_factors();
    } while (open_next_stage());
  }

  __device__ __forceinline__ bool open_next_stage() {
    turn_ += kFeeders;
    if ((step_ += kFeeders) >= args_.steps()) return false;
    open_stage();
    return true;
  }

  /// Waits until it is free, and starts its weights on their way.
  __device__ __forceinline__ void open_stage() const {
    shared_.released.wait_lap_before(turn_);
    if (sm90::elect_one()) load_weights();
    __syncwarp();
  }

  __device__ __forceinline__ void load_weights() const {
    shared_.loaded.arrive_expecting(turn_, sizeof(typename C::Panels));
    // With short tiles most experts have one, so their weights need not stay in the L2.
    const cuda::Load copy{shared_.loaded.barrier(turn_),
                          C::kShape == kShort ? sm90::Reuse::kNever : sm90::Reuse::kLikely};
#pragma unroll
    for (int i = 0; i < C::kSlabs; ++i) {
      C::Weights::fetch(shared_.ring.weights[turn_ % C::kDepth][i], args_,
                        {expert_, row_ + i * kPanelRows, step_}, copy);
    }
  }

  /// A lane takes four neighbouring tokens of each 16, whose rows it reads at once and ahead.
  /// Tokens and columns that do not exist become zeros, which needs no branch.
  __device__ __forceinline__ void gather_tokens() const {
    using Four = Vector<uint32_t, 4>;
    const int piece = lane_ % 8;
    const int first = lane_ / 8 * 4;
    const int first_byte = step_ * (C::kParts * 128) + piece * 16;
    const int bytes_left = args_.p.b.extent.columns * int{sizeof(typename C::Element)} - first_byte;
    Tokens from{tokens_.matrix + first_byte, tokens_.stride};
    asm volatile("" : "+l"(from.matrix));  // or each copy would add it up again
    auto& stage = shared_.ring.tokens[turn_ % C::kDepth];
    const Four* sources = reinterpret_cast<const Four*>(tokens_.sources + first);
    Four next = sources[0];
#pragma unroll 1
    for (int base = 0; base < tokens_.count; base += 16) {
      const Four rows = std::exchange(next, sources[(base + 16) % C::kTokens / 4]);
#pragma unroll
      for (int i = 0; i < 4 * C::kParts; ++i) {
        const int token = i / C::kParts;
        const int part = i % C::kParts;
        const int existing = bytes_left > 128 * part ? tokens_.count - first : 0;
        sm90::gather((&stage[part].piece(first + token, piece))[8 * base],
                     from.row(rows.at[token]) + 128 * part, base + token >= existing);
      }
    }
  }

  /// One for each set of factors: of the two panels, or of the two halves of B.
  __device__ __forceinline__ WeightScales fetch_weight_scales(int step) const {
    WeightScales stored{};
    if (!C::kDirect || args_.b_block_scales.data == nullptr) return stored;
    const int n = args_.p.b.extent.rows;
#pragma unroll
    for (int set = 0; set < C::kSets; ++set) {
      const int row = min(row_ + set * (args_.in_halves ? 1 : kPanelRows), n - 1);
      stored[set] = args_.b_block_scales.fetch(expert_, args_.g.weight_row(row, n),
                                               min(step, args_.steps() - 1) * kStep);
    }
    return stored;
  }

  __device__ __forceinline__ float weight_scale(uint32_t stored) const {
    return !C::kDirect || args_.b_block_scales.data == nullptr ? 1.0F
                                                               : args_.b_block_scales.value(stored);
  }

  __device__ float& factor(int set, int token) const {
    return reinterpret_cast<float*>(
        shared_.factors[turn_ % C::kDepth][set])[cuda::factor_at(token)];
  }

  __device__ __forceinline__ void gather_factors() const {
    const int l = args_.g.batch(expert_);
    const WeightScales weights = fetch_weight_scales(step_);
    constexpr int kAtOnce = kSlices > 1 ? 1 : C::kTokens / kWarpSize;  // of a lane's tokens
#pragma unroll 1
    for (int first = 0; first < tokens_.count; first += kAtOnce * kWarpSize) {
      uint32_t stored[kAtOnce][kSlices];
#pragma unroll
      for (int i = 0; i < kAtOnce * kSlices; ++i) {
        const int token = min(first + i / kSlices * kWarpSize + lane_, tokens_.count - 1);
        const int column = min(step_ * kStep + i % kSlices * kSlice, args_.p.b.extent.columns - 1);
        stored[i / kSlices][i % kSlices] = args_.a_scales.fetch(l, tokens_.sources[token], column);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce * C::kSets; ++i) {
        const int set = i % C::kSets;
        (&factor(set, lane_))[first + i / C::kSets * kWarpSize] =
            args_.a_scales.value(stored[i / C::kSets][set % kSlices]) * weight_scale(weights[set]);
      }
    }
    shared_.prepared.arrive(turn_);
  }

  __device__ __forceinline__ void quantize_stages() {
    const int piece = lane_ % 8;
    WeightScales ahead = fetch_weight_scales(step_);
    Quantizer quantizer(args_, shared_.inboxes[feeder_], tokens_, step_, lane_);
    do {
      const float weights = weight_scale(piece == 0 ? ahead.front() : ahead.back());
      ahead = fetch_weight_scales(step_ + kFeeders);
#pragma unroll 1
      for (int first = 0; first < tokens_.count; first += Quantizer::kTokensAtOnce) {
        const int token = first + lane_ / 8;
        const float scale =
            quantizer.next(shared_.ring.tokens[turn_ % C::kDepth][0].piece(token, piece));
        if (piece < C::kSets) factor(piece, token) = scale * weights;
      }
      sm90::publish_tiles();
      shared_.loaded.arrive(turn_);
      shared_.prepared.arrive(turn_);
    } while (open_next_stage());
    sm90::await_gathers<0>();
  }

  const Arguments& args_;
  Shared<C>& shared_;
  int feeder_;
  int lane_;
  uint32_t turn_;
  int step_;  ///< in the tile that the next three describe
  int expert_ = 0;
  int row_ = 0;
  Tokens tokens_{};
};

}  // namespace dropforge::gemm::grouped
