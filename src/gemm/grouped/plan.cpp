#include "gemm/grouped/plan.h"

#include <algorithm>

namespace dropforge::gemm::grouped {
namespace {

/// These keep the kernel's jobs, and the bytes of a row of A, inside an int.
constexpr std::int64_t kMaxJobs = 1 << 30;
constexpr std::int64_t kMaxRowStride = (1 << 30) - 1;
/// Feeders copy 16 bytes of a token at once, and so fill them from 16 values if they quantise.
constexpr int kPieceBytes = 16;
constexpr std::int64_t kLeastDrawnTurns = 6;

/// Up to this many rows an expert, quantising them again for each tile of weights costs about what
/// a launch would. Widening leaves the feeders less time for it.
int most_rows_to_quantize(Path path) {
  return path == Path::kFp8 ? 16 : path == Path::kFolded ? 4 : 0;
}

TileShape choose_shape(const Grouping& g) {
  if (!g.runs_are_blocks()) return shape_for(g.expected_rows);
  return g.block <= kShort.tokens ? kShort : kTall;
}

std::int64_t most_tiles(const Grouping& g, int tokens) {
  if (g.runs_are_blocks()) return g.runs * divide_up(g.block, tokens);
  if (g.kind == Grouping::Kind::kMasked) return g.runs * divide_up(g.rows, tokens);
  return g.rows / tokens + std::min(g.rows, g.experts.count);
}

/// TMA brings the halves of a gated B together, but only those of matrices that it maps. FP8 ones
/// must each start a block of scales.
bool reaches_halves(Path path, const Matrix& b) {
  if (path != Path::kFp8) return path == Path::kPlain;
  return b.blocks_per_row() == 1 || b.block_rows >= b.extent.rows || b.extent.rows / 2 % kStep == 0;
}

Path choose_path(const Call& call) {
  const Params& p = call.product.params;
  const Path path = gemm::choose_path(call.product, {.folded_span = kSlice, .row_scales = true});
  const bool in_halves = call.grouping.gate.order != Gate::Order::kInterleaved;
  const Strides a = p.a.is_quantized ? p.a.quantized.code_strides : p.a.dense.strides;
  const int k = p.b.extent.columns;
  const int piece = path == Path::kFp8 ? kPieceBytes : kPieceBytes / 2;
  const bool fits = std::max<std::int64_t>(a.row, k + kStep) <= kMaxRowStride && k % piece == 0;
  return fits && path != Path::kAiter && (!in_halves || reaches_halves(path, p.b)) ? path
                                                                                   : Path::kGeneral;
}

Scaling choose_scaling(const Plan& plan) {
  const Matrix& a = plan.product.params.a.quantized;
  if (plan.product.path == Path::kFp8 || plan.feeders_quantize) return Scaling::kEachStep;
  if (plan.product.path != Path::kFolded || a.blocks_per_row() == 1) return Scaling::kAtTheEnd;
  return a.block_columns % kStep == 0 ? Scaling::kEachStep : Scaling::kEachSlice;
}

}  // namespace

Plan make_plan(const Call& call, const DeviceFacts* card, void* workspace) {
  if (call.has_no_work()) return {};
  const Params& p = call.product.params;
  const Grouping& g = call.grouping;
  Plan plan{.shape = choose_shape(g)};
  const std::int64_t tiles = most_tiles(g, plan.shape.tokens);
  const std::int64_t row_tiles = divide_up(p.b.extent.rows, plan.shape.rows());
  const bool hopper = may_use_hopper(call.product, card) && tiles <= kMaxJobs / row_tiles;
  const Path path = hopper ? choose_path(call) : Path::kGeneral;

  plan.feeders_quantize = plan.shape == kShort && call.product.quantize == Quantize::kFp8Per128 &&
                          suits_tma(p.a.dense) && g.expected_rows <= most_rows_to_quantize(path);
  plan.product = plan_operands(call.product, path, plan.feeders_quantize, workspace);
  if (path == Path::kGeneral) return plan;
  plan.scaling = choose_scaling(plan);
  plan.chained = call.chained || plan.product.quantized_a || plan.product.dense_a;
  plan.most_tiles = static_cast<int>(tiles);
  plan.blocks = std::min(plan.most_tiles * static_cast<int>(row_tiles),
                         card->multiprocessors * blocks_per_sm(plan.shape));

  // Tall tiles differ in cost, so blocks that took many in turn would drift apart and end apart.
  const std::int64_t rows =
      g.kind == Grouping::Kind::kMasked ? std::int64_t{g.runs} * g.expected_rows : g.rows;
  const std::int64_t jobs =
      std::max<std::int64_t>(rows / kTall.tokens, g.experts.count) * row_tiles;
  if (plan.shape == kTall && rows > kMaxChosen && jobs >= kLeastDrawnTurns * plan.blocks) {
    if (workspace != nullptr)
      plan.counter = static_cast<int*>(workspace) + plan.product.workspace_bytes / 4 + 1;
    plan.product.workspace_bytes += 16;
  }
  return plan;
}

}  // namespace dropforge::gemm::grouped
