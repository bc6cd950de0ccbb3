// Sparse attention's plan, and each of its kernels against fp64. The options and the peers' forms
// are tested from Python.
#include "attention/sparse/args.h"
#include "attention/sparse/plan.h"
#include "sparse/scene.h"

namespace dropforge::test {
namespace {

using sparse::Kernel;

sparse::Plan plan_for(const sparse::Args& args, int compute_capability = 90) {
  return make_plan(validate(args), {"card", compute_capability, 132});
}

sparse::Plan plan_for(const SparseSpec& spec) {
  return plan_for(SparseScene(Device::cpu(), spec).args());
}

class Instances : public TargetTest {
 protected:
  /// Once with a cluster to a unit, and once with more units than SMs. Both go round the ring.
  static void expect_close(SparseSpec spec, Kernel kernel) {
    for (const bool cut : {true, false}) {
      spec.tokens = cut ? 5 : 141 / spec.kv_heads;
      for (SparseSpec::List& list : spec.lists) list.count = cut ? 1700 / spec.lists.size() : 135;
      const SparseScene scene(device_of(GetParam()), spec);
      const sparse::Plan plan = plan_for(scene.args());
      EXPECT_EQ(plan.kernel, kernel);
      EXPECT_EQ(plan.parts > 1, cut);
      EXPECT_TRUE(scene.run()) << spec.heads << " heads of " << spec.width << ", cut " << cut;
    }
  }
};
DROPFORGE_ON_BOTH_DEVICES(Instances);

TEST_P(Instances, GroupedHeads) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    expect_close({.heads = 6, .kv_heads = 2, .width = 128, .dtype = dtype}, Kernel::kNarrow);
    expect_close({.heads = 12, .width = 256, .dtype = dtype, .gated = true}, Kernel::kNarrow);
  }
  expect_close({.heads = 3, .width = 208, .fp8 = true}, Kernel::kNarrow);
  expect_close({.heads = 70, .width = 40}, Kernel::kNarrow);
}

TEST_P(Instances, LatentsForFewHeads) {
  expect_close({.heads = 9}, Kernel::kNarrow);
  expect_close({.heads = 9, .lists = {{.bytes = 656}, {.bytes = 656}}}, Kernel::kNarrow);
  expect_close({.heads = 2, .lists = {{.bytes = 656}, {}}}, Kernel::kNarrow);
  expect_close({.heads = 17, .lists = {{.bytes = 656}}, .gated = true}, Kernel::kNarrow);
  expect_close({.heads = 2, .width = 512, .lists = {{}, {.bytes = 584}}}, Kernel::kNarrow);
  expect_close({.heads = 2, .width = 512, .lists = {{.bytes = 528}, {.bytes = 288}}},
               Kernel::kNarrow);
}

TEST_P(Instances, LatentsForManyHeads) {
  expect_close({.heads = 66, .lists = {{.bytes = 656}}}, Kernel::kWide);
  expect_close({.heads = 17}, Kernel::kWide);
  expect_close({.heads = 17, .width = 512, .lists = {{.bytes = 584}, {}}}, Kernel::kWide);
  expect_close({.heads = 17, .width = 512, .lists = {{.bytes = 528}, {.bytes = 288}}},
               Kernel::kWide);
}

TEST_P(Instances, RunsOfManyTokens) {
  // Runs end inside tiles and cross pages. The last block's seats are not all taken.
  SparseSpec spec{.tokens = 750,
                  .heads = 4,
                  .kv_heads = 2,
                  .width = 128,
                  .lists = {{4}},
                  .gated = true,
                  .page_size = 48,
                  .run = 40};
  EXPECT_EQ(plan_for(spec).kernel, Kernel::kRuns);
  EXPECT_TRUE(SparseScene(device_of(GetParam()), spec).run());

  spec = {.tokens = 731,
          .heads = 25,
          .width = 24,
          .lists = {{2}},
          .dtype = DType::kFloat16,
          .page_size = 144,
          .run = 64};
  EXPECT_EQ(plan_for(spec).kernel, Kernel::kRuns);
  EXPECT_TRUE(SparseScene(device_of(GetParam()), spec).run());
}

TEST_P(Instances, RunsOfFewTokens) {
  const SparseSpec spec{.heads = 4, .width = 128, .lists = {{9}}, .page_size = 48, .run = 40};
  EXPECT_EQ(plan_for(spec).kernel, Kernel::kNarrow);
  EXPECT_TRUE(SparseScene(device_of(GetParam()), spec).run());
}

TEST_P(Instances, General) {
  EXPECT_TRUE(SparseScene(device_of(GetParam()), {.dtype = DType::kFloat32, .gated = true}).run());
}

TEST(SparsePlan, FewHeadsAreNotPadded) {
  EXPECT_EQ(plan_for({.heads = 16}).rows, 16);
  EXPECT_EQ(plan_for({.heads = 24, .kv_heads = 2, .width = 256}).rows, 16);
  EXPECT_EQ(plan_for({.heads = 128}).units, 2 * 5);
}

TEST(SparsePlan, TheGeneralKernelTakesTheRest) {
  const SparseScene scene(Device::cpu(), {.lists = {{70, 656}}});
  const auto kernel_after = [&](auto change) {
    sparse::Args args = scene.args();
    change(args);
    return plan_for(args).kernel;
  };
  EXPECT_EQ(plan_for(scene.args()).kernel, Kernel::kNarrow);
  EXPECT_EQ(plan_for(scene.args(), 80).kernel, Kernel::kGeneral);
  EXPECT_EQ(kernel_after([](sparse::Args& a) { a.scale = 0; }), Kernel::kGeneral);
  EXPECT_EQ(kernel_after([](sparse::Args& a) { a.out.dtype = DType::kFloat16; }), Kernel::kGeneral);
  EXPECT_EQ(kernel_after([](sparse::Args& a) { a.q.strides[1] += 4; }), Kernel::kGeneral);
  EXPECT_EQ(kernel_after([](sparse::Args& a) { a.keys.k.strides[0] += 8; }), Kernel::kGeneral);
  EXPECT_EQ(kernel_after([](sparse::Args& a) { a.keys.k.strides[0] = 1LL << 31; }),
            Kernel::kGeneral);
  EXPECT_EQ(plan_for({.dtype = DType::kFloat16}).kernel, Kernel::kGeneral);
  EXPECT_EQ(plan_for({.width = 320}).kernel, Kernel::kGeneral);
  EXPECT_EQ(plan_for({.width = 128, .lists = {{70, 132}}}).kernel, Kernel::kGeneral);
}

TEST(SparsePlan, KeysAreCutOnlyWhileThatFillsTheCard) {
  for (const auto& [tokens, parts] : {std::pair{1, 8}, {24, 4}, {64, 2}, {128, 1}, {1024, 1}}) {
    EXPECT_EQ(plan_for({.tokens = tokens, .heads = 1, .lists = {{2048}}}).parts, parts) << tokens;
  }
  EXPECT_EQ(plan_for({.tokens = 1, .lists = {{128}}}).parts, 1);
}

TEST(SparsePlan, UnitsCoverEachHeadOnce) {
  const SparseSpec spec{.tokens = 7, .heads = 3 * 70, .kv_heads = 3, .width = 8};
  const sparse::Plan plan = plan_for(spec);
  std::vector<int> seen(7UL * spec.heads);
  for (int i = 0; i < plan.units; ++i) {
    const sparse::Unit unit = plan.unit(i);
    const int first = unit.token.row * spec.heads + unit.kv_head * 70 + unit.first_row;
    for (int row = 0; row < plan.rows_of(unit); ++row) ++seen.at(first + row);
  }
  EXPECT_EQ(seen, std::vector<int>(seen.size(), 1));
}

}  // namespace
}  // namespace dropforge::test
