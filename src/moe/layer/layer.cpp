// The layer's entry points: validate and plan every step, and only then take them in turn.
#include "core/check.h"
#include "core/device.h"
#include "dropforge/moe_layer.h"
#include "moe/layer/plan.h"

namespace dropforge::moe {
namespace {

LayerPlan plan_in(const auto& args, Workspace workspace) {
  LayerPlan plan = plan_layer(args, workspace);
  Checker(name_of(args), plan.device).workspace(workspace, plan.workspace_bytes);
  return plan;
}

void run(const LayerPlan& plan, Stream stream) {
  if (plan.alignment) align(plan.ids, *plan.alignment, stream);
  gemm::multiply(plan.gate_up, plan.scratch, stream);
  gemm::multiply(plan.down, plan.scratch, stream);
  if (!plan.combine) return;
  if (plan.device.kind == Device::Kind::kCpu) return run_reference(*plan.combine);
  const DeviceFacts& card = device_facts(plan.device.index);
  const DeviceGuard guard(plan.device.index);
  if constexpr (kHasCuda) cuda::launch_combine(*plan.combine, card, stream);
}

}  // namespace

std::size_t workspace_bytes(const LayerArgs& args) { return plan_layer(args, {}).workspace_bytes; }

std::size_t workspace_bytes(const MaskedArgs& args) { return plan_layer(args, {}).workspace_bytes; }

void layer(const LayerArgs& args, Workspace workspace, Stream stream) {
  const LayerPlan plan = plan_in(args, workspace);
  if (const auto* router = std::get_if<RouteArgs>(&args.routing)) route(*router, stream);
  if (!is_empty(args.out)) run(plan, stream);
}

void masked_layer(const MaskedArgs& args, Workspace workspace, Stream stream) {
  const LayerPlan plan = plan_in(args, workspace);
  if (!is_empty(args.out)) run(plan, stream);
}

}  // namespace dropforge::moe
