// One launcher per kernel. plan.h says which calls each may take.
#pragma once

#include "core/device.h"
#include "core/dtype.h"
#include "gdn/params.h"
#include "gdn/plan.h"
#include "sm90/tensor_map.h"

namespace dropforge::gdn::cuda {

void launch_recurrent(const Params& p, const DeviceFacts& device, Stream stream);
void launch_replay(const Params& p, const DeviceFacts& device, Stream stream);
void launch_decode(const Params& p, const DeviceFacts& device, Stream stream);
void launch_verify(const Params& p, const DeviceFacts& device, Stream stream);
void launch_commit(const Params& p, const DeviceFacts& device, Stream stream);
void launch_solve(const Params& p, const ChunkedPlan& plan, const Board& board,
                  const DeviceFacts& device, Stream stream);
void launch_chain(const Params& p, const ChunkedPlan& plan, const Board& board,
                  const DeviceFacts& device, Stream stream);

inline sm90::RaggedMap map_rows(const Params& p, const Rows& rows, int heads) {
  return sm90::make_ragged_map(rows.data, p.tokens, heads, kTunedHeadSize, rows.token_stride,
                               rows.head_stride);
}

inline sm90::TileMap map_pool(const Params& p, const Pool& pool) {
  if (pool.data == nullptr || pool.slots == 0) return {};
  return sm90::make_tile_map(pool.data, dtype_size(pool.dtype),
                             {kTunedHeadSize, kTunedHeadSize, p.value_heads, pool.slots},
                             {line_stride(pool), pool.head_stride, pool.slot_stride});
}

}  // namespace dropforge::gdn::cuda
