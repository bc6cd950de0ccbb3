// The entry points of select.h, and the checks of their arguments.
#include "dropforge/select.h"

#include <algorithm>
#include <string>

#include "attention/sparse/indexer/plan.h"
#include "attention/sparse/items.h"
#include "attention/sparse/operands.h"
#include "attention/sparse/top_k/rank.h"

namespace dropforge::sparse {
namespace {

constexpr std::int64_t kPieceBytes = 128 << 20;
constexpr int kMostGroup = 1024;

RowRanges check_ranges(const Checker& check, const Ranges& ranges, int rows, int keys) {
  check.range("group", ranges.group, 1, kMostGroup);
  check.range("group", std::int64_t{keys} * ranges.group, 0, kMostIndices, " tokens in all");
  return {check_integers(check, "starts", ranges.starts, {}, {rows}),
          check_integers(check, "lengths", ranges.lengths, {}, {rows}), ranges.group};
}

Pages check_pages(const Checker& check, const char* name, const std::optional<Paging>& paging,
                  int rows, int page_size) {
  if (!paging) return {};
  const Tensor& table = paging->table;
  check.rank(name, table, 2);
  check.range("page_size", page_size, 1, kMostIndices);
  Pages pages{.table = check_integers(check, name, table, shape_of(table), {}),
              .requests = check_integers(check, "requests", paging->requests, {}, {rows}),
              .count = static_cast<int>(table.shape[0]),
              .width = static_cast<int>(table.shape[1]),
              .page_size = page_size};
  if (paging->requests || rows == 0) return pages;
  if (pages.count == 0 || rows % pages.count != 0) {
    check.fail(name, "a number of rows that divides " + std::to_string(rows) + ", or requests",
               std::to_string(pages.count));
  }
  pages.rows_each = rows / pages.count;
  return pages;
}

Scoring check_indexer(const Checker& check, const Indexer& indexer, const Ranges& ranges) {
  Scoring p{.scale = indexer.scale,
            .q = attention::check_heads(check, "q", indexer.q, 3, /*cache=*/true),
            .k = check_cache(check, "k", indexer.k)};
  const Heads& k = p.k.heads;
  if (k.heads != 1 || p.k.width() != p.q.width) {
    check.fail("k", "one head of q's " + std::to_string(p.q.width) + " columns",
               "shape " + describe(shape_of(indexer.k)));
  }
  check.finite("scale", indexer.scale);
  p.rows = p.q.rows;
  p.k_scales = check_matrix(check, "k_scales", indexer.k_scales, k.outer, k.rows);
  p.weights = check_matrix(check, "weights", indexer.weights, p.rows, p.q.heads);
  p.lse = check_matrix(check, "lse", indexer.lse, p.rows, p.q.heads);
  p.pages = check_pages(check, "page_table", indexer.paging, p.rows, k.rows);
  const std::int64_t keys = indexer.paging ? std::int64_t{p.pages.width} * k.rows : p.k.slots();
  check.range(indexer.paging ? "page_table" : "k", keys, 0, attention::kMaxLength, " keys");
  p.keys = keys;
  p.ranges = check_ranges(check, ranges, p.rows, p.keys);
  return p;
}

Ranking check_choice(const Checker& check, const Choice& out, const RowRanges& ranges, int rows) {
  const Tensor& indices = out.indices;
  check.dtype("out", indices, DType::kInt32);
  check.rank("out", indices, 2);
  check.shape("out", indices, {}, {rows, indices.shape[1]});
  check.range("out", indices.shape[1], 0, kMostIndices, " columns");
  check.writable("out", indices);
  if ((indices.shape[1] + 1) % ranges.group != 0) {
    check.fail("out", "k * group + group - 1 columns", std::to_string(indices.shape[1]));
  }
  check.range("pinned_first", out.pinned_first, 0, kMostIndices);
  check.range("pinned_last", out.pinned_last, 0, kMostIndices);
  return {.rows = rows,
          .k = static_cast<int>(indices.shape[1] / ranges.group),
          .pinned_first = out.pinned_first,
          .pinned_last = out.pinned_last,
          .ranges = ranges,
          .counts = check_integers(check, "counts", out.counts, {}, {rows}),
          .pages = check_pages(check, "slots.page_table", out.paging, rows, out.page_size),
          .indices = static_cast<std::int32_t*>(indices.data),
          .row_stride = indices.strides[0],
          .column_stride = indices.strides[1]};
}

void make_scores(const Scoring& p, Device device, Stream stream) {
  const DeviceFacts* card = card_of(device);
  const std::optional<indexer::Plan> plan = indexer::make_plan(p, card);
  if (!plan) return run_items(p, device, stream);
  const DeviceGuard guard(device.index);
  if constexpr (kHasCuda) indexer::launch_products(*plan, device, *card, stream);
}

/// A call of `select`.
struct Selecting {
  Checker check;
  Scoring scoring;
  Ranking ranking;

  Selecting(const Indexer& indexer, const Ranges& ranges, const Choice& out)
      : check(checker_for("sparse.select", "q", indexer.q)),
        scoring(check_indexer(check, indexer, ranges)),
        ranking(check_choice(check, out, scoring.ranges, scoring.rows)) {}

  [[nodiscard]] std::int64_t row_bytes() const { return scoring.keys * sizeof(float); }
  [[nodiscard]] int piece_rows() const {
    const std::int64_t fit = kPieceBytes / std::max<std::int64_t>(row_bytes(), 1);
    return std::min<std::int64_t>(std::max<std::int64_t>(fit, 1), scoring.q.rows);
  }
  [[nodiscard]] std::size_t workspace_bytes() const { return piece_rows() * row_bytes(); }
};

}  // namespace

void score(const Indexer& indexer, const Ranges& ranges, const Scores& out, Stream stream) {
  const Checker check = checker_for("sparse.score", "q", indexer.q);
  Scoring p = check_indexer(check, indexer, ranges);
  check.dtype("out", out.values, DType::kFloat32);
  check.rank("out", out.values, 2);
  p.out = check_matrix(check, "out", out.values, p.rows, out.values.shape[1]);
  check.writable("out", out.values);
  p.columns = p.out.heads;
  p.clean = out.clean;
  p.from_start = out.from_start;
  make_scores(p, indexer.q.device, stream);
}

void top_k(const Tensor& scores, const Ranges& ranges, const Choice& out, Stream stream) {
  const Checker check = checker_for("sparse.top_k", "scores", scores);
  check.rank("scores", scores, 2);
  const Heads values = check_matrix(check, "scores", scores, scores.shape[0], scores.shape[1]);
  Ranking p =
      check_choice(check, out, check_ranges(check, ranges, values.rows, values.heads), values.rows);
  p.scores = values;
  rank(p, scores.device, stream);
}

std::size_t workspace_bytes(const Indexer& indexer, const Ranges& ranges, const Choice& out) {
  return Selecting(indexer, ranges, out).workspace_bytes();
}

void select(const Indexer& indexer, const Ranges& ranges, const Choice& out, Workspace workspace,
            Stream stream) {
  Selecting call(indexer, ranges, out);
  call.check.workspace(workspace, call.workspace_bytes());
  auto& [check, scoring, ranking] = call;
  scoring.columns = scoring.keys;
  ranking.scores = scoring.out = {
      .data = workspace.data, .heads = scoring.keys, .row_stride = scoring.keys, .head_stride = 1};
  for (int first = 0; first < scoring.q.rows; first += call.piece_rows()) {
    ranking.first_row = scoring.first_row = first;
    ranking.rows = scoring.rows = std::min(call.piece_rows(), scoring.q.rows - first);
    make_scores(scoring, indexer.q.device, stream);
    rank(ranking, indexer.q.device, stream);
  }
}

}  // namespace dropforge::sparse
