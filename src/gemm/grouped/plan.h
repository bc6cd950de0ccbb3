// Chooses a grouped product's kernel. How many rows each expert has is not known here.
#pragma once

#include <cstdint>

#include "gemm/grouped/args.h"
#include "gemm/plan.h"

namespace dropforge::gemm::grouped {

/// The most that a tile holds. Each takes only as many tokens as its expert has left.
constexpr TileShape kShort{32, 1};
constexpr TileShape kTall{128, 2};

/// How often FP8 tensor cores' sums meet a scale of A or B.
enum class Scaling : std::uint8_t { kAtTheEnd, kEachStep, kEachSlice };
constexpr int kSlice = 32;

struct Plan {
  gemm::Plan product;  ///< without a schedule
  TileShape shape = kShort;
  Scaling scaling = Scaling::kAtTheEnd;
  bool feeders_quantize = false;
  bool chained = false;  ///< as the caller promised, or because A is staged
  int most_tiles = 0;    ///< of tokens, in all experts together
  int blocks = 0;
  /// In the workspace, and zeroed first. With it, a block that is done draws the next job.
  int* counter = nullptr;
};

/// `card` is null on the CPU. The workspace's address changes nothing but the addresses in it.
Plan make_plan(const Call& call, const DeviceFacts* card, void* workspace = nullptr);

constexpr TileShape shape_for(int expected_rows) { return expected_rows <= 24 ? kShort : kTall; }
constexpr int blocks_per_sm(TileShape shape) { return shape == kShort ? 2 : 1; }

}  // namespace dropforge::gemm::grouped
