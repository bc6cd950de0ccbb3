// Chooses a CUDA kernel and its launch from shapes, alignments and the card. Reads no tensor.
#pragma once

#include <cstddef>

#include "core/device.h"
#include "gdn/params.h"
#include "gdn/workspace.h"

namespace dropforge::gdn {

/// Calls that these refuse run on the recurrent kernel.
bool fits_chunked(const Params& p, const DeviceFacts& device);
/// Verify and commit, which hold tiles of the state in registers.
bool fits_tiles(const Params& p);
bool fits_verify(const Params& p);
/// A decode that fits only the tiles runs on verify's kernel, and gets the same bits.
bool fits_decode(const Params& p);

constexpr int kSolversPerBlock = 4;
constexpr int kMaxHeadsPerSolve = 4;

struct ChunkedPlan {
  LongRule long_rule;
  int group = 1;            ///< value heads to a key head
  int solve_blocks = 0;     ///< 0 if no sequence can be long
  int heads_per_solve = 1;  ///< value heads that share one product of q and k
  bool staggered = false;   ///< A block's solvers start one after another.
  int chain_blocks = 0;
  /// Whether lengths can differ enough, or be long enough, to repay a schedule. Where they cannot,
  /// or turn out not to, the chain's blocks take spans in turn, each in `parts` parts: whole (1) or
  /// halves (2).
  bool scheduled = false;
  int parts = 1;
  /// Whether the solvers work beside the chain of a lone sequence, on the SMs that it leaves idle.
  bool relayed = false;
  /// Whether q, k and v fit the L2. They then stay there even when marked as the first to
  /// go, and so marked they leave the rest of it alone.
  bool fits_cache = false;

  [[nodiscard]] constexpr bool has_solve_kernel() const { return solve_blocks > 0 || scheduled; }
  /// Solver s takes the items s, s + solvers(), and so on.
  [[nodiscard]] constexpr int solvers() const { return solve_blocks * kSolversPerBlock; }
};

ChunkedPlan plan_chunked(const Params& p, const DeviceFacts& device);
std::size_t workspace_bytes(const Params& p, const ChunkedPlan& plan);
Board place_board(const Params& p, const ChunkedPlan& plan, void* workspace);

}  // namespace dropforge::gdn
