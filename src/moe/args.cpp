#include "moe/args.h"

#include <bit>
#include <string>

#include "core/check.h"
#include "core/dtype.h"

namespace dropforge::moe {
namespace {

using std::to_string;

constexpr int kMaxGroups = 32;
constexpr int kMaxBlockSize = 1 << 16;
/// Of tokens, slots and sorted entries, so that kernels count them in an int.
constexpr int kMaxCount = 1 << 30;

Table check_output(const Checker& check, const char* name, const Tensor& t, int rank, DType dtype) {
  const Table table = check_table(check, name, t, rank);
  check.dtype(name, t, dtype);
  check.writable(name, t);
  return table;
}

void check_groups(const Checker& check, const RouteArgs& args, int experts) {
  check.range("groups", args.groups, 1, kMaxGroups);
  if (experts % args.groups != 0) {
    check.fail("groups", "a divisor of the " + to_string(experts) + " experts",
               to_string(args.groups));
  }
  // A group has a power of two of a warp's lanes.
  if (std::bit_ceil<unsigned>(args.groups) * (experts / args.groups) > kMaxExperts) {
    check.fail("groups", "a power of two, for as many as " + to_string(experts) + " experts",
               to_string(args.groups));
  }
  check.range("top_groups", args.top_groups, 1, args.groups);
}

}  // namespace

Table check_table(const Checker& check, const char* name, const Tensor& t, int rank) {
  check.rank(name, t, rank);
  const std::int64_t rows = rank == 1 ? 1 : t.shape[0];
  const std::int64_t columns = t.shape[rank - 1];
  check.range(name, rows, 0, kMaxCount, " rows");
  check.range(name, columns, 0, kMaxCount, rank == 1 ? " elements" : " columns");
  // Strides that are never stepped along may be anything, so they become those of one run.
  Table table{t.data, t.dtype, static_cast<int>(rows), static_cast<int>(columns)};
  if (is_empty(t)) return table;
  table.column_stride = columns > 1 ? t.strides[rank - 1] : rows > 1 ? t.strides[0] : 1;
  table.row_stride = rows > 1 ? t.strides[0] : columns * table.column_stride;
  return table;
}

RouteParams validate_route(const RouteArgs& args) {
  const Checker check = checker_for("moe.route", "logits", args.logits);
  check.floats("logits", args.logits);
  RouteParams p{.logits = check_table(check, "logits", args.logits, 2),
                .weights = check_output(check, "weights", args.weights, 2, DType::kFloat32),
                .ids = check_output(check, "ids", args.ids, 2, DType::kInt32),
                .score = args.score,
                .groups = args.groups,
                .top_groups = args.top_groups,
                .renormalize = args.renormalize,
                .scale = args.scale,
                .shared_weight = args.shared_weight.value_or(0.0F)};
  const int tokens = p.logits.rows;
  const int experts = p.logits.columns;
  check.range("logits", experts, 1, kMaxExperts, " experts");
  check.shape("ids", args.ids, {}, {tokens, p.ids.columns});
  check.shape("weights", args.weights, {}, {tokens, p.ids.columns});
  check.known("score", args.score, Score::kSqrtSoftplus);
  check_groups(check, args, experts);
  check.finite("scale", p.scale);
  check.finite("shared_weight", p.shared_weight);

  const int shared = args.shared_weight ? 1 : 0;
  p.group_size = experts / p.groups;
  p.top_k = p.ids.columns - shared;
  check.range("top_k", p.top_k, 1, p.top_groups * p.group_size,
              p.groups > 1 ? ", the experts of top_groups" : ", the experts");
  check.range("top_k", p.top_k, 1, kMaxChoices - shared,
              shared != 0 ? ", beside the shared expert" : "");
  if (args.bias) {
    check.floats("bias", *args.bias, {}, {experts});
    p.bias = check_table(check, "bias", *args.bias, 1);
  }
  if (args.shared_logits) {
    if (shared == 0) check.fail("shared_weight", "a number, for shared_logits", "none");
    check.floats("shared_logits", *args.shared_logits);
    check.shape("shared_logits", *args.shared_logits, {}, {tokens});
    p.shared_logits = check_table(check, "shared_logits", *args.shared_logits, 1);
  }
  if (args.is_padding) p.is_padding = check.flags("is_padding", *args.is_padding, tokens);
  return p;
}

AlignParams validate_align(const char* op, const Tensor& ids, const Alignment& out,
                           int least_experts) {
  const Checker check = checker_for(op, "ids", ids);
  check.range("experts", out.experts, least_experts, kMaxExperts + 1);
  check.range("block_size", out.block_size, 1, kMaxBlockSize);
  AlignParams p{
      .ids = check_table(check, "ids", ids, 2),
      .slots = check_output(check, "slots", out.slots, 1, DType::kInt32),
      .block_experts = check_output(check, "block_experts", out.block_experts, 1, DType::kInt32),
      .total = static_cast<int*>(check_output(check, "total", out.total, 1, DType::kInt32).data),
      .experts = out.experts,
      .block_size = out.block_size,
      .drop_absent = out.drop_absent && out.expert_map};
  check.integers("ids", ids);
  check.shape("total", out.total, {}, {1});
  const std::int64_t capacity =
      aligned_capacity(std::int64_t{p.ids.rows} * p.ids.columns, p.experts, p.block_size);
  check.range("ids", capacity, 0, kMaxCount, " slots, with their padding");
  check.range("slots", p.slots.columns, capacity, kMaxCount, " elements");
  check.range("block_experts", p.block_experts.columns, capacity / p.block_size, kMaxCount,
              " elements");
  if (out.kept) {
    p.kept = check_output(check, "kept", *out.kept, 1, DType::kInt32);
    check.shape("kept", *out.kept, {}, {p.slot_count()});
  }
  if (out.expert_map) p.expert_map = check.indices("expert_map", *out.expert_map, p.experts);
  return p;
}

}  // namespace dropforge::moe
