// The merge's entry point, and its path on the CPU.
#include "attention/merge.h"

#include <algorithm>

#include "attention/cuda/kernels.h"
#include "attention/operands.h"

namespace dropforge::attention {
namespace {

MergeParams validate(const MergeArgs& args) {
  const Checker check = checker_for("attention.merge", "out", args.out);
  check.range("partials", std::ssize(args.partials), 1, kMaxPartials);
  check.range("out", args.out.rank, 3, 4, " axes");
  const std::int64_t width = args.out.shape[args.out.rank - 1];
  MergeParams p{.out = check_output(check, "out", args.out, args.out, width),
                .ending = check_ending(check, args.out, args.lse, args.sinks, args.lse_form)};
  for (const Partial& partial : args.partials) {
    p.outs.at(p.count) = check_heads(check, "partials.out", partial.out, args.out.rank);
    check.shape("partials.out", partial.out, shape_of(args.out), {});
    p.lses.at(p.count++) = check_lse(check, "partials.lse", partial.lse, args.out);
  }
  check.range("out", width, 1, kMaxLength, " as the head size");
  const std::int64_t tokens = std::int64_t{p.out.outer} * p.out.rows;
  check.range("out", tokens * p.out.heads, 0, kNoBound, " tokens times heads");
  p.rows = static_cast<int>(tokens * p.out.heads);
  p.by_heads = Divisor(std::max(p.out.heads, 1));
  p.by_tokens = Divisor(std::max(p.out.rows, 1));
  p.wide = have_wide_runs(p.out) && std::ranges::all_of(p.outs, have_wide_runs<Heads>);
  return p;
}

template <int N>
void merge_row(const MergeParams& p, int row) {
  Total total;
  for (int column = 0; column < p.out.width; column += N) total = p.merge_run<N>(row, column);
  p.store_lse(row, total);
}

}  // namespace

void merge(const MergeArgs& args, Stream stream) {
  const MergeParams p = validate(args);
  if (p.rows == 0) return;
  if (const DeviceFacts* card = card_of(args.out.device)) {
    const DeviceGuard guard(args.out.device.index);
    if constexpr (kHasCuda) cuda::launch_merge(p, *card, stream);
    return;
  }
#pragma omp parallel for schedule(static)
  for (int row = 0; row < p.rows; ++row)
    p.wide ? merge_row<kWideRun>(p, row) : merge_row<1>(p, row);
}

}  // namespace dropforge::attention
