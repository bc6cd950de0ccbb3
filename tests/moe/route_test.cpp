// tests/python/test_moe.py has the comparison with each model's own formulas.
#include <cmath>
#include <limits>
#include <set>

#include "moe/scene.h"

namespace dropforge::test {
namespace {

using moe::Score;
using Floats = std::vector<double>;

constexpr double kInf = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

struct Case {
  int experts;
  int top_k;
  Floats logits;
  Floats bias = {};
  moe::RouteArgs options = {};
  DType dtype = DType::kFloat32;
  DType bias_dtype = DType::kFloat32;
  Ints is_padding = {};
  int block_size = 0;  ///< to align too
  Floats shared_logits = {};
};

struct Chosen {
  Ints ids;
  Floats weights;
};

Chosen route(Target target, const Case& c, View view = View::kDense) {
  const std::int64_t tokens = std::ssize(c.logits) / c.experts;
  const int shared = c.options.shared_weight ? 1 : 0;
  Scene scene(target, view);
  moe::RouteArgs args = c.options;
  args.logits = scene.add(c.dtype, {tokens, c.experts}, c.logits);
  args.weights = scene.add(DType::kFloat32, {tokens, c.top_k + shared});
  args.ids = scene.add(DType::kInt32, {tokens, c.top_k + shared});
  if (!c.bias.empty()) args.bias = scene.add(c.bias_dtype, {c.experts}, c.bias);
  if (!c.shared_logits.empty()) args.shared_logits = scene.add(c.dtype, {tokens}, c.shared_logits);
  if (!c.is_padding.empty()) {
    args.is_padding = scene.add_integers(DType::kBool, {tokens}, c.is_padding);
  }
  if (c.block_size == 0) {
    moe::route(args);
  } else {
    moe::Alignment out =
        scene.add_alignment(tokens * (c.top_k + shared), c.experts + shared, c.block_size);
    out.kept = scene.add(DType::kInt32, {tokens * (c.top_k + shared)});
    moe::route(args, out);
    EXPECT_EQ(scene.read(out), sorted_plainly(scene.read_integers(args.ids), out));
  }
  Chosen chosen{scene.read_integers(args.ids), scene.read(args.weights)};
  EXPECT_TRUE(scene.is_otherwise_untouched());
  return chosen;
}

void expect_chosen(const Chosen& got, const Chosen& wanted) {
  ASSERT_EQ(got.ids, wanted.ids);
  for (std::size_t i = 0; i < got.weights.size(); ++i) {
    ASSERT_NEAR(got.weights[i], wanted.weights[i], 1e-5 * wanted.weights[i]) << "slot " << i;
  }
}

Floats normals(Random& random, int count, double deviation) {
  Floats values(count);
  for (double& x : values) x = deviation * random.normal();
  return values;
}

using Route = TargetTest;
DROPFORGE_ON_BOTH_DEVICES(Route);

TEST_P(Route, WorkedExamples) {
  const Floats logits{std::log(1), std::log(4), std::log(2), std::log(3)};
  expect_chosen(route(GetParam(), {4, 2, logits}), {{1, 3}, {0.4, 0.3}});
  expect_chosen(
      route(GetParam(), {4, 2, logits, {}, {.renormalize = true, .scale = 7, .shared_weight = 2}}),
      {{1, 3, 4}, {4, 3, 2}});
  Case gated{4, 1, logits, {}, {.shared_weight = 2}};
  gated.shared_logits = {std::log(3)};
  expect_chosen(route(GetParam(), gated), {{1, 4}, {0.4, 1.5}});
  expect_chosen(route(GetParam(), {4, 2, logits, {1, 0, 0, 0}, {.score = Score::kSigmoid}}),
                {{0, 1}, {0.5, 0.8}});
  expect_chosen(route(GetParam(), {4, 1, logits, {}, {.score = Score::kSqrtSoftplus}}),
                {{1}, {std::sqrt(std::log(5))}});
  // Without a bias the group with the best expert wins, and with one that with the best two.
  const moe::RouteArgs grouped{.score = Score::kSigmoid, .groups = 2};
  expect_chosen(route(GetParam(), {4, 2, logits, {}, grouped}), {{1, 0}, {0.8, 0.5}});
  expect_chosen(route(GetParam(), {4, 2, logits, Floats(4), grouped}), {{3, 2}, {0.75, 2.0 / 3}});
}

TEST_P(Route, TiesGoToTheLowerIdAndGroup) {
  Floats logits(256, 0.0);
  logits[0] = -0.0;
  logits[200] = logits[70] = 1;
  for (const Floats& bias : {Floats(), Floats(256, 0.25)}) {
    Case c{256, 5, logits, bias, {.score = Score::kSigmoid}};
    EXPECT_EQ(route(GetParam(), c).ids, (Ints{70, 200, 0, 1, 2}));
    c.options.groups = 8;
    EXPECT_EQ(route(GetParam(), c).ids, (Ints{70, 64, 65, 66, 67}));
    c.options.top_groups = 3;
    EXPECT_EQ(route(GetParam(), c).ids, (Ints{70, 200, 0, 1, 2}));
  }
}

TEST_P(Route, ScoresThatDifferOnlyInFloat32) {
  const Case c{2, 1, {1, 1}, {0, 0x1p-20}, {.score = Score::kSigmoid}, DType::kBFloat16};
  EXPECT_EQ(route(GetParam(), c).ids, Ints{1});
}

TEST_P(Route, LogitsFarFromZero) {
  const Floats logits{-kInf, 3e4, 3e4 + 1, 40, -3e4};
  const double low = 1 / (1 + std::exp(1));
  expect_chosen(route(GetParam(), {5, 5, logits}), {{2, 1, 3, 4, 0}, {1 - low, low, 0, 0, 0}});
  expect_chosen(route(GetParam(), {5, 5, logits, {}, {.score = Score::kSigmoid}}),
                {{2, 1, 3, 4, 0}, {1, 1, 1, 0, 0}});
  expect_chosen(route(GetParam(), {3, 3, {1e30, -30, -kInf}, {}, {.score = Score::kSqrtSoftplus}}),
                {{0, 1, 2}, {1e15, std::exp(-15), 0}});
  expect_chosen(
      route(GetParam(), {2, 1, {-kInf, -3e4}, {}, {.score = Score::kSigmoid, .renormalize = true}}),
      {{1}, {0}});
}

TEST_P(Route, NanCountsAsMinusInfinity) {
  EXPECT_EQ(route(GetParam(), {5, 5, {kNan, -kInf, -kNan, kInf, -3e38}}).ids,
            (Ints{3, 4, 0, 1, 2}));
}

TEST_P(Route, JunkRowsGetDistinctIdsAndSpoilNoOther) {
  constexpr int kExperts = 96;
  constexpr int kTopK = 7;
  Random random(1);
  for (const Score score : {Score::kSoftmax, Score::kSigmoid, Score::kSqrtSoftplus}) {
    for (const int groups : {1, 6}) {
      for (const Floats& bias : {Floats(), normals(random, kExperts, 0.1)}) {
        Case c{kExperts, kTopK, normals(random, kExperts, 1), bias, {.score = score}};
        c.options.groups = groups;
        c.options.renormalize = true;
        c.block_size = 4;
        const Chosen alone = route(GetParam(), c);
        for (const double junk : {kNan, kInf, -kInf})
          c.logits.insert(c.logits.end(), kExperts, junk);
        for (int e = 0; e < 4 * kExperts; ++e) {
          c.logits.push_back(random.pick({kNan, kInf, -kInf, 3e38, 1.0}));
        }
        const auto [ids, weights] = route(GetParam(), c);
        EXPECT_EQ(Ints(ids.begin(), ids.begin() + kTopK), alone.ids);
        EXPECT_EQ(Floats(weights.begin(), weights.begin() + kTopK), alone.weights);
        for (auto row = ids.begin(); row != ids.end(); row += kTopK) {
          const std::set<std::int64_t> distinct(row, row + kTopK);
          EXPECT_TRUE(distinct.size() == kTopK && *distinct.begin() >= 0 &&
                      *distinct.rbegin() < kExperts);
        }
      }
    }
  }
}

TEST_P(Route, PaddingGetsNoExpert) {
  const Case c{.experts = 2,
               .top_k = 1,
               .logits = {kNan, kNan, 0, 0},
               .options = {.shared_weight = 1},
               .is_padding = {1, 0},
               .block_size = 2};
  expect_chosen(route(GetParam(), c), {{-1, -1, 0, 2}, {0, 0, 0.5, 1}});
}

// This reaches every instance of the kernel, alone and with the sort.
TEST_P(Route, RandomCallsAgreeWithDenseOnesOnTheCpu) {
  Random random(2);
  for (int trial = 0; trial < 150 && !HasFailure(); ++trial) {
    const int groups = random.pick({1, 1, 1, 2, 3, 8, 17, 32});
    const int most =
        random.pick({8, 200, 512, 1024}) / static_cast<int>(std::bit_ceil<unsigned>(groups));
    int size = random.one_in(4) ? std::max(most, 1) : random.between(1, std::max(most, 1));
    if (size > 4 && random.one_in(2)) size -= size % 4;
    const int top_groups = random.between(1, groups);
    const int tokens = random.pick({0, 1, 2, 5, 16, 17});
    Case c{groups * size, random.between(1, std::min(top_groups * size, random.pick({8, 8, 31}))),
           normals(random, tokens * groups * size, 2)};
    c.options = {.score = static_cast<Score>(random.between(0, 2)),
                 .groups = groups,
                 .top_groups = top_groups,
                 .renormalize = random.one_in(2),
                 .scale = random.uniform(0.5F, 3)};
    if (random.one_in(3)) c.options.shared_weight = 0.4F;
    if (c.options.shared_weight && trial % 2 == 0) c.shared_logits = normals(random, tokens, 3);
    if (random.one_in(2)) c.bias = normals(random, c.experts, 0.3);
    c.dtype = random.pick({DType::kFloat32, DType::kBFloat16, DType::kFloat16});
    c.bias_dtype = random.pick({DType::kFloat32, DType::kBFloat16, DType::kFloat16});
    if (random.one_in(3)) c.is_padding.resize(tokens);
    for (std::int64_t& flag : c.is_padding) flag = random.between(0, 1);
    c.block_size = random.pick({0, 1, 16, 100});
    SCOPED_TRACE(testing::Message() << "trial " << trial);
    expect_chosen(route(GetParam(), c, static_cast<View>(random.pick({0, 0, 0, 1, 2, 3}))),
                  route(Target::kCpu, c));
  }
}

}  // namespace
}  // namespace dropforge::test
