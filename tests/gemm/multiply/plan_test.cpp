// The planner, which needs no card, and large products that it sends through every kernel.
#include "gemm/plan.h"

#include <map>
#include <set>
#include <tuple>

#include "gemm/args.h"
#include "gemm/multiply/product.h"

namespace dropforge::test {
namespace {

using gemm::Path;
using gemm::Plan;
using gemm::Schedule;

const DeviceFacts kHopper{"H200", 90, 132};

/// Plans a pair of operands at any size, without the memory for it.
class Planner {
 public:
  explicit Planner(const Spec& spec) : product_(Target::kCpu, spec.with({2, 256, 256, 2})) {}

  Product& product() { return product_; }

  Plan plan(Shape shape = {}, const DeviceFacts& card = kHopper) {
    gemm::Call call = gemm::validate(product_.args());
    gemm::Params& p = call.params;
    const int batch = shape.batch.value_or(1);
    p.a.dense.extent = p.a.quantized.extent = {batch, shape.m, shape.k};
    p.b.extent = {batch, shape.n, shape.k};
    p.out.extent = {batch, shape.m, shape.n};
    return gemm::make_plan(call, &card);
  }

 private:
  Product product_;
};

/// A pair for each of the kernel's formats and element types.
const std::map<std::string_view, Path> kKernels = {
    {"bf16 x mxfp4", Path::kMxfp4},     {"fp16 x mxfp4", Path::kMxfp4},
    {"bf16 x nvfp4", Path::kNvfp4},     {"fp16 x nvfp4", Path::kNvfp4},
    {"to mxfp4 x aiter", Path::kAiter}, {"fp8 per 128 x folded", Path::kFolded},
    {"fp8 per 128 x fp8", Path::kFp8}};

// For each tile shape, one whose K is split and one whose K is not. All have ragged edges.
const Shape kLargeShapes[] = {{3, 2112, 7232},   {13, 16688, 2368},   {29, 2112, 7232},
                              {30, 16688, 2368}, {61, 7184, 4672},    {59, 16688, 2368},
                              {250, 2576, 7232}, {700, 4112, 1216, 3}};

TEST(Plans, EachPairTakesItsPath) {
  for (const auto& [name, path] : kKernels) {
    EXPECT_EQ(Planner(pair_named(name)).plan().path, path) << name;
  }
  for (const Spec& spec : tuned_pairs()) {
    Planner planner(spec);
    EXPECT_NE(planner.plan().path, Path::kGeneral) << spec.name;
    EXPECT_EQ(planner.plan({.k = 0}).path, Path::kGeneral);
    EXPECT_EQ(planner.plan({}, {"A100", 80, 108}).path, Path::kGeneral);
    EXPECT_EQ(planner.plan({}, {"B200", 100, 148}).path, Path::kGeneral);
    planner.product().args().backend = Backend::kGeneral;
    EXPECT_EQ(planner.plan().path, Path::kGeneral);
  }
  EXPECT_EQ(Planner(pair_named("fp8 per 128 x unfolded")).plan().path, Path::kMxfp4);
}

TEST(Plans, WeightsThatWideningWouldChangeGoToTheGeneralKernel) {
  const auto path_with = [](const char* name, int lowest, int highest) {
    Planner planner(pair_named(name));
    planner.product().b().fill(2, lowest);
    planner.product().b().scale(1, 255, 255) = highest;
    return planner.plan().path;
  };
  EXPECT_EQ(path_with("bf16 x mxfp4", 0, 128), Path::kMxfp4);
  EXPECT_EQ(path_with("bf16 x mxfp4", 190, 254), Path::kMxfp4);
  EXPECT_EQ(path_with("bf16 x mxfp4", 189, 254), Path::kGeneral);
  EXPECT_EQ(path_with("bf16 x mxfp4", 120, 255), Path::kGeneral);
  EXPECT_EQ(path_with("fp16 x mxfp4", 104, 128), Path::kMxfp4);
  EXPECT_EQ(path_with("fp16 x mxfp4", 104, 129), Path::kGeneral);
}

TEST(Plans, AitersProblemIsOneLaunch) {
  const Plan plan = Planner(pair_named("to mxfp4 x aiter")).plan({16, 2112, 7168});
  EXPECT_FALSE(plan.quantized_a || plan.dense_a);
  EXPECT_EQ(plan.workspace_bytes, 0);
}

TEST(Plans, HoppersWorkspaceKeepsToItsBound) {
  for (Spec spec : tuned_pairs()) {
    spec.a_view = View::kMisaligned;
    Planner planner(spec);
    for (const int rows : {1, 7, 1000}) {
      for (const int k : {1, 9, 32, 129, 2880}) {
        const Shape shape = spec.with({rows, 16, k}).shape;
        EXPECT_LE(planner.plan(shape).workspace_bytes, rows * (4 * shape.k + 32) + 512) << spec;
      }
    }
  }
}

void expect_sound(const Plan& plan, Shape shape, int sms) {
  const Schedule& s = plan.schedule;
  ASSERT_TRUE(has_instance(plan.path, s.shape));
  ASSERT_TRUE(s.split >= 1 && s.split <= std::min(8, sms));
  ASSERT_TRUE(s.clusters >= 1 && s.clusters <= s.tiles);
  ASSERT_TRUE(s.clusters == s.tiles || (s.shape.is_persistent() && s.split == 1));

  std::set<std::tuple<int, int, int>> corners;
  for (int tile = 0; tile < s.tiles; ++tile) {
    const gemm::Work first = s.work(tile, 0);
    ASSERT_TRUE(first.batch < *shape.batch && first.row < shape.n && first.token < shape.m);
    ASSERT_TRUE(first.row % s.shape.rows() == 0 && first.token % s.shape.tokens == 0);
    ASSERT_TRUE(corners.emplace(first.batch, first.row, first.token).second);
    int done = 0;
    for (int rank = 0; rank < s.split; ++rank) {
      const gemm::Work work = s.work(tile, rank);
      ASSERT_TRUE(work.batch == first.batch && work.row == first.row && work.token == first.token);
      ASSERT_TRUE(work.first_step == done && work.last_step > done);
      done = work.last_step;
    }
    ASSERT_EQ(done, (shape.k + 127) / 128);
  }
  ASSERT_EQ(s.tiles, *shape.batch * ((shape.n - 1) / s.shape.rows() + 1) *
                         ((shape.m - 1) / s.shape.tokens + 1));
}

TEST(Plans, EveryStepOfEveryTileIsTakenOnce) {
  Random random(1);
  for (const auto& [name, path] : kKernels) {
    Planner planner(pair_named(name));
    for (int trial = 0; trial < 200 && !HasFailure(); ++trial) {
      const Shape shape{random.between(1, random.pick({20, 200, 2000})),
                        random.between(1, random.pick({300, 6000})),
                        random.between(1, random.pick({1000, 20000})), random.between(1, 3)};
      const int sms = random.pick({1, 7, 16, 78, 114, 132});
      SCOPED_TRACE(testing::Message() << name << ", trial " << trial);
      expect_sound(planner.plan(shape, {"Hopper", 90, sms}), shape, sms);
    }
  }
}

TEST(Plans, FewTilesAreSpreadOverMostOfTheCard) {
  for (const auto& [name, path] : kKernels) {
    const Schedule s = Planner(pair_named(name)).plan({16, 2112, 7168}).schedule;
    EXPECT_GE(s.clusters * s.split, 100) << name;
  }
}

TEST(Plans, TheLargeShapesReachEveryInstanceInEveryWay) {
  for (const auto& [name, path] : kKernels) {
    Planner planner(pair_named(name));
    for (const gemm::TileShape tile : gemm::kTileShapes) {
      if (!has_instance(path, tile)) continue;
      bool split = false, whole = false, persistent = false;
      for (const Shape& shape : kLargeShapes) {
        const Schedule s = planner.plan(shape).schedule;
        if (s.shape != tile) continue;
        split |= s.split > 1;
        whole |= s.split == 1;
        persistent |= s.tiles > 2 * s.clusters;
      }
      EXPECT_TRUE(split) << name << ", " << tile.tokens << " tokens";
      EXPECT_TRUE(whole) << name << ", " << tile.tokens << " tokens";
      EXPECT_EQ(persistent, tile.is_persistent()) << name << ", " << tile.tokens << " tokens";
    }
  }
}

class Large : public MultiplyTest {};
INSTANTIATE_TEST_SUITE_P(, Large, testing::Values(Target::kCudaGeneral, Target::kCudaAuto),
                         testing::PrintToStringParamName());

TEST_P(Large, Shapes) {
  int turn = 0;
  for (const auto& [name, path] : kKernels) {
    for (const Shape& shape : kLargeShapes) {
      Spec spec = pair_named(name).with(shape);
      spec.out = ++turn % 5 < 3 ? DType::kBFloat16 : DType::kFloat32;
      spec.gated = turn % 3 == 0;
      spec.bias = DType::kBFloat16;
      Product product(GetParam(), spec);
      EXPECT_TRUE(product.run().is_close());
      const auto first = product.result_bits();
      EXPECT_TRUE(product.run().result_bits() == first) << spec;
      if (runs_hopper_kernels(GetParam())) {
        EXPECT_EQ(gemm::make_plan(gemm::validate(product.args()), &kHopper).path, path) << spec;
      }
    }
  }
}

}  // namespace
}  // namespace dropforge::test
