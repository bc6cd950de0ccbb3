// A kernel that turns the node's offsets into the operator's, on the current card.
#pragma once

#include <cstdint>

#include "core/device.h"
#include "dropforge/tensor.h"

namespace dropforge::ort {

/// Clamps each offset to [0, tokens], and raises it to the one before.
void order_offsets(const std::int32_t* offsets, std::int64_t count, int tokens,
                   std::int32_t* ordered, const DeviceFacts& device, Stream stream);

}  // namespace dropforge::ort
