// Cooperation within and between full warps. Sums are taken in a fixed order.
#pragma once

namespace dropforge {

constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = 0xFFFFFFFF;

/// A barrier among kThreads of a block's threads, in whole warps.
template <int kThreads>
__device__ __forceinline__ void sync_threads(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

/// Counts towards that barrier, and goes on.
template <int kThreads>
__device__ __forceinline__ void pass_threads(int barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

/// The same barrier, which also tells whether any of them has `x`.
template <int kThreads>
__device__ __forceinline__ bool any_thread(int barrier, bool x) {
  int any = x;
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %0, 0; bar.red.or.pred p, %1, %2, p; selp.b32 %0, 1, 0, p;}"
      : "+r"(any)
      : "r"(barrier), "n"(kThreads)
      : "memory");
  return any != 0;
}

/// Sums over the lanes whose numbers differ only in the bits from kFirst up to, but without,
/// kLast. Each of them gets the sum.
template <int kFirst = 1, int kLast = kWarpSize>
__device__ __forceinline__ float lane_sum(float x) {
#pragma unroll
  for (int bit = kFirst; bit < kLast; bit *= 2) x += __shfl_xor_sync(kAllLanes, x, bit);
  return x;
}

/// The same for the largest. It drops a NaN.
template <int kFirst = 1, int kLast = kWarpSize>
__device__ __forceinline__ float lane_max(float x) {
#pragma unroll
  for (int bit = kFirst; bit < kLast; bit *= 2) x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, bit));
  return x;
}

/// The sum over this lane and those before it.
template <class T>
__device__ __forceinline__ T lane_prefix_sum(T x, int lane) {
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2) {
    const T before = __shfl_up_sync(kAllLanes, x, step);
    if (lane >= step) x += before;
  }
  return x;
}

/// The largest over this lane and those before it.
__device__ __forceinline__ int lane_prefix_max(int x) {
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2) x = max(x, __shfl_up_sync(kAllLanes, x, step));
  return x;
}

/// This warp's number in its block. The shuffle tells the compiler that its lanes all agree.
__device__ __forceinline__ int uniform_warp() {
  return __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
}

}  // namespace dropforge
