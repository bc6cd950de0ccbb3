// What the Hopper kernels' launches have in common.
#pragma once

#include "attention/cuda/launch.cuh"
#include "attention/sparse/cuda/kernels.h"

namespace dropforge::sparse::cuda {

using attention::cuda::launch_hopper;

/// Of the narrow and the wide kernel's twelve warps, eight attend and four fill the stages.
constexpr int kAttendingWarps = 8;
constexpr int kThreads = 384;

inline LaunchShape launch_shape(const Plan& plan) {
  const auto parts = static_cast<unsigned>(plan.parts);
  return {.grid = dim3(plan.clusters * parts), .threads = kThreads, .cluster = parts};
}

}  // namespace dropforge::sparse::cuda
