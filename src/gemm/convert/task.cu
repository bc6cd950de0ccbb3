// The one kernel that runs every conversion. A thread is a lane, and a block holds whole teams.

#include <algorithm>
#include <memory>

#include "core/launch.cuh"
#include "core/warp.cuh"
#include "gemm/convert/dequantize.h"
#include "gemm/convert/quantize.h"
#include "gemm/convert/repack.h"
#include "gemm/convert/survey.h"
#include "gemm/convert/task.h"

namespace dropforge::gemm::convert {
namespace {

constexpr int kThreads = kMaxLanes;
constexpr std::int64_t kTeamsPerLaunch = 1 << 30;

/// All of a block's threads call this, once.
__device__ __forceinline__ uint32_t team_max(uint32_t x, int lanes) {
#pragma unroll
  for (int bit = 1; bit < kWarpSize; bit *= 2) {
    if (bit < lanes) x = max(x, __shfl_xor_sync(kAllLanes, x, bit));
  }
  if (lanes <= kWarpSize) return x;
  __shared__ uint32_t of_warp[kThreads / kWarpSize];
  const int warp = threadIdx.x / kWarpSize;
  if (threadIdx.x % kWarpSize == 0) of_warp[warp] = x;
  __syncthreads();
#pragma unroll
  for (int other = 1; other < kThreads / kWarpSize; ++other) {
    if (other < lanes / kWarpSize) x = max(x, of_warp[warp ^ other]);
  }
  return x;
}

template <class Task>
__global__ void __launch_bounds__(kThreads)
    task_kernel(const __grid_constant__ Task task, Teams teams, std::int64_t first) {
  const uint64_t thread = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
  const uint64_t team = first + (thread >> __popc(teams.lanes - 1));
  const uint64_t line = team / static_cast<unsigned>(teams.items.columns);
  const uint64_t l = line / static_cast<unsigned>(teams.items.rows);
  const Item item{static_cast<int>(l), static_cast<int>(line - l * teams.items.rows),
                  static_cast<int>(team - line * teams.items.columns),
                  static_cast<int>(threadIdx.x & (teams.lanes - 1))};
  await_previous_kernel();
  const bool exists = teams.has(item.l, item.row);
  if constexpr (SharesPeak<Task>) {
    const uint32_t peak = team_max(exists ? task.peak(item) : 0, teams.lanes);
    if (exists) task(item, peak);
  } else {
    if (exists) task(item);
  }
}

}  // namespace

template <class Task>
void launch_task(const Task& task, const DeviceFacts& device, Stream stream) {
  const Teams teams = task.teams();
  for (std::int64_t first = 0; first < teams.count(); first += kTeamsPerLaunch) {
    const std::int64_t threads = std::min(teams.count() - first, kTeamsPerLaunch) * teams.lanes;
    launch("gemm: a conversion kernel", task_kernel<Task>,
           {dim3(divide_up(threads, kThreads)), kThreads}, device, stream, task, teams, first);
  }
}

template void launch_task(const QuantizeBlocks<false>&, const DeviceFacts&, Stream);
template void launch_task(const QuantizeBlocks<true>&, const DeviceFacts&, Stream);
template void launch_task(const FindPeaks<false>&, const DeviceFacts&, Stream);
template void launch_task(const FindPeaks<true>&, const DeviceFacts&, Stream);
template void launch_task(const SetTensorScales&, const DeviceFacts&, Stream);
template void launch_task(const Dequantize<false>&, const DeviceFacts&, Stream);
template void launch_task(const Dequantize<true>&, const DeviceFacts&, Stream);
template void launch_task(const Copy<false>&, const DeviceFacts&, Stream);
template void launch_task(const Copy<true>&, const DeviceFacts&, Stream);
template void launch_task(const Survey&, const DeviceFacts&, Stream);
template void launch_task(const PackTiles<false>&, const DeviceFacts&, Stream);
template void launch_task(const PackTiles<true>&, const DeviceFacts&, Stream);
template void launch_task(const UnpackTiles<false>&, const DeviceFacts&, Stream);
template void launch_task(const UnpackTiles<true>&, const DeviceFacts&, Stream);
template void launch_task(const PackTensorScales&, const DeviceFacts&, Stream);
template void launch_task(const UnpackTensorScales&, const DeviceFacts&, Stream);
template void launch_task(const CopyFp8Codes&, const DeviceFacts&, Stream);
template void launch_task(const CopyFp8Scales&, const DeviceFacts&, Stream);

void collect(void* result, std::size_t bytes, Stream stream,
             const std::function<void(void*)>& work) {
  void* memory = nullptr;
  check_cuda(cudaMalloc(&memory, bytes), "gemm: allocating");
  const std::unique_ptr<void, decltype(&cudaFree)> owner(memory, cudaFree);
  check_cuda(cudaMemsetAsync(memory, 0, bytes, stream), "gemm: zeroing");
  work(memory);
  download(result, memory, bytes, stream);
}

void download(void* to, const void* from, std::size_t bytes, Stream stream) {
  check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream), "gemm: copying");
  wait_for(stream);
}

void wait_for(Stream stream) {
  check_cuda(cudaStreamSynchronize(stream), "gemm: waiting for the stream");
}

}  // namespace dropforge::gemm::convert
