// Launches kernels as programmatic dependents: on Hopper a kernel's blocks may start while the
// kernel before it in the stream drains.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <cstdint>

#include "core/cuda_check.h"
#include "core/device.h"
#include "dropforge/tensor.h"

namespace dropforge {

/// Every kernel calls this before it writes global memory or relies on what it reads there. Only
/// then does it let the next kernel start: a deeper queue of waiting blocks piles up unevenly on
/// the SMs. docs/architecture.md says what may come earlier behind one of our own kernels.
__device__ __forceinline__ void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Its two halves, for a kernel that has something to leave for the next one's start.

__device__ __forceinline__ void only_await_previous_kernel() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
}

/// By one thread of each block. What that thread has seen written, the next kernel sees at once.
__device__ __forceinline__ void let_next_kernel_start() {
  asm volatile("fence.release.gpu; griddepcontrol.launch_dependents;" ::: "memory");
}

/// Empties the L1, for a kernel that reads global memory before its wait.
__device__ __forceinline__ void forget_stale_reads() {
  asm volatile("fence.acquire.gpu;" ::: "memory");
}

/// Asks the L2 for a line. This is safe before await_previous_kernel, since the L2 is coherent.
__device__ __forceinline__ void hint_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// Allows a kernel more than 48 KiB of shared memory on the current card, the first time there.
template <auto kKernel>
void reserve_shared(int bytes, Device card) {
  static std::atomic<uint64_t> reserved_cards;
  const uint64_t bit = card.index < 64 ? uint64_t{1} << card.index : 0;
  if ((reserved_cards & bit) != 0) return;
  check_cuda(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
             "reserving shared memory");
  reserved_cards |= bit;
}

struct LaunchShape {
  dim3 grid;
  int threads;
  int shared_bytes = 0;
  unsigned cluster = 1;  ///< blocks along x; more than one needs Hopper
};

template <class... Parameters>
void launch(const char* name, void (*kernel)(Parameters...), LaunchShape shape,
            const DeviceFacts& device, Stream stream, const Parameters&... arguments) {
  cudaLaunchAttribute attributes[2] = {};
  auto& [overlap, cluster] = attributes;
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {shape.cluster, 1, 1};
  cudaLaunchConfig_t config{};
  config.gridDim = shape.grid;
  config.blockDim = shape.threads;
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = stream;
  config.attrs = attributes;
  // Later cards run the compute_80 PTX, which has no wait in it, so they must not overlap.
  config.numAttrs = device.compute_capability != 90 ? 0 : shape.cluster > 1 ? 2 : 1;
  void* addresses[] = {const_cast<Parameters*>(&arguments)...};
  check_cuda(cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), addresses), name);
}

}  // namespace dropforge
