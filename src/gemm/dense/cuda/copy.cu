// Copies an operand that TMA cannot read to rows that it can.
//
// A warp takes a stretch of one row. It gathers elements, which may lie anywhere, and stores words.
// The last word of a row may reach into its padding.

#include "core/elements.cuh"
#include "core/warp.cuh"
#include "gemm/dense/cuda/launch.cuh"

namespace dropforge::dense::cuda {
namespace {

constexpr int kThreads = kCopyRows * kWarpSize;
constexpr int kWords = kCopyBytes / sizeof(uint32_t) / kWarpSize;  ///< a thread's

template <class Bits>
__global__ void __launch_bounds__(kThreads)
    copy_kernel(const __grid_constant__ Copy copy, const __grid_constant__ Plan plan) {
  constexpr int kInWord = sizeof(uint32_t) / sizeof(Bits);
  constexpr int kApart = kWarpSize * kInWord;
  const auto& [from, to] = copy;
  await_operands(plan);
  for (int job = blockIdx.x; job < plan.schedule.jobs(); job += gridDim.x) {
    const Sides corner = plan.schedule.corner(job);
    const int row = corner.left + threadIdx.x / kWarpSize;
    const int column = corner.right + threadIdx.x % kWarpSize * kInWord;
    const int count = row < from.rows ? from.columns - column : 0;
    const Bits* source = static_cast<const Bits*>(from.data) + from.at(row, column);
    Bits* target = static_cast<Bits*>(to.data) + to.at(row, column);
    Vector<Bits, kInWord> words[kWords] = {};
#pragma unroll
    for (int i = 0; i < kWords * kInWord; ++i) {
      const int at = i / kInWord * kApart + i % kInWord;
      if (at < count) words[i / kInWord].at[i % kInWord] = source[at * from.column_stride];
    }
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if (i * kApart < count)
        reinterpret_cast<Vector<Bits, kInWord>&>(target[i * kApart]) = words[i];
    }
  }
}

}  // namespace

void launch_copy(const Copy& copy, const Launch& launch) {
  const auto kernel = dtype_size(copy.to.dtype) == 1 ? copy_kernel<uint8_t> : copy_kernel<uint16_t>;
  start("dense: an operand's copy", kernel, kThreads, 0, launch, copy, launch.plan);
}

}  // namespace dropforge::dense::cuda
