// Batches that reach each of the ways in which the Hopper kernel deals out work on 132 SMs.
#include <cmath>

#include "gdn/problem.h"
#include "support/random.h"

namespace dropforge::test {
namespace {

class Schedules : public GdnTest {
 protected:
  /// In place from a random state, with gates under which a wrong hand-over stays visible.
  static testing::AssertionResult passes_in_both_dtypes(const std::vector<int>& lengths,
                                                        Heads heads, Call call = Call::kPrefill) {
    const bool is_long = lengths.front() > 1000;
    for (const DType dtype : {kBF16, kF16}) {
      Spec spec{call, lengths, heads, dtype, RowLayout::kDense, kSlowDecay};
      if (auto result = passes(spec); !result) return result;
      if (!is_long) continue;
      spec.gates = kLongMemory;
      spec.l2_norm = true;
      if (auto result = passes(spec); !result) return result;
    }
    return testing::AssertionSuccess();
  }
};
DROPFORGE_ON_EVERY_TARGET(Schedules);

std::vector<int> random_lengths(int count, int longest) {
  Random random(count);
  std::vector<int> lengths(count);
  for (int& length : lengths) length = random.between(0, longest);
  return lengths;
}

TEST_P(Schedules, FewPairsRunInHalves) {
  ASSERT_TRUE(passes_in_both_dtypes({139}, {4, 8}));
  ASSERT_TRUE(passes_in_both_dtypes({200, 77}, {11, 33}));
}

TEST_P(Schedules, OnePairForEachSm) {
  ASSERT_TRUE(passes_in_both_dtypes({130}, {67, 67}));
  ASSERT_TRUE(passes_in_both_dtypes({200, 1, 64, 129}, {11, 33}));
}

TEST_P(Schedules, ManyShortPairs) {
  ASSERT_TRUE(passes_in_both_dtypes(random_lengths(20, 24), {16, 32}));
  ASSERT_TRUE(passes_in_both_dtypes(repeated(10, 130), {16, 32}, Call::kPrefillBatch));
}

TEST_P(Schedules, AnEvenBatchIsTakenInTurn) {
  ASSERT_TRUE(passes_in_both_dtypes({520, 600, 577, 512}, {11, 33}));
  ASSERT_TRUE(passes({.lengths = {1040},
                      .heads = {11, 33},
                      .offsets = {3, 130, 258, 386, 514, 640, 768, 896, 1020},
                      .state_indices = {0, 1, -1, 2, 3, 4, 5, 6}}));
}

TEST_P(Schedules, ManyRaggedPairs) {
  ASSERT_TRUE(passes_in_both_dtypes({33, 1700, 5, 700, 0, 330, 200, 130, 67, 17, 9, 1}, {16, 32}));
}

TEST_P(Schedules, FifteenHundredSequences) {
  ASSERT_TRUE(passes_in_both_dtypes(random_lengths(1500, 70), {1, 1}));
}

TEST_P(Schedules, SplitOfTwoHeads) { ASSERT_TRUE(passes_in_both_dtypes({4099}, {1, 2})); }

TEST_P(Schedules, SplitOfEightHeads) {
  ASSERT_TRUE(passes_in_both_dtypes({3000}, {4, 8}, Call::kPrefillOne));
}

// In fp16 with norms there is no relay, and it is split.
TEST_P(Schedules, RelayOfThirtyTwoHeads) { ASSERT_TRUE(passes_in_both_dtypes({4096}, {16, 32})); }

TEST_P(Schedules, ARelayWhoseSolversShareProductsAndFallBehind) {
  ASSERT_TRUE(passes_in_both_dtypes({2500}, {16, 48}, Call::kPrefillOne));
}

TEST_P(Schedules, ARelayWithGapsOrLittleToDo) {
  for (const Integers& offsets : {Integers{333, 1400}, {0, 100}, {700, 700}, {900, 20}}) {
    for (const int slot : {0, -1}) {
      ASSERT_TRUE(passes({.lengths = {1500},
                          .heads = {8, 16},
                          .gates = kSlowDecay,
                          .offsets = offsets,
                          .state_indices = {slot}}));
    }
  }
}

TEST_P(Schedules, SplitOfARaggedBatch) {
  ASSERT_TRUE(passes_in_both_dtypes({5000, 1700, 700, 65, 1, 0}, {2, 4}));
}

TEST_P(Schedules, SplitOfAUniformBatch) {
  ASSERT_TRUE(passes_in_both_dtypes(repeated(3, 1500), {1, 2}, Call::kPrefillBatch));
}

TEST_P(Schedules, LongSequencesWithoutASchedule) {
  ASSERT_TRUE(passes_in_both_dtypes({449, 448, 513}, {4, 16}));
  ASSERT_TRUE(passes_in_both_dtypes(repeated(3, 1100), {6, 30}, Call::kPrefillBatch));
}

TEST_P(Schedules, AThinLastWaveIsSolvedAhead) {
  ASSERT_TRUE(passes_in_both_dtypes({1100, 500, 449, 30}, {16, 48}));
}

TEST_P(Schedules, LongSequencesAmongHundredsOfOthers) {
  std::vector<int> lengths = random_lengths(300, 3);
  lengths[31] = lengths[32] = lengths[299] = 1500;
  lengths[130] = 6000;
  ASSERT_TRUE(passes_in_both_dtypes(lengths, {1, 2}));
}

TEST_P(Schedules, SplitsWithEveryKindOfPoolAndPadding) {
  for (const PoolSpec pool :
       {PoolSpec{kF32, false}, PoolSpec{kBF16, true}, PoolSpec{kF16, false}}) {
    ASSERT_TRUE(passes({.lengths = {9000},
                        .rows = RowLayout::kPacked,
                        .gates = kLongMemory,
                        .state = pool,
                        .offsets = {7, 3007, 3700, 6001, 20, 6500, 8990},
                        .state_indices = {3, -1, 0, 1, 2, 5},
                        .has_initial_state = {1, 1, 0, 1, 1, 1},
                        .l2_norm = true}));
  }
}

TEST_P(Schedules, ALargeBufferMostlyUnused) {
  ASSERT_TRUE(passes({.lengths = {12000},
                      .heads = {2, 8},
                      .gates = kSlowDecay,
                      .offsets = {1500, 2200, 4300, 4400, 4400},
                      .state_indices = {0, -1, 1, 2}}));
}

TEST_P(Schedules, ASplitKeepsNothingOfAStateThatWasOverwritten) {
  Problem problem(GetParam(),
                  {.lengths = {30000}, .heads = {8, 8}, .gates = {std::nullopt, std::nullopt}});
  // The values fade, though more slowly than the keys overwrite the state.
  for (int t = 0; t < problem.tokens; ++t) {
    const float size = std::exp2(static_cast<float>(t) / -800);
    for (int i = 0; i < 8 * 128; ++i) {
      const Array::Index at{t, i / 128, i % 128};
      problem.v.set(at, problem.v.get(at) * size);
    }
  }
  ASSERT_TRUE(problem.passes());
}

// Small enough for compute-sanitizer, and between them they reach every kernel and schedule.
using Sanitizer = GdnTest;
DROPFORGE_ON_EVERY_TARGET(Sanitizer);

TEST_P(Sanitizer, Halves) {
  ASSERT_TRUE(passes({.lengths = {150},
                      .rows = RowLayout::kPacked,
                      .gates = {DecayForm::kRaw, BetaForm::kSigmoid},
                      .offsets = {3, 133, 140, 145},
                      .state_indices = {1, -1, 0},
                      .l2_norm = true}));
}

TEST_P(Sanitizer, WholeHeads) {
  ASSERT_TRUE(passes({.lengths = {66, 1, 0, 3, 2},
                      .heads = {7, 28},
                      .dtype = kF16,
                      .state = PoolSpec{kBF16, false}}));
}

TEST_P(Sanitizer, Queue) {
  std::vector<int> lengths = random_lengths(70, 8);
  lengths[5] = 300;
  lengths[40] = 500;
  ASSERT_TRUE(passes({.lengths = lengths}));
}

TEST_P(Sanitizer, SolvedAhead) {
  ASSERT_TRUE(passes({.lengths = {460, 70}, .dtype = kF16, .l2_norm = true}));
}

TEST_P(Sanitizer, Relay) { ASSERT_TRUE(passes({.lengths = {520}, .heads = {4, 8}})); }

TEST_P(Sanitizer, Split) {
  ASSERT_TRUE(passes({.lengths = {2100}, .heads = {1, 1}, .gates = kLongMemory}));
}

TEST_P(Sanitizer, Decode) {
  for (const PoolSpec pool : {PoolSpec{kF32, true}, PoolSpec{kF32, false}, PoolSpec{kBF16, true},
                              PoolSpec{kF16, false}}) {
    ASSERT_TRUE(passes({.call = Call::kDecode,
                        .lengths = repeated(3, 1),
                        .state = pool,
                        .state_indices = {2, -1, 0},
                        .l2_norm = true}));
  }
}

TEST_P(Sanitizer, OtherHeadSizes) {
  for (const Heads heads : {Heads{1, 2, 33, 17}, Heads{1, 1, 96, 192}, Heads{1, 1, 256, 5}}) {
    ASSERT_TRUE(passes({.lengths = {35, 1}, .heads = heads, .rows = RowLayout::kUnaligned}));
    ASSERT_TRUE(passes({.call = Call::kDecode, .lengths = {1, 1}, .heads = heads, .dtype = kF32}));
  }
}

}  // namespace
}  // namespace dropforge::test
