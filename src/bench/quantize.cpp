#include "bench/quantize.h"

#include <array>
#include <string>
#include <vector>

#include "bench/narrow.h"
#include "bench/random.h"
#include "dropforge/error.h"
#include "gemm/operands.h"

namespace dropforge::bench {
namespace {

using gemm::Format;
using gemm::Rule;

struct Request {
  Tensor x;
  gemm::Quantized out;
  Rule rule = Rule::kFree;
};

/// The definitions differ in their second input.
Request request_of(const Arguments& x) {
  Request request{x.tensor("x"), {.codes = x.tensor("codes"), .scales = x.tensor("scales")}};
  if (x.has("rule")) {
    const auto rule = static_cast<std::int64_t>(x.scalar("rule"));
    if (rule < 0 || rule > 2) {
      throw ArgumentError("rule: expected 0, 1 or 2, got " + std::to_string(rule));
    }
    request.rule = std::array{Rule::kFloor, Rule::kEven, Rule::kCeil}[rule];
  } else if (x.has("global_scale")) {
    request.out.format = Format::kNvfp4;
    request.out.tensor_scale = x.tensor("global_scale");
    request.out.divides = true;
  } else {
    request.out.format = Format::kFp8;
    if (x.scalar("power_of_two") != 0) request.rule = Rule::kCeil;
  }
  return request;
}

Cost cost(const Arguments& x) {
  const auto [in, out, rule] = request_of(x);
  const Checker check = checker_for("quantize", "x", in);
  const gemm::Extent extent = gemm::check_quantized(check, "out", out, gemm::Use::kWrite).extent;
  check.floats("x", in, {}, {extent.rows, extent.columns});
  check.shape("out.codes", out.codes, {}, {extent.rows, out.codes.shape[1]});
  return {.bytes = bytes_of(in) + bytes_of(out.codes) + bytes_of(out.scales)};
}

Call bind(const Arguments& x, Backend /*unused*/) {
  return {0, [request = request_of(x)](Workspace, Stream stream) {
            gemm::quantize(request.x, request.out, request.rule, stream);
          }};
}

/// Row `row` of an output, from the bytes that it must hold.
Group group_of(const Tensor& output, std::int64_t row, const std::vector<std::uint8_t>& bytes) {
  const std::int64_t size = output.shape[1];
  const Codec& codec =
      *find_codec(output.dtype == DType::kUInt8 ? "int8" : dtype_name(output.dtype));
  Group group{row * size, 1, size, 0, "row " + std::to_string(row)};
  for (std::int64_t i = 0; i < size; ++i) {
    group.values.push_back(codec.load(std::as_bytes(std::span(bytes)).data(), i));
  }
  return group;
}

Reference reference(const Arguments& x, std::uint64_t seed) {
  constexpr int kSampledRows = 512;
  const auto [in, out, rule] = request_of(x);
  narrow::Scheme scheme{out.format, rule};
  if (out.tensor_scale) scheme.global_scale = *static_cast<const float*>(out.tensor_scale->data);
  Reference reference{.groups = {{"codes", {}}, {"scales", {}}}, .groups_in_all = in.shape[0]};
  for (const std::int64_t row :
       spread_picks(in.shape[0], kSampledRows, RandomStream(seed, "rows"))) {
    const narrow::Row right = narrow::quantize(narrow::read_row(in, 0, row), scheme);
    reference.groups["codes"].push_back(group_of(out.codes, row, right.codes));
    reference.groups["scales"].push_back(group_of(out.scales, row, right.scales));
    ++reference.groups_checked;
  }
  return reference;
}

double no_error(const Hardware* /*hardware*/, Backend /*backend*/) { return 0; }

constexpr Operator kQuantize{.cost = cost,
                             .bind = bind,
                             .reference = reference,
                             .bound = no_error,
                             .quick_limit = {.bytes = 4e6}};

}  // namespace

const Operator* find_quantize(std::string_view definition) {
  const bool known = definition == "quantize_mxfp4" || definition == "quantize_nvfp4" ||
                     definition == "quantize_fp8";
  return known ? &kQuantize : nullptr;
}

}  // namespace dropforge::bench
