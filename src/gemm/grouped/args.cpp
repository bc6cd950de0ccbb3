#include "gemm/grouped/args.h"

#include <algorithm>
#include <string>
#include <variant>

#include "gemm/args.h"
#include "gemm/operands.h"

namespace dropforge::gemm::grouped {
namespace {

using Kind = Grouping::Kind;
using std::to_string;

constexpr int kMaxBlock = 1 << 16;
constexpr int kMaxPlaces = 1 << 30;

void add_weights(const Checker& check, const Tensor& b, gemm::Call& call) {
  Params& p = call.params;
  if (p.a.is_quantized || call.quantize != Quantize::kNone) {
    check.fail("b", "quantised weights, as a is quantised", dtype_name(b.dtype));
  }
  check.dtype("b", b, p.a.dense.dtype);
  p.plain_b = check_dense(check, "b", b, Use::kRead);
  p.b.extent = p.plain_b.extent;
}

/// Reads a layout's arguments into a grouping that is so far that of A's own rows.
class LayoutReader {
 public:
  LayoutReader(const Checker& check, Grouping& grouping) : check_(check), g_(grouping) {}

  void operator()(const Masked& layout) const {
    g_.kind = Kind::kMasked;
    g_.index = check_.indices("counts", layout.counts, g_.runs);
  }

  void operator()(const Offsets& layout) const {
    g_.kind = Kind::kOffsets;
    g_.index = check_.indices("offsets", layout.offsets, g_.runs + 1);
  }

  void operator()(const PrefixSums& layout) const {
    g_.kind = Kind::kPrefixSums;
    g_.index = check_.indices("ends", layout.ends, g_.runs);
    set_block("alignment", layout.alignment);
  }

  void operator()(const Contiguous& layout) const {
    g_.kind = Kind::kContiguous;
    g_.index = check_.indices("row_experts", layout.row_experts, g_.rows);
    set_block("alignment", layout.alignment);
    g_.runs = ceil_div(g_.places, g_.block);
  }

  void operator()(const Gathered& layout) const {
    g_.kind = Kind::kGathered;
    g_.places = read_vector("slots", layout.slots, g_.slots);
    const int blocks = read_vector("block_experts", layout.block_experts, g_.index);
    g_.total = check_.indices("total", layout.total, 1);
    set_block("block_size", layout.block_size);
    g_.runs = std::min(blocks, ceil_div(g_.places, g_.block));
    check_.range("top_k", layout.top_k, 1, kMaxPlaces / std::max(g_.rows, 1));
    g_.top_k = Divisor(layout.top_k);
    g_.rows *= layout.top_k;
    g_.experts = check_.local_experts(g_.experts.count, {}, layout.first_expert);
  }

  void operator()(const Choices& layout) const {
    g_.kind = Kind::kChoices;
    g_.chosen = check_.slot_ids("ids", layout.ids);
    const std::int64_t tokens = layout.ids.shape[0];
    const std::int64_t slots = tokens * layout.ids.shape[1];
    check_.range("ids", slots, 0, kMaxChosen, " slots (moe.align sorts more)");
    if (g_.rows != tokens && g_.rows != slots) {
      check_.fail(
          "a",
          "a row for each of " + to_string(tokens) + " tokens or " + to_string(slots) + " slots",
          to_string(g_.rows));
    }
    if (g_.rows != slots) g_.top_k = g_.chosen.top_k;
    g_.runs = g_.places = g_.rows = static_cast<int>(slots);
    g_.experts = check_.local_experts(g_.experts.count, layout.expert_map, layout.first_expert);
  }

 private:
  void set_block(const char* name, int size) const {
    check_.range(name, size, 1, kMaxBlock);
    g_.block = size;
    g_.by_block = Divisor(size);
  }

  int read_vector(const char* name, const Tensor& t, Indices& to) const {
    to = check_.indices(name, t, t.shape[0]);
    check_.range(name, t.shape[0], 0, kMaxPlaces, " elements");
    return static_cast<int>(t.shape[0]);
  }

  const Checker& check_;
  Grouping& g_;
};

void check_gate(const Checker& check, const Gate& gate) {
  check.known("gate.order", gate.order, Gate::Order::kUpFirst);
  check.finite("gate.alpha", gate.alpha);
  check.finite("gate.offset", gate.offset);
  if (!(gate.limit > 0)) check.fail("gate.limit", "a positive number", to_string(gate.limit));
}

Dense check_input_weights(const Checker& check, const Tensor& t, const Grouping& g, int tokens) {
  if (g.kind != Kind::kGathered && g.kind != Kind::kChoices) {
    check.fail("input_weights", "none, as the rows are not gathered", "a tensor");
  }
  const Dense weights = check_dense(check, "input_weights", t, Use::kRead);
  check.shape("input_weights", t, {}, {tokens, tokens == 0 ? t.shape[1] : g.rows / tokens});
  return weights;
}

}  // namespace

Call validate(const GroupedArgs& args) {
  using gemm::add_weights;
  using grouped::add_weights;
  const Tensor& leader = leader_of(args.a);
  const Checker check = checker_for(kName, "a", leader);
  Call call{start_call(check, args.a, args.quantize, args.backend), {}, args.chained};
  std::visit([&](const auto& b) { add_weights(check, b, call.product); }, args.b);

  Params& p = call.product.params;
  const Extent a = p.a.extent();
  const Extent b = p.b.extent;
  check.range("b", b.batch, 1, kMaxGroups, " matrices");
  const bool masked = std::holds_alternative<Masked>(args.groups);
  const Extent suitable{masked ? b.batch : 1, a.rows, b.columns};
  if (a != suitable || masked != (leader.rank == 3)) {
    check.fail("a", "shape " + describe(suitable, masked) + ", to suit b and the layout",
               describe(a, leader.rank == 3));
  }

  Grouping& g = call.grouping = Grouping::whole({b.batch, a.rows});
  g.experts = {.count = b.batch, .ids = b.batch};
  std::visit(LayoutReader(check, g), args.groups);
  check.range("expected_rows", args.expected_rows, 0, kMaxPlaces);
  const int spread = masked ? g.rows : ceil_div(g.rows, g.experts.ids);
  g.expected_rows = args.expected_rows > 0 ? std::min(args.expected_rows, g.rows) : spread;

  if (args.gate) {
    check_pairs(check, b.rows);
    check_gate(check, g.gate = *args.gate);
    p.gated = true;
  }
  p.out = check_dense(check, "out", args.out, Use::kWrite);
  check.shape("out", args.out, shape_of(leader).first(leader.rank - 2),
              {g.rows, p.gated ? b.rows / 2 : b.rows});
  if (args.bias) p.bias = check_bias(check, *args.bias, b, /*batched=*/true);
  if (args.input_weights)
    g.input_weights = check_input_weights(check, *args.input_weights, g, a.rows);
  return call;
}

}  // namespace dropforge::gemm::grouped
