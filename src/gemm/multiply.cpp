// The product's entry points: validate, plan, bring A into the form that the plan needs, launch.
#include "gemm/multiply.h"

#include <algorithm>
#include <optional>
#include <string>

#include "core/check.h"
#include "core/device.h"
#include "dropforge/error.h"
#include "dropforge/gemm.h"
#include "gemm/args.h"
#include "gemm/convert.h"
#include "gemm/cuda/kernels.h"
#include "gemm/reference.h"

namespace dropforge::gemm {
namespace {

void launch_product(const Plan& plan, Device device, const DeviceFacts& card, Stream stream) {
  if constexpr (kHasCuda) {
    switch (plan.path) {
      case Path::kGeneral:
      case Path::kPlain:
        return cuda::launch_general(plan.params, Grouping::whole(plan.params.out.extent), card,
                                    stream);
      case Path::kMxfp4: return cuda::launch_mxfp4(plan, device, card, stream);
      case Path::kNvfp4: return cuda::launch_nvfp4(plan, device, card, stream);
      case Path::kAiter: return cuda::launch_aiter(plan, device, card, stream);
      case Path::kFolded:
      case Path::kFp8: return cuda::launch_fp8(plan, device, card, stream);
      case Path::kUpright: return cuda::launch_upright(plan, device, card, stream);
    }
  }
}

}  // namespace

void stage_activations(const Call& call, const Plan& plan, Stream stream, Indices counts) {
  const Activations& a = call.params.a;
  if (is_empty(a.extent())) return;
  if (plan.quantized_a) {
    const Rule rule = call.quantize == Quantize::kMxfp4 ? Rule::kEven : Rule::kFree;
    run_quantize(a.dense, *plan.quantized_a, rule, call.device, stream, counts);
  }
  if (!plan.dense_a) return;
  if (!plan.quantized_a && !a.is_quantized) {
    return run_copy(a.dense, *plan.dense_a, call.device, stream, counts);
  }
  // Without its tensor scale, which the product applies, an FP4 value is exact in bfloat16.
  Matrix codes = plan.params.a.quantized;
  codes.tensor_scales = nullptr;
  run_dequantize(codes, *plan.dense_a, call.device, stream, counts);
}

void run(const Call& call, const Plan& plan, Stream stream) {
  const DeviceFacts* card = card_of(call.device);
  std::optional<DeviceGuard> guard;
  if (card != nullptr) guard.emplace(call.device.index);
  stage_activations(call, plan, stream);
  if (card == nullptr) return run_reference(plan.params, Grouping::whole(plan.params.out.extent));
  launch_product(plan, call.device, *card, stream);
  if (!plan.tail) return;
  Plan rest = plan;
  rest.schedule = *plan.tail;
  launch_product(rest, call.device, *card, stream);
}

std::size_t workspace_bytes(const Args& args) {
  const Call call = validate(args);
  return make_plan(call, card_of(call.device)).workspace_bytes;
}

void multiply(const Args& args, Workspace workspace, Stream stream) {
  const Call call = validate(args);
  if (is_empty(call.params.out.extent)) return;
  const Plan plan = make_plan(call, card_of(call.device), workspace.data);
  Checker(kMultiplyName, call.device).workspace(workspace, plan.workspace_bytes);
  run(call, plan, stream);
}

std::size_t workspace_bytes(std::span<const Args> list) {
  std::size_t most = 0;
  for (std::size_t i = 0; i < list.size(); ++i) {
    try {
      Checker(kMultiplyName, leader_of(list[0].a).device).view("a", leader_of(list[i].a));
      most = std::max(most, workspace_bytes(list[i]));
    } catch (const ArgumentError& error) {
      throw ArgumentError(error.what() + (" (in product " + std::to_string(i) + ")"));
    }
  }
  return most;
}

void multiply(std::span<const Args> list, Workspace workspace, Stream stream) {
  Checker(kMultiplyName, {}).workspace(workspace, workspace_bytes(list));
  for (const Args& args : list) multiply(args, workspace, stream);
}

}  // namespace dropforge::gemm
