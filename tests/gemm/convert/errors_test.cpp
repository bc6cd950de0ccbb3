// Each refusal says what is wrong, and comes before any write.
#include <bit>
#include <cmath>
#include <functional>
#include <string>

#include "gemm/convert/placed.h"
#include "support/refusal.h"

namespace dropforge::test::convert {
namespace {

using gemm::Quantized;

const Spec kMx{.rows = 16, .columns = 64};
const Spec kNv{.format = Format::kNvfp4, .rows = 4, .batch = 2, .tensor_scales = {2, 3}};
const Spec kFp8{.format = Format::kFp8, .rows = 4, .columns = 256};

/// The arguments of all the operators, valid until a fault is committed.
struct Call {
  Tensor dense;
  Quantized matrix;
  std::optional<Quantized> up;
  Rule rule;
  DType activations = DType::kBFloat16;
  gemm::Packed packed;
};

struct Fault {
  Spec spec;
  std::function<void(Call&)> commit;
  const char* message;  ///< how it starts, after the operator's name
  Layout layout = Layout::kRowMajor;
};

class Refusals : public TargetTest {
 protected:
  [[nodiscard]] static Device device() { return device_of(GetParam()); }

  static void expect(const std::string& op, void (*run)(const Call&),
                     const std::vector<Fault>& faults) {
    for (const auto& [spec, commit, message, layout] : faults) {
      // Each holds other values than a call would write there.
      const Floats dense(device(), spec, DType::kBFloat16);
      const Placed matrix(device(), Model::random(spec, 1), {layout});
      const PackedWeights weights({Placed(device(), Model::random(spec, 2)).quantized()});
      Call call{.dense = dense.tensor(),
                .matrix = matrix.quantized(),
                .rule = spec.format == Format::kMxfp4 ? Rule::kEven : Rule::kFree,
                .packed = weights.packed};
      commit(call);
      EXPECT_TRUE(refused([&] { run(call); }, op + ": " + message));
      dense.expect_untouched();
      matrix.expect_untouched();
      expect_as_on_host(weights.memory, "packed bytes");
    }
  }
};

DROPFORGE_ON_BOTH_DEVICES(Refusals);

TEST_P(Refusals, Quantize) {
  expect(
      "gemm.quantize", [](const Call& c) { gemm::quantize(c.dense, c.matrix, c.rule); },
      {{kMx, [](Call& c) { c.dense.device.kind = Device::Kind::kWebGpu; },
        "x: expected a CPU or CUDA tensor, got webgpu:0"},
       {kMx, [](Call& c) { c.dense.dtype = DType::kInt32; },
        "x: expected dtype float32, float16 or"},
       {kMx, [](Call& c) { c.dense.rank = 1; }, "x: expected 2 axes, or 3 for a batch, got 1"},
       {kMx, [](Call& c) { c.dense.shape[0] = 1L << 31; }, "x: expected sizes of at most 2^30"},
       {kMx, [](Call& c) { c.dense.shape[1] = 32; }, "x: expected shape [16, 64], got [16, 32]"},
       {kNv, [](Call& c) { c.dense.shape[0] = 1; }, "x: expected shape [2, 4, 32], got [1, 4, 32]"},
       {kMx, [](Call& c) { c.rule = Rule::kFree; },
        "rule: expected floor, even or ceil for MXFP4, got free"},
       {kNv, [](Call& c) { c.rule = Rule::kCeil; }, "rule: expected free for NVFP4, got ceil"},
       {kFp8, [](Call& c) { c.rule = Rule{9}; },
        "rule: expected free or ceil for FP8, got number 9"},
       {kFp8, [](Call& c) { c.matrix.scales.dtype = DType::kUInt8; },
        "rule: expected ceil for FP8 with E8M0 scales, got free"},
       {kMx, [](Call& c) { c.matrix.codes.device = Device::cuda(7); },
        "out.codes: expected device"},
       {kMx, [](Call& c) { c.matrix.codes.strides[0] = 0; },
        "out.codes: expected strides under which"},
       {kMx, [](Call& c) { c.matrix.scales.strides[0] = 1; },
        "out.scales: expected strides under which"}});
}

TEST_P(Refusals, ChooseTensorScale) {
  expect(
      "gemm.choose_tensor_scale",
      [](const Call& c) { gemm::choose_tensor_scale(c.dense, *c.matrix.tensor_scale); },
      {{kNv, [](Call& c) { c.matrix.tensor_scale->dtype = DType::kFloat16; },
        "out: expected dtype float32"},
       {kNv, [](Call& c) { c.matrix.tensor_scale->rank = 0; }, "out: expected shape [2], got []"},
       {kNv, [](Call& c) { c.dense.shape[0] = 1; }, "out: expected shape [1], got [2]"},
       {kNv, [](Call& c) { c.matrix.tensor_scale->strides[0] = 0; },
        "out: expected strides under"}});
}

TEST_P(Refusals, DequantizeAndAnyQuantizedOperand) {
  expect(
      "gemm.dequantize", [](const Call& c) { gemm::dequantize(c.matrix, c.dense); },
      {{kMx, [](Call& c) { c.dense.shape[0] = 15; }, "out: expected shape [16, 64], got [15, 64]"},
       {kMx, [](Call& c) { c.dense.strides[0] = 32; }, "out: expected strides under which"},
       {kMx, [](Call& c) { c.matrix.format = Format{3}; },
        "x: expected a known format, got number 3"},
       {kMx, [](Call& c) { c.matrix.layout = Layout{3}; },
        "x: expected a known layout, got number 3"},
       {kMx, [](Call& c) { c.matrix.codes.dtype = DType::kFloat8E4M3; },
        "x.codes: expected dtype uint8, got float8_e4m3fn"},
       {kMx, [](Call& c) { c.matrix.codes.data = nullptr; }, "x.codes: expected data"},
       {kMx, [](Call& c) { c.matrix.codes.shape[1] = 180; },
        "x.codes: expected a K that cuts no scale block of MXFP4, which is a multiple of 32, got K "
        "= 360"},
       {kNv, [](Call& c) { c.matrix.codes.shape[2] = 12; },
        "x.codes: expected a K that cuts no scale block of NVFP4, which is a multiple of 16, got K "
        "= 24"},
       {kMx, [](Call& c) { c.matrix.scales = c.matrix.scales.transposed(); },
        "x.scales: expected shape [16, 2], got [2, 16]"},
       {kMx, [](Call& c) { c.matrix.scales.dtype = DType::kFloat8E4M3; },
        "x.scales: expected dtype uint8 or float8_e8m0fnu"},
       {kFp8, [](Call& c) { c.matrix.scales.dtype = DType::kBFloat16; },
        "x.scales: expected dtype float32, float8_e8m0fnu or uint8"},
       {kFp8, [](Call& c) { c.matrix.block_rows = 128; },
        "x.scales: expected shape [1, 2], got [4, 2]"},
       {kFp8, [](Call& c) { c.matrix.block_columns = 0; },
        "x: expected FP8 blocks of at least 1 x 1, got 1 x 0"},
       {kFp8, [](Call& c) { c.matrix.layout = Layout::kSwizzledScales; },
        "x: expected row-major FP8"},
       {kMx, [](Call& c) { c.matrix.layout = Layout::kSwizzledScales; },
        "x.scales: expected shape [128, 4], got [16, 2]"},
       {kMx, [](Call& c) { c.matrix.scales.strides[0] = 8; },
        "x.scales: expected contiguous matrices", Layout::kSwizzledScales},
       {kNv, [](Call& c) { c.matrix.layout = Layout::kAiter; },
        "x: expected MXFP4 in aiter's layout, got NVFP4"},
       {kMx, [](Call& c) { c.matrix.codes.shape[0] = 8; },
        "x: expected rows in a multiple of 16 and K of 64, in aiter's layout, got 8 rows and K = "
        "64",
        Layout::kAiter},
       {kMx, [](Call& c) { c.matrix.codes.strides[0] = 48; },
        "x.codes: expected contiguous matrices", Layout::kAiter},
       {kMx, [](Call& c) { c.matrix.scales.shape[0] = 16; },
        "x.scales: expected shape [32, 8], got [16, 8]", Layout::kAiter},
       {kFp8, [](Call& c) { c.matrix.tensor_scale = c.matrix.scales; },
        "x.tensor_scale: expected none for FP8"},
       {kNv, [](Call& c) { c.matrix.tensor_scale->dtype = DType::kBFloat16; },
        "x.tensor_scale: expected dtype float32"},
       {kNv, [](Call& c) { c.matrix.tensor_scale->shape[0] = 3; },
        "x.tensor_scale: expected shape [2], got [3]"}});
}

TEST_P(Refusals, Pack) {
  expect(
      "gemm.pack",
      [](const Call& c) {
        gemm::pack({c.matrix, c.up, c.activations}, c.packed.bytes);
      },
      {{kMx, [](Call& c) { c.activations = DType::kFloat32; },
        "activations: expected bfloat16, float16 or float8_e4m3fn, got float32"},
       {kNv, [](Call& c) { c.activations = DType::kFloat8E4M3; },
        "activations: expected bfloat16 or float16 with NVFP4"},
       {kMx, [](Call& c) { c.activations = DType::kFloat16; },
        "weights: expected values that float16 holds exactly"},
       {kFp8, [](Call& c) { c.up = c.matrix; }, "up: expected none with FP8 weights"},
       {kMx, [](Call& c) { c.up = c.matrix, c.up->codes.shape[0] = c.up->scales.shape[0] = 8; },
        "up: expected values of shape [16, 64], got [8, 64]"},
       {kNv, [](Call& c) { c.up = c.matrix, c.up->divides = true; },
        "up.divides: expected false, as for weights, got true"},
       {kMx,
        [](Call& c) {
          c.matrix.codes.shape[0] = c.matrix.scales.shape[0] = 1 << 30, c.up = c.matrix;
        },
        "up: expected at most 2^29 rows"},
       {kMx, [](Call& c) { --c.packed.bytes.shape[0]; },
        "bytes: expected shape [8704], got [8703]"},
       {kMx, [](Call& c) { c.packed.bytes.dtype = DType::kBool; }, "bytes: expected dtype uint8"},
       {kMx, [](Call& c) { c.packed.bytes.strides[0] = 2; }, "bytes: expected stride 1, got 2"},
       {kMx, [](Call& c) { c.packed.bytes.data = static_cast<char*>(c.packed.bytes.data) + 4; },
        "bytes: expected data aligned to 16 bytes, got an address off by 4"}});
}

TEST_P(Refusals, PackNamesTheFirstWeightThatFloat16CannotHold) {
  const Spec spec{.rows = 600, .columns = 64, .batch = 2};
  Model gate = Model::random(spec, 3, 120, 130);
  Model up{spec};
  gate.scales.back() = 200;
  up.scales[(600 + 17) * 2 + 1] = 141;
  up.codes[(600 + 17) * 64 + 40] = 5;  // 3 * 2^14 fits
  up.codes[(600 + 17) * 64 + 51] = 14;
  EXPECT_TRUE(refused(
      [&] {
        const PackedWeights refused({Placed(device(), gate).quantized(),
                                     Placed(device(), up).quantized(), DType::kFloat16});
      },
      "gemm.pack: up: expected values that float16 holds exactly, for float16 activations, got "
      "-4 * 2^14 at [1, 17, 51]"));
}

TEST_P(Refusals, Unpack) {
  const Spec odd{.rows = 3};
  expect(
      "gemm.unpack", [](const Call& c) { gemm::unpack(c.packed, c.matrix, c.up); },
      {{kMx, [](Call& c) { c.packed.packing.version = 2; },
        "packed: expected weights packed in version 1, got version 2"},
       {kMx, [](Call& c) { c.packed.packing.rows = -1; }, "packed: expected sizes of at most 2^30"},
       {kMx, [](Call& c) { c.packed.packing.columns = 48; },
        "packed: expected a K that cuts no scale block"},
       {kMx, [](Call& c) { c.packed.packing.folded = true; },
        "packed: expected the packing that pack returned"},
       {kMx, [](Call& c) { c.packed.packing.highest_scale = 255; },
        "packed: expected the packing that pack returned"},
       {kMx, [](Call& c) { c.packed.packing.rows = 129; },
        "packed.bytes: expected shape [17408], got [8704]"},
       {kMx, [](Call& c) { c.packed.packing.rows = 17; },
        "weights: expected values of shape [17, 64], got [16, 64]"},
       {kMx, [](Call& c) { c.up = c.matrix; },
        "weights: expected values of shape [8, 64], got [16, 64]"},
       {odd, [](Call& c) { c.up = c.matrix; }, "up: expected none for 3 rows, which is odd"},
       {kNv,
        [](Call& c) {
          c.matrix.format = Format::kMxfp4, c.matrix.tensor_scale.reset();
          c.matrix.scales.dtype = DType::kUInt8, c.matrix.scales.shape[2] = 1;
        },
        "weights: expected NVFP4, got MXFP4"},
       {kNv, [](Call& c) { c.matrix.tensor_scale.reset(); },
        "weights.tensor_scale: expected a tensor for the scale 2, got none"},
       {kNv, [](Call& c) { c.matrix.tensor_scale->shape[0] = 1; },
        "weights.tensor_scale: expected an element for each matrix"},
       {kNv, [](Call& c) { c.matrix.tensor_scale->strides[0] = 0; },
        "weights.tensor_scale: expected strides under which"},
       {kNv, [](Call& c) { c.matrix.divides = true; },
        "weights.divides: expected false, as packed, got true"},
       {kFp8, [](Call& c) { c.matrix.block_columns = 200; },
        "weights: expected blocks of 1 x 128, got 1 x 200"}});
}

TEST_P(Refusals, UnpackDoesNotMergeAPairsTensorScales) {
  const auto half = [](float scale) {
    return Placed(device(), Model{{.format = Format::kNvfp4, .tensor_scales = {scale}}});
  };
  const PackedWeights pair({half(2).quantized(), half(3).quantized()});
  const Placed both(device(), Spec{.format = Format::kNvfp4, .rows = 2, .tensor_scales = {0}});
  EXPECT_TRUE(refused([&] { gemm::unpack(pair.packed, both.quantized()); },
                      "gemm.unpack: up: expected a matrix for the odd rows"));
  both.expect_untouched();
}

// sgl-project/sglang#25733: such a scale is honoured or refused, and never rounded.
TEST_P(Refusals, UnpackDoesNotRoundAScaleToAPowerOfTwo) {
  for (const auto& [scale, text] :
       {std::pair{0.006696F, "0.006696"}, {0.0F, "0"}, {-2.0F, "-2"}, {INFINITY, "inf"}}) {
    Model model = Model::random({.format = Format::kFp8}, 4);
    model.scales = {std::bit_cast<std::uint32_t>(scale)};
    const PackedWeights weights({Placed(device(), model).quantized()});
    const Placed narrow(device(), Spec{.format = Format::kFp8, .float_scales = false});
    EXPECT_TRUE(refused(
        [&] { gemm::unpack(weights.packed, narrow.quantized()); },
        std::string(
            "gemm.unpack: weights.scales: expected dtype float32, as E8M0 cannot hold the scale ") +
            text + ","));
    narrow.expect_untouched();
    const Placed wide(device(), model.spec);
    gemm::unpack(weights.packed, wide.quantized());
    wide.expect(model);
  }
}

}  // namespace
}  // namespace dropforge::test::convert
