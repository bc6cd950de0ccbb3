// Seeded samples of a layer of experts, in fp64.
#pragma once

#include <cstdint>
#include <vector>

#include "bench/bank.h"
#include "bench/compare.h"
#include "dropforge/moe_layer.h"

namespace dropforge::bench {

/// A layer's arguments, with weights as they came. Its routing is a RouteArgs.
struct Layer {
  Bank gate_up;
  Bank down;
  moe::LayerArgs args;
};

/// A slot whose expert is here.
struct Slot {
  std::int64_t token;
  double weight;
};

/// Each local expert's slots, as the library's CPU path routes them. The layer is in host memory.
std::vector<std::vector<Slot>> slots_by_expert(const Layer& layer);

/// A group is at least 512 neighbouring results of a token of "out". Every column is checked, for
/// the first and last token, the last of the first and last busy expert, and a few seeded ones.
/// Both products are rounded to bfloat16, and their inputs are quantised if the layer's are.
Reference sample_layer(const Layer& layer, std::uint64_t seed);

}  // namespace dropforge::bench
