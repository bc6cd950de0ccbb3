// The judge's side of the GEMM family: its inputs and its samples.
#include <gtest/gtest.h>

#include <cmath>
#include <functional>
#include <numeric>
#include <set>
#include <string>
#include <vector>

#include "bench/inputs.h"
#include "bench/narrow.h"
#include "bench/plan.h"
#include "core/dtype.h"
#include "drawn.h"
#include "dropforge/gemm.h"

namespace dropforge::bench {
namespace {

TEST(GemmCheck, FindsOneWrongResultInATail) {
  Drawn drawn("mxfp4-131x130x64-b2");
  constexpr int kLast = 2 * 131 * 130 - 1;
  EXPECT_EQ(drawn.faults(scaling(kLast, 1)), "");
  const std::string faults = drawn.faults(scaling(kLast, -1));
  EXPECT_TRUE(faults.ends_with("3.0e-03 at matrix 1, token 130, columns 0 to 129")) << faults;
}

TEST(GemmCheck, SamplesEveryTileOfTheResult) {
  Drawn drawn("aiter-256x2880x512");
  const Reference reference = drawn.op().reference(drawn.arguments(), 7);
  EXPECT_LT(reference.groups_checked, reference.groups_in_all / 4);
  std::set<std::pair<std::int64_t, std::int64_t>> seen;
  for (const Group& group : reference.groups.at("out")) {
    EXPECT_GE(group.values.size(), 128);
    for (std::int64_t at = group.first; at < group.first + group.row_size; ++at) {
      seen.emplace(at / 2880 / 8, at % 2880);
    }
  }
  EXPECT_EQ(seen.size(), 256 / 8 * 2880);
}

TEST(GemmCheck, HoldsAQuantiserToEveryBit) {
  Drawn drawn("quantize-fp8-130x288");
  EXPECT_EQ(drawn.faults([](const Arguments&) {}), "");
  for (const char* output : {"codes", "scales"}) {
    const std::string faults = drawn.faults(
        [&](const Arguments& x) { *static_cast<std::uint8_t*>(x.tensor(output).data) ^= 1; });
    EXPECT_TRUE(faults.starts_with(output) && faults.ends_with("at row 0")) << faults;
  }
}

TEST(GemmInputs, KeepOnlyTheirConstantsFromTrialToTrial) {
  const Drawn own("w4a4-5x130x2880");
  const Drawn other("w4a4-5x130x2880", {Trial::Kind::kShifted, 2});
  for (const std::string part : {"_codes", "_scales", "_tensor_scale"}) {
    EXPECT_EQ(own.bytes("b" + part), other.bytes("b" + part)) << part;
    EXPECT_NE(own.bytes("a" + part), other.bytes("a" + part)) << part;
  }
}

TEST(GemmInputs, AreWhatQuantisingNormalWeightsGives) {
  using enum gemm::Format;
  for (const auto& [uuid, format] : {std::pair{"mxfp4-5x130x2880", kMxfp4},
                                     {"nvfp4-5x130x2880", kNvfp4},
                                     {"fp8-5x130x2880", kFp8}}) {
    Drawn drawn(uuid);
    const gemm::Quantized b{.format = format,
                            .codes = drawn.arguments().tensor("b_codes"),
                            .scales = drawn.arguments().tensor("b_scales"),
                            .block_rows = format == kFp8 ? 128 : 1};
    double squares = 0;
    for (int row = 0; row < 130; ++row) {
      for (const double x : narrow::decode_row(b, 0, row)) squares += x * x;
    }
    // NVFP4's largest value, about 4.3 deviations out, is 2688.
    EXPECT_NEAR(std::sqrt(squares / (130 * 2880)) / (format == kNvfp4 ? 625 : 1), 1, 0.15) << uuid;

    std::set<int> low_nibbles;
    for (const std::byte pair : drawn.bytes("b_codes"))
      low_nibbles.insert(std::to_integer<int>(pair) % 16);
    EXPECT_EQ(low_nibbles.size(), 16) << uuid;
    const std::vector<std::byte> scales = drawn.bytes("b_scales");
    EXPECT_GE(std::set(scales.begin(), scales.end()).size(), 2) << uuid;
  }
}

TEST(GemmInputs, FoldForFp8TensorCores) {
  Drawn drawn("w4a8-5x130x2880");
  const gemm::PackArgs args{.weights = {.codes = drawn.arguments().tensor("b_codes"),
                                        .scales = drawn.arguments().tensor("b_scales")},
                            .activations = DType::kFloat8E4M3};
  std::vector<std::byte> memory(gemm::packed_bytes(args));
  const Tensor bytes = Tensor::contiguous(memory.data(), DType::kUInt8, {std::ssize(memory)});
  EXPECT_TRUE(gemm::pack(args, bytes).packing.folded);
}

}  // namespace
}  // namespace dropforge::bench
