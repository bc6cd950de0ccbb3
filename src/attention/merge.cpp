// The merge's entry point, and its path on the CPU.
#include "attention/merge.h"

#include <vector>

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
    p.outs.at(p.count) = check_heads(check, "a partial's out", partial.out, args.out.rank);
    check.shape("a partial's out", partial.out, shape_of(args.out), {});
    p.lses.at(p.count++) = check_lse(check, "a partial's lse", partial.lse, args.out);
  }
  return p;
}

void merge_row(const MergeParams& p, Place at, int head) {
  Total total;
  std::vector<double> sums(p.out.width);
  for (int i = 0; i < p.count; ++i) {
    const Total part = p.total_of(i, at, head);
    if (part.sum == 0) continue;
    const auto [own, other] = total.add(part);
    for (int c = 0; c < p.out.width; ++c)
      sums[c] = sums[c] * own + double{other} * p.outs[i].value(at, head, c);
  }
  const double factor = p.ending.factor(total, head);
  for (int c = 0; c < p.out.width; ++c)
    p.out.set(at, head, c, static_cast<float>(sums[c] * factor));
  p.ending.store_lse(total, at, head);
}

}  // namespace

void merge(const MergeArgs& args, Stream stream) {
  const MergeParams p = validate(args);
  if (p.rows() == 0) return;
  if (const DeviceFacts* card = card_of(args.out.device)) {
    const DeviceGuard guard(args.out.device.index);
    if constexpr (kHasCuda) cuda::launch_merge(p, *card, stream);
    return;
  }
#pragma omp parallel for schedule(static)
  for (std::int64_t row = 0; row < p.rows(); ++row)
    merge_row(p, p.place_of(row), static_cast<int>(row % p.out.heads));
}

}  // namespace dropforge::attention
