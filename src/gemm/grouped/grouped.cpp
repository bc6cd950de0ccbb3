// The grouped product's entry points: validate, plan, bring A into the plan's form, launch.
#include "dropforge/grouped.h"

#include <optional>

#include "core/check.h"
#include "core/device.h"
#include "gemm/cuda/kernels.h"
#include "gemm/grouped/cuda/kernels.h"
#include "gemm/grouped/run.h"
#include "gemm/multiply.h"
#include "gemm/reference.h"

namespace dropforge::gemm {
namespace {

void launch_product(const grouped::Launch& launch) {
  if constexpr (kHasCuda) {
    switch (launch.plan.product.path) {
      case Path::kPlain:
      case Path::kMxfp4:
      case Path::kNvfp4: return grouped::launch_16_bit(launch);
      case Path::kFolded:
      case Path::kFp8: return grouped::launch_fp8(launch);
      default:
        return cuda::launch_general(launch.plan.product.params, launch.grouping, launch.card,
                                    launch.stream);
    }
  }
}

}  // namespace

void grouped::run(const Call& call, const Plan& plan, Stream stream) {
  const Device device = call.product.device;
  const DeviceFacts* card = card_of(device);
  std::optional<DeviceGuard> guard;
  if (card != nullptr) guard.emplace(device.index);
  if constexpr (kHasCuda) {
    if (plan.counter != nullptr) zero_counter(plan.counter, stream);
  }
  const bool masked = call.grouping.kind == Grouping::Kind::kMasked;
  stage_activations(call.product, plan.product, stream, masked ? call.grouping.index : Indices{});
  if (card == nullptr) return run_reference(plan.product.params, call.grouping);
  launch_product({plan, call.grouping, device, *card, stream});
}

int suitable_block_size(int expected_rows) { return grouped::shape_for(expected_rows).tokens; }

std::size_t workspace_bytes(const GroupedArgs& args) {
  const grouped::Call call = grouped::validate(args);
  return make_plan(call, card_of(call.product.device)).product.workspace_bytes;
}

void multiply(const GroupedArgs& args, Workspace workspace, Stream stream) {
  const grouped::Call call = grouped::validate(args);
  if (call.has_no_work()) return;
  const Device device = call.product.device;
  const grouped::Plan plan = make_plan(call, card_of(device), workspace.data);
  Checker(grouped::kName, device).workspace(workspace, plan.product.workspace_bytes);
  run(call, plan, stream);
}

}  // namespace dropforge::gemm
