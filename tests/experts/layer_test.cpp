// The layer against fp64, on both sides of the number of slots at which it starts to sort them.
#include <algorithm>
#include <cmath>
#include <string_view>

#include "experts/block.h"
#include "experts/product.h"

namespace dropforge::test {
namespace {

using enum gemm::Gate::Order;

constexpr int kSorted = gemm::kMaxChosen / 3 + 1;  ///< tokens, with three slots each
constexpr const char* kPairs[] = {"bf16 x mxfp4",
                                  "fp16 x nvfp4",
                                  "bf16 x bf16",
                                  "fp16 x fp16",
                                  "to fp8 per 128 x folded",
                                  "to fp8 per token x folded",
                                  "fp8 per 32 x folded",
                                  "fp8 per 128 x fp8",
                                  "to fp8 per 128 x fp8"};

BlockSpec spec_for(const char* name, int tokens) {
  BlockSpec spec{grouped_pair(name), tokens};
  spec.pair.out = spec.pair.a;
  if (spec.pair.takes_halves()) spec.gate.order = spec.pair.coded_a ? kUpFirst : kGateFirst;
  if (spec.pair.b.format == Format::kFp8) spec.intermediate = 128;
  return spec;
}

class Layer : public TargetTest {};
DROPFORGE_ON_EXPERT_TARGETS(Layer);

TEST_P(Layer, EveryFormat) {
  for (const char* name : kPairs) {
    for (const int tokens : {0, 1, 37, kSorted})
      EXPECT_TRUE(Block(GetParam(), spec_for(name, tokens)).run().is_close());
  }
}

TEST_P(Layer, ClampsAndBiases) {
  for (const gemm::Gate& gate :
       {gemm::Gate{kInterleaved, 1.702F, 0.7F, 1}, gemm::Gate{kInterleaved, 1, 1}}) {
    BlockSpec spec = spec_for("bf16 x mxfp4", 9);
    spec.gate = gate;
    spec.pair.bias = DType::kBFloat16;
    EXPECT_TRUE(Block(GetParam(), spec).run().is_close());
  }
}

TEST_P(Layer, WeightsMayGoOnTheInputs) {
  for (const int tokens : {7, kSorted}) {
    BlockSpec spec = spec_for("bf16 x bf16", tokens);
    spec.weigh_inputs = true;
    spec.pair.bias = DType::kFloat32;
    EXPECT_TRUE(Block(GetParam(), spec).run().is_close());
  }
}

TEST_P(Layer, AnyDtypesAndStrides) {
  Random random(1);
  const auto dtype = [&] {
    return random.pick({DType::kBFloat16, DType::kFloat16, DType::kFloat32});
  };
  for (const View view : {View::kPadded, View::kMisaligned, View::kTransposed}) {
    for (const int top_k : {1, 9, moe::kMaxChoices}) {
      BlockSpec spec = spec_for("bf16 x bf16", 6);
      spec.top_k = top_k;
      spec.hidden = random.pick({130, 1029});
      spec.intermediate = 21;
      spec.ids = DType::kInt64;
      spec.weights = dtype();
      spec.pair.out = dtype();
      spec.pair.b.codes = View::kPadded;
      spec.pair.a_view = spec.pair.out_view = view;
      EXPECT_TRUE(Block(GetParam(), spec).run().is_close());
    }
  }
}

TEST_P(Layer, AGraphFollowsSkewedRepeatedAndMissingIds) {
  for (const int tokens : {20, kSorted}) {
    Block block(GetParam(), spec_for("bf16 x mxfp4", tokens));
    const auto replay =
        record(device_of(GetParam()), [&, scratch = block.workspace()](Stream stream) {
          moe::layer(block.args(), scratch, stream);
        });
    Random random(tokens);
    const std::function<int()> routers[] = {[&] { return random.between(0, random.between(0, 5)); },
                                            [] { return 5; }, [&] { return random.between(-1, 6); },
                                            [] { return -1; }};
    for (const auto& router : routers) {
      Integers ids(3 * std::int64_t{tokens});
      std::ranges::generate(ids, router);
      block.route(ids);
      EXPECT_TRUE(block.run(replay).is_close());
    }
  }
}

TEST_P(Layer, RoutesForItselfOnARankOfSeveral) {
  for (const int tokens : {4, kSorted}) {
    for (const bool mapped : {false, true}) {
      Block block(GetParam(), spec_for("bf16 x nvfp4", tokens));
      block.route(Integers(3 * std::int64_t{tokens}, -1));
      block.place_experts(5, mapped);
      block.add_router({.renormalize = true});
      EXPECT_TRUE(block.run().is_close());
      EXPECT_TRUE(
          std::ranges::any_of(block.results(), [](const Values& row) { return row[0] != 0; }));
    }
  }
}

TEST_P(Layer, ShardsAddUpToTheWhole) {
  for (const int tokens : {11, kSorted}) {
    BlockSpec spec = spec_for("bf16 x bf16", tokens);
    spec.pair.out = DType::kFloat32;
    Block block(GetParam(), spec);
    std::vector<Values> rest = block.run().results();
    const moe::Experts all = block.args().experts;
    for (const int first : {0, 2, 4}) {
      const auto shard = [&](const gemm::Bank& bank) {
        Tensor t = std::get<Tensor>(bank);
        t.data = static_cast<std::uint16_t*>(t.data) + first * t.strides[0];
        t.shape[0] = 2;
        return t;
      };
      block.args().experts.gate_up = shard(all.gate_up);
      block.args().experts.down = shard(all.down);
      block.args().first_expert = first;
      block.args().all_experts = spec.experts;
      const std::vector<Values> part = block.run().results();
      for (int t = 0; t < tokens; ++t)
        std::ranges::transform(rest[t], part[t], rest[t].begin(), std::minus());
    }
    for (const Values& row : rest) ASSERT_LT(std::sqrt(dot(row, row) / spec.hidden), 1e-6);
  }
}

TEST_P(Layer, TheOutputMayBeTheInput) {
  const BlockSpec spec = spec_for("bf16 x mxfp4", 8);
  Block block(GetParam(), spec);
  const std::vector<Values> apart = block.run().results();
  const Tensor out = block.args().out;
  const Tensor x = block.args().out = std::get<Tensor>(block.args().x);
  block.run([&] {
    moe::layer(block.args(), block.workspace());
    copy(x.device, out.data, x.data, 2 * std::size_t{8} * spec.hidden);
  });
  EXPECT_TRUE(block.results() == apart);
}

TEST_P(Layer, TakesWhatDeepEpHandsOver) {
  for (const char* name : kPairs) {
    for (const int room : {8, 48}) {
      BlockSpec spec = spec_for(name, room);
      spec.masked = true;
      Block block(GetParam(), spec);
      block.route({0, room, 1, room / 2, 3, 0});
      EXPECT_TRUE(block.run().is_close());
    }
  }
}

class Launches : public TargetTest {};
INSTANTIATE_TEST_SUITE_P(, Launches, testing::Values(Target::kCudaAuto),
                         testing::PrintToStringParamName());

TEST_P(Launches, AreFourAtDecodeWithTheRouter) {
  for (const char* name : {"bf16 x mxfp4", "fp16 x nvfp4", "bf16 x bf16", "to fp8 per 128 x folded",
                           "fp8 per 128 x fp8", "to fp8 per 128 x fp8"}) {
    for (const int tokens : {1, 17, std::string_view(name).ends_with("folded") ? 64 : 256}) {
      BlockSpec spec = spec_for(name, tokens);
      spec.experts = 128;
      spec.top_k = 8;
      Block block(GetParam(), spec);
      block.add_router({});
      const Workspace scratch = block.workspace();
      EXPECT_EQ(count_launches([&](Stream stream) { moe::layer(block.args(), scratch, stream); }),
                4)
          << name << ", " << tokens << " tokens";
    }
  }
}

}  // namespace
}  // namespace dropforge::test
