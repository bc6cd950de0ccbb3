// Failures that other Gated DeltaNet kernels have had in public, each under its report's name.
#include <cmath>
#include <iostream>

#include "gdn/problem.h"
#include "support/random.h"

namespace dropforge::test {
namespace {

class Reports : public GdnTest {
 protected:
  static testing::AssertionResult passes_prefill_and_decode(Spec spec, int sequences) {
    spec.lengths = repeated(sequences, 67);
    if (auto result = passes(spec); !result) return result;
    spec.call = Call::kDecode;
    spec.lengths = repeated(sequences, 1);
    return passes(spec);
  }
};
DROPFORGE_ON_EVERY_TARGET(Reports);

TEST_P(Reports, Flashinfer3230SlotsPast2To31Elements) {
  constexpr std::int64_t kSlots = 4200;
  constexpr std::int64_t kSlotElements = 32 * 128 * 128;
  constexpr std::int64_t kPaddedStride = 540672;
  const Device device = device_of(GetParam());
  Bytes pool;
  try {
    pool = allocate(device, kSlots * kPaddedStride * sizeof(float));
  } catch (const DeviceError& error) {
    if (device.kind != Device::Kind::kWebGpu) throw;
    GTEST_SKIP() << "the pool is larger than this adapter's largest buffer: " << error.what();
  }

  for (const auto& [slot, stride] : {std::pair{4100, kSlotElements}, {3972, kPaddedStride}}) {
    for (const int length : {1, 70}) {
      // The problem's only slot is lent to the large pool for the call.
      Problem problem(GetParam(), {.call = length == 1 ? Call::kDecode : Call::kPrefill,
                                   .lengths = {length},
                                   .heads = {16, 32}});
      const Array index = Array::make(device, DType::kInt32, {1}, {1});
      index.set_integers({slot});
      index.memory->upload();
      gdn::Args args = problem.args();
      void* const own = std::exchange(args.state->data, pool.get());
      void* const far = pool.get() + slot * stride * sizeof(float);
      args.state->shape[0] = kSlots;
      args.state->strides[0] = stride;
      args.state_indices = index.on_device();

      problem.upload();
      copy(device, far, own, kSlotElements * sizeof(float));
      problem.launch(args);
      copy(device, own, far, kSlotElements * sizeof(float));
      ASSERT_TRUE(problem.verify()) << "slot " << slot;
    }
  }
}

TEST_P(Reports, Vllm39064SpareRowsCarryTheNullBlock) {
  ASSERT_TRUE(passes_prefill_and_decode({.state_indices = {3, 1, 0, 0, 0}, .null_slot = 0}, 5));
}

TEST_P(Reports, Tokenspeed700SpareRowsLeaveSlotZeroAlone) {
  for (const DType dtype : {kF32, kBF16}) {
    for (const Integers& slots : {Integers{2, -1, -1, -1}, Integers{-1, 0, 2, -1}}) {
      ASSERT_TRUE(passes_prefill_and_decode({.state = PoolSpec{dtype}, .state_indices = slots}, 4));
    }
  }
}

TEST_P(Reports, Sglang22312And21836StridedGates) {
  for (const GateLayout layout : {GateLayout::kHalves, GateLayout::kInterleaved}) {
    const GateSpec gates{DecayForm::kRaw, BetaForm::kSigmoid, layout, kBF16};
    ASSERT_TRUE(passes_prefill_and_decode({.heads = {16, 48}, .gates = gates}, 2));
  }
}

TEST_P(Reports, SglKernelNpu640AsymmetricInitialState) {
  for (const bool keys_last : {true, false}) {
    ASSERT_TRUE(
        passes_prefill_and_decode({.gates = kSlowDecay, .state = PoolSpec{kF32, keys_last}}, 2));
  }
}

TEST_P(Reports, Flashinfer5255NormFlagOnUnnormalisedInputs) {
  ASSERT_TRUE(passes_prefill_and_decode({.l2_norm = true}, 3));
}

TEST_P(Reports, Flashinfer2490LogAndLinearDecayAgree) {
  // Judged by the reference of the log form, which the call is not given.
  Problem problem(GetParam(), {.lengths = {200}, .heads = {2, 4}});
  const Problem linear(GetParam(),
                       {.lengths = {200}, .heads = {2, 4}, .gates = {DecayForm::kLinear}});
  for (int i = 0; i < 200 * 4; ++i) {
    linear.g.set({i / 4, i % 4}, std::exp(problem.g.get({i / 4, i % 4})));
  }
  linear.g.memory->upload();
  gdn::Args args = problem.args();
  args.g = linear.g.on_device();
  args.decay_form = DecayForm::kLinear;
  problem.upload();
  problem.launch(args);
  ASSERT_TRUE(problem.verify());
  ASSERT_TRUE(problem.passes());
}

TEST_P(Reports, Flashinfer4311StateErrorUnderSlowDecay) {
  Problem problem(GetParam(),
                  {.lengths = {64, 111, 192}, .dtype = kF16, .gates = {DecayForm::kLinear}});
  Random random(4311);
  for (int i = 0; i < problem.tokens * 2; ++i) {
    problem.g.set({i / 2, i % 2}, random.uniform(0.99F, 1));
    problem.beta.set({i / 2, i % 2}, random.uniform(0.99F, 1));
  }
  problem.upload();
  problem.launch(problem.args());
  EXPECT_TRUE(problem.verify({problem.bounds().out, std::min(problem.bounds().state, 6e-4)}));
  std::cout << "flashinfer#4311 on " << GetParam() << ": state error " << problem.worst().state
            << "\n";
}

TEST_P(Reports, Fla794SteepDecayBeforeAMaskedTail) {
  for (const float g : {-3.0F, -100.0F}) {
    Problem problem(GetParam(), {.lengths = {37, 100, 7}});
    for (int t = 0; t < problem.tokens; ++t) problem.g.set_all(t, g);
    ASSERT_TRUE(problem.passes());
  }
}

TEST_P(Reports, Flashinfer3536AndFlashKda25EmptyLastSequence) {
  ASSERT_TRUE(passes({.lengths = {256, 0}}));
  ASSERT_TRUE(passes({.lengths = {256, 0}, .final_state = PoolSpec{}}));
  ASSERT_TRUE(passes({.lengths = {256, 0}, .state = {}, .final_state = PoolSpec{}}));
}

TEST_P(Reports, Flashinfer3565EveryRunFinishesAlike) {
  // In bindings of 640 KiB, the report's heads would pass WebGPU's limit on dispatches.
  const int key_heads = GetParam() == Target::kWebGpuSplit ? 2 : 16;
  Problem problem(GetParam(), {.lengths = {1238, 1199, 1240, 1216, 1187, 1203, 519},
                               .heads = {key_heads, 3 * key_heads},
                               .final_state = PoolSpec{}});
  ASSERT_TRUE(problem.passes());
  // The report is of a race between warps that wait on one another, as only these kernels' do.
  const int runs = problem.is_chunked() ? 100 : 3;
  for (int run = 1; run < runs; ++run) {
    problem.launch(problem.args());
    for (const Array* result : {&problem.out, &problem.final_state}) {
      result->memory->download();
      ASSERT_EQ(result->memory->first_change(), std::nullopt) << "run " << run;
    }
  }
}

TEST_P(Reports, Flashinfer4219DtypesChangeBetweenCalls) {
  Spec spec{.call = Call::kDecode,
            .lengths = {1, 1},
            .dtype = kF16,
            .gates = {.decay = DecayForm::kRaw, .beta = BetaForm::kSigmoid, .dtype = kF16},
            .state_indices = {1, 0}};
  Problem first(GetParam(), spec);
  ASSERT_TRUE(first.passes());
  for (const DType bias : {kBF16, kF16, kF32}) {
    spec.gates.dt_bias_dtype = bias;
    spec.index_dtype = bias == kF16 ? DType::kInt32 : DType::kInt64;
    ++spec.seed;
    ASSERT_TRUE(passes(spec));
  }
  ASSERT_TRUE(first.unchanged());
}

TEST_P(Reports, FlashQla23NewOffsetsAtAnOldAddress) {
  Problem problem(GetParam(), {.lengths = {100, 1900}});
  ASSERT_TRUE(problem.passes());
  problem.offsets.set_integers({0, 1700, 2000});
  ASSERT_TRUE(problem.passes());
}

TEST_P(Reports, Onnxruntime32708PackedRanks) {
  ASSERT_TRUE(passes({.lengths = {5, 3}, .rows = RowLayout::kPacked}));
  ASSERT_TRUE(passes({.call = Call::kPrefillBatch, .lengths = {4, 4}, .rows = RowLayout::kPacked}));

  // Five tokens cannot be shared between two states without offsets.
  Problem problem(GetParam(), {.lengths = {3, 2}, .state_indices = {0, 1}});
  gdn::Args args = problem.args();
  args.offsets.reset();
  EXPECT_THROW(problem.launch(args), ArgumentError);
  args = problem.args();
  args.v.reset();
  EXPECT_THROW(problem.launch(args), ArgumentError);
}

}  // namespace
}  // namespace dropforge::test
