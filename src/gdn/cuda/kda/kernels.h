// Prefill with a decay for each key (Kimi Delta Attention), on Hopper's tensor cores:
//
//   index.cu   one block lists the chunks, and sorts the sequences into jobs
//   solve.cu   all SMs turn each chunk of each head into the operands of five products
//   chain.cu   an SM or two for each head run those products, chunk after chunk
#pragma once

#include <algorithm>

#include "gdn/cuda/kda/plan.h"
#include "sm90/tensor_map.h"

namespace dropforge::gdn::cuda::kda {

/// What every kernel is told.
struct Call {
  Params p;
  Plan plan;
  Board board;
  Pass pass;
};

inline sm90::RaggedMap map_board_rows(const Call& call) {
  const int rows = call.p.tokens;
  return sm90::make_ragged_map(call.board.rows, rows, call.pass.heads, kRowColumns, kRowColumns,
                               std::int64_t{rows} * kRowColumns);
}

inline sm90::RaggedMap map_board_corners(const Call& call) {
  const int rows = corner_rows(call.p.tokens);
  return sm90::make_ragged_map(call.board.corners, rows, call.pass.heads, kCornerColumns,
                               kCornerColumns, std::int64_t{rows} * kCornerColumns);
}

void launch_index(const Call& call, const DeviceFacts& device, Stream stream);
void launch_solve(const Call& call, const DeviceFacts& device, Stream stream);
void launch_chain(const Call& call, const DeviceFacts& device, Stream stream);

inline void prefill(const Params& p, const DeviceFacts& device, void* workspace, Stream stream) {
  const Plan plan = make_plan(p, device);
  Call call{p, plan, place_board(p, plan, workspace), {}};
  launch_index(call, device, stream);
  for (int head = 0; head < p.value_heads; head += plan.heads_per_pass) {
    call.pass = {head, std::min(plan.heads_per_pass, p.value_heads - head)};
    launch_solve(call, device, stream);
    launch_chain(call, device, stream);
  }
}

}  // namespace dropforge::gdn::cuda::kda
