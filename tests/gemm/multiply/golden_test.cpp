// Products of operands that aiter and DeepGEMM quantised and shuffled, against the stored results.
#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <span>
#include <string>

#include "dataset/safetensors.h"
#include "gemm/multiply/product.h"

namespace dropforge::test {
namespace {

using gemm::Quantized;

class GoldenProducts : public TargetTest {
 protected:
  void SetUp() override {
    TargetTest::SetUp();
    if (data_ == nullptr) GTEST_SKIP() << "DROPFORGE_TEST_DATA is not set";
    shelf_.device = device_of(GetParam());
  }

  void open(const std::string& name) {
    file_ = std::filesystem::path(data_) / "golden" / (name + ".safetensors");
  }

  Array load(const std::string& key, DType dtype, int rows, int columns) {
    Array array = shelf_.matrices(dtype, 1, rows, columns, View::kDense);
    const std::span bytes(array.memory->host(), array.memory->bytes());
    dataset::read_tensor({file_, key}, {dtype_name(dtype), {rows, columns}}, bytes);
    array.memory->upload();
    return array;
  }

  Tensor tensor(const std::string& key, DType dtype, int rows, int columns) {
    return shelf_.tensor(load(key, dtype, rows, columns));
  }

  gemm::Packed pack(const Quantized& weights, DType activations) {
    const gemm::PackArgs args{.weights = weights, .activations = activations};
    const auto size = static_cast<std::int64_t>(gemm::packed_bytes(args));
    return gemm::pack(args, Tensor::contiguous(shelf_.bytes(size)->on_device(), DType::kUInt8,
                                               {size}, shelf_.device));
  }

  /// `bound` is on the relative error of each row.
  void expect_product(gemm::Args args, const Array& expected, double bound) {
    const auto [one, m, n, unused] = expected.shape;
    const Array out = shelf_.matrices(expected.dtype, 1, m, n, View::kDense);
    out.memory->upload();
    args.out = shelf_.tensor(out);
    args.backend = backend_of(GetParam());
    const std::size_t bytes = gemm::workspace_bytes(args);
    gemm::multiply(args, {shelf_.bytes(bytes)->on_device(), bytes});
    out.memory->download();
    for (int row = 0; row < m; ++row) {
      double error = 0, size = 0;
      for (int i = 0; i < n; ++i) {
        error = std::hypot(error, out.result({0, row, i}) - expected.get({0, row, i}));
        size = std::hypot(size, expected.get({0, row, i}));
      }
      EXPECT_LE(error / size, bound) << "row " << row;
    }
  }

 private:
  Shelf shelf_;
  const char* data_ = std::getenv("DROPFORGE_TEST_DATA");
  std::filesystem::path file_;
};
DROPFORGE_ON_PRODUCT_TARGETS(GoldenProducts);

// These sums are exact in fp32, so every path must give the same bits.
TEST_P(GoldenProducts, Mxfp4) {
  open("mxfp4_mm");
  const auto bytes = [&](const char* key, int rows, int columns) {
    return tensor(key, DType::kUInt8, rows, columns);
  };
  const Tensor a = tensor("a", DType::kBFloat16, 5, 320);
  const Quantized coded_a{.codes = bytes("a_q", 5, 160), .scales = bytes("a_s", 5, 10)};
  const Quantized plain{.codes = bytes("b_q", 48, 160), .scales = bytes("b_s", 48, 10)};
  const Quantized shuffled{.codes = bytes("b_shuffle", 48, 160),
                           .scales = bytes("b_scale_sh", 256, 16),
                           .layout = Layout::kAiter};
  const Array c = load("c", DType::kBFloat16, 5, 48);
  const decltype(gemm::Args::b) weights[] = {plain, shuffled, pack(shuffled, DType::kBFloat16)};
  for (const auto& b : weights) {
    expect_product({.a = a, .b = b, .quantize = Quantize::kMxfp4}, c, 0);
    expect_product({.a = coded_a, .b = b}, c, 0);
  }
}

TEST_P(GoldenProducts, Fp8Blocks) {
  open("fp8_block");
  const double bound = runs_hopper_kernels(GetParam()) ? 5e-3 : 1e-5;
  for (const std::string scales : {"f32.", "pow2."}) {
    const Quantized a{.format = Format::kFp8,
                      .codes = tensor(scales + "a_q", DType::kUInt8, 5, 384),
                      .scales = tensor(scales + "a_s", DType::kFloat32, 5, 3)};
    const Quantized w{.format = Format::kFp8,
                      .codes = tensor(scales + "w_q", DType::kUInt8, 136, 384),
                      .scales = tensor(scales + "w_s", DType::kFloat32, 2, 3),
                      .block_rows = 128};
    const Array c = load(scales + "c", DType::kFloat32, 5, 136);
    expect_product({.a = a, .b = w}, c, bound);
    expect_product({.a = a, .b = pack(w, DType::kFloat8E4M3)}, c, bound);
    if (scales == "pow2.") continue;
    expect_product(
        {.a = tensor("a", DType::kBFloat16, 5, 384), .b = w, .quantize = Quantize::kFp8Per128}, c,
        bound);
  }
}

}  // namespace
}  // namespace dropforge::test
