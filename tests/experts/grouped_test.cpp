// The grouped product against fp64, in every layout and format, with junk wherever it may be.
#include <algorithm>
#include <limits>

#include "experts/product.h"
#include "gemm/grouped/run.h"

namespace dropforge::test {
namespace {

using gemm::Gate;
using enum Gate::Order;

/// What makes the planner take its short tiles, and its tall ones.
constexpr int kFew = 4;
constexpr int kMany = 128;

GroupedSpec spec_for(const Pair& pair, Rows rows, std::vector<int> counts,
                     int expected_rows = kFew) {
  return {pair,
          {rows, std::move(counts), expected_rows == kMany ? kMany : 32},
          {},
          false,
          expected_rows};
}

class Grouped : public TargetTest {
 protected:
  static void expect_close(const GroupedSpec& spec) {
    EXPECT_TRUE(GroupedProduct(GetParam(), spec).run().is_close());
  }

  template <class Body>
  static void for_each_layout_and_tile(Body body) {
    for (const Rows rows : kAllLayouts) {
      for (const int expected : {kFew, kMany}) body(rows, expected);
    }
  }
};
DROPFORGE_ON_EXPERT_TARGETS(Grouped);

TEST_P(Grouped, EveryFormatInEveryLayout) {
  for (const Pair& pair : all_grouped_pairs()) {
    for_each_layout_and_tile([&](Rows rows, int expected) {
      expect_close(spec_for(pair, rows, {5, 0, 37, 1}, expected).size(130, 288));
    });
  }
}

TEST_P(Grouped, ExpertsMayBeEmpty) {
  for (const std::vector<int>& counts : {std::vector{0, 4, 7}, {4, 7, 0}, {0, 0, 0}, {0}}) {
    for_each_layout_and_tile([&](Rows rows, int expected) {
      GroupedSpec spec =
          spec_for(grouped_pair("fp8 per 128 x fp8"), rows, counts, expected).size(128, 256);
      expect_close(spec);
      spec.arrangement.spare = 0;
      expect_close(spec);
    });
  }
}

TEST_P(Grouped, MasksMayBeShorterThanATile) {
  for (const int most : {1, 8, 16, 32}) {
    for (const char* name : {"fp8 per 128 x fp8", "to fp8 per 128 x folded"}) {
      GroupedSpec spec = spec_for(grouped_pair(name), Rows::kMasked, {most, most / 2, 0, most}, 0);
      spec.arrangement.block = 1;
      spec.arrangement.spare = 0;
      expect_close(spec.size(256, 256));
    }
  }
}

TEST_P(Grouped, MaskedRowsAreNotEvenQuantised) {
  GroupedSpec spec = spec_for(grouped_pair("to fp8 per token x folded"), Rows::kMasked, {0, 2, 0});
  spec.arrangement.spare = 100;
  GroupedProduct product(GetParam(), spec.size(16, 256));
  EXPECT_TRUE(product.run().is_close());
  const Workspace scratch = product.workspace();
  std::vector<std::uint8_t> bytes(scratch.bytes);
  copy(device_of(GetParam()), bytes.data(), scratch.data, bytes.size());
  EXPECT_LE(std::ranges::count_if(bytes, [](int byte) { return byte != 0xFF; }), 2 * (256 + 4));
}

TEST_P(Grouped, ShardsMayMissEveryTileSize) {
  for (const char* name : {"bf16 x mxfp4", "fp16 x nvfp4", "bf16 x bf16", "fp8 per 32 x folded",
                           "to fp8 per 128 x fp8"}) {
    for (const auto& [n, k] : {std::pair{130, 64}, {1, 288}, {360, 2880}, {64, 0}, {0, 64}}) {
      for (const int expected : {kFew, kMany}) {
        GroupedSpec spec = spec_for(grouped_pair(name), Rows::kGathered, {2, 9}, expected);
        spec.pair.bias = DType::kFloat32;
        expect_close(spec.size(n, k));
      }
    }
  }
}

TEST_P(Grouped, TakesManyExperts) {
  Random random(1);
  for (const int experts : {1, 257, 384, 1024, 1025}) {
    std::vector<int> counts(experts);
    for (int& count : counts) count = random.one_in(4) ? random.between(1, 3) : 0;
    counts.back() = 35;
    for (const Rows rows : kAllLayouts) {
      expect_close(spec_for(grouped_pair("bf16 x bf16"), rows, counts).size(8, 16));
    }
  }
}

// On Hopper, blocks draw these from a counter, which must also pass long rows of empty ones.
TEST_P(Grouped, TakesManyTallTiles) {
  Random random(3);
  std::vector<int> counts(420);
  for (int& count : counts) count = random.one_in(8) ? random.between(1, 200) : 0;
  for (const Rows rows : {Rows::kContiguous, Rows::kOffsets, Rows::kGathered}) {
    GroupedSpec spec = spec_for(grouped_pair("bf16 x bf16"), rows, counts, kMany).size(264, 8);
    spec.arrangement.spare = 70 * kMany;
    GroupedProduct product(GetParam(), spec);
    EXPECT_EQ(product.workspace().bytes != 0, runs_hopper_kernels(GetParam()));
    EXPECT_TRUE(product.run().is_close());
    EXPECT_TRUE(product.run().is_close());
  }
}

TEST_P(Grouped, GatesInEveryOrder) {
  // The limits are low enough to bite.
  for (const Gate& gate :
       {Gate{}, Gate{kInterleaved, 1.702F, 0.7F, 1}, Gate{kGateFirst, 1, 0.9F}, Gate{kUpFirst}}) {
    for (const char* name : {"bf16 x mxfp4", "fp16 x nvfp4", "bf16 x bf16", "fp8 per 128 x fp8",
                             "to fp8 per 128 x fp8", "to fp8 per token x fp8 per row"}) {
      for (const int n : {768, 200}) {
        GroupedSpec spec = spec_for(grouped_pair(name), Rows::kChoices, {3, 20},
                                    n == 200 || gate.limit < 1 ? kFew : kMany);
        spec.gate = gate;
        spec.pair.bias = DType::kBFloat16;
        spec.pair.out = DType::kBFloat16;
        expect_close(spec.size(n, 256));
      }
    }
  }
}

TEST_P(Grouped, TheExpertAxisOfTheOutputMayBeInnermost) {
  GroupedSpec spec = spec_for(grouped_pair("bf16 x nvfp4"), Rows::kMasked, {3, 8, 5});
  spec.pair.out = DType::kBFloat16;
  spec.pair.out_view = View::kInterleaved;
  expect_close(spec.size(256, 128));
}

GroupedSpec random_spec(int seed) {
  Random random(seed);
  const auto view = [&] {
    return random.pick(
        {View::kDense, View::kPadded, View::kPadded, View::kMisaligned, View::kTransposed});
  };
  const auto dtype = [&] {
    return random.pick({DType::kBFloat16, DType::kFloat16, DType::kFloat32});
  };
  GroupedSpec spec{all_grouped_pairs()[random.bits() % all_grouped_pairs().size()]};
  Arrangement& a = spec.arrangement;
  a = {kAllLayouts[random.bits() % std::size(kAllLayouts)], std::vector<int>(random.between(1, 6)),
       random.pick({1, 5, 16, 32, 48, 128, 160}), random.between(1, 6), random.between(0, 40)};
  for (int& count : a.counts) count = random.between(0, random.pick({0, 3, 40, 150}));
  a.mapped = a.rows == Rows::kChoices && random.one_in(2);
  a.first_expert = a.mapped ? 0 : random.pick({0, 7});
  a.indices = random.pick({DType::kInt32, DType::kInt64});
  a.stride = random.between(1, 2);
  spec.expected_rows = random.pick({0, kFew, kMany});
  spec.input_weights = a.rows >= Rows::kGathered && random.one_in(3);
  if (random.one_in(3))
    spec.gate = {random.pick({kInterleaved, kGateFirst, kUpFirst}), 1.5F, 2, 0.5F};
  Pair& pair = spec.pair;
  pair.seed = seed;
  pair.junk = random.pick<std::uint16_t>({0xFFFF, 0x7F80, 0x7F61});
  pair.out = dtype();
  if (random.one_in(2)) pair.bias = dtype();
  pair.a_view = view(), pair.out_view = view(), pair.bias_view = view();
  pair.b.codes = View::kPadded;
  if (pair.coded_a) pair.coded_a->codes = View::kPadded;
  return spec.size(random.between(1, 300), random.between(1, 420));
}

TEST_P(Grouped, RandomCalls) {
  for (int seed = 0; seed < (GetParam() == Target::kCudaAuto ? 600 : 120); ++seed)
    expect_close(random_spec(seed));
}

TEST_P(Grouped, IndicesOutOfRangeCauseNoStrayAccess) {
  constexpr std::int64_t kHuge = std::numeric_limits<std::int64_t>::max();
  Random random(2);
  for (int round = 0; round < 4; ++round) {
    for_each_layout_and_tile([&](Rows rows, int expected) {
      GroupedSpec spec =
          spec_for(grouped_pair("fp8 per 128 x fp8"), rows, {5, 40, 0, 9, 1}, expected)
              .size(128, 128);
      spec.arrangement.indices = round % 2 == 0 ? DType::kInt32 : DType::kInt64;
      spec.arrangement.mapped = round >= 2;
      GroupedProduct product(GetParam(), spec);
      for (const Array& vector : product.layouts().vectors()) {
        Integers junk(vector.shape[0]);
        for (auto& x : junk)
          x = random.pick<std::int64_t>({random.between(-3, 8), random.between(0, 999), 0x7FFFFFFF,
                                         -0x7FFFFFFF - 1, kHuge, -kHuge - 1});
        vector.set_integers(junk);
        vector.memory->upload();
      }
      EXPECT_TRUE(product.run().wrote_only_rows());
    });
  }
}

TEST_P(Grouped, AGraphFollowsTheRouting) {
  for_each_layout_and_tile([&](Rows rows, int expected) {
    std::vector counts{0, 1, 45, 12};
    GroupedSpec spec =
        spec_for(grouped_pair("to fp8 per token x folded"), rows, counts, expected).size(144, 256);
    spec.spoils = false;
    GroupedProduct product(GetParam(), spec);
    const auto replay = record(device_of(GetParam()), [&](Stream stream) {
      gemm::multiply(product.args(), product.workspace(), stream);
    });
    for (int turn = 0; turn < 3; ++turn) {
      std::rotate(counts.begin(), counts.begin() + 1, counts.end());
      product.layouts().assign(counts);
      EXPECT_TRUE(product.run(replay).is_close());
    }
  });
}

// So it does not matter, either, whether the kernel or an earlier launch quantises A.
TEST_P(Grouped, TheBitsDoNotDependOnTheTiles) {
  for (const Pair& pair : tuned_grouped_pairs()) {
    std::vector<std::vector<Values>> results;
    for (const int expected : {kFew, kMany}) {
      GroupedSpec spec = spec_for(pair, Rows::kOffsets, {3, 70}, expected).size(136, 416);
      results.push_back(GroupedProduct(GetParam(), spec).run().results());
    }
    EXPECT_TRUE(results[0] == results[1]) << pair;
  }
}

/// Every instance of Hopper's kernel at every width, on so few blocks that each ring goes round.
/// The products are small enough for compute-sanitizer.
class Instances : public TargetTest {};
INSTANTIATE_TEST_SUITE_P(, Instances, testing::Values(Target::kCudaAuto),
                         testing::PrintToStringParamName());

TEST_P(Instances, TakeTileAfterTile) {
  int turn = 0;
  for (const char* name : {"bf16 x mxfp4", "fp16 x mxfp4", "bf16 x nvfp4", "fp16 x nvfp4",
                           "bf16 x bf16", "fp16 x fp16", "to fp8 per token x folded",
                           "fp8 per 128 x folded", "to fp8 per 128 x folded", "fp8 per 32 x folded",
                           "fp8 per 128 x fp8", "to fp8 per 128 x fp8"}) {
    for (const int expected : {kMany, kFew}) {
      const std::vector counts =
          expected == kFew ? std::vector{3, 0, 40, 17} : std::vector{50, 0, 131, 70};
      GroupedSpec spec =
          spec_for(grouped_pair(name), kAllLayouts[turn++ % 5 + 1], counts, expected);
      if (turn % 3 == 0) spec.gate = {spec.pair.takes_halves() ? kGateFirst : kInterleaved};
      spec.pair.out = turn % 4 == 0 ? DType::kFloat32 : DType::kBFloat16;
      spec.pair.bias = DType::kBFloat16;
      GroupedProduct product(GetParam(),
                             spec.size(spec.gate ? 512 : 268, turn % 7 == 0 ? 96 : 416));
      const gemm::grouped::Call call = gemm::grouped::validate(product.args());
      gemm::grouped::Plan plan =
          make_plan(call, card_of(call.product.device), product.workspace().data);
      ASSERT_NE(plan.product.path, gemm::Path::kGeneral) << spec;
      plan.blocks = 2;
      Memory counter(call.product.device, sizeof(int));
      if (expected == kMany && turn % 4 == 1)
        plan.counter = reinterpret_cast<int*>(counter.on_device());
      EXPECT_TRUE(product.run([&] { run(call, plan, nullptr); }).is_close());
    }
  }
}

}  // namespace
}  // namespace dropforge::test
