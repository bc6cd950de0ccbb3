// Checks the arguments of the layer and its parts, once, for every backend. Throws ArgumentError.
#pragma once

#include "dropforge/gdn_layer.h"
#include "gdn/layer/params.h"

namespace dropforge::gdn {

constexpr const char* kConvName = "gdn.causal_conv";
constexpr const char* kNormName = "gdn.gated_rms_norm";
constexpr const char* kLayerName = "gdn.layer";

ConvCall validate_conv(const ConvArgs& args);
NormParams validate_norm(const Tensor& x, const Norm& norm, const Tensor& out);
/// All of the call's sequences. In a batch that mixes phases, the result's is prefill.
LayerParams validate_layer(const LayerArgs& args);

}  // namespace dropforge::gdn
