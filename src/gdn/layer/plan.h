// Cuts a layer's call into phases and chooses its CUDA kernels. Reads no tensor.
#pragma once

#include <cstddef>
#include <optional>

#include "core/device.h"
#include "gdn/layer/params.h"

namespace dropforge::gdn {

/// A call's sequences. The decodes run last, as the rest zeroes their rows like any others that it
/// does not cover.
struct Phases {
  std::optional<LayerParams> rest;
  std::optional<LayerParams> decodes;
};

Phases split(const LayerParams& p, int decodes);

/// The start of a workspace holds the convolution's output. Both are multiples of 256.
constexpr std::size_t kStagingAlignment = 256;
std::size_t staging_bytes(const LayerParams& p);
/// Joins the convolution to the recurrence through `staging`.
LayerParams stage(LayerParams p, void* staging);

/// The W of the vector convolution and of the fused decode.
constexpr int kTunedConvWidth = 4;

/// The fused decode has a cluster for each key head.
constexpr int kFusedBlocksPerHead = 2;
constexpr int kMaxClusterBlocks = 8;

/// Sequences of up to this many tokens need only the convolution's edge kernel.
constexpr int kShortTokens = 8;
/// Whether the body kernel runs, which leaves to that one only the first W - 1 of a sequence.
bool has_conv_body(const Params& batch, const ConvParams& p);

/// Calls that these refuse run on general kernels.
bool has_one_narrow_dtype(const ConvParams& p);
bool fits_vector_conv(const ConvParams& p);
bool fits_vector_norm(const NormParams& p);
bool fits_fused_decode(const LayerParams& p, const DeviceFacts& device);

}  // namespace dropforge::gdn
