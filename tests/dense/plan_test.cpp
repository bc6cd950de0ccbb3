// Plans and schedules, which need no card.
#include <array>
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

/// Whether A, B and the gate are copied.
std::array<bool, 3> copied(const dense::Staged& staged) {
  const auto& [a, b, gate] = staged.copies;
  return {!a.to.is_empty(), !b.to.is_empty(), !gate.to.is_empty()};
}

TEST(Plans, WhatTmaOrWgmmaCannotReadIsCopiedIfThereIsRoom) {
  constexpr Activation kSilu = Activation::kSilu;
  const std::pair<Spec, std::array<bool, 3>> cases[] = {
      {{9, 9, 9, DType::kFloat8E4M3, Lie::kColumns}, {true, false, false}},
      {{.m = 9, .n = 9, .k = 9, .a = Lie::kOdd}, {true, false, false}},
      {{.m = 9, .n = 9, .k = 9, .b = Lie::kSpaced}, {false, true, false}},
      {{.m = 9, .n = 9, .k = 9, .b = Lie::kOddColumns, .gate = kSilu}, {false, true, true}},
      {{.m = 9, .n = 9, .k = 9, .gate = kSilu, .gate_lie = Lie::kColumns}, {false, false, true}},
  };
  for (auto [spec, wanted] : cases) {
    EXPECT_EQ(copied(staged_of(spec)), wanted) << spec;
    EXPECT_EQ(plan_of(spec).path, Path::kNarrow) << spec;
    spec.workspace = false;
    EXPECT_EQ(plan_of(spec).path, Path::kGeneral) << spec;
  }
}

TEST(Plans, NothingIsCopiedInVain) {
  const std::pair<Spec, Path> cases[] = {
      {{.m = 9, .n = 9, .k = 0}, Path::kGeneral},
      {{9, 9, 9, DType::kFloat32, Lie::kOdd}, Path::kGeneral},
      {{.m = 4096, .n = 4097, .k = 1023, .a = Lie::kColumns, .out = Lie::kOdd}, Path::kWide},
  };
  for (const auto& [spec, path] : cases) {
    EXPECT_EQ(staged_of(spec).workspace_bytes, 0) << spec;
    EXPECT_EQ(plan_of(spec).path, path) << spec;
  }
  const DeviceFacts card{"Hopper", 90, 132};
  dense::Call call = staged_of({.m = 9, .n = 9, .k = 9, .b = Lie::kOdd, .workspace = false}).call;
  // A broadcast, two sliding windows, and rows that only touch.
  for (const int stride : {0, 1, 7, 9}) {
    call.params.a.row_stride = stride;
    EXPECT_EQ(dense::stage(call, &card).workspace_bytes > 0, stride == 9) << stride;
  }
}

TEST(Plans, ACopyKeepsItsContiguousAxisAndObeysTheCap) {
  const DeviceFacts card{"Hopper", 90, 132};
  const dense::Staged staged = staged_of({.m = 999, .n = 8, .k = 70, .a = Lie::kOddColumns}, 5);
  const dense::Copy& copy = staged.copies[0];
  EXPECT_EQ(std::tuple(copy.from.column_stride, copy.to.rows, copy.to.row_stride),
            std::tuple(1, 70, 1000));
  const Plan plan = dense::plan_copy(copy, staged.call, card);
  EXPECT_EQ(std::tuple(plan.capped, plan.schedule.blocks(), plan.schedule.jobs()),
            std::tuple(true, 5, 9 * 2));
}

TEST(Plans, TheTourReachesEveryLoopAndEveryWayOut) {
  std::set<std::tuple<Path, int, DType, bool, bool>> loops;
  std::set<std::tuple<int, bool, bool>> wide_ends;
  std::set<std::tuple<Path, int, bool>> clusters;
  std::set<std::tuple<int, bool, bool>> narrow_ends;
  std::set<std::pair<int, bool>> plain_ends;
  std::set<std::pair<int, DType>> betas;
  for (const Spec& spec : tour()) {
    const Plan plan = plan_of(spec);
    if (plan.path == Path::kGeneral) continue;
    const dense::Params p = staged_of(spec).call.params;
    const auto [left, right] = plan.swapped ? std::pair(p.b, p.a) : std::pair(p.a, p.b);
    loops.emplace(plan.path, plan.width, spec.dtype, has_aligned_rows(left),
                  has_aligned_rows(right));
    clusters.emplace(plan.path, plan.width, plan.schedule.cluster > 1);
    if (plan.path == Path::kWide) {
      wide_ends.emplace(plan.width, spec.gate.has_value(), plan.stores_pieces);
      if (plan.stores_pieces && spec.beta != 0) betas.emplace(plan.width, spec.out_dtype);
    } else {
      narrow_ends.emplace(plan.width, spec.gate.has_value(), plan.swapped);
      if (plan.stores_pieces && !spec.bias && spec.beta == 0 && !spec.gate)
        plain_ends.emplace(plan.width, plan.swapped);
    }
  }
  EXPECT_EQ(loops.size(), 5 * 8 + 2 * 4 + 2);  // 16 and 96 have no transposed R; two have FP8.
  EXPECT_EQ(clusters.size(), 7 * 2 - 2);  // 96 never pairs; only a cap leaves the narrow 128 alone.
  EXPECT_EQ(wide_ends.size(), 5 * 2 + 1);  // 192 has no gate, and 96 only one way out.
  EXPECT_EQ(narrow_ends.size(), 3 * 3);    // A gate is always swapped.
  EXPECT_EQ(plain_ends.size(), 3 * 2);
  EXPECT_EQ(betas.size(), 3 * 2);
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
