#include "rowwise/loss.h"

#include <algorithm>
#include <string>

#include "core/carver.h"
#include "dropforge/dense.h"
#include "rowwise/args.h"
#include "rowwise/operands.h"
#include "rowwise/run.h"

namespace dropforge::rowwise {
namespace {

const Tensor& leader_of(const LossArgs& args) {
  const auto* projection = std::get_if<Projection>(&args.logits);
  return projection != nullptr ? projection->hidden : std::get<Tensor>(args.logits);
}

/// A call whose arguments are checked, all but its workspace.
class Planner {
 public:
  explicit Planner(const LossArgs& args)
      : args_(args),
        projection_(std::get_if<Projection>(&args.logits)),
        leader_(leader_of(args)),
        check_(checker_for("rowwise.cross_entropy", leader_name(), leader_)) {
    check_logits();
    check_options();
    check_rows();
  }

  [[nodiscard]] std::size_t workspace_bytes() const {
    Carver carver(nullptr);
    carve(carver);
    return carver.measured_bytes();
  }

  LossPlan plan(Workspace workspace) {
    check_.workspace(workspace, workspace_bytes());
    Carver carver(workspace.data);
    const auto [records, chunk] = carve(carver);
    Tensor logits = leader_;
    if (projection_ != nullptr) {
      logits = Tensor::contiguous(chunk, leader_.dtype, {chunk_rows(), p_.classes}, leader_.device);
      logits.strides[0] = chunk_stride();
    }
    p_.rows = records;
    p_.logits = rows_of(logits);
    const int columns = piece_width(logits.dtype, p_.logits.column_stride == 1);
    p_.teams = Teams::holding(count_of(leading_axes(logits)), p_.classes / columns,
                              LossParams::kBatch, LossParams::kMostThreads);
    if (!reduces()) return {logits, p_};
    return {logits, p_,
            TotalParams{.teams = Teams::holding(1, rows_, TotalParams::kBatch),
                        .rows = records,
                        .count = rows_,
                        .mean = args_.reduction == Reduction::kMean,
                        .outputs = p_.outputs}};
  }

 private:
  struct Parts {
    RowLoss* records;
    std::byte* chunk;
  };

  [[nodiscard]] const char* leader_name() const {
    return projection_ != nullptr ? "hidden" : "logits";
  }
  [[nodiscard]] bool reduces() const { return args_.reduction != Reduction::kNone; }
  [[nodiscard]] int chunk_rows() const {
    return projection_ != nullptr ? std::min(projection_->chunk_rows, rows_) : 0;
  }
  /// Whole pieces, as the product's fast kernels need.
  [[nodiscard]] std::int64_t chunk_stride() const {
    const int columns = piece_width(leader_.dtype, true);
    return ceil_div(p_.classes, columns) * columns;
  }

  Parts carve(Carver& carver) const {
    return {reduces() ? carver.take<RowLoss>(rows_) : nullptr,
            carver.take<std::byte>(chunk_rows() * chunk_stride() * dtype_size(leader_.dtype))};
  }

  void check_logits() {
    check_.floats(leader_name(), leader_);
    check_.range(leader_name(), leader_.rank, 1, Tensor::kMaxRank, " axes");
    const std::int64_t rows = count_of(leading_axes(leader_));
    check_.range(leader_name(), rows, 0, kMostIndices, " rows");
    rows_ = rows;
    const std::int64_t classes =
        projection_ != nullptr ? projection_->weight.shape[0] : leader_.shape[leader_.rank - 1];
    if (projection_ != nullptr) {
      const auto& [hidden, weight, bias, chunk_rows] = *projection_;
      check_.axes("hidden", hidden, 2);
      check_.dtype("weight", weight, hidden.dtype);
      check_.view("weight", weight);
      check_.shape("weight", weight, {}, {classes, hidden.shape[1]});
      check_vector(check_, "bias", bias, classes);
      check_.range("chunk_rows", chunk_rows, 1, kMostIndices);
    }
    check_.range(projection_ != nullptr ? "weight" : "logits", classes, 1, kMostIndices,
                 " classes");
    p_.classes = classes;
    p_.class_weights = check_vector(check_, "class_weights", args_.class_weights, classes);
  }

  void check_options() {
    check_.known("reduction", args_.reduction, Reduction::kMean);
    if (!(args_.smoothing >= 0 && args_.smoothing <= 1)) {
      check_.fail("smoothing", "0 to 1", std::to_string(args_.smoothing));
    }
    check_.finite("z_scale", args_.z_scale);
    check_.positive("logit_scale", args_.logit_scale);
    check_.not_negative("softcap", args_.softcap);
    p_.ignore_index = args_.ignore_index;
    p_.smoothing = args_.smoothing;
    p_.z_scale = args_.z_scale;
    p_.logit_scale = args_.logit_scale;
    p_.softcap = args_.softcap;
  }

  /// The tensors that have one value for a row, or one for all.
  void check_rows() {
    const Extents each = leading_axes(leader_);
    const auto values = [&](const char* name, const Tensor& t, Extents shape) {
      check_.view(name, t);
      check_.shape(name, t, shape, {});
      return rows_of(t, t.rank);
    };
    const auto result = [&](const char* name, const std::optional<Tensor>& t) {
      if (!t) return Rows{};
      check_.floats(name, *t);
      check_.writable(name, *t);
      return values(name, *t, reduces() ? Extents{} : each);
    };
    check_.integers("labels", args_.labels);
    p_.labels = values("labels", args_.labels, each);
    p_.outputs = {result("loss", args_.loss), result("z_loss", args_.z_loss),
                  result("accuracy", args_.accuracy)};
    if (const std::optional<Tensor>& predictions = args_.predictions) {
      check_.dtype("predictions", *predictions, DType::kInt64);
      p_.predictions = values("predictions", *predictions, each);
      check_.writable("predictions", *predictions);
    }
  }

  const LossArgs& args_;
  const Projection* projection_;
  const Tensor& leader_;
  Checker check_;
  int rows_ = 0;
  LossParams p_;
};

void score_chunks(const Projection& projection, Tensor logits, LossParams p, Stream stream) {
  const Tensor& all = projection.hidden;
  for (; p.first_row < all.shape[0]; p.first_row += p.teams.jobs) {
    Tensor hidden = all;
    p.teams.jobs = std::min<std::int64_t>(p.teams.jobs, all.shape[0] - p.first_row);
    hidden.shape[0] = logits.shape[0] = p.teams.jobs;
    if (!is_empty(all)) {
      hidden.data =
          static_cast<std::byte*>(all.data) + p.first_row * all.strides[0] * dtype_size(all.dtype);
    }
    dense::multiply({.a = hidden, .b = projection.weight, .out = logits, .bias = projection.bias},
                    {}, stream);
    run(p, all.device, stream);
  }
}

}  // namespace

LossPlan plan(const LossArgs& args, Workspace workspace) { return Planner(args).plan(workspace); }

std::size_t workspace_bytes(const LossArgs& args) { return Planner(args).workspace_bytes(); }

void cross_entropy(const LossArgs& args, Workspace workspace, Stream stream) {
  const auto [logits, rows, total] = plan(args, workspace);
  if (const auto* projection = std::get_if<Projection>(&args.logits)) {
    score_chunks(*projection, logits, rows, stream);
  } else {
    run(rows, logits.device, stream);
  }
  if (total) run(*total, logits.device, stream);
}

}  // namespace dropforge::rowwise
