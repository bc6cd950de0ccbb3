// What the judge samples of attention, and what it finds outside its samples.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <functional>
#include <numeric>
#include <set>
#include <string>
#include <vector>

#include "bench/attention_reference.h"
#include "bench/nsa_reference.h"
#include "drawn.h"
#include "dropforge/error.h"

namespace dropforge::bench {
namespace {

/// A tensor whose elements are all that one.
Tensor all_of(float& value, std::initializer_list<std::int64_t> shape) {
  Tensor t = Tensor::contiguous(&value, DType::kFloat32, shape);
  t.strides = {};
  return t;
}

TEST(AttentionSamples, HaveEveryRequestsEndsAndEveryEmptyRow) {
  float one = 1;
  const attention::Args args{.q = all_of(one, {40, 2000, 1, 128}),
                             .k = all_of(one, {40, 1990, 1, 128}),
                             .v = all_of(one, {40, 1990, 1, 128}),
                             .scale = 1,
                             .window = {.left = 3, .right = 0}};
  const Reference reference = sample_attention(
      args, [](const Tensor&) { return 0; }, "out", 0);
  EXPECT_LT(8 * reference.groups_checked, reference.groups_in_all);
  std::set<std::string> labels;
  for (const Group& group : reference.groups.at("out")) {
    labels.insert(group.label);
    EXPECT_NEAR(group.values.at(127), group.first / 128 % 2000 < 10 ? 0 : 1, 1e-12) << group.label;
  }
  for (int request = 0; request < 40; ++request) {
    for (const int token : {0, 5, 9, 1999}) {
      EXPECT_TRUE(labels.contains("request " + std::to_string(request) + ", token " +
                                  std::to_string(token) + ", head 0"));
    }
  }
}

TEST(AttentionSamples, AllowMinusInfinityOnlyWhereOneHasIt) {
  Drawn drawn("attn-mla-small");
  const Layout& layout = drawn.layout();
  std::vector<std::byte> block(layout.bytes());
  auto* const lse = reinterpret_cast<float*>(&block[layout.find("lse")->offset]);
  const Reference reference{.groups = {{"lse", group_samples({{3, 0}, {40, -INFINITY}})}}};
  const auto faults = [&] {
    return compare(layout, block.data(), block.data(), reference, {{{"lse", 1e-5}}}).faults;
  };
  EXPECT_EQ(faults().size(), 1);
  lse[40] = -INFINITY;
  EXPECT_TRUE(faults().empty());
  lse[41] = -INFINITY;
  EXPECT_TRUE(faults().at(0).ends_with("[1, 0, 9], which is unwritten or not finite"));
}

TEST(SparseInputs, SlotsAreDealtFromOneShuffleWhileItLasts) {
  Drawn drawn("sparse-mla-h16-prefill-1024");  // Four rows use up its 8192 slots.
  const auto* slots = static_cast<const std::int32_t*>(drawn.arguments().tensor("indices").data);
  for (int round = 0; round < 3; ++round, slots += 8192) {
    std::set<std::int32_t> distinct(slots, slots + 8192);
    const std::int64_t holes = std::count(slots, slots + 8192, -1);
    EXPECT_NEAR(holes, 0.05 * 8192, 80);
    EXPECT_EQ(std::ssize(distinct) - 1, 8192 - holes);
    EXPECT_EQ(*distinct.begin(), -1);
    EXPECT_LT(*distinct.rbegin(), 8192);
    EXPECT_LT(
        std::inner_product(slots, slots + 8192, slots + 8192, 0, std::plus(), std::equal_to()),
        100);
  }
}

TEST(NsaWorkspace, IsLittleMoreThanASecondResult) {
  float unread = 0;
  for (const std::int64_t tokens : {1 << 10, 1 << 15, 1 << 20}) {
    const auto heads = [&](std::int64_t count) {
      return Tensor::contiguous(&unread, DType::kBFloat16, {1, tokens, count, 128});
    };
    const Tensor gate = all_of(unread, {1, tokens, 64});
    const sparse::NsaArgs args{.q = heads(64),
                               .k = heads(4),
                               .v = heads(4),
                               .out = heads(64),
                               .g_cmp = gate,
                               .g_swa = gate,
                               .window_size = 512};
    const std::size_t bytes = sparse::workspace_bytes(args);
    EXPECT_LT(bytes, 1.04 * bytes_of(args.out));
    EXPECT_THROW(sparse::nsa(args, {&unread, bytes - 1}), ArgumentError);
  }
}

TEST(NsaSamples, LeaveOutOnlyTheTokensWhoseChoiceIsANearTie) {
  // Blocks are single tokens, and one is chosen by rank: by token 4, the better of 1 and 2.
  std::array<float, 7> keys{0, 1, 1.001F, 3, 0, 0, 0};
  std::array<std::int32_t, 2> offsets{0, 7};
  float one = 1;
  const Tensor gate = all_of(one, {7, 1});
  const sparse::NsaArgs args{.q = all_of(one, {7, 1, 1}),
                             .k = Tensor::contiguous(keys.data(), DType::kFloat32, {7, 1, 1}),
                             .v = all_of(one, {7, 1, 128}),
                             .offsets = Tensor::contiguous(offsets.data(), DType::kInt32, {2}),
                             .g_cmp = gate,
                             .g_slc = gate,
                             .g_swa = gate,
                             .max_blocks = 4,
                             .block_size = 1,
                             .scale = 1};
  const auto sampled = [&] {
    const Reference reference = sample_nsa(
        args, [](const Tensor&) { return 0; }, 0);
    std::vector<std::int64_t> tokens;
    for (const Group& group : reference.groups.at("out")) tokens.push_back(group.first / 128);
    return tokens;
  };
  EXPECT_EQ(sampled(), (std::vector<std::int64_t>{0, 1, 2, 3, 5, 6}));
  keys[2] = 1.02F;
  EXPECT_EQ(sampled().size(), 7);
}

}  // namespace
}  // namespace dropforge::bench
