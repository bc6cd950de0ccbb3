// The entry points of quantized.h and convert.h.
#include "dropforge/quantized.h"

#include <algorithm>
#include <array>
#include <string>

#include "gemm/convert.h"
#include "gemm/convert/dequantize.h"
#include "gemm/convert/quantize.h"
#include "gemm/convert/run.h"
#include "gemm/operands.h"

namespace dropforge::gemm {
namespace {

std::string rule_name(Rule rule) {
  constexpr std::array kNames{"free", "floor", "even", "ceil"};
  const auto number = static_cast<std::size_t>(rule);
  return number < kNames.size() ? kNames[number] : "number " + std::to_string(number);
}

void check_rule(const Checker& check, const Matrix& out, Rule rule) {
  const auto require = [&](bool holds, const char* expected) {
    if (!holds) check.fail("rule", expected, rule_name(rule));
  };
  if (out.format == Format::kMxfp4) {
    require(rule == Rule::kFloor || rule == Rule::kEven || rule == Rule::kCeil,
            "floor, even or ceil for MXFP4");
  } else if (out.format == Format::kNvfp4) {
    require(rule == Rule::kFree, "free for NVFP4");
  } else if (out.float_scales) {
    require(rule == Rule::kFree || rule == Rule::kCeil, "free or ceil for FP8");
  } else {
    require(rule == Rule::kCeil, "ceil for FP8 with E8M0 scales");
  }
}

/// The dense operand has the rank of the codes, and their values' shape.
void check_same_shape(const Checker& check, const char* name, const Tensor& dense,
                      const Tensor& codes, Extent extent) {
  check.shape(name, dense, shape_of(codes).first(codes.rank - 1), {extent.columns});
}

}  // namespace

void run_quantize(const Dense& x, const Matrix& out, Rule rule, Device device, Stream stream,
                  Indices counts) {
  const bool aligned = convert::is_aligned(x) && convert::is_aligned(out);
  convert::run_either<convert::QuantizeBlocks>(aligned, device, stream, x, out, rule, counts);
}

void run_dequantize(const Matrix& x, const Dense& out, Device device, Stream stream,
                    Indices counts) {
  const bool aligned = convert::is_aligned(x) && convert::is_aligned(out);
  convert::run_either<convert::Dequantize>(aligned, device, stream, x, out, counts);
}

void run_copy(const Dense& x, const Dense& out, Device device, Stream stream, Indices counts) {
  convert::run_either<convert::Copy>(convert::is_aligned(out), device, stream, x, out, counts);
}

void quantize(const Tensor& x, const Quantized& out, Rule rule, Stream stream) {
  const Checker check = checker_for("gemm.quantize", "x", x);
  const Dense values = check_dense(check, "x", x, Use::kRead);
  const Matrix matrix = check_quantized(check, "out", out, Use::kWrite);
  check_same_shape(check, "x", x, out.codes, matrix.extent);
  check_rule(check, matrix, rule);
  const auto guard = convert::enter(x.device);
  run_quantize(values, matrix, rule, x.device, stream);
}

void choose_tensor_scale(const Tensor& x, const Tensor& out, Stream stream) {
  const Checker check = checker_for("gemm.choose_tensor_scale", "x", x);
  const Dense values = check_dense(check, "x", x, Use::kRead);
  const int batch = values.extent.batch;
  check.dtype("out", out, DType::kFloat32);
  check.view("out", out);
  const bool single = std::ranges::all_of(shape_of(out), [](auto size) { return size == 1; });
  if (batch != 1 || !single) check.shape("out", out, {}, {batch});
  check.writable("out", out);

  const auto guard = convert::enter(x.device);
  const convert::Peaks peaks{static_cast<std::uint32_t*>(out.data), single ? 0 : out.strides[0]};
  convert::run(convert::SetTensorScales{batch, peaks, /*clears=*/true}, x.device, stream);
  convert::run_either<convert::FindPeaks>(convert::is_aligned(values), x.device, stream, values,
                                          peaks);
  convert::run(convert::SetTensorScales{batch, peaks, /*clears=*/false}, x.device, stream);
}

void dequantize(const Quantized& x, const Tensor& out, Stream stream) {
  const Checker check = checker_for("gemm.dequantize", "x.codes", x.codes);
  const Matrix matrix = check_quantized(check, "x", x, Use::kRead);
  const Dense values = check_dense(check, "out", out, Use::kWrite);
  check_same_shape(check, "out", out, x.codes, matrix.extent);
  const auto guard = convert::enter(out.device);
  run_dequantize(matrix, values, out.device, stream);
}

}  // namespace dropforge::gemm
