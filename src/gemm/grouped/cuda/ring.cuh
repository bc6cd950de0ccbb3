// What a block's warps share: the arguments, the tickets that name its tiles, and a ring of stages.
#pragma once

#include <algorithm>
#include <array>

#include "gemm/cuda/ring.cuh"
#include "gemm/grouped/plan.h"

namespace dropforge::gemm::grouped {

using cuda::kConsumers;
using cuda::kPanelRows;
using cuda::kSlabRows;
using cuda::Seat;

constexpr int kFeeders = 3;
constexpr int kThreads = kConsumers + (1 + kFeeders) * kWarpSize;
constexpr uint32_t kTickets = 3;

/// The scales of an FP8 matrix. Without data they are all 1.
struct Scales {
  const void* data = nullptr;
  bool floats = false;
  Strides strides;
  Divisor block_rows;
  Divisor block_columns;

  static Scales of(const Matrix& m) {
    return {m.scales, m.float_scales, m.scale_strides, Divisor(m.block_rows),
            Divisor(m.block_columns)};
  }

  /// Apart from `value`, so that several loads can be in flight.
  __device__ __forceinline__ uint32_t fetch(int l, int row, int column) const {
    const int64_t i = strides.at(l, row / block_rows, column / block_columns);
    return floats ? static_cast<const uint32_t*>(data)[i] : static_cast<const uint8_t*>(data)[i];
  }
  __device__ __forceinline__ float value(uint32_t stored) const {
    return floats ? __uint_as_float(stored) : from_e8m0(stored);
  }
  __device__ __forceinline__ float at(int l, int row, int column) const {
    return data == nullptr ? 1.0F : value(fetch(l, row, column));
  }
};

struct Arguments {
  sm90::TileMap panels;  ///< of weights that are not packed
  Params p;
  Grouping g;
  const char* a;  ///< A's codes or values, with the next two in bytes
  int64_t a_batch_stride;
  uint32_t a_row_stride;
  Scales a_scales;
  Scales b_block_scales;  ///< B has these,
  Scales b_row_scales;    ///< or these, or neither.
  int* counter;  ///< of the jobs after each block's first. Without it, blocks take them in turn.
  int step_count;
  int most_tiles;
  int row_tiles;
  Divisor by_row_tiles;
  Divisor tiles_per_run;  ///< where runs are blocks
  int shift;
  bool in_halves;  ///< Neighbouring rows of a panel come from the two halves of B.
  bool wide_stores;
  bool feeders_quantize;
  bool chained;  ///< The previous kernel wrote only A, and itself waited for all the rest.

  __device__ int steps() const { return step_count; }
};

/// A tile: some of an expert's tokens, and some of its weight rows.
template <int kTokens>
struct alignas(16) Ticket {
  uint32_t sources[kTokens];  ///< each token's row of A,
  int targets[kTokens];       ///< and of `out`
  float factors[kTokens];
  int tokens;  ///< With none, the block is done.
  int expert;
  int row;
};

/// Where a tile's tokens lie in A.
struct Tokens {
  const char* matrix;
  uint32_t stride;
  const uint32_t* sources;
  int count;

  __device__ const char* row(uint32_t source) const { return matrix + uint64_t{stride} * source; }
};

/// Where a feeder's next tokens land in 16 bits: a step of four tokens at each turn.
struct Inbox {
  static constexpr int kTurns = 4;

  uint4 pieces[kTurns][4][16];
};

/// Everything that is fixed for one instance of the kernel.
template <class Format, class TensorCoreType, bool kIsTall, Scaling kWhen = Scaling::kAtTheEnd>
struct Config {
  using Weights = Format;
  using Element = TensorCoreType;

  static constexpr TileShape kShape = kIsTall ? kTall : kShort;
  static constexpr Scaling kScaling = kWhen;
  static constexpr int kTokens = kShape.tokens;
  static constexpr int kSlabs = kShape.slabs;
  static constexpr int kRows = kShape.rows();
  static constexpr int kBlocksPerSm = blocks_per_sm(kShape);
  static constexpr bool kFp8 = sizeof(Element) == 1;
  static constexpr bool kDirect = std::is_same_v<typename Weights::Panel, sm90::Rows<kPanelRows>>;
  /// A step is 128 bytes of Direct weights' rows, or else 128 columns.
  static constexpr int kParts = kDirect ? 1 : sizeof(Element);
  static constexpr int kColumns = kParts * 128 / sizeof(Element);
  static constexpr int kSets = kScaling == Scaling::kEachSlice ? 4 : kDirect && kFp8 ? 2 : 1;

  using Tokens = sm90::Rows<kTokens>[kParts];
  using Panels = typename Weights::Panel[kSlabs];
  /// The padding keeps two sets that a warp reads together in different banks.
  using Factors = float4[kSets][kScaling == Scaling::kAtTheEnd ? 1 : kTokens / 4 + 4];
  using Sums = float[kSlabs][kTokens / 2];
  using Outbox = cuda::Sheet<kIsTall ? 32 : 16, kSlabRows>;

  /// Only there can the feeders quantise A.
  static constexpr bool kHasInboxes = !kIsTall && kScaling == Scaling::kEachStep;

  static constexpr int kConsumerRegisters =
      kIsTall ? (kDirect ? 224 : 232) : (kHasInboxes ? 88 : 96);
  static constexpr int kOtherRegisters = 3 * (kIsTall ? 168 : 80) - 2 * kConsumerRegisters;

  static constexpr int kRingBytes = (kIsTall ? 197 : kHasInboxes ? 83 : 95) * 1024;
  static constexpr uint32_t kDepth =
      std::min<int>(kRingBytes / (sizeof(Tokens) + sizeof(Panels) + sizeof(Factors)), 8);
  static_assert(kDepth >= kFeeders, "or a feeder could be lapped");
};

template <class C>
struct Shared {
  struct {
    typename C::Tokens tokens[C::kDepth];
    typename C::Panels weights[C::kDepth];
  } ring;
  typename C::Factors factors[C::kDepth];
  typename C::Outbox outboxes[2];
  std::array<Inbox, C::kHasInboxes ? kFeeders : 0> inboxes;
  Ticket<C::kTokens> tickets[kTickets];
  /// Each expert's rows, and then the tiles of those before it.
  unsigned tally[kMaxGroups + 1];
  alignas(16) int16_t chosen[kMaxChosen];  ///< each slot's expert

  sm90::Signal<C::kDepth> loaded;
  sm90::Signal<C::kDepth> prepared;  ///< A stage has its factors.
  sm90::Signal<C::kDepth> released;
  sm90::Signal<kTickets> posted;
  sm90::Signal<kTickets> priced;  ///< A ticket has its factors.
  sm90::Signal<kTickets> spent;

  __device__ void init(int lane) {
    loaded.init(lane, 1 + kWarpSize);
    prepared.init(lane, kWarpSize);
    released.init(lane, kConsumers);
    posted.init(lane, kWarpSize);
    priced.init(lane, kWarpSize);
    spent.init(lane, kConsumers + kFeeders * kWarpSize);
  }

  __device__ const auto& panel(sm90::Place<C::kDepth> turn, Seat seat) const {
    return ring.weights[turn.slot][C::kSlabs == 1 ? 0 : seat.panel()];
  }

  __device__ void await(sm90::Place<C::kDepth> turn) { loaded.wait(turn); }

  /// Calls body(ticket, its tokens, its number) for each of the block's tiles.
  template <class Body>
  __device__ __forceinline__ void for_each_ticket(Body body) {
    for (uint32_t n = 0;; ++n) {
      posted.wait(n);
      const auto& ticket = tickets[n % kTickets];
      const int tokens = __shfl_sync(kAllLanes, ticket.tokens, 0);
      if (tokens == 0) return;
      body(ticket, tokens, n);
      spent.arrive(n);
    }
  }
};

}  // namespace dropforge::gemm::grouped
