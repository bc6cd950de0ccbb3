// One run of a node, as arguments of the kernels, and the two providers that carry it out.
#pragma once

#include <onnxruntime_c_api.h>

#include <cstdint>
#include <span>

#include "api.h"
#include "dropforge/gdn.h"
#include "node.h"

namespace dropforge::ort {

/// Where a node runs. Its tensors cannot say: ONNX Runtime hands on any memory that the provider
/// can reach, such as pinned memory, without a copy.
struct Provider {
  Provider(const OrtKernelInfo* node, Device::Kind kind);

  Owned<OrtAllocator> allocator;
  Device device;
};

struct Call {
  OrtKernelContext* context;
  OrtAllocator* allocator;
  /// With q, k and v apart, and one token axis. Without offsets, the sequences share it equally.
  gdn::Args args;
  std::int64_t sequences;
  /// The provider zeroes it first. args.journal, if there is one, lies in it.
  std::span<float> state_update;
};

/// Checks the inputs and allocates the outputs.
Call bind_call(OrtKernelContext* context, const Attributes& attributes, const Provider& provider);

void run_on_cpu(Call& call);
void run_on_cuda(Call& call);

}  // namespace dropforge::ort
