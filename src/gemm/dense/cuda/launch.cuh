// Launches a dense kernel. One that max_sms caps overlaps neither neighbour in its stream, since
// blocks that start early hold SMs of their own while they wait.
#pragma once

#include "core/launch.cuh"
#include "gemm/dense/cuda/kernels.h"

namespace dropforge::dense::cuda {

__device__ __forceinline__ void await_operands(const Plan& plan) {
  if (!plan.capped) await_previous_kernel();
}

template <class... Parameters>
void start(const char* name, void (*kernel)(Parameters...), int threads, int shared_bytes,
           const Launch& launch, const Parameters&... arguments) {
  const Schedule& s = launch.plan.schedule;
  const LaunchShape shape{dim3(s.blocks()), threads, shared_bytes,
                          static_cast<unsigned>(s.cluster)};
  if (!launch.plan.capped) {
    return dropforge::launch(name, kernel, shape, launch.card, launch.stream, arguments...);
  }
  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {shape.cluster, 1, 1};
  cudaLaunchConfig_t config{};
  config.gridDim = shape.grid;
  config.blockDim = threads;
  config.dynamicSmemBytes = shared_bytes;
  config.stream = launch.stream;
  config.attrs = &cluster;
  config.numAttrs = shape.cluster > 1 ? 1 : 0;
  check_cuda(cudaLaunchKernelEx(&config, kernel, arguments...), name);
}

}  // namespace dropforge::dense::cuda
