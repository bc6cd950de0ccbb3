// What the two Hopper kernels' launches have in common.
#pragma once

#include "attention/sparse/cuda/kernels.h"
#include "core/launch.cuh"

namespace dropforge::sparse::cuda {

/// Eight warps attend, and four fill the stages.
constexpr int kAttendingWarps = 8;
constexpr int kThreads = 384;

/// One block to an SM.
template <auto kKernel, class Shared>
void launch_hopper(const char* name, const Launch& to) {
  constexpr int kBytes = sizeof(Shared);
  static_assert(kBytes > 114 * 1024 && kBytes <= 227 * 1024);
  reserve_shared<kKernel>(kBytes, to.device);
  const auto parts = static_cast<unsigned>(to.plan.parts);
  launch(name, kKernel, {dim3(to.plan.clusters * parts), kThreads, kBytes, parts}, to.card,
         to.stream, to.plan);
}

}  // namespace dropforge::sparse::cuda
