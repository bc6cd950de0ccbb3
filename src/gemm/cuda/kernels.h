// The product's kernels. Each takes a call that is not empty, on the current card.
#pragma once

#include "core/device.h"
#include "gemm/grouping.h"
#include "gemm/plan.h"

namespace dropforge::gemm::cuda {

void launch_general(const Params& p, const Grouping& g, const DeviceFacts& card, Stream stream);

void launch_mxfp4(const Plan& plan, Device device, const DeviceFacts& card, Stream stream);
void launch_nvfp4(const Plan& plan, Device device, const DeviceFacts& card, Stream stream);
void launch_aiter(const Plan& plan, Device device, const DeviceFacts& card, Stream stream);
/// For Path::kFolded too.
void launch_fp8(const Plan& plan, Device device, const DeviceFacts& card, Stream stream);
void launch_upright(const Plan& plan, Device device, const DeviceFacts& card, Stream stream);

}  // namespace dropforge::gemm::cuda
