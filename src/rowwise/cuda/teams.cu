// The one kernel of the row-wise operators: a team of threads for each job (see teams.h).

#include <bit>
#include <type_traits>

#include "core/launch.cuh"
#include "core/warp.cuh"
#include "rowwise/activate.h"
#include "rowwise/loss.h"
#include "rowwise/norm.h"
#include "rowwise/run.h"
#include "sm90/tma.cuh"

namespace dropforge::rowwise::cuda {
namespace {

template <class T>
using Words = std::array<uint32_t, sizeof(T) / sizeof(uint32_t)>;

/// The sum over the `lanes` neighbours that `mask` names.
template <class T>
__device__ __forceinline__ T sum_of_lanes(T x, int lanes, unsigned mask) {
  constexpr int kUnrolled = std::is_same_v<T, float> ? 5 : 1;
#pragma unroll kUnrolled
  for (int bit = 1; bit < kWarpSize; bit *= 2) {
    if (bit >= lanes) break;
    auto words = std::bit_cast<Words<T>>(x);
#pragma unroll
    for (uint32_t& word : words) word = __shfl_xor_sync(mask, word, bit);
    x = x + std::bit_cast<T>(words);
  }
  return x;
}

struct Team {
  using Sum = float;

  int rank;
  int size;

  __device__ static void await() { await_previous_kernel(); }

  __device__ static void hint([[maybe_unused]] const void* from, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
    sm90::hint_bytes(from, bytes);
#endif
  }

  /// T{} must add nothing.
  template <class T>
  __device__ __forceinline__ T total(T x) const {
    const int lane = threadIdx.x % kWarpSize;
    if (size <= kWarpSize) {
      // The warp's other teams may have left, or be elsewhere.
      return sum_of_lanes(x, size, kAllLanes >> (kWarpSize - size) << (lane - rank));
    }
    __shared__ Words<T> of_warp[Teams::kMostThreads / kWarpSize];
    x = sum_of_lanes(x, kWarpSize, kAllLanes);
    if (lane == 0) of_warp[threadIdx.x / kWarpSize] = std::bit_cast<Words<T>>(x);
    __syncthreads();
    x = lane * kWarpSize < size ? std::bit_cast<T>(of_warp[lane]) : T{};
    return sum_of_lanes(x, kWarpSize, kAllLanes);
  }
};

template <class Job, class Params>
__global__ void __launch_bounds__(Teams::kMostThreads)
    teams_kernel(const __grid_constant__ Params p) {
  const auto [job, rank] = p.teams.seat(blockIdx.x, threadIdx.x);
  if (job < unsigned(p.teams.jobs)) Job::run(p, job, Team{rank, p.teams.size});
}

}  // namespace

template <class Params>
void launch_teams(const Params& p, const DeviceFacts& card, Stream stream) {
  const LaunchShape shape{dim3(p.teams.blocks()), p.teams.threads()};
  p.choose([&]<class Job>(Job) {
    launch("rowwise: the teams' kernel", teams_kernel<Job, Params>, shape, card, stream, p);
  });
}

template void launch_teams(const ActivateParams&, const DeviceFacts&, Stream);
template void launch_teams(const NormParams&, const DeviceFacts&, Stream);
template void launch_teams(const LossParams&, const DeviceFacts&, Stream);
template void launch_teams(const TotalParams&, const DeviceFacts&, Stream);

}  // namespace dropforge::rowwise::cuda
