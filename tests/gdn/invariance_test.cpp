// Ways of making the same computation that give the very same bits.
#include <omp.h>

#include <array>
#include <functional>

#include "gdn/problem.h"

namespace dropforge::test {
namespace {

using Invariance = GdnTest;
DROPFORGE_ON_CPU_AND_CUDA(Invariance);

void narrow(Tensor& t, std::int64_t begin, std::int64_t end) {
  t.data = static_cast<std::byte*>(t.data) + begin * t.strides[0] * dtype_size(t.dtype);
  t.shape[0] = end - begin;
}

/// Tokens [begin, end) of sequence `n` as a call of their own.
gdn::Args alone(const Problem& problem, int n, int begin, int end) {
  gdn::Args a = problem.args();
  a.offsets.reset();
  for (Tensor* t : {&*a.q, &*a.k, &*a.v, &a.out, &*a.g, &*a.beta}) narrow(*t, begin, end);
  narrow(*a.state, n, n + 1);
  narrow(*a.final_state, n, n + 1);
  return a;
}

/// Whether `work` brings back the output and final states that the problem's call has given.
testing::AssertionResult reproduces(Problem& problem, const std::function<void()>& work) {
  for (const Array* written : {&problem.out, &problem.final_state}) {
    const Memory& memory = *written->memory;
    const std::vector<std::byte> poison(memory.bytes(), std::byte{0xFF});
    copy(memory.device(), memory.on_device(), poison.data(), poison.size());
  }
  work();
  return problem.unchanged();
}

/// The CPU cuts heads by how many threads would otherwise be idle.
class ManyThreads {
 public:
  ManyThreads() { omp_set_num_threads(8); }
  ~ManyThreads() { omp_set_num_threads(before_); }

 private:
  int before_ = omp_get_max_threads();
};

TEST_P(Invariance, ASequenceGetsTheBitsOfItsLoneRun) {
  const ManyThreads threads;
  const GateSpec per_key{.decay = DecayForm::kBounded, .per_key = true};
  for (Spec spec : {Spec{.lengths = {1500, 1, 700, 65, 0, 64, 300}, .gates = kSlowDecay},
                    Spec{.lengths = repeated(80, 70), .dtype = kF16},
                    // Alone, each is solved ahead; together, each solves itself.
                    Spec{.lengths = repeated(4, 520), .heads = {11, 33}, .gates = kSlowDecay},
                    Spec{.lengths = {90, 1, 33, 8, 17}, .heads = {1, 1, 96, 200}},
                    Spec{.lengths = {90, 1, 33, 8, 17}, .gates = per_key},
                    Spec{.call = Call::kDecode, .lengths = repeated(9, 1)},
                    Spec{.call = Call::kDecode, .lengths = repeated(9, 1), .gates = per_key},
                    Spec{.call = Call::kVerify, .lengths = {4, 1, 7, 0, 2, 4}}}) {
    spec.final_state = PoolSpec{};
    spec.l2_norm = spec.batch_invariant = true;
    Problem problem(GetParam(), spec);
    ASSERT_TRUE(problem.passes());
    ASSERT_TRUE(reproduces(problem, [&] {
      for (const LiveSequence& s : problem.live_sequences()) {
        problem.launch(alone(problem, s.number, s.begin, s.end));
      }
    }));
  }
}

TEST_P(Invariance, ABatchMatesCheckpointsChangeNothing) {
  Problem problem(GetParam(), {.lengths = {1, 200, 70},
                               .final_state = PoolSpec{},
                               .batch_invariant = true,
                               .checkpoints = CheckpointSpec{
                                   {{-1}, {-1}, {64}}, {{-1}, {-1}, {0}}, PoolSpec{}}});
  ASSERT_TRUE(problem.passes());
  ASSERT_TRUE(reproduces(problem, [&] {
    problem.launch(problem.args());
    for (const auto& [n, begin, end] : {std::array{0, 0, 1}, {1, 1, 201}}) {
      gdn::Args lone = alone(problem, n, begin, end);
      lone.checkpoints.reset();
      problem.launch(lone);
    }
  }));
}

TEST_P(Invariance, OnACardVerifyGivesTheBitsOfDecode) {
  if (GetParam() == Target::kCpu) GTEST_SKIP() << "the CPU takes several tokens as a chunk";
  for (const bool keys_last : {true, false}) {
    for (const bool per_key : {false, true}) {
      const PoolSpec pool{.keys_last = keys_last};
      Problem problem(
          GetParam(),
          {.call = Call::kVerify,
           .lengths = {6},
           .gates = {.decay = DecayForm::kRaw, .beta = BetaForm::kSigmoid, .per_key = per_key},
           .state = pool,
           .final_state = pool,
           .l2_norm = true});
      ASSERT_TRUE(problem.passes());
      ASSERT_TRUE(reproduces(problem, [&] {
        for (int t = 0; t < problem.tokens; ++t) {
          gdn::Args step = alone(problem, 0, t, t + 1);
          if (t > 0) step.state = step.final_state;
          gdn::decode(step);
        }
      }));
    }
  }
}

TEST_P(Invariance, OnTheTunedKernelsCommitGivesTheBitsOfVerify) {
  if (GetParam() != Target::kCudaAuto) GTEST_SKIP() << "other kernels round apart";
  Problem problem(GetParam(), {.call = Call::kVerify,
                               .lengths = {5, 2},
                               .final_state = PoolSpec{},
                               .journal = JournalSpec{.capacity = 5}});
  ASSERT_TRUE(problem.passes());
  const Array accepted = problem.vector_of({5, 2}, DType::kInt32);
  accepted.memory->upload();
  ASSERT_TRUE(reproduces(problem, [&] {
    gdn::Args drafting = problem.args();
    drafting.final_state.reset();
    drafting.update_state = false;
    gdn::verify(drafting);
    gdn::commit(problem.commit_args(accepted));
  }));
}

}  // namespace
}  // namespace dropforge::test
