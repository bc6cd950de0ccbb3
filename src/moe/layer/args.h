// Checks how a layer's arguments fit together. Its two products check the rest.
#pragma once

#include "dropforge/moe_layer.h"
#include "moe/layer/combine.h"

namespace dropforge::moe {

inline const char* name_of(const LayerArgs& /*args*/) { return "moe.layer"; }
inline const char* name_of(const MaskedArgs& /*args*/) { return "moe.masked_layer"; }

struct LayerShape {
  Device device;
  DType dtype = DType::kBFloat16;  ///< of the products' results
  int experts = 0;
  int hidden = 0;
  int intermediate = 0;
};

struct LayerCall {
  LayerShape shape;
  Routing routing;
  CombineParams combine;  ///< without its results
};

LayerCall validate(const LayerArgs& args);
LayerShape validate(const MaskedArgs& args);

}  // namespace dropforge::moe
