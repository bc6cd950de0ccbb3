// A layer as a list of other operators' calls, with their results laid out in its workspace.
#pragma once

#include <cstddef>
#include <optional>

#include "moe/layer/args.h"

namespace dropforge::moe {

struct LayerPlan {
  Device device;
  Tensor ids;
  std::optional<Alignment> alignment;  ///< for more slots than the products sort for themselves
  gemm::GroupedArgs gate_up;
  gemm::GroupedArgs down;
  std::optional<CombineParams> combine;
  Workspace scratch;  ///< for either product
  std::size_t workspace_bytes = 0;
};

/// These make every check, the products' too. They never touch the workspace, which may be null.
LayerPlan plan_layer(const LayerArgs& args, Workspace workspace);
LayerPlan plan_layer(const MaskedArgs& args, Workspace workspace);

}  // namespace dropforge::moe
