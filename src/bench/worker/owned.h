// The CUDA runtime's handles, with owners.
#pragma once

#include <memory>
#include <type_traits>

#include "core/cuda_check.h"

namespace dropforge::bench {

template <typename Handle>
using Owned = std::shared_ptr<std::remove_pointer_t<Handle>>;

/// Owns what a call of the CUDA runtime makes in its first argument.
template <typename Handle, typename... Parameters, typename... Arguments>
Owned<Handle> create(const char* action, cudaError_t (*make)(Handle*, Parameters...),
                     cudaError_t (*destroy)(Handle), Arguments... arguments) {
  Handle handle = nullptr;
  check_cuda(make(&handle, arguments...), action);
  return {handle, destroy};
}

inline Owned<cudaEvent_t> make_event() {
  return create("making an event", cudaEventCreateWithFlags, cudaEventDestroy, 0U);
}

}  // namespace dropforge::bench
