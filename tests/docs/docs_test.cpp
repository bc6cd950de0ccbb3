// The C++ blocks of docs/, on the CPU. Each test declares what its page takes for granted. Every
// input is one value repeated, so the result is known.
// A block's own #include does nothing inside a test, since its header has been read here.
#include <dropforge/attention.h>
#include <dropforge/dense.h>
#include <dropforge/gemm.h>
#include <dropforge/grouped.h>
#include <dropforge/nsa.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <functional>
#include <numeric>
#include <vector>

namespace dropforge {
namespace {

using Shape = std::initializer_list<std::int64_t>;

class Docs : public testing::Test {
 protected:
  template <class T>
  Tensor filled(DType dtype, Shape shape, T value) {
    const auto count = std::reduce(shape.begin(), shape.end(), 1L, std::multiplies());
    void* const data = memory_.emplace_back(count * sizeof(T)).data();
    std::fill_n(static_cast<T*>(data), count, value);
    return Tensor::contiguous(data, dtype, shape);
  }
  Tensor floats(Shape shape, float value) { return filled(DType::kFloat32, shape, value); }
  Tensor bfloat_ones(Shape shape) { return filled<std::uint16_t>(DType::kBFloat16, shape, 0x3F80); }
  Tensor uint8s(Shape shape, std::uint8_t value) { return filled(DType::kUInt8, shape, value); }
  Tensor one_range(int end) {
    const Tensor offsets = filled(DType::kInt32, {2}, 0);
    static_cast<int*>(offsets.data)[1] = end;
    return offsets;
  }
  Tensor room_for(const gemm::PackArgs& source) {
    return uint8s({static_cast<std::int64_t>(gemm::packed_bytes(source))}, 0);
  }
  static float first(const Tensor& x) { return *static_cast<const float*>(x.data); }

  static constexpr std::uint8_t kTwoFp4Ones = 0x22, kScaleOfOne = 127;
  Workspace workspace{nullptr, 1 << 20};
  Stream stream = nullptr;

 private:
  void SetUp() override { workspace.data = memory_.emplace_back(workspace.bytes).data(); }

  std::deque<std::vector<std::byte>> memory_;
};

TEST_F(Docs, Attention) {
  const Tensor q = floats({1, 1, 4, 64}, 1), out = floats({1, 1, 4, 64}, 0);
  const Tensor k_cache = floats({1, 16, 2, 64}, 1), v_cache = floats({1, 16, 2, 64}, 3);
  const Tensor table = filled(DType::kInt32, {1, 1}, 0), lengths = filled(DType::kInt32, {1}, 8);
#include "attention.md.inc"
  EXPECT_FLOAT_EQ(first(out), 3);
}

TEST_F(Docs, Dense) {
  const Tensor x = floats({2, 8}, 1), weights = floats({8, 8}, 1), y = floats({2, 8}, 0);
  const Tensor gate = floats({4, 8}, 0.125), up = floats({4, 8}, 1), down = floats({8, 4}, 1);
#include "dense.md.inc"
  EXPECT_NEAR(first(y), 4 * 8 / (1 + std::exp(-1.0)), 1e-3);
}

TEST_F(Docs, Gemm) {
  const Tensor codes = uint8s({16, 32}, kTwoFp4Ones), scales = uint8s({16, 2}, kScaleOfOne);
  const Tensor bytes = room_for({.weights = {gemm::Format::kMxfp4, codes, scales}});
  const Tensor x = bfloat_ones({2, 64}), y = floats({2, 16}, 0);
#include "gemm.md.inc"
  EXPECT_EQ(first(y), 64);
}

TEST_F(Docs, Grouped) {
  const Tensor codes = uint8s({1, 16, 32}, kTwoFp4Ones), scales = uint8s({1, 16, 2}, kScaleOfOne);
  const gemm::PackArgs source{.weights = {gemm::Format::kMxfp4, codes, scales}};
  const gemm::Packed packed_bank = gemm::pack(source, room_for(source));
  const Tensor x = bfloat_ones({2, 64}), y = floats({2, 16}, 0), offsets = one_range(2);
#include "grouped.md.inc"
  EXPECT_EQ(first(y), 64);
}

TEST_F(Docs, Nsa) {
  const Tensor q = floats({70, 2, 16}, 1), k = floats({70, 1, 16}, 1), v = floats({70, 1, 16}, 3);
  const Tensor g_cmp = floats({70, 2}, 1), g_slc = floats({70, 2}, 2), g_swa = floats({70, 2}, 4);
  const Tensor out = floats({70, 2, 16}, 0), offsets = one_range(70);
#include "nsa.md.inc"
  EXPECT_FLOAT_EQ(first(out), (2 + 4) * 3);  // The first token has no complete block behind it.
}

}  // namespace
}  // namespace dropforge
