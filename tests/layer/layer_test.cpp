#include <cmath>
#include <cstring>

#include "layer/judge.h"

namespace dropforge::test::layer {
namespace {

class Layer : public TargetTest {};
INSTANTIATE_TEST_SUITE_P(, Layer,
                         testing::Values(Target::kCpu, Target::kCudaGeneral, Target::kCudaAuto),
                         testing::PrintToStringParamName());

TEST_P(Layer, RandomCalls) {
  for (int seed = 1; seed <= 100 && !HasFailure(); ++seed)
    check_layer(random_spec(seed, false), GetParam());
}

TEST_P(Layer, RandomCallsOfTheTunedShape) {
  for (int seed = 1; seed <= 40 && !HasFailure(); ++seed)
    check_layer(random_spec(seed, true), GetParam());
}

TEST_P(Layer, RandomDecodes) {
  for (int seed = 1; seed <= 40 && !HasFailure(); ++seed) {
    Spec spec = random_spec(seed, true);
    spec.lengths.assign(3, 1);
    spec.mode = Mode::kPlain;
    spec.packed = false;
    spec.spare_rows = spec.decodes = 0;
    check_layer(spec, GetParam());
  }
}

TEST_P(Layer, DecodeAtEveryRatioOfHeads) {
  for (int ratio = 1; ratio <= 9; ++ratio) {
    check_layer({.lengths = {1, 1}, .packed = false, .key_heads = 1, .value_heads = ratio},
                GetParam());
  }
}

TEST_P(Layer, DecodeOfMoreBlocksThanTheCardHolds) {
  check_layer({.lengths = std::vector(40, 1),
               .packed = false,
               .key_heads = 4,
               .value_heads = 12,
               .state_dtype = DType::kBFloat16,
               .nonsense = true},
              GetParam());
}

TEST_P(Layer, DecodesBeforeAPrefillThatNeedsScratch) {
  check_layer({.lengths = {1, 1, 700, 3}, .spare_rows = 2, .decodes = 2, .flags = true},
              GetParam());
}

bool same_result(const Array& a, const Array& b) {
  return std::memcmp(a.memory->result(), b.memory->result(), a.memory->bytes()) == 0;
}

TEST_P(Layer, HistoriesPastTwoToTheThirtyOneElements) {
  for (const int length : {1, 20}) {
    const Scene near({.lengths = {length}, .packed = false}, GetParam());
    const Scene far(near.spec, GetParam());
    constexpr int kSlot = 2;
    constexpr std::int64_t kStride = (std::int64_t{1} << 30) + 8;
    const std::int64_t slot_bytes = 2 * near.histories.strides[0];
    const Bytes pool = allocate(far.device, 2 * kSlot * kStride + slot_bytes);
    std::byte* const own = far.histories.memory->on_device() + kSlot * slot_bytes;
    for (const Scene* s : {&near, &far}) {
      s->indices.array.set_integers({kSlot});
      s->upload();
    }
    run_layer(near.layer_args());
    gdn::LayerArgs args = far.layer_args();
    args.conv.state->data = pool.get();
    args.conv.state->strides[0] = kStride;
    copy(far.device, pool.get() + 2 * kSlot * kStride, own, slot_bytes);
    run_layer(args);
    copy(far.device, own, pool.get() + 2 * kSlot * kStride, slot_bytes);
    near.download();
    far.download();
    EXPECT_TRUE(same_result(near.out, far.out));
    EXPECT_TRUE(same_result(near.histories, far.histories));
  }
}

/// The worst head's relative error, over all tokens or all slots.
double worst_head(const Array& got, const Array& right) {
  double worst = 0;
  for (int head = 0; head < got.shape[1]; ++head) {
    double error = 0;
    double size = 0;
    for (int i = 0; i < got.shape[0]; ++i) {
      if (got.rank == 4 && right.result({i}) == right.get({i})) continue;  // Another's slot.
      for (int j = 0; j < got.shape[2]; ++j) {
        for (int k = 0; k < std::max<std::int64_t>(got.shape[3], 1); ++k) {
          error += std::pow(got.result({i, head, j, k}) - right.result({i, head, j, k}), 2);
          size += std::pow(right.result({i, head, j, k}), 2);
        }
      }
    }
    if (std::isnan(error / size)) return NAN;
    worst = std::max(worst, std::sqrt(error / size));
  }
  return worst;
}

// hyprstream/hyprstream#1557: a prompt shorter than the history must leave zeros on its left, not
// what the slot's last owner did.
TEST_P(Layer, AShortPromptAndThenDecodesEqualOnePass) {
  constexpr int kTokens = 6;
  const auto run = [&](int prompt) {
    Scene s({.lengths = {kTokens}, .flags = true}, GetParam());
    s.flags.array.set_integers({0});
    s.upload();
    for (int first = 0, count = prompt; first < kTokens; first += count, count = 1) {
      gdn::LayerArgs args = s.layer_args();
      gdn::Args& r = args.recurrence;
      for (Tensor* t : {&*r.qkv, &r.out, &*r.g, &*r.beta, &args.norm->z})
        *t = rows_of(*t, first, count);
      r.offsets.reset();
      if (prompt == kTokens) r.backend = Backend::kGeneral;
      if (first > 0) {
        r.has_initial_state.reset();
        args.decodes = 1;
      }
      run_layer(args);
    }
    s.download();
    return s;
  };
  const Scene once = run(kTokens);
  const double bound = runs_hopper_kernels(GetParam()) ? 8e-3 : 3e-3;
  for (const int prompt : {1, 2}) {
    const Scene steps = run(prompt);
    EXPECT_TRUE(same_result(steps.histories, once.histories));
    EXPECT_LE(worst_head(steps.out, once.out), bound);
    EXPECT_LE(worst_head(steps.states, once.states), bound);
  }
}

}  // namespace
}  // namespace dropforge::test::layer
