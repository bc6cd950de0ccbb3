#include "bench/gemm.h"

#include <map>
#include <optional>
#include <string>

#include "bench/gemm_reference.h"
#include "bench/product.h"
#include "dropforge/gemm.h"

namespace dropforge::bench {
namespace {

using gemm::Format;
using gemm::Quantize;
using gemm::Quantized;

/// The definitions differ only in which inputs they have. Weights are as they came.
gemm::Args args_of(const Arguments& x) {
  gemm::Args args{.out = x.tensor("out")};
  if (x.has("a")) {
    args.a = x.tensor("a");
  } else {
    args.a = operand(x, "a");
  }
  if (x.has("shuffled_codes")) {
    Quantized b = operand(x, "shuffled");
    b.layout = gemm::Layout::kAiter;
    args.b = b;
    args.quantize = Quantize::kMxfp4;
  } else {
    args.b = operand(x, "b");
  }
  if (x.has("bias")) args.bias = x.find("bias");
  if (x.has("per_token")) {
    args.quantize = x.scalar("per_token") != 0 ? Quantize::kFp8PerToken : Quantize::kFp8Per128;
  }
  return args;
}

std::optional<Quantized> up_of(const Arguments& x) {
  return x.has("up_codes") ? std::optional(operand(x, "up")) : std::nullopt;
}

gemm::PackArgs pack_args(const Arguments& x) {
  for (const char* matrix : {"b", "up"}) require_constant(x, matrix);
  return {operand(x, "b"), up_of(x), x.has("per_token") ? DType::kFloat8E4M3 : DType::kBFloat16};
}

Call call_of(const gemm::Args& args, const std::optional<Allocations>& packed = {}) {
  return {gemm::workspace_bytes(args), [args, packed](Workspace workspace, Stream stream) {
            gemm::multiply(args, workspace, stream);
          }};
}

Call bind(const Arguments& x, Backend backend) {
  gemm::Args args = args_of(x);
  args.backend = backend;
  return call_of(args);
}

Call load(const Arguments& x, Backend backend, Processor& processor) {
  const gemm::PackArgs weights = pack_args(x);
  Allocations memory(processor);
  gemm::Args args = args_of(x);
  args.b = memory.pack(weights);
  args.gated = weights.up.has_value();
  args.backend = backend;
  return call_of(args, memory);
}

/// aiter's scales are padded, and the padding is never read.
double stored_bytes(const Quantized& q) {
  const bool padded = q.layout == gemm::Layout::kAiter;
  return bytes_of(q.codes) + (padded ? bytes_of(q.codes) / 16 : bytes_of(q.scales));
}

Cost cost(const Arguments& x) {
  const gemm::Args args = args_of(x);
  gemm::workspace_bytes(args);  // It validates them.
  const auto& b = std::get<Quantized>(args.b);
  const auto* a = std::get_if<Quantized>(&args.a);
  const double matrices = x.has("up_codes") ? 2 : 1;
  const double k = b.codes.shape[b.codes.rank - 1] * (b.format == Format::kFp8 ? 1 : 2);
  double results = 1;
  for (int axis = 0; axis < args.out.rank; ++axis) results *= args.out.shape[axis];
  return {.bytes = (a != nullptr ? stored_bytes(*a) : bytes_of(std::get<Tensor>(args.a))) +
                   matrices * stored_bytes(b) + bytes_of(args.bias) + bytes_of(args.out),
          .flop = 2 * matrices * results * k,
          .fp8 = b.format == Format::kFp8 || x.has("per_token")};
}

Cost packed_cost(const Arguments& x) {
  gemm::packed_bytes(pack_args(x));  // It validates them.
  return cost(x);
}

Reference reference(const Arguments& x, std::uint64_t seed) {
  return sample_product(args_of(x), up_of(x), seed);
}

constexpr Operator packed(decltype(Operator::bound) bound) {
  return {.cost = packed_cost,
          .reference = reference,
          .load = load,
          .bound = bound,
          .quick_limit = kQuickProduct};
}

constexpr Operator as_stored(decltype(Operator::bound) bound) {
  return {.cost = cost,
          .bind = bind,
          .reference = reference,
          .bound = bound,
          .quick_limit = kQuickProduct};
}

}  // namespace

const Operator* find_gemm(std::string_view definition) {
  static const std::map<std::string_view, Operator> operators{
      {"gemm_mxfp4", packed(exact_bound)},
      {"gemm_mxfp4_gated", packed(exact_bound)},
      {"gemm_mxfp4_fp8", packed(fp8_bound)},
      {"gemm_mxfp4_aiter", as_stored(exact_bound)},
      {"gemm_nvfp4", packed(exact_bound)},
      {"gemm_nvfp4_nvfp4", packed(exact_bound)},
      {"gemm_nvfp4_nvfp4_gated", packed(exact_bound)},
      {"gemm_fp8_block", as_stored(fp8_bound)}};
  const auto found = operators.find(definition);
  return found == operators.end() ? nullptr : &found->second;
}

}  // namespace dropforge::bench
