#include "core/launch.cuh"
#include "core/warp.cuh"
#include "prologue.h"

namespace dropforge::ort {
namespace {

/// A running maximum, by one warp.
__global__ void offsets_kernel(const int32_t* offsets, int64_t count, int tokens,
                               int32_t* ordered) {
  await_previous_kernel();
  int before = 0;
  for (int64_t first = 0; first < count; first += kWarpSize) {
    const int64_t i = first + threadIdx.x;
    const int offset = lane_prefix_max(max(i < count ? min(offsets[i], tokens) : 0, before));
    if (i < count) ordered[i] = offset;
    before = __shfl_sync(kAllLanes, offset, kWarpSize - 1);
  }
}

}  // namespace

void order_offsets(const int32_t* offsets, int64_t count, int tokens, int32_t* ordered,
                   const DeviceFacts& device, Stream stream) {
  launch("ordering cu_seqlens", offsets_kernel, {dim3(1), kWarpSize}, device, stream, offsets,
         count, tokens, ordered);
}

}  // namespace dropforge::ort
