#include "rowwise/activate.h"

#include <limits>
#include <string>

#include "rowwise/args.h"
#include "rowwise/operands.h"
#include "rowwise/run.h"

namespace dropforge::rowwise {
namespace {

/// More than any card holds, and few enough that an int counts the spans.
constexpr std::int64_t kMostElements = std::int64_t{1} << 38;

bool is_one_row(const std::optional<Tensor>& t) {
  if (!t) return true;
  std::int64_t reach = 1;
  for (int axis = t->rank - 1; axis >= 0; reach *= t->shape[axis--]) {
    if (t->shape[axis] > 1 && t->strides[axis] != reach) return false;
  }
  return true;
}

void check_options(const Checker& check, const ActivateArgs& args) {
  check.known("activation", args.activation, Activation::kSigmoid);
  check.finite("x_scale", args.x_scale);
  check.finite("out_scale", args.out_scale);
  check.finite("up_offset", args.up_offset);
  if (args.limit) check.positive("limit", *args.limit);
  if (!args.up && args.up_offset != 0) {
    check.fail("up_offset", "0, as there is no up", std::to_string(args.up_offset));
  }
}

}  // namespace

ActivateParams plan(const ActivateArgs& args) {
  const Tensor& x = args.x;
  const Checker check = checker_for("rowwise.activate", "x", x);
  check.floats("x", x);
  check_as(check, "up", args.up, x);
  check_output_as(check, "out", args.out, x);
  check_options(check, args);
  const std::int64_t elements = count_of(shape_of(x));
  check.range("x", elements, 0, kMostElements, " elements");
  if (elements == 0) return {};

  // Tensors without gaps are one long row, which is in pieces whatever their last axis.
  const bool flat = is_one_row(x) && is_one_row(args.up) && is_one_row(args.out);
  const std::int64_t rows = flat ? 1 : count_of(leading_axes(x));
  check.range("x", rows, 0, kMostIndices, " rows");
  const auto describe_rows = [&](const std::optional<Tensor>& t) {
    return flat && t ? Rows{.data = t->data, .dtype = t->dtype} : rows_of(t);
  };
  ActivateParams p{.width = elements / rows,
                   .activation = args.activation,
                   .x_scale = args.x_scale,
                   .out_scale = args.out_scale,
                   .limit = args.limit.value_or(std::numeric_limits<float>::infinity()),
                   .up_offset = args.up ? args.up_offset : 1.0F,
                   .x = describe_rows(x),
                   .up = describe_rows(args.up),
                   .out = describe_rows(args.out)};
  p.wide = p.x.is_aligned() && p.up.is_aligned() && p.out.is_aligned();
  const int columns = piece_width(x.dtype, p.wide);
  p.span_width = ActivateParams::kMostThreads * ActivateParams::kBatch * columns;
  const int spans = ceil_div<std::int64_t>(p.width, p.span_width);
  p.spans = Divisor(spans);
  p.teams = Teams::holding(rows * spans, ceil_div<std::int64_t>(p.width, columns),
                           ActivateParams::kBatch, ActivateParams::kMostThreads);
  return p;
}

void activate(const ActivateArgs& args, Stream stream) { run(plan(args), args.x.device, stream); }

}  // namespace dropforge::rowwise
