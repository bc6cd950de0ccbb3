#include "rowwise/norm.h"

#include <algorithm>
#include <string>

#include "rowwise/args.h"
#include "rowwise/operands.h"
#include "rowwise/run.h"

namespace dropforge::rowwise {
namespace {

Rows check_modulation(const Checker& check, const char* name, const std::optional<Tensor>& t,
                      std::int64_t rows, std::int64_t width) {
  if (!t) return {};
  check.floats(name, *t, leading_axes(*t), {width});
  if (rows == 0) return {};
  const std::int64_t own = count_of(leading_axes(*t));
  if (own == 0 || rows % own != 0) {
    check.fail(name, "a number of rows that divides x's " + std::to_string(rows),
               std::to_string(own));
  }
  return rows_of(*t, t->rank - 1, rows / own);
}

void plan_hints(NormParams& p, const DeviceFacts& card) {
  constexpr std::int64_t kLeadBytes = 3800 << 10;  // A microsecond of an H200's memory.
  constexpr int kShortRow = 4096;                  // An SM holds enough of these.
  const std::int64_t bytes = std::int64_t{p.width} * dtype_size(p.x.dtype) * (p.residual ? 2 : 1);
  if (bytes <= kShortRow) return;
  p.lead = static_cast<int>(kLeadBytes / bytes);
  // The kernel's registers leave an SM as many threads as the largest block has.
  const int resident = card.multiprocessors * (Teams::kMostThreads / p.teams.size);
  if (p.lead > 0) p.first_leader = resident - p.lead;
}

}  // namespace

NormParams plan(const NormArgs& args) {
  const Tensor& x = args.x;
  const Checker check = checker_for("rowwise.rms_norm", "x", x);
  check.floats("x", x);
  check.range("x", x.rank, 1, Tensor::kMaxRank, " axes");
  const std::int64_t rows = count_of(leading_axes(x)), width = x.shape[x.rank - 1];
  check.range("x", rows, 0, kMostIndices, " rows");
  check.range("x", width, 0, kMostIndices, " columns");
  check_output_as(check, "out", args.out, x);
  check_as(check, "residual", args.residual, x);
  check_output_as(check, "sum_out", args.sum_out, x);
  if (args.sum_out && !args.residual)
    check.fail("residual", "a tensor, as there is sum_out", "none");
  if (args.sum_out && !is_empty(x) && args.sum_out->data == args.out.data) {
    check.fail("sum_out", "memory of its own", "that of out");
  }
  check.not_negative("eps", args.eps);
  check.finite("weight_offset", args.weight_offset);

  NormParams p{.width = static_cast<int>(width),
               .wide = width % piece_width(x.dtype, true) == 0,
               .round_sum = args.round_sum,
               .round_normalized = args.round_normalized,
               .inverse_width = 1.0F / std::max<std::int64_t>(width, 1),
               .eps = args.eps,
               .weight_offset = args.weight_offset,
               .x = rows_of(x),
               .out = rows_of(args.out),
               .weight = check_vector(check, "weight", args.weight, width),
               .residual = rows_of(args.residual),
               .sum = rows_of(args.sum_out),
               .scale = check_modulation(check, "scale", args.scale, rows, width),
               .shift = check_modulation(check, "shift", args.shift, rows, width)};
  for (const Rows* operand : {&p.x, &p.out, &p.weight, &p.residual, &p.sum, &p.scale, &p.shift}) {
    p.wide = p.wide && operand->is_aligned();
  }
  p.alike = std::ranges::all_of(std::array{&p.weight, &p.scale, &p.shift},
                                [&](const Rows* r) { return !*r || r->dtype == x.dtype; });
  const int columns = piece_width(x.dtype, p.wide);
  const int held = NormParams::held(columns, p.residual ? 2 : 1);
  p.teams = Teams::holding(width == 0 ? 0 : rows, width / columns, held);
  if (const DeviceFacts* card = card_of(x.device)) plan_hints(p, *card);
  return p;
}

void rms_norm(const NormArgs& args, Stream stream) { run(plan(args), args.x.device, stream); }

}  // namespace dropforge::rowwise
