// The judge's side of the grouped product and the layer: inputs, samples, costs and copies.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <set>
#include <string>
#include <vector>

#include "drawn.h"

namespace dropforge::bench {
namespace {

std::vector<std::int32_t> integers(const Drawn& drawn, const std::string& name) {
  const std::vector<std::byte> bytes = drawn.bytes(name);
  std::vector<std::int32_t> values(bytes.size() / sizeof(std::int32_t));
  std::memcpy(values.data(), bytes.data(), bytes.size());
  return values;
}

/// Multiplies one row of the result.
auto scaling_row(std::int64_t row, float factor) {
  return [=](const Arguments& x) {
    const Tensor out = x.tensor("out");
    const std::int64_t n = out.shape[out.rank - 1];
    for (std::int64_t i = 0; i < n; ++i) scaling(row * n + i, factor)(x);
  };
}

TEST(Choices, AreDistinctForATokenAndAsSkewedAsAsked) {
  const std::vector<std::int32_t> ids = integers(Drawn("grouped-w4a16-small-skewed-150"), "ids");
  ASSERT_EQ(ids.size(), 450);
  int firsts_of_last_expert = 0;
  for (auto row = ids.begin(); row != ids.end(); row += 3) {
    EXPECT_EQ(std::set(row, row + 3).size(), 3);
    firsts_of_last_expert += *row == 8 ? 1 : 0;
  }
  EXPECT_EQ(std::set(ids.begin(), ids.end()), (std::set{0, 1, 2, 3, 4, 5, 6, 7, 8}));
  EXPECT_NEAR(firsts_of_last_expert, 150 / 1.54, 18);  // 1 + 1/4 + ... + 1/81, and 3 deviations
}

TEST(Runs, StartAtMultiplesOfTheAlignment) {
  std::vector<std::int32_t> expected(64, -1);
  std::fill_n(expected.begin(), 9, 0);
  std::fill_n(expected.begin() + 16, 33, 2);
  EXPECT_EQ(integers(Drawn("grouped-contiguous-small-per128"), "row_experts"), expected);
}

TEST(GroupedCheck, FindsAWrongTailOfAnyExpert) {
  Drawn drawn("grouped-nvfp4-small-88");
  EXPECT_EQ(drawn.faults(scaling_row(69, 1)), "");
  for (const auto& [row, expert] : {std::pair(69, "1"), std::pair(70, "2"), std::pair(87, "4")}) {
    const std::string place = std::string("expert ") + expert + ", row " + std::to_string(row);
    EXPECT_TRUE(drawn.faults(scaling_row(row, 1.01F)).ends_with(place + ", columns 0 to 129"));
  }
}

TEST(GroupedCheck, HoldsPaddingToItsOldValuesAndOtherRowsToNewOnes) {
  Drawn drawn("grouped-contiguous-small-per128");
  EXPECT_TRUE(drawn.faults(scaling_row(9, 2)).ends_with("row 9, which it must leave alone"));
  const std::vector<std::byte> old = drawn.bytes("old");
  for (int row = 16; row < 49; ++row) {  // Most are in no sample.
    const std::size_t first = row * old.size() / 64;
    const std::string faults = drawn.faults([&](const Arguments& x) {
      std::memcpy(static_cast<std::byte*>(x.tensor("out").data) + first, &old[first],
                  old.size() / 64);
    });
    EXPECT_TRUE(faults.ends_with("row " + std::to_string(row) + ", which is unwritten")) << faults;
  }
}

TEST(LayerCheck, FindsAWrongLastToken) {
  Drawn drawn("fused-mxfp4-small-gpt-oss-9");
  EXPECT_EQ(drawn.faults(scaling_row(8, 1)), "");
  EXPECT_TRUE(drawn.faults(scaling_row(8, 1.02F)).ends_with("token 8, columns 0 to 287"));
}

TEST(Cost, LeavesOutIdleExpertsAndPadding) {
  const Cost cost = Drawn("grouped-contiguous-small-per128").cost();
  constexpr double kRows = 9 + 33;
  EXPECT_EQ(cost.flop, 2 * kRows * 264 * 256);
  EXPECT_EQ(cost.bytes, 2 * 264 * (128 + 8) + kRows * (256 + 2 * 4 + 264 * 2));
  EXPECT_TRUE(cost.fp8);
}

TEST(Rotation, CopiesABankOnlyForACallThatReadsLittleOfIt) {
  const Hardware card{.device = Device::cuda()};
  const auto sets_and_laps = [&](double bytes, double bank_bytes) {
    const Rotation rotation = card.rotation({.bytes = bytes}, bank_bytes);
    return std::pair(rotation.sets, rotation.laps);
  };
  EXPECT_EQ(sets_and_laps(1e9, 0), std::pair(2, 1));
  EXPECT_EQ(sets_and_laps(1e9, 4.8e9), std::pair(1, 2));
  EXPECT_EQ(sets_and_laps(75e6, 4.8e9), std::pair(4, 1));
  EXPECT_EQ(sets_and_laps(1e4, 4.8e9), std::pair(5, 1));
}

}  // namespace
}  // namespace dropforge::bench
