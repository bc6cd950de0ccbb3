#include <cmath>

#include "gdn/layer/args.h"
#include "gdn/layer/cpu/kernels.h"
#include "gdn/layer/reference.h"
#include "layer/judge.h"

namespace dropforge::test::layer {
namespace {

class Norm : public TargetTest {};
INSTANTIATE_TEST_SUITE_P(, Norm, testing::Values(Target::kCpu, Target::kCudaAuto),
                         testing::PrintToStringParamName());

/// Rows range from tiny to large, and gates from closed to open. One row in eight is padding.
void check_norm(std::uint64_t seed, Device device, std::optional<Isa> isa = {}) {
  SCOPED_TRACE("seed " + std::to_string(seed));
  Random random(seed);
  const auto dtypes = {DType::kBFloat16, DType::kFloat16, DType::kFloat32};
  const DType dtype = random.pick(dtypes);
  const int tokens = random.pick({0, 1, 5, 23});
  const int heads = random.between(1, 4);
  const int size = random.pick({1, 7, 8, 96, 128, 128, 192, 256, 264, 1100});
  const auto make = [&] {
    const int slack = random.pick({0, 0, 0, 8, 8, 1});
    return Array::make(device, dtype, {tokens, heads, size},
                       {heads * (size + slack) + slack, size + slack, 1}, slack);
  };
  const Array x = make();
  const Array z = make();
  const Array out = random.one_in(2) ? x : make();
  const Array weight = Array::make(device, random.pick(dtypes), {size}, {random.between(1, 2)});
  for (int i = 0; i < size; ++i) weight.set({i}, random.normal());
  for (int row = 0; row < tokens * heads; ++row) {
    const float spread = random.one_in(8) ? 0.0F : random.pick({1e-3F, 1.0F, 300.0F});
    for (int i = 0; i < size; ++i) {
      x.set({row / heads, row % heads, i}, spread * random.normal());
      z.set({row / heads, row % heads, i},
            spread == 0 ? NAN : random.normal() * random.pick({1, 1, 60}));
    }
  }
  const gdn::Norm norm{*z.on_device(), *weight.on_device(), random.pick({1e-6F, 1e-2F, 0.0F}),
                       random.pick({Activation::kSilu, Activation::kSigmoid})};
  const auto arrays = {&x, &z, &out, &weight};
  for (const Array* array : arrays) array->memory->upload();
  if (isa) {
    gdn::cpu::normalise(gdn::validate_norm(*x.on_device(), norm, *out.on_device()), *isa);
  } else {
    gdn::gated_rms_norm(*x.on_device(), norm, *out.on_device());
  }
  for (const Array* array : arrays) array->memory->download();

  for (int row = 0; row < tokens * heads; ++row) {
    const auto place = [&](int i) { return Array::Index{row / heads, row % heads, i}; };
    std::vector<double> right(size), gates(size), weights(size);
    for (int i = 0; i < size; ++i) {
      right[i] = x.get(place(i));
      gates[i] = z.get(place(i));
      weights[i] = weight.get({i});
    }
    gdn::reference_norm(right, gates, weights, norm.eps, norm.activation);
    for (int i = 0; i < size; ++i) {
      const float got = out.result(place(i));
      ASSERT_TRUE(is_near(got, right[i], dtype, right[i] == 0 ? 0 : 0.1))
          << "row " << row << ", element " << i << ": " << got << " for " << right[i];
      out.set(place(i), got);
    }
  }
  for (const Array* array : arrays) EXPECT_EQ(array->memory->first_change(), std::nullopt);
}

TEST_P(Norm, RandomCalls) {
  for (int seed = 1; seed <= 200 && !HasFailure(); ++seed) check_norm(seed, device_of(GetParam()));
}

TEST_P(Norm, ANanGateReachesOnlyItsOwnElement) {
  const Scene s({}, GetParam());
  s.out.set_all(0, 1.0F);
  s.z.set({0, 0, 3}, NAN);
  for (const Activation activation : {Activation::kSilu, Activation::kSigmoid}) {
    s.upload();
    const Tensor x = *s.out.on_device();
    gdn::gated_rms_norm(x, {*s.z.on_device(), *s.norm_weight.on_device(), 1e-6F, activation}, x);
    s.download();
    for (int i = 0; i < 8; ++i) EXPECT_EQ(std::isnan(s.out.result({0, 0, i})), i == 3);
  }
}

TEST(NormOnTheCpu, EveryInstructionSet) {
  for (int isa = 0; isa <= static_cast<int>(widest_isa()); ++isa) {
    for (int seed = 1; seed <= 30; ++seed) check_norm(seed, Device::cpu(), static_cast<Isa>(isa));
  }
}

}  // namespace
}  // namespace dropforge::test::layer
