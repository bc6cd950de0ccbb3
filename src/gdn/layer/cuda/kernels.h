// The layer's launchers, for the card that is current. plan.h says which calls each may take.
#pragma once

#include "core/device.h"
#include "gdn/layer/plan.h"
#include "gdn/plan.h"

namespace dropforge::gdn::cuda {

/// Launches the body first, if the sequences can be long.
void launch_conv(const Params& batch, const ConvParams& p, const DeviceFacts& device,
                 Stream stream);
/// Writes tokens W - 1 to length - 1 of each sheet.
void launch_conv_body(const ConvParams& p, int sheets, int length, const DeviceFacts& device,
                      Stream stream);
void launch_norm(const NormParams& p, const DeviceFacts& device, Stream stream);
void launch_fused_decode(const LayerParams& p, const DeviceFacts& device, Stream stream);

}  // namespace dropforge::gdn::cuda
