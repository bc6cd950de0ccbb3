#include "moe/layer/plan.h"

#include <algorithm>
#include <cstdint>
#include <string>

#include "core/carver.h"
#include "core/check.h"
#include "core/dtype.h"
#include "dropforge/error.h"

namespace dropforge::moe {
namespace {

/// Hands out tensors whose rows are aligned. With no workspace they get addresses all the same,
/// since a product refuses a tensor without one.
class Room {
 public:
  Room(Device device, Workspace workspace)
      : device_(device),
        start_(workspace.data != nullptr ? reinterpret_cast<std::uintptr_t>(workspace.data)
                                         : Carver::kAlignment),
        carver_(reinterpret_cast<void*>(start_)) {}  // NOLINT(performance-no-int-to-ptr)

  Tensor take(DType dtype, std::initializer_list<std::int64_t> shape) {
    Tensor t = Tensor::contiguous(nullptr, dtype, shape, device_);
    std::int64_t size = ceil_div<std::int64_t>(t.shape[t.rank - 1], kResultRun) * kResultRun;
    for (int axis = t.rank - 2; axis >= 0; --axis) size = (t.strides[axis] = size) * t.shape[axis];
    t.data = carver_.take<std::byte>(size * dtype_size(dtype));
    return t;
  }

  /// Adds the products' scratch. The total does not depend on where the workspace starts.
  void finish(const char* op, LayerPlan& plan) {
    plan.scratch.bytes =
        std::max(scratch_for(op, "gate_up", plan.gate_up), scratch_for(op, "down", plan.down));
    plan.scratch.data = carver_.take<std::byte>(static_cast<std::int64_t>(plan.scratch.bytes));
    const std::uintptr_t first = ceil_div(start_, Carver::kAlignment) * Carver::kAlignment;
    plan.workspace_bytes = is_empty(plan.down.out) ? 0 : carver_.measured_bytes() - first;
  }

 private:
  static std::size_t scratch_for(const char* op, const char* name,
                                 const gemm::GroupedArgs& product) {
    try {
      return gemm::workspace_bytes(product);
    } catch (const ArgumentError& error) {
      throw ArgumentError(std::string(op) + ": " + name + ", as the b of " + error.what());
    }
  }

  Device device_;
  std::uintptr_t start_;
  Carver carver_;
};

/// Both products, without their groups.
LayerPlan plan_products(const auto& args, Device device, const Tensor& between, const Tensor& out,
                        int expected_rows) {
  const Experts& experts = args.experts;
  const bool quantized = std::holds_alternative<gemm::Quantized>(args.x);
  return {.device = device,
          .gate_up = {.a = args.x,
                      .b = experts.gate_up,
                      .out = between,
                      .bias = experts.gate_up_bias,
                      .gate = experts.gate,
                      .quantize = quantized ? gemm::Quantize::kNone : experts.quantize,
                      .expected_rows = expected_rows,
                      .backend = args.backend},
          .down = {.a = between,
                   .b = experts.down,
                   .out = out,
                   .bias = experts.down_bias,
                   .quantize = experts.quantize,
                   .expected_rows = expected_rows,
                   .chained = true,
                   .backend = args.backend}};
}

int all_experts(const LayerArgs& args, const LocalExperts& here) {
  if (args.all_experts > 0) return args.all_experts;
  const auto* router = std::get_if<RouteArgs>(&args.routing);
  return router != nullptr ? static_cast<int>(router->logits.shape[1]) : here.first + here.ids;
}

Alignment plan_alignment(const LayerArgs& args, const LocalExperts& here, int slots,
                         int expected_rows, Room& room) {
  const int experts = here.first + here.ids;
  const int block_size = gemm::suitable_block_size(expected_rows);
  const std::int64_t capacity = aligned_capacity(slots, experts, block_size);
  return {.experts = experts,
          .block_size = block_size,
          .slots = room.take(DType::kInt32, {capacity}),
          .block_experts = room.take(DType::kInt32, {capacity / block_size}),
          .total = room.take(DType::kInt32, {1}),
          .expert_map = args.expert_map,
          .drop_absent = true};
}

}  // namespace

LayerPlan plan_layer(const LayerArgs& args, Workspace workspace) {
  auto [shape, routing, combine] = validate(args);
  const int slots = combine.out.rows * combine.top_k;
  const int expected_rows = ceil_div(slots, all_experts(args, combine.experts));
  Room room(shape.device, workspace);
  const Tensor between = room.take(shape.dtype, {slots, shape.intermediate});
  const Tensor results = room.take(shape.dtype, {slots, shape.hidden});
  LayerPlan plan = plan_products(args, shape.device, between, results, expected_rows);
  plan.ids = routing.ids;
  if (args.weigh_inputs) plan.gate_up.input_weights = routing.weights;
  combine.results = {results.data, results.dtype, slots, shape.hidden, results.strides[0], 1};
  plan.combine = combine;

  if (slots <= gemm::kMaxChosen) {
    plan.gate_up.groups = plan.down.groups =
        gemm::Choices{routing.ids, args.expert_map, args.first_expert};
  } else {
    const Alignment& sorted =
        plan.alignment.emplace(plan_alignment(args, combine.experts, slots, expected_rows, room));
    const auto gathered = [&](int top_k) {
      return gemm::Gathered{sorted.slots, sorted.block_experts, sorted.total, sorted.block_size,
                            top_k,        args.first_expert};
    };
    plan.gate_up.groups = gathered(combine.top_k);
    plan.down.groups = gathered(1);
  }
  room.finish(name_of(args), plan);
  return plan;
}

LayerPlan plan_layer(const MaskedArgs& args, Workspace workspace) {
  const LayerShape shape = validate(args);
  Room room(shape.device, workspace);
  const Tensor between =
      room.take(shape.dtype, {shape.experts, args.out.shape[1], shape.intermediate});
  LayerPlan plan = plan_products(args, shape.device, between, args.out, args.expected_rows);
  plan.gate_up.groups = plan.down.groups = gemm::Masked{args.counts};
  room.finish(name_of(args), plan);
  return plan;
}

}  // namespace dropforge::moe
