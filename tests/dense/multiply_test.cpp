// Results, on every backend. The Kernels suite is small enough for the sanitizers.
#include <array>
#include <cstdint>

#include "dense/product.h"
#include "gemm/dense/args.h"
#include "support/random.h"

namespace dropforge::test {
namespace {

#define DROPFORGE_ON_DENSE_TARGETS(suite)                                                          \
  INSTANTIATE_TEST_SUITE_P(, suite,                                                                \
                           testing::Values(Target::kCpu, Target::kCudaGeneral, Target::kCudaAuto), \
                           testing::PrintToStringParamName())

class Kernels : public TargetTest {};
DROPFORGE_ON_DENSE_TARGETS(Kernels);

TEST_P(Kernels, EveryInstanceIsExactOnIntegers) {
  for (const Spec& spec : tour()) {
    const Product product(GetParam(), spec);
    std::ignore = product.run();
    EXPECT_TRUE(product.is_right());
  }
}

TEST_P(Kernels, ACapChangesNoBit) {
  constexpr DType kFp32 = DType::kFloat32;
  for (const Spec& spec : {
           Spec{.m = 500, .n = 300, .k = 260, .out_dtype = kFp32, .sms = 8},
           Spec{.m = 3, .n = 600, .k = 1100, .out_dtype = kFp32},
           Spec{.m = 3, .n = 600, .k = 1100, .dtype = DType::kFloat8E4M3, .out_dtype = kFp32},
           Spec{.m = 20, .n = 300, .k = 800, .out_dtype = kFp32, .gate = Activation::kSilu},
           Spec{.m = 300, .n = 64, .k = 1100, .out_dtype = kFp32, .alpha = 0.3F, .beta = 0.7F},
           Spec{.m = 120, .n = 250, .k = 1100, .out_dtype = kFp32, .sms = 4},
           Spec{.m = 120, .n = 248, .k = 1100, .sms = 4},
           Spec{.m = 300, .n = 64, .k = 1100},
           Spec{.m = 500, .n = 304, .k = 260, .beta = 0.7F, .sms = 8},
           Spec{.m = 130, .n = 130, .k = 99, .a = Lie::kOdd, .out_dtype = kFp32},
           Spec{.m = 130, .n = 130, .k = 99, .a = Lie::kOdd, .workspace = false},
       }) {
    const Product product(GetParam(), spec, Product::Values::kNormal);
    const auto uncapped = product.run();
    for (const int max_sms : {1, 2, 7, 16, 66, 132, 200}) {
      EXPECT_TRUE(product.run(max_sms) == uncapped) << spec << ", max_sms " << max_sms;
    }
  }
}

class Edges : public TargetTest {};
DROPFORGE_ON_DENSE_TARGETS(Edges);

TEST_P(Edges, AnySizeMayBeZeroOrOne) {
  for (const int m : {0, 1, 9}) {
    for (const int n : {0, 1, 9}) {
      for (const int k : {0, 1, 9}) {
        for (const Lie lie : {Lie::kRows, Lie::kColumns, Lie::kOdd, Lie::kOddColumns}) {
          const Product product(
              GetParam(), {.m = m, .n = n, .k = k, .a = lie, .b = lie, .bias = true, .beta = 2});
          std::ignore = product.run();
          EXPECT_TRUE(product.is_right());
        }
      }
    }
  }
}

TEST_P(Edges, OperandsMayLieEachInItsOwnWay) {
  Random random(3);
  const auto size = [&] { return random.between(1, random.pick({3, 40, 140})); };
  const auto lie = [&] {
    return random.pick({Lie::kRows, Lie::kColumns, Lie::kOdd, Lie::kOddColumns, Lie::kSpaced});
  };
  for (int i = 0; i < 200; ++i) {
    Spec spec{size(), size(), size(), random.pick({DType::kBFloat16, DType::kFloat8E4M3}),
              lie(),  lie(),  lie()};
    if (random.one_in(2)) spec.gate = Activation::kRelu, spec.gate_lie = lie();
    const Product product(GetParam(), spec);
    std::ignore = product.run();
    EXPECT_TRUE(product.is_right());
    EXPECT_NE(plan_of(spec).path, dense::Path::kGeneral) << spec;
  }
}

TEST_P(Edges, AnMlpNeedsRoomOnlyForItsProduct) {
  constexpr int kSide = 67;
  const Device device = device_of(GetParam());
  const Array x = Array::make(device, DType::kBFloat16, {kSide, kSide}, {kSide, 1});
  const Array out = Array::make(device, DType::kFloat32, {kSide, kSide}, {kSide, 1});
  for (int i = 0; i < kSide * kSide; ++i)
    x.set({i / kSide, i % kSide}, i % (kSide + 1) == 0 ? 2 : 0);
  x.memory->upload();
  const Tensor twice = x.on_device().value_or(Tensor{});  // the identity
  const dense::MlpArgs args{twice,
                            twice,
                            twice,
                            twice,
                            out.on_device().value_or(Tensor{}),
                            Activation::kRelu,
                            0,
                            backend_of(GetParam())};
  for (const std::size_t bytes :
       {dense::validate(args).product_bytes, dense::workspace_bytes(args)}) {
    Memory scratch(device, static_cast<std::int64_t>(bytes));
    scratch.upload();
    out.memory->upload();
    dense::mlp(args, {scratch.on_device(), bytes});
    out.memory->download();
    for (int i = 0; i < kSide * kSide; ++i) {
      ASSERT_EQ(out.result({i / kSide, i % kSide}), 16 * x.get({i / kSide, i % kSide})) << bytes;
    }
    scratch.download_and_accept();
    EXPECT_FALSE(scratch.first_change()) << bytes;
  }
}

TEST_P(Edges, RowsMayLieBeyond32BitOffsets) {
  constexpr std::int64_t kStride = (std::int64_t{1} << 30) + 64;
  constexpr int kRows = 3;
  using Row = std::array<std::uint16_t, 8>;
  const Device device = device_of(GetParam());
  const Bytes memory = allocate(device, 2 * ((kRows - 1) * kStride + 64));
  // A's rows are also B's, and each has its results after it.
  auto* data = reinterpret_cast<std::uint16_t*>(memory.get());
  for (int i = 0; i < kRows; ++i) {
    Row row;
    row.fill(to_bfloat16(static_cast<float>(i + 1)));
    copy(device, data + i * kStride, &row, sizeof(row));
  }
  const Tensor a{data, DType::kBFloat16, device, 2, {kRows, 8}, {kStride, 1}};
  const Tensor out{data + 8, DType::kBFloat16, device, 2, {kRows, kRows}, {kStride, 1}};
  dense::multiply({.a = a, .b = a, .out = out, .backend = backend_of(GetParam())});
  for (int i = 0; i < kRows; ++i) {
    Row row;
    copy(device, &row, data + i * kStride + 8, sizeof(row));
    for (int j = 0; j < kRows; ++j) EXPECT_EQ(from_bfloat16(row.at(j)), 8 * (i + 1) * (j + 1));
  }
}

}  // namespace
}  // namespace dropforge::test
