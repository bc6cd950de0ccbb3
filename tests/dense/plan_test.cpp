// Plans and schedules, which need no card.
#include <set>
#include <tuple>

#include "dense/product.h"
#include "support/random.h"

namespace dropforge::test {
namespace {

using dense::Path;
using dense::Plan;
using dense::Schedule;

auto outline(const Spec& spec) {
  const Plan plan = plan_of(spec);
  return std::tuple(plan.path, plan.width, plan.schedule.cluster, plan.schedule.blocks());
}

TEST(Plans, OfAModelsShapes) {
  constexpr Activation kSilu = Activation::kSilu;
  EXPECT_EQ(outline({4096, 4608, 5120}), std::tuple(Path::kWide, 192, 2, 132));
  EXPECT_EQ(outline({4096, 4096, 64}), std::tuple(Path::kWide, 256, 1, 132));
  EXPECT_EQ(outline({4096, 64, 4096}), std::tuple(Path::kNarrow, 64, 3, 96));
  EXPECT_EQ(outline({.m = 2048, .n = 14336, .k = 4096, .gate = kSilu}),
            std::tuple(Path::kWide, 256, 2, 132));
  EXPECT_EQ(outline({2048, 4096, 14336}), std::tuple(Path::kWide, 256, 2, 132));
  EXPECT_EQ(outline({256, 4096, 14336}), std::tuple(Path::kNarrow, 128, 2, 128));
  EXPECT_EQ(outline({256, 4608, 5120}), std::tuple(Path::kWide, 96, 1, 96));
  for (const int m : {1, 16}) {
    EXPECT_EQ(outline({.m = m, .n = 14336, .k = 4096, .gate = kSilu}),
              std::tuple(Path::kNarrow, 16, 2, 448));
    EXPECT_EQ(outline({m, 4096, 14336}), std::tuple(Path::kNarrow, 16, 3, 96));
  }
}

TEST(Plans, TheGeneralKernelTakesWhatTmaOrWgmmaCannot) {
  for (const Spec& spec : {Spec{.m = 9, .n = 9, .k = 0}, Spec{9, 9, 9, DType::kFloat32},
                           Spec{9, 9, 9, DType::kFloat8E4M3, Lie::kColumns},
                           Spec{.m = 9, .n = 9, .k = 9, .a = Lie::kOdd},
                           Spec{.m = 9, .n = 9, .k = 9, .b = Lie::kSpaced}}) {
    EXPECT_EQ(plan_of(spec).path, Path::kGeneral) << spec;
  }
  EXPECT_EQ(plan_of({.m = 4096, .n = 4097, .k = 1023, .out = Lie::kOdd}).path, Path::kWide);
}

TEST(Plans, TheTourReachesEveryLoopAndEveryWayOut) {
  std::set<std::tuple<Path, int, DType, bool, bool>> loops;
  std::set<std::tuple<int, bool, bool>> wide_ends;
  std::set<std::tuple<Path, int, bool>> clusters;
  std::set<std::tuple<int, bool, bool>> narrow_ends;
  std::set<std::pair<int, bool>> plain_ends;
  for (const Spec& spec : tour()) {
    const Plan plan = plan_of(spec);
    if (plan.path == Path::kGeneral) continue;
    const auto [left, right] = plan.swapped ? std::pair(spec.b, spec.a) : std::pair(spec.a, spec.b);
    loops.emplace(plan.path, plan.width, spec.dtype, left == Lie::kColumns, right == Lie::kColumns);
    clusters.emplace(plan.path, plan.width, plan.schedule.cluster > 1);
    if (plan.path == Path::kWide) {
      wide_ends.emplace(plan.width, spec.gate.has_value(), plan.stores_pieces);
    } else {
      narrow_ends.emplace(plan.width, spec.gate.has_value(), plan.swapped);
      if (plan.stores_pieces && !spec.bias && !spec.gate)
        plain_ends.emplace(plan.width, plan.swapped);
    }
  }
  EXPECT_EQ(loops.size(), 5 * 8 + 2 * 4 + 2);  // 16 and 96 have no transposed R; two have FP8.
  EXPECT_EQ(clusters.size(), 7 * 2 - 2);  // 96 never pairs; only a cap leaves the narrow 128 alone.
  EXPECT_EQ(wide_ends.size(), 5 * 2 + 1);  // 192 has no gate, and 96 only one way out.
  EXPECT_EQ(narrow_ends.size(), 3 * 3);    // A gate is always swapped.
  EXPECT_EQ(plain_ends.size(), 3 * 2);
}

Spec random_spec(Random& random) {
  const auto size = [&] { return random.between(1, random.pick({20, 300, 6000})); };
  Spec spec{size(), size(), size(),
            random.pick({DType::kBFloat16, DType::kFloat8E4M3, DType::kFloat32})};
  spec.a = random.pick({Lie::kRows, Lie::kRows, Lie::kColumns});
  if (random.one_in(3)) spec.gate = Activation::kSilu;
  spec.sms = random.pick({78, 114, 132});
  return spec;
}

TEST(Plans, ACapHoldsAndLeavesTheOrderOfSumsAlone) {
  Random random(1);
  for (int i = 0; i < 2000; ++i) {
    const Spec spec = random_spec(random);
    const Plan whole = plan_of(spec);
    for (const int max_sms : {1, 2, 7, 16, 66, 132, 200}) {
      const Plan plan = plan_of(spec, max_sms);
      const Schedule& s = plan.schedule;
      ASSERT_EQ(std::tuple(plan.path, plan.width, plan.swapped, s.parts),
                std::tuple(whole.path, whole.width, whole.swapped, whole.schedule.parts))
          << spec;
      ASSERT_EQ(plan.capped, max_sms < spec.sms) << spec;
      ASSERT_TRUE(s.clusters >= 1 && s.clusters <= s.jobs()) << spec;
      ASSERT_TRUE(!plan.capped || s.blocks() <= max_sms) << spec;
      ASSERT_TRUE(s.cluster == 1 || s.cluster == (plan.path == Path::kWide ? 2 : s.parts)) << spec;
    }
  }
}

TEST(Schedules, JobsAndPartsCoverTheProductOnce) {
  Random random(2);
  for (int i = 0; i < 300; ++i) {
    const Spec spec = random_spec(random);
    const Plan plan = plan_of(spec);
    const Schedule& s = plan.schedule;
    const auto [left, right] = plan.swapped ? std::pair(spec.n, spec.m) : std::pair(spec.m, spec.n);
    std::set<std::pair<int, int>> corners;
    for (int job = 0; job < s.jobs(); ++job) {
      const dense::Sides at = s.corner(job);
      ASSERT_TRUE(at.left < left && at.left % s.span.left == 0) << spec;
      ASSERT_TRUE(at.right < right && at.right % s.span.right == 0) << spec;
      corners.emplace(at.left, at.right);
    }
    ASSERT_EQ(corners.size(), ((left - 1) / s.span.left + 1) * ((right - 1) / s.span.right + 1));
    ASSERT_GE(s.first_step(s.parts) * dense::kStepBytes, spec.k * dtype_size(spec.dtype)) << spec;
    for (int part = 0; part < s.parts; ++part)
      ASSERT_LT(s.first_step(part), s.first_step(part + 1));
  }
}

}  // namespace
}  // namespace dropforge::test
