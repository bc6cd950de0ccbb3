// What Hopper would run, which needs no card to find out.
#include "attention/plan.h"

#include "attention/args.h"
#include "attention/scene.h"

namespace dropforge::test {
namespace {

using attention::Kernel;

attention::Plan plan_for(const AttentionSpec& spec, int compute_capability = 90) {
  const DeviceFacts card{"card", compute_capability, 132};
  return make_plan(attention::validate(AttentionScene(Target::kCpu, spec).args()), &card);
}

TEST(AttentionPlan, TheRowsOfAKeyHeadChooseTheKernel) {
  EXPECT_EQ(plan_for({{{16, 20}}, 8, 2}).kernel, Kernel::kDecode);
  EXPECT_EQ(plan_for({{{17, 20}}, 8, 2}).kernel, Kernel::kPrefill);
  EXPECT_EQ(plan_for({{{100, 4000}}, 8, 2}).kernel, Kernel::kDecode);
  EXPECT_EQ(plan_for({.requests = {{200, 20}}, .fp8 = true}).kernel, Kernel::kDecode);
  for (const Latent form : {Latent::kJoined, Latent::kApart}) {
    EXPECT_EQ(plan_for(AttentionSpec{{{1, 20}}}.mla(8, form)).split.rows, 16);
    EXPECT_EQ(plan_for(AttentionSpec{{{2, 20}}}.mla(16, form)).kernel, Kernel::kDecode);
    EXPECT_EQ(plan_for(AttentionSpec{{{1, 20}}}.mla(64, form)).kernel, Kernel::kLatent);
  }
}

TEST(AttentionPlan, TheGeneralKernelTakesTheRest) {
  EXPECT_EQ(plan_for({}, 80).kernel, Kernel::kGeneral);
  EXPECT_EQ(plan_for({.gap = 3}).kernel, Kernel::kGeneral);
  EXPECT_EQ(plan_for({.dtype = DType::kFloat32}).kernel, Kernel::kGeneral);
  EXPECT_EQ(plan_for({.width = 320}).kernel, Kernel::kGeneral);
}

TEST(AttentionPlan, TmaTakesAsMuchOfAPageAsItCan) {
  for (const auto& [page, box] : {std::pair{1, 0}, {12, 0}, {16, 16}, {48, 16}, {256, 64}}) {
    EXPECT_EQ(plan_for({.cache = Cache::kPageTable, .page = page}).box, box) << page;
  }
}

TEST(AttentionPlan, SiblingsLeaveFewSmsIdle) {
  for (int heads = 1; heads <= 140; ++heads) {
    const attention::Plan plan = plan_for({std::vector<Lengths>(66, {1, 1}), heads, heads, 8, 8});
    EXPECT_EQ(plan.split.siblings * plan.split.rounds, heads);
    EXPECT_GE(plan.blocks, 119) << heads;
    EXPECT_LE(plan.blocks, 132) << heads;
  }
}

TEST(AttentionPlan, ALongChunkLeavesTheDecodesBesideItEverySm) {
  for (const int chunk : {61, 64}) {
    AttentionSpec spec{.requests = {{chunk, 4200}, {1, 5}},
                       .heads = 32,
                       .kv_heads = 8,
                       .width = 16,
                       .value_width = 16,
                       .fp8 = true,
                       .ragged_queries = true};
    EXPECT_EQ(plan_for(spec).split.siblings, 8);
    EXPECT_EQ(plan_for(spec).split.shares, 16);
    spec.fp8 = false;
    EXPECT_EQ(plan_for(spec.mla(128)).split.siblings, 2);
  }
}

TEST(AttentionPlan, AWindowBoundsAUnitsTiles) {
  EXPECT_LE(
      plan_for({.requests = {{300, 9000}}, .fp8 = true, .window = {127, 0}}).split.window_tiles, 3);
}

TEST(AttentionPlan, TheWorkspaceDoesNotGrowWithTheContext) {
  EXPECT_EQ(plan_for({{{1, 10}}}).workspace_bytes,
            plan_for({std::vector<Lengths>(4, {1, 5000})}).workspace_bytes);
  EXPECT_LE(plan_for({{{3000, 3000}}, 16, 1, 8, 8}).workspace_bytes, 256);
}

}  // namespace
}  // namespace dropforge::test
