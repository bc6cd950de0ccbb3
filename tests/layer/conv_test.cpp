#include <omp.h>

#include "gdn/layer/args.h"
#include "gdn/layer/cpu/kernels.h"
#include "layer/judge.h"

namespace dropforge::test::layer {
namespace {

class Conv : public TargetTest {};
// It has no backend to choose.
INSTANTIATE_TEST_SUITE_P(, Conv, testing::Values(Target::kCpu, Target::kCudaAuto),
                         testing::PrintToStringParamName());

Spec random_conv(std::uint64_t seed) {
  Spec spec = random_spec(seed, seed % 2 == 0);
  spec.key_heads = spec.value_heads = 1;
  spec.tokens_last = seed % 3 == 0;
  spec.in_place = seed % 5 == 0 && spec.mode != Mode::kTree;
  return spec;
}

TEST_P(Conv, RandomCalls) {
  for (int seed = 1; seed <= 300 && !HasFailure(); ++seed)
    check_conv(random_conv(seed), GetParam());
}

TEST_P(Conv, LengthsAroundARun) {
  for (const int length : {8, 9, 10, 11, 12, 19, 20, 35, 36}) {
    check_conv({.lengths = {length, length}, .packed = false, .key_size = 132}, GetParam());
  }
}

TEST_P(Conv, MoreSequencesThanBlocks) {
  check_conv({.lengths = std::vector(2100, 2), .key_size = 1, .value_size = 1}, GetParam());
}

TEST_P(Conv, NoTokens) {
  check_conv({.lengths = {0, 0}, .flags = true, .moves = true}, GetParam());
}

TEST_P(Conv, WithoutAStateSequencesStartFromZeros) {
  const Scene with({.indexed = false}, GetParam());
  const Scene without(with.spec, GetParam());
  for (int slot = 0; slot < with.slots; ++slot) with.histories.set_all(slot, 0.0F);
  for (const Scene* s : {&with, &without}) {
    s->upload();
    gdn::ConvArgs args = s->conv_args();
    if (s == &without) args.conv.state.reset();
    gdn::causal_conv(args);
    s->download();
  }
  for (int t = 0; t < with.tokens; ++t) {
    for (int c = 0; c < with.spec.channels(); ++c) {
      ASSERT_EQ(with.convolved.result({t, c}), without.convolved.result({t, c}));
    }
  }
}

TEST(ConvOnTheCpu, EveryInstructionSetAndThreadCount) {
  const int threads = omp_get_max_threads();
  for (int isa = 0; isa <= static_cast<int>(widest_isa()); ++isa) {
    omp_set_num_threads(1 + 2 * isa);
    for (int seed = 1; seed <= 20; ++seed) {
      check_conv(random_conv(seed), Target::kCpu, [&](const gdn::ConvArgs& args) {
        const gdn::ConvCall call = gdn::validate_conv(args);
        gdn::cpu::convolve(call.batch, call.conv, static_cast<Isa>(isa));
      });
    }
  }
  omp_set_num_threads(threads);
}

}  // namespace
}  // namespace dropforge::test::layer
