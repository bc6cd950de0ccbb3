// A thread for each item of a grid (see items.h). Neighbouring threads take neighbouring columns.

#include <algorithm>

#include "attention/sparse/indexer/scoring.h"
#include "attention/sparse/items.h"
#include "attention/sparse/nsa/maps.h"
#include "attention/sparse/nsa/mix.h"
#include "attention/sparse/writers.h"
#include "core/launch.cuh"

namespace dropforge::sparse::cuda {
namespace {

constexpr int kThreads = 128;

template <class Work>
__global__ void __launch_bounds__(kThreads) items_kernel(const __grid_constant__ Work work) {
  await_previous_kernel();
  const int64_t step = int64_t{gridDim.x} * kThreads;
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x;
       i < int64_t{work.rows} * work.columns; i += step) {
    work.template run<float>(i / work.columns, i % work.columns);
  }
}

}  // namespace

template <class Work>
void launch_items(const Work& work, const DeviceFacts& card, Stream stream) {
  const int64_t blocks = ceil_div<int64_t>(int64_t{work.rows} * work.columns, kThreads);
  launch("sparse: the items' kernel", items_kernel<Work>,
         {dim3(std::min<int64_t>(blocks, 1 << 20)), kThreads}, card, stream, work);
}

template void launch_items(const Append&, const DeviceFacts&, Stream);
template void launch_items(const Pool&, const DeviceFacts&, Stream);
template void launch_items(const Scoring&, const DeviceFacts&, Stream);
template void launch_items(const native::BlockMap&, const DeviceFacts&, Stream);
template void launch_items(const native::Mix&, const DeviceFacts&, Stream);
template void launch_items(const native::TokenMap&, const DeviceFacts&, Stream);

}  // namespace dropforge::sparse::cuda
