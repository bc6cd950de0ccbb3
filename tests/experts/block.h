// One layer of experts with its inputs, and the judgement of what it wrote.
#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "dropforge/moe_layer.h"
#include "experts/layouts.h"

namespace dropforge::test {

struct BlockSpec {
  Pair pair = grouped_pair("bf16 x mxfp4");  ///< with `out`, `bias` and the views
  int tokens = 5;
  int experts = 6;
  int top_k = 3;
  int hidden = 160;
  int intermediate = 96;
  gemm::Gate gate;
  bool weigh_inputs = false;
  DType ids = DType::kInt32;
  DType weights = DType::kFloat32;
  bool masked = false;  ///< Then each expert has room for `tokens` rows.
};

/// Starts with uniform routing, in which a token may have an expert twice.
class Block {
 public:
  Block(Target target, const BlockSpec& spec);

  moe::LayerArgs& args() { return args_; }
  [[nodiscard]] moe::MaskedArgs masked_args() const;
  /// An id for each slot, or for a masked layer a count for each expert.
  void route(const Integers& values);
  /// Has the layer itself route, from random logits.
  void add_router(const moe::RouteArgs& options);
  /// Says which id each expert has, and for `true` gives the layer a map.
  void place_experts(int first, bool mapped);
  Workspace workspace();

  Block& run();
  Block& run(const std::function<void()>& call);

  [[nodiscard]] testing::AssertionResult is_close() const;
  [[nodiscard]] testing::AssertionResult is_untouched() const;
  [[nodiscard]] std::vector<Values> results() const;

 private:
  struct Use {
    int l, token;
    double weight;
  };

  [[nodiscard]] int batch() const { return spec_.masked ? spec_.experts : 1; }
  [[nodiscard]] std::vector<std::vector<Use>> uses_by_expert() const;
  /// With `between` for what is done to the first product's results.
  [[nodiscard]] std::vector<Values> expected(Quantize between) const;

  BlockSpec spec_;
  Random random_;
  Shelf shelf_;
  Operand x_, gate_up_, down_;
  std::optional<Floats> gate_up_bias_, down_bias_;
  Floats weights_;
  Array ids_, out_;
  std::shared_ptr<Memory> workspace_;
  moe::LayerArgs args_;
  int first_ = 0;
};

}  // namespace dropforge::test
