// The CUDA backend: picks a kernel and launches it on the call's device, which must be current.
#pragma once

#include <cstddef>

#include "core/device.h"
#include "gdn/params.h"

namespace dropforge::gdn::cuda {

std::size_t prefill_workspace_bytes(const Params& p, const DeviceFacts& device);
void prefill(const Params& p, const DeviceFacts& device, void* workspace, Stream stream);
void decode(const Params& p, const DeviceFacts& device, Stream stream);
void verify(const Params& p, const DeviceFacts& device, Stream stream);
void commit(const Params& p, const DeviceFacts& device, Stream stream);

}  // namespace dropforge::gdn::cuda
