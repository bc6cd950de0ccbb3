#include "gdn/layer/plan.h"

#include "gdn/layer/args.h"
#include "layer/scene.h"

namespace dropforge::test::layer {
namespace {

const DeviceFacts kHopper{"Hopper", 90, 132, 50 << 20};

bool is_one_launch(Spec spec, const DeviceFacts& card = kHopper, Backend backend = Backend::kAuto) {
  spec.lengths = {1, 1};
  spec.packed = spec.decodes > 0;
  const Scene s(spec, Target::kCpu);
  gdn::LayerArgs args = s.layer_args();
  args.recurrence.backend = backend;
  const gdn::Phases phases = gdn::split(gdn::validate_layer(args), spec.decodes);
  return !phases.rest && gdn::fits_fused_decode(*phases.decodes, card);
}

TEST(Plan, TheEnginesDecodesAreOneLaunch) {
  EXPECT_TRUE(is_one_launch({}));
  EXPECT_TRUE(is_one_launch({.decodes = 2}));
  EXPECT_TRUE(is_one_launch({.key_heads = 1, .value_heads = 3, .channels_last = true}));
  EXPECT_TRUE(is_one_launch({.key_heads = 1, .value_heads = 4, .values_last = true}));
  EXPECT_TRUE(is_one_launch({.weight_dtype = DType::kFloat32, .history_dtype = DType::kFloat16}));
  EXPECT_TRUE(is_one_launch({.bias = true, .norm = false, .per_key = true}));
}

TEST(Plan, OtherDecodesAreNot) {
  EXPECT_FALSE(is_one_launch({}, {"Ampere", 80, 108, 40 << 20}));
  EXPECT_FALSE(is_one_launch({}, kHopper, Backend::kGeneral));
  EXPECT_FALSE(is_one_launch({.key_heads = 1, .value_heads = 5}));
  EXPECT_FALSE(is_one_launch({.value_size = 192}));
  EXPECT_FALSE(is_one_launch({.width = 3}));
  EXPECT_FALSE(is_one_launch({.dtype = DType::kFloat32}));
}

TEST(Plan, TheEdgeKernelWalksEveryDraft) {
  const auto has_body = [](const Spec& spec) {
    const gdn::ConvCall call = gdn::validate_conv(Scene(spec, Target::kCpu).conv_args());
    return gdn::has_conv_body(call.batch, call.conv);
  };
  for (const Mode mode :
       {Mode::kPlain, Mode::kCheckpoints, Mode::kAccepted, Mode::kWindows, Mode::kTree}) {
    const Spec spec{.lengths = {7, 7}, .mode = mode, .key_size = 4, .value_size = 4};
    EXPECT_EQ(has_body(spec), !spec.verifies());
  }
  EXPECT_FALSE(has_body({.in_place = true}));
}

TEST(Plan, AlignedRowsMoveInVectors) {
  const auto fits = [](const Spec& spec) {
    const Scene s(spec, Target::kCpu);
    const gdn::LayerParams p = gdn::stage(gdn::validate_layer(s.layer_args()), nullptr);
    return std::pair(gdn::fits_vector_conv(p.conv), gdn::fits_vector_norm(p.norm));
  };
  EXPECT_EQ(fits({.slack = 8}), std::pair(true, true));
  EXPECT_EQ(fits({.key_size = 96, .value_size = 192}), std::pair(true, true));
  EXPECT_EQ(fits({.width = 2}), std::pair(false, true));
  EXPECT_EQ(fits({.slack = 4}), std::pair(false, false));
}

}  // namespace
}  // namespace dropforge::test::layer
