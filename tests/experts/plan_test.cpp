// What Hopper would run, which needs no card to find out.
#include "gemm/grouped/plan.h"

#include "experts/block.h"
#include "experts/product.h"

namespace dropforge::test {
namespace {

using gemm::Path;
using gemm::grouped::Scaling;

gemm::grouped::Plan plan_for(const GroupedSpec& spec, int compute_capability = 90) {
  const DeviceFacts card{"card", compute_capability, 132};
  return make_plan(gemm::grouped::validate(GroupedProduct(Target::kCpu, spec).args()), &card);
}

GroupedSpec spec_of(const char* pair) { return GroupedSpec{grouped_pair(pair)}.size(256, 256); }

TEST(GroupedPlan, TunedPairsGetHoppersKernelInEveryLayout) {
  for (const Pair& pair : tuned_grouped_pairs()) {
    for (const Rows rows : kAllLayouts) {
      const GroupedSpec spec = GroupedSpec{pair, {rows}}.size(130, 288);
      EXPECT_NE(plan_for(spec).product.path, Path::kGeneral) << spec;
      EXPECT_EQ(plan_for(spec, 80).product.path, Path::kGeneral) << spec;
    }
  }
}

TEST(GroupedPlan, SumsMeetScalesAsSeldomAsTheyCan) {
  EXPECT_EQ(plan_for(spec_of("fp8 per token x folded")).scaling, Scaling::kAtTheEnd);
  EXPECT_EQ(plan_for(spec_of("fp8 per 128 x folded")).scaling, Scaling::kEachStep);
  EXPECT_EQ(plan_for(spec_of("fp8 per 32 x folded")).scaling, Scaling::kEachSlice);
}

TEST(GroupedPlan, FewRowsAreQuantisedWithoutALaunch) {
  GroupedSpec spec = spec_of("to fp8 per 128 x fp8");
  EXPECT_EQ(plan_for(spec).product.workspace_bytes, 0);
  spec.arrangement.counts = {200, 200};
  EXPECT_TRUE(plan_for(spec).product.quantized_a);
  EXPECT_EQ(plan_for(spec).shape, gemm::grouped::kTall);
}

TEST(GroupedPlan, HalvesNeedWeightsThatTmaMapsAndWholeBlocksOfScales) {
  const auto path_of = [](const char* pair, int n) {
    GroupedSpec spec = spec_of(pair);
    spec.gate = {gemm::Gate::Order::kGateFirst};
    return plan_for(spec.size(n, 256)).product.path;
  };
  EXPECT_EQ(path_of("bf16 x bf16", 200), Path::kPlain);
  EXPECT_EQ(path_of("to fp8 per token x fp8 per row", 200), Path::kFp8);
  EXPECT_EQ(path_of("fp8 per 128 x fp8", 256), Path::kFp8);
  EXPECT_EQ(path_of("fp8 per 128 x fp8", 384), Path::kGeneral);
  EXPECT_EQ(path_of("bf16 x mxfp4", 256), Path::kGeneral);
}

TEST(LayerPlan, TheWorkspaceGrowsWithSlotsAndNotWithExperts) {
  constexpr int kTokens = 4096;
  const auto bytes = [](int experts, int top_k) {
    Block block(Target::kCpu, {.pair = grouped_pair("bf16 x bf16"),
                               .tokens = kTokens,
                               .experts = experts,
                               .top_k = top_k,
                               .hidden = 32,
                               .intermediate = 16});
    return moe::workspace_bytes(block.args());
  };
  for (const int experts : {8, 1024}) {
    for (const int top_k : {2, 8}) {
      // Both products' results, and the sorted slots with a block's padding for each expert.
      const int slots = kTokens * top_k;
      EXPECT_LE(bytes(experts, top_k), slots * (2 * (32 + 16) + 5) + experts * 129 * 4 + 1024);
    }
  }
}

}  // namespace
}  // namespace dropforge::test
