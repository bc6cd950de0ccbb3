// States saved from inside a prefill.
#include <limits>

#include "gdn/problem.h"

namespace dropforge::test {
namespace {

using Checkpoints = GdnTest;
DROPFORGE_ON_CPU_AND_CUDA(Checkpoints);

TEST_P(Checkpoints, AtAnyPositionFromNoneToAll) {
  ASSERT_TRUE(passes({.lengths = {200, 0, 1, 130},
                      .gates = kSlowDecay,
                      .state = PoolSpec{.slots = 20},
                      .has_initial_state = {1, 1, 1, 0},
                      .checkpoints = CheckpointSpec{
                          {{0, 1, 77, 200}, {0, 1, 2, 3}, {0, 1, -1, -1}, {0, 64, 65, 128}},
                          {{4, 5, 6, 7}, {8, 9, 10, 11}, {12, 13, 14, 15}, {16, 17, 18, 19}}}}));
}

TEST_P(Checkpoints, InLongSequences) {
  ASSERT_TRUE(passes(
      {.lengths = {3000, 700},
       .gates = kLongMemory,
       .checkpoints = CheckpointSpec{
           {{528, 1536, 2999}, {64, 528, 640}}, {{5, 0, 3}, {1, 4, 2}}, PoolSpec{.slots = 6}}}));
}

TEST_P(Checkpoints, InEverySegmentOfASplitAndInWholeHeads) {
  const CheckpointSpec some{
      {{0, 5, 9, 640, 641, 1345, 1408, 2100}}, {{0, 1, 2, 3, 4, 5, 6, 7}}, PoolSpec{.slots = 8}};
  for (const Heads heads : {Heads{1, 1}, Heads{17, 68}}) {
    ASSERT_TRUE(passes({.lengths = {2100},
                        .heads = heads,
                        .dtype = kF16,
                        .gates = kSlowDecay,
                        .checkpoints = some,
                        .l2_norm = true}));
  }
}

TEST_P(Checkpoints, InARelay) {
  ASSERT_TRUE(passes({.lengths = {1500},
                      .heads = {8, 16},
                      .gates = kSlowDecay,
                      .checkpoints = CheckpointSpec{
                          {{5, 640, 641, 1345}}, {{0, 1, 2, 3}}, PoolSpec{.slots = 4}}}));
}

TEST_P(Checkpoints, InAPoolOfTheirOwnKind) {
  for (const DType dtype : {kF32, kBF16, kF16}) {
    for (const bool keys_last : {true, false}) {
      ASSERT_TRUE(passes({.call = Call::kPrefillBatch,
                          .lengths = {90, 90},
                          .state = std::nullopt,
                          .checkpoints = CheckpointSpec{
                              {{64}, {31}}, {{2}, {0}}, PoolSpec{dtype, keys_last, 3, 64}}}));
    }
  }
}

TEST_P(Checkpoints, NonsenseIsSkipped) {
  constexpr std::int64_t kWraps = (std::int64_t{1} << 32) + 5;
  constexpr std::int64_t kLeast = std::numeric_limits<std::int64_t>::min();
  const Spec spec{.lengths = {100, 100, 100, 100},
                  .state = PoolSpec{.slots = 20},
                  .state_indices = {1, 2, 3, 0},
                  .index_dtype = DType::kInt64,
                  .null_slot = 0,
                  .checkpoints = CheckpointSpec{
                      {{50, 50, 20, 60}, {kWraps, kLeast, 101, 7}, {90, 80, 70, 10}, {1, 2, 3, 4}},
                      {{4, 5, 6, 7}, {8, 9, 10, 11}, {0, 20, kWraps, 15}, {16, 17, 18, 19}}}};
  Problem problem(GetParam(), spec);
  Integers written;
  for (const LiveSequence& s : problem.live_sequences()) {
    for (const SavedState& saved : problem.saved_states(s)) written.push_back(saved.slot);
  }
  EXPECT_EQ(written, (Integers{4, 7, 11, 15}));
  ASSERT_TRUE(problem.passes());
}

}  // namespace
}  // namespace dropforge::test
