// Each refusal says what is wrong, and comes before any write.
#include <cmath>
#include <string>

#include "experts/block.h"
#include "experts/product.h"
#include "support/refusal.h"

namespace dropforge::test {
namespace {

using gemm::GroupedArgs;
using moe::LayerArgs;

class Refusals : public TargetTest {
 protected:
  static void expect_refused(Rows rows, std::initializer_list<Mistake<GroupedArgs>> mistakes) {
    GroupedProduct product(GetParam(),
                           GroupedSpec{grouped_pair("bf16 x bf16"), {rows}}.size(16, 32));
    for (const auto& [message, commit] : mistakes) {
      GroupedArgs args = product.args();
      commit(args);
      EXPECT_TRUE(refused([&] { gemm::multiply(args, product.workspace()); },
                          "grouped.multiply: " + message));
    }
    EXPECT_TRUE(product.is_untouched());
  }
};
DROPFORGE_ON_BOTH_DEVICES(Refusals);

Tensor& bank(gemm::Bank& b) { return std::get<Tensor>(b); }

TEST_P(Refusals, OfOperands) {
  using gemm::Gate;
  expect_refused(
      Rows::kOffsets,
      {{"b: expected dtype bfloat16, got float16",
        [](auto& x) { bank(x.b).dtype = DType::kFloat16; }},
       {"b: expected quantised weights", [](auto& x) { x.quantize = Quantize::kFp8Per128; }},
       {"b: expected 1 to 1025 matrices, got 1026", [](auto& x) { bank(x.b).shape[0] = 1026; }},
       {"a: expected shape [15, 24]", [](auto& x) { bank(x.b).shape[2] = 24; }},
       {"a: expected shape [3, 15, 32]", [](auto& x) { x.groups = gemm::Masked{}; }},
       {"out: expected shape [15, 8], got [15, 16]", [](auto& x) { x.gate = Gate{}; }},
       {"out: expected strides under which", [](auto& x) { x.out.strides[0] = 1; }},
       {"b: expected an even number of rows",
        [](auto& x) { x.gate = Gate{}, bank(x.b).shape[1] = 15; }},
       {"gate.limit: expected a positive number",
        [](auto& x) { x.gate = Gate{.limit = std::nanf("")}; }},
       {"gate.alpha: expected a finite number", [](auto& x) { x.gate = Gate{.alpha = INFINITY}; }},
       {"bias: expected shape [3, 16], got [15, 16]", [](auto& x) { x.bias = x.out; }},
       {"input_weights: expected none", [](auto& x) { x.input_weights = x.out; }},
       {"expected_rows: expected 0 to", [](auto& x) { x.expected_rows = -1; }}});
}

TEST_P(Refusals, OfLayouts) {
  using namespace gemm;  // NOLINT(google-build-using-namespace)
  expect_refused(Rows::kOffsets, {{"offsets: expected shape [4], got [3]", [](GroupedArgs& x) {
                                     std::get<Offsets>(x.groups).offsets.shape[0] = 3;
                                   }}});
  expect_refused(Rows::kMasked, {{"counts: expected dtype int32 or int64", [](GroupedArgs& x) {
                                    std::get<Masked>(x.groups).counts.dtype = DType::kFloat32;
                                  }}});
  expect_refused(Rows::kContiguous, {{"alignment: expected 1 to 65536, got 0", [](GroupedArgs& x) {
                                        std::get<Contiguous>(x.groups).alignment = 0;
                                      }}});
  expect_refused(
      Rows::kGathered,
      {{"block_size: expected 1 to 65536, got 0",
        [](GroupedArgs& x) { std::get<Gathered>(x.groups).block_size = 0; }},
       {"out: expected shape [24, 16], got [16, 16]",
        [](GroupedArgs& x) { std::get<Gathered>(x.groups).top_k = 3; }},
       {"input_weights: expected shape [8, 2]", [](GroupedArgs& x) { x.input_weights = x.out; }}});
  expect_refused(Rows::kChoices,
                 {{"ids: expected 0 to 2048 slots (moe.align sorts more), got 2050",
                   [](GroupedArgs& x) { std::get<Choices>(x.groups).ids.shape[0] = 1025; }},
                  {"a: expected a row for each of 7 tokens or 14 slots, got 8",
                   [](GroupedArgs& x) { std::get<Choices>(x.groups).ids.shape[0] = 7; }},
                  {"first_expert: expected 0, as there is an expert_map", [](GroupedArgs& x) {
                     auto& choices = std::get<Choices>(x.groups);
                     choices = {choices.ids, choices.ids, 1};
                   }}});
}

TEST_P(Refusals, OfALayer) {
  Block block(GetParam(), {grouped_pair("bf16 x bf16")});
  block.add_router({});
  const Workspace scratch = block.workspace();
  const auto given = [](LayerArgs& x) -> moe::Routing& {
    const auto router = std::get<moe::RouteArgs>(x.routing);
    return x.routing.emplace<moe::Routing>(moe::Routing{router.weights, router.ids});
  };
  const Mistake<LayerArgs> mistakes[] = {
      {"down: expected values of shape [6, 160, 96], to suit gate_up, got [5, 160, 96]",
       [](auto& x) { bank(x.experts.down).shape[0] = 5; }},
      {"gate_up: expected an even number of rows",
       [](auto& x) { bank(x.experts.gate_up).shape[1] = 7; }},
      {"x: expected values of shape [5, 160], to suit gate_up, got [5, 8]",
       [](LayerArgs& x) { std::get<Tensor>(x.x).shape[1] = 8; }},
      {"x: expected dtype bfloat16 or float16",
       [](LayerArgs& x) { std::get<Tensor>(x.x).dtype = DType::kFloat32; }},
      {"out: expected shape [5, 160], got [4, 160]", [](auto& x) { x.out.shape[0] = 4; }},
      {"ids: expected shape [5, 3], got [4, 3]", [&](auto& x) { given(x).ids.shape[0] = 4; }},
      {"ids: expected 1 to 32 choices for a token, got 33",
       [&](auto& x) { given(x).ids.shape[1] = 33; }},
      {"weights: expected shape [5, 3], got [5, 2]",
       [&](auto& x) { given(x).weights.shape[1] = 2; }},
      {"first_expert: expected 0 to 1019, got 1020", [](auto& x) { x.first_expert = 1020; }},
      {"down, as the b of grouped.multiply: bias: expected shape [6, 160]",
       [](auto& x) { x.experts.down_bias = x.out; }}};
  for (const auto& [message, commit] : mistakes) {
    LayerArgs args = block.args();
    commit(args);
    EXPECT_TRUE(refused([&] { moe::layer(args, scratch); }, "moe.layer: " + message));
  }
  EXPECT_TRUE(refused(
      [&] {
        moe::layer(block.args(), {scratch.data, scratch.bytes - 1});
      },
      "moe.layer: workspace: expected at least"));
  EXPECT_TRUE(block.is_untouched());
}

}  // namespace
}  // namespace dropforge::test
