// Launches Hopper's kernels of dense and of sparse attention.
#pragma once

#include "core/launch.cuh"

namespace dropforge::attention::cuda {

/// One block to an SM. `to` has the device, the card and the stream.
template <auto kKernel, class Shared, class... Arguments>
void launch_hopper(const char* name, LaunchShape shape, const auto& to,
                   const Arguments&... arguments) {
  static_assert(sizeof(Shared) > 114 * 1024 && sizeof(Shared) <= 227 * 1024);
  shape.shared_bytes = sizeof(Shared);
  reserve_shared<kKernel>(shape.shared_bytes, to.device);
  launch(name, kKernel, shape, to.card, to.stream, arguments...);
}

}  // namespace dropforge::attention::cuda
