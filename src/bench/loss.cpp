#include "bench/loss.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "bench/heads.h"
#include "bench/random.h"
#include "bench/rows.h"
#include "core/dtype.h"
#include "dropforge/loss.h"

namespace dropforge::bench {
namespace {

/// Of a projection's rows, each of which costs a pass over the weights.
constexpr std::int64_t kSeededRows = 14;

/// The plain form gives the mean, and the projection each row's loss.
rowwise::LossArgs args_of(const Arguments& x) {
  const Tensor labels = x.shaped("labels", {-1});
  const std::int64_t rows = labels.shape[0];
  rowwise::LossArgs args{.labels = labels,
                         .ignore_index = -1,
                         .smoothing = static_cast<float>(x.scalar("smoothing")),
                         .z_scale = static_cast<float>(x.scalar("z_scale")),
                         .softcap = static_cast<float>(x.scalar("softcap"))};
  if (x.has("logits")) {
    args.logits = x.shaped("logits", {rows, -1});
    args.loss = x.shaped("loss", {1});
    args.loss.rank = 0;
  } else {
    args.logits = rowwise::Projection{x.shaped("hidden", {rows, -1}), x.shaped("weight", {-1, -1})};
    args.loss = x.shaped("losses", {rows});
    args.reduction = rowwise::Reduction::kNone;
  }
  rowwise::workspace_bytes(args);  // for its checks
  return args;
}

Call bind(const Arguments& x, Backend /*backend*/) {
  const rowwise::LossArgs args = args_of(x);
  return {rowwise::workspace_bytes(args), [args](Workspace workspace, Stream stream) {
            rowwise::cross_entropy(args, workspace, stream);
          }};
}

Cost cost(const Arguments& x) {
  const rowwise::LossArgs args = args_of(x);
  if (const auto* p = std::get_if<rowwise::Projection>(&args.logits)) {
    return {.bytes = bytes_of(p->hidden) + bytes_of(p->weight),
            .flop = 2.0 * p->hidden.shape[0] * p->hidden.shape[1] * p->weight.shape[0]};
  }
  return {.bytes = bytes_of(std::get<Tensor>(args.logits))};
}

Doubles row_of(const Tensor& t, std::int64_t row) {
  Doubles values(t.shape[1]);
  for (std::int64_t i = 0; i < t.shape[1]; ++i) {
    values[i] = load_float(t.data, t.dtype, row * t.strides[0] + i * t.strides[1]);
  }
  return values;
}

double loss_of(const rowwise::LossArgs& args, std::int64_t row, Doubles z) {
  const std::int64_t label = index_at(args.labels, row);
  if (label == args.ignore_index) return 0;
  if (label < 0 || label >= std::ssize(z)) return std::nan("");
  for (double& v : z) v = args.softcap > 0 ? args.softcap * std::tanh(v / args.softcap) : v;
  const double peak = *std::ranges::max_element(z);
  double powers = 0, mean = 0;
  for (const double v : z) {
    powers += std::exp(v - peak);
    mean += v / std::ssize(z);
  }
  const double lse = peak + std::log(powers);
  return lse - (1 - args.smoothing) * z[label] - args.smoothing * mean + args.z_scale * lse * lse;
}

Reference mean_reference(const Arguments& x, std::uint64_t /*seed*/) {
  const rowwise::LossArgs args = args_of(x);
  const auto& logits = std::get<Tensor>(args.logits);
  double total = 0;
  std::int64_t counted = 0;
#pragma omp parallel for schedule(static) reduction(+ : total, counted)
  for (std::int64_t row = 0; row < logits.shape[0]; ++row) {
    total += loss_of(args, row, row_of(logits, row));
    counted += index_at(args.labels, row) != args.ignore_index ? 1 : 0;
  }
  return {.groups = {{"loss", group_samples({{0, counted == 0 ? 0 : total / counted}})}},
          .groups_checked = 1,
          .groups_in_all = 1};
}

Reference projection_reference(const Arguments& x, std::uint64_t seed) {
  const rowwise::LossArgs args = args_of(x);
  const auto& p = std::get<rowwise::Projection>(args.logits);
  std::vector<Sample> samples;
  for (const std::int64_t row :
       spread_picks(p.hidden.shape[0], kSeededRows, RandomStream(seed, "rows"))) {
    const Doubles hidden = row_of(p.hidden, row);
    Doubles z(p.weight.shape[0]);
#pragma omp parallel for schedule(static)
    for (std::int64_t i = 0; i < p.weight.shape[0]; ++i) {
      z[i] = round_to(p.hidden.dtype, dot(hidden, row_of(p.weight, i)));
    }
    samples.push_back({row, loss_of(args, row, z)});
  }
  return {.groups = {{"losses", group_samples(samples)}},
          .groups_checked = std::ssize(samples),
          .groups_in_all = p.hidden.shape[0]};
}

}  // namespace

const Operator* find_loss(std::string_view definition) {
  static constexpr Operator kMean{
      .cost = cost,
      .bind = bind,
      .tensor_cores = [](const Arguments&, const Hardware*, Backend) { return false; },
      .reference = mean_reference,
      .quick_limit = {.bytes = 4e6}};
  // A logit near a tie may round either way, on any device.
  static constexpr Operator kProjection{
      .cost = cost,
      .bind = bind,
      .tensor_cores = [](const Arguments&, const Hardware*, Backend) { return true; },
      .reference = projection_reference,
      .quick_limit = {.bytes = 4e6, .flop = 1e8}};
  if (definition == "cross_entropy") return &kMean;
  return definition == "linear_cross_entropy" ? &kProjection : nullptr;
}

}  // namespace dropforge::bench
