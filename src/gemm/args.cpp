#include "gemm/args.h"

#include <string>

#include "gemm/operands.h"

namespace dropforge::gemm {
namespace {

using std::to_string;

Activations check_activations(const Checker& check, const Input& input, Quantize quantize) {
  check.known("quantize", quantize, Quantize::kFp8Per128);
  if (const auto* quantized = std::get_if<Quantized>(&input)) {
    if (quantize != Quantize::kNone) {
      check.fail("quantize", "none, as a is quantised already", "a format");
    }
    return {.is_quantized = true, .quantized = check_quantized(check, "a", *quantized, Use::kRead)};
  }
  const Tensor& a = std::get<Tensor>(input);
  if (a.dtype != DType::kBFloat16 && a.dtype != DType::kFloat16) {
    check.fail("a", "dtype bfloat16 or float16", dtype_name(a.dtype));
  }
  const Dense dense = check_dense(check, "a", a, Use::kRead);
  constexpr int kBlock = tiles::block_size(Format::kMxfp4);
  if (quantize == Quantize::kMxfp4 && dense.extent.columns % kBlock != 0) {
    check.fail("a", "a K that cuts no scale block of MXFP4, which is a multiple of 32",
               "K = " + to_string(dense.extent.columns));
  }
  return {.dense = dense};
}

/// The same answer whether or not the weights happened to fold, and on every device.
void check_suits_packing(const Checker& check, const Call& call) {
  const Activations& a = call.params.a;
  const Packing& packing = *call.packing;
  const bool fp8 =
      a.is_quantized ? a.quantized.format == Format::kFp8 : call.quantize >= Quantize::kFp8PerToken;
  if (packing.activations == DType::kFloat8E4M3 && !fp8) {
    check.fail("a", "FP8 activations, or quantising to them, as b was packed for those",
               a.is_quantized ? format_name(a.quantized.format) : dtype_name(a.dense.dtype));
  }
  if (!a.is_quantized && call.quantize == Quantize::kNone && a.dense.dtype == DType::kFloat16 &&
      !packing.fits_float16) {
    check.fail("a", "dtype bfloat16, as b has weights that float16 cannot hold", "float16");
  }
}

}  // namespace

const Tensor& leader_of(const Input& a) {
  const auto* quantized = std::get_if<Quantized>(&a);
  return quantized != nullptr ? quantized->codes : std::get<Tensor>(a);
}

Call start_call(const Checker& check, const Input& a, Quantize quantize, Backend backend) {
  return {.params = {.a = check_activations(check, a, quantize)},
          .quantize = quantize,
          .backend = backend,
          .device = leader_of(a).device};
}

void add_weights(const Checker& check, const Packed& b, Call& call) {
  call.params.b = check_packed(check, "b", b);
  call.packing = b.packing;
  check_suits_packing(check, call);
}

void add_weights(const Checker& check, const Quantized& b, Call& call) {
  call.params.b = check_quantized(check, "b", b, Use::kRead);
}

void check_pairs(const Checker& check, int rows) {
  if (rows % 2 != 0) check.fail("b", "an even number of rows for a gated pair", to_string(rows));
}

Dense check_bias(const Checker& check, const Tensor& bias, Extent b, bool batched) {
  check.floats("bias", bias);
  if (batched && bias.rank == 2) {
    check.shape("bias", bias, {}, {b.batch, b.rows});
  } else {
    check.shape("bias", bias, {}, {b.rows});
  }
  return {bias.data,
          bias.dtype,
          {b.batch, 1, b.rows},
          {.batch = bias.rank == 2 ? bias.strides[0] : 0, .column = bias.strides[bias.rank - 1]}};
}

Call validate(const Args& args) {
  const Tensor& leader = leader_of(args.a);
  const Checker check = checker_for(kMultiplyName, "a", leader);
  Call call = start_call(check, args.a, args.quantize, args.backend);
  std::visit([&](const auto& b) { add_weights(check, b, call); }, args.b);

  Params& p = call.params;
  const Extent a = p.a.extent();
  const Extent b = p.b.extent;
  const bool batched = leader.rank == 3;
  if (a.batch != b.batch || a.columns != b.columns) {
    const bool show_batch = batched || b.batch != 1;
    check.fail("a", "shape " + describe({b.batch, a.rows, b.columns}, show_batch) + ", to suit b",
               describe(a, batched));
  }
  if (args.gated) check_pairs(check, b.rows);
  p.gated = args.gated;
  p.out = check_dense(check, "out", args.out, Use::kWrite);
  check.shape("out", args.out, shape_of(leader).first(leader.rank - 1),
              {args.gated ? b.rows / 2 : b.rows});
  if (args.bias) p.bias = check_bias(check, *args.bias, b, batched);
  return call;
}

}  // namespace dropforge::gemm
