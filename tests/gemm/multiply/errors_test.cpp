// A call that is refused says why, and writes nothing.
#include <string>

#include "gemm/multiply/product.h"
#include "support/refusal.h"

namespace dropforge::test {
namespace {

using gemm::Args;
using gemm::Packed;
using gemm::Quantized;

struct Fault {
  const char* argument;
  const char* words;  ///< that the message has
  void (*make)(Args&);
};

Tensor& dense_a(Args& args) { return std::get<Tensor>(args.a); }
Quantized& coded_a(Args& args) { return std::get<Quantized>(args.a); }
Quantized& plain_b(Args& args) { return std::get<Quantized>(args.b); }
Packed& packed_b(Args& args) { return std::get<Packed>(args.b); }

class Refusals : public MultiplyTest {
 protected:
  static void expect_refused(Product& product, const Args& args, Workspace workspace,
                             const std::string& argument, const char* words) {
    EXPECT_TRUE(refused([&] { gemm::multiply(args, workspace); },
                        "gemm.multiply: " + argument + ": expected ", words));
    EXPECT_TRUE(product.is_untouched());
  }

  /// M is 5, N is 144 and K is 256.
  static void expect_refused(const char* pair, std::initializer_list<Fault> mistakes,
                             std::optional<int> batch = {}) {
    Spec spec = pair_named(pair).with({.batch = batch});
    spec.bias = DType::kFloat32;
    Product product(GetParam(), spec);
    for (const Fault& mistake : mistakes) {
      Args args = product.args();
      mistake.make(args);
      expect_refused(product, args, product.workspace(), mistake.argument, mistake.words);
    }
  }
};
DROPFORGE_ON_PRODUCT_TARGETS(Refusals);

TEST_P(Refusals, Activations) {
  expect_refused(
      "bf16 x mxfp4",
      {{"a", "got float32", [](Args& x) { dense_a(x).dtype = DType::kFloat32; }},
       {"a", "[5, 256], to suit b, got [5, 128]", [](Args& x) { dense_a(x).shape[1] = 128; }},
       {"a", "2 axes", [](Args& x) { dense_a(x).rank = 1; }},
       {"a", "null", [](Args& x) { dense_a(x).data = nullptr; }},
       {"a", "negative stride", [](Args& x) { dense_a(x).strides[0] = -256; }},
       {"a", "at most 2^30", [](Args& x) { dense_a(x).shape[0] = std::int64_t{1} << 32; }},
       {"a", "got webgpu", [](Args& x) { dense_a(x).device.kind = Device::Kind::kWebGpu; }},
       {"quantize", "enumerators, got 9", [](Args& x) { x.quantize = static_cast<Quantize>(9); }}});
  expect_refused("nvfp4 x nvfp4", {{"quantize", "quantised already",
                                    [](Args& x) { x.quantize = Quantize::kMxfp4; }}});
}

TEST_P(Refusals, AKThatCutsABlock) {
  expect_refused("bf16 x plain mxfp4", {{"b.codes", "cuts no scale block of MXFP4",
                                         [](Args& x) { plain_b(x).codes.shape[1] = 120; }}});
  expect_refused("nvfp4 x nvfp4",
                 {{"a.codes", "got K = 248", [](Args& x) { coded_a(x).codes.shape[1] = 124; }},
                  {"b", "got K = 248", [](Args& x) { packed_b(x).packing.columns = 248; }}});
  expect_refused("to mxfp4 x aiter",
                 {{"a", "got K = 240", [](Args& x) { dense_a(x).shape[1] = 240; }},
                  {"b", "K = 224", [](Args& x) { plain_b(x).codes.shape[1] = 112; }},
                  {"b", "136 rows", [](Args& x) { plain_b(x).codes.shape[0] = 136; }}});
}

TEST_P(Refusals, Scales) {
  expect_refused(
      "bf16 x plain mxfp4",
      {{"b.scales", "[144, 8], got [144, 7]", [](Args& x) { plain_b(x).scales.shape[1] = 7; }},
       {"b.scales", "[256, 8]", [](Args& x) { plain_b(x).layout = Layout::kSwizzledScales; }},
       {"b.scales", "e4m3fn", [](Args& x) { plain_b(x).scales.dtype = DType::kFloat8E4M3; }},
       {"b.tensor_scale", "none for MXFP4", [](Args& x) { plain_b(x).tensor_scale = x.bias; }}});
  expect_refused(
      "fp8 per 128 x fp8",
      {{"a.scales", "[5, 2], got [2, 5]",
        [](Args& x) { coded_a(x).scales = coded_a(x).scales.transposed(); }},
       {"b.scales", "[2, 2], got [1, 2]", [](Args& x) { plain_b(x).scales.shape[0] = 1; }},
       {"b", "got 128 x 0", [](Args& x) { plain_b(x).block_columns = 0; }}});
  expect_refused(
      "nvfp4 x nvfp4",
      {{"a.tensor_scale", "[3], got [144]", [](Args& x) { coded_a(x).tensor_scale = x.bias; }}}, 3);
}

TEST_P(Refusals, PackedWeights) {
  expect_refused("bf16 x mxfp4",
                 {{"b", "got version 2", [](Args& x) { packed_b(x).packing.version = 2; }},
                  {"b", "that pack returned", [](Args& x) { packed_b(x).packing.folded = true; }},
                  {"b.bytes", "shape", [](Args& x) { --packed_b(x).bytes.shape[0]; }},
                  {"b.bytes", "shape", [](Args& x) { packed_b(x).packing.rows = 257; }},
                  {"b.bytes", "off by 8", [](Args& x) {
                     packed_b(x).bytes.data = static_cast<char*>(packed_b(x).bytes.data) + 8;
                   }}});
  for (const char* pair : {"to fp8 per token x folded", "to fp8 per token x unfolded"}) {
    expect_refused(pair, {{"a", "FP8 activations", [](Args& x) { x.quantize = Quantize::kNone; }}});
  }
}

TEST_P(Refusals, Float16WithWeightsThatItCannotHold) {
  for (const int scale : {127 - 24, 127 + 14}) {
    Spec spec = pair_named("bf16 x mxfp4");
    spec.a = DType::kFloat16;
    Product product(GetParam(), spec);
    product.b().scale(0, 143, 255) = scale;
    product.b().code(0, 143, 255) = scale < 127 ? 1 : 7;
    expect_refused(product, product.args(), {}, "a", "float16 cannot hold");
  }
}

TEST_P(Refusals, OutputAndBias) {
  expect_refused("to fp8 per token x folded",
                 {{"out", "[5, 144], got [5, 143]", [](Args& x) { --x.out.shape[1]; }},
                  {"out", "[5, 72], got [5, 144]", [](Args& x) { x.gated = true; }},
                  {"out", "got int32", [](Args& x) { x.out.dtype = DType::kInt32; }},
                  {"out", "overlap", [](Args& x) { x.out.strides[0] = 143; }},
                  {"out", "got cuda:7", [](Args& x) { x.out.device = Device::cuda(7); }},
                  {"bias", "[144], got [72]", [](Args& x) { x.bias->shape[0] = 72; }},
                  {"bias", "got uint8", [](Args& x) { x.bias->dtype = DType::kUInt8; }},
                  {"b", "even number of rows", [](Args& x) {
                     x.gated = true;
                     packed_b(x).packing.rows = 143;
                   }}});
}

TEST_P(Refusals, Batches) {
  expect_refused("bf16 x mxfp4",
                 {{"a", "[3, 5, 256], to suit b", [](Args& x) { dense_a(x).shape[0] = 2; }},
                  {"out", "[3, 5, 144], got [2, 5, 144]", [](Args& x) { x.out.shape[0] = 2; }},
                  {"out", "overlap", [](Args& x) { x.out.strides[0] = 0; }}},
                 3);
}

TEST_P(Refusals, Workspaces) {
  Product product(GetParam(), pair_named("to fp8 per token x folded"));
  const auto [data, bytes] = product.workspace();
  expect_refused(product, product.args(), {}, "workspace", "got none");
  expect_refused(product, product.args(), {data, bytes - 1}, "workspace", "at least");
  expect_refused(product, product.args(), {static_cast<char*>(data) - 4, bytes}, "workspace",
                 "off by 12");
}

}  // namespace
}  // namespace dropforge::test
