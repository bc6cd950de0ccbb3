#include "moe/layer/args.h"

#include <array>
#include <string>

#include "core/check.h"
#include "core/dtype.h"
#include "moe/args.h"

namespace dropforge::moe {
namespace {

using Input = std::variant<Tensor, gemm::Quantized>;
using Sizes = std::array<std::int64_t, 3>;

constexpr std::int64_t kMaxSize = 1 << 29;

const Tensor& leader_of(const Input& x) {
  const auto* quantized = std::get_if<gemm::Quantized>(&x);
  return quantized != nullptr ? quantized->codes : std::get<Tensor>(x);
}

/// In values, whatever holds them. A matrix is a batch of one.
Sizes sizes_of(const Checker& check, const char* name, const Tensor& t) {
  check.view(name, t);
  check.range(name, t.rank, 2, 3, " axes");
  for (const std::int64_t size : shape_of(t))
    check.range(name, size, 0, kMaxSize, " along an axis");
  return {t.rank == 3 ? t.shape[0] : 1, t.shape[t.rank - 2], t.shape[t.rank - 1]};
}

Sizes sizes_of(const Checker& check, const char* name, const gemm::Quantized& q) {
  Sizes sizes = sizes_of(check, name, q.codes);
  if (q.format != gemm::Format::kFp8) sizes[2] *= 2;
  return sizes;
}

Sizes sizes_of(const Checker& check, const char* name, const gemm::Packed& packed) {
  const Sizes sizes{packed.packing.batch, packed.packing.rows, packed.packing.columns};
  for (const std::int64_t size : sizes) check.range(name, size, 0, kMaxSize, " along an axis");
  return sizes;
}

template <class... Forms>
Sizes sizes_of(const Checker& check, const char* name, const std::variant<Forms...>& x) {
  return std::visit([&](const auto& form) { return sizes_of(check, name, form); }, x);
}

/// `rank` is that of x and `out`.
LayerShape check_shape(const Checker& check, const Input& x, const Experts& experts,
                       const Tensor& out, int rank) {
  const auto [count, rows, hidden] = sizes_of(check, "gate_up", experts.gate_up);
  check.range("gate_up", count, 1, gemm::kMaxGroups, " experts");
  if (rows == 0 || rows % 2 != 0) {
    check.fail("gate_up", "an even number of rows, from 2", std::to_string(rows));
  }
  const Sizes expected{count, hidden, rows / 2};
  if (const Sizes down = sizes_of(check, "down", experts.down); down != expected) {
    check.fail("down", "values of shape " + describe(expected) + ", to suit gate_up",
               describe(down));
  }

  const Tensor& leader = leader_of(x);
  const Sizes given = sizes_of(check, "x", x);
  const Sizes suitable{rank == 3 ? count : 1, given[1], hidden};
  if (leader.rank != rank || given != suitable) {
    check.fail("x",
               "values of shape " + describe(Extents(suitable).last(rank)) + ", to suit gate_up",
               describe(Extents(given).last(leader.rank)));
  }
  const bool quantized = std::holds_alternative<gemm::Quantized>(x);
  if (!quantized && leader.dtype != DType::kBFloat16 && leader.dtype != DType::kFloat16) {
    check.fail("x", "dtype bfloat16 or float16", dtype_name(leader.dtype));
  }
  check.floats("out", out, Extents(suitable).last(rank), {});
  check.writable("out", out);
  return {leader.device, quantized ? DType::kBFloat16 : leader.dtype, static_cast<int>(count),
          static_cast<int>(hidden), static_cast<int>(rows / 2)};
}

Routing routing_of(const LayerArgs& args) {
  const auto* router = std::get_if<RouteArgs>(&args.routing);
  if (router == nullptr) return std::get<Routing>(args.routing);
  validate_route(*router);
  return {router->weights, router->ids};
}

}  // namespace

LayerCall validate(const LayerArgs& args) {
  const Checker check = checker_for(name_of(args), "x", leader_of(args.x));
  const LayerShape shape = check_shape(check, args.x, args.experts, args.out, 2);
  const Routing routing = routing_of(args);
  CombineParams combine{
      .out = check_table(check, "out", args.out, 2),
      .ids = check.slot_ids("ids", routing.ids),
      .experts = check.local_experts(shape.experts, args.expert_map, args.first_expert)};
  const std::int64_t top_k = routing.ids.shape[1];
  check.shape("ids", routing.ids, {}, {combine.out.rows, top_k});
  check.range("ids", top_k, 1, kMaxChoices, " choices for a token");
  check.range("ids", combine.out.rows * top_k, 0, kMaxSize, " slots");
  combine.top_k = static_cast<int>(top_k);
  check.floats("weights", routing.weights, shape_of(routing.ids), {});
  if (!args.weigh_inputs) combine.weights = check_table(check, "weights", routing.weights, 2);

  check.range("first_expert", args.first_expert, 0, kMaxExperts + 1 - shape.experts);
  check.range("expert_map", combine.experts.ids, shape.experts, kMaxExperts + 1, " elements");
  check.range("all_experts", args.all_experts, 0, kMaxSize);
  return {shape, routing, combine};
}

LayerShape validate(const MaskedArgs& args) {
  const Checker check = checker_for(name_of(args), "x", leader_of(args.x));
  const LayerShape shape = check_shape(check, args.x, args.experts, args.out, 3);
  static_cast<void>(check.indices("counts", args.counts, shape.experts));
  check.range("expected_rows", args.expected_rows, 0, kMaxSize);
  return shape;
}

}  // namespace dropforge::moe
