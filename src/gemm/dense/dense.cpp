// The dense operators' entry points: validate, plan, launch.
#include "dropforge/dense.h"

#include <algorithm>

#include "core/check.h"
#include "core/device.h"
#include "gemm/dense/args.h"
#include "gemm/dense/cuda/kernels.h"
#include "gemm/dense/operands.h"
#include "gemm/dense/plan.h"
#include "gemm/dense/reference.h"
#include "gemm/dense/run.h"

namespace dropforge::dense {

void run(const Call& given, const DeviceFacts* card, Workspace workspace, Stream stream) {
  if (given.params.out.is_empty()) return;
  if (card == nullptr) return run_reference(given.params);
  if constexpr (kHasCuda) {
    const std::size_t bytes = stage(given, card).workspace_bytes;
    const bool stages = bytes > 0 && workspace.data != nullptr && workspace.bytes >= bytes;
    const Staged staged = stages ? stage(given, card, workspace.data) : Staged{given};
    const Call& call = staged.call;
    const DeviceGuard guard(call.device.index);
    for (const Copy& copy : staged.copies) {
      if (copy.to.is_empty()) continue;
      cuda::launch_copy(copy,
                        {call.params, plan_copy(copy, call, *card), call.device, *card, stream});
    }
    const cuda::Launch launch{call.params, make_plan(call, *card), call.device, *card, stream};
    switch (launch.plan.path) {
      case Path::kGeneral: return cuda::launch_general(launch);
      case Path::kWide: return cuda::launch_wide(launch);
      case Path::kNarrow: return cuda::launch_narrow(launch);
    }
  }
}

std::size_t workspace_bytes(const Args& args) {
  const Call call = validate(args);
  return stage(call, card_of(call.device)).workspace_bytes;
}

void multiply(const Args& args, Workspace workspace, Stream stream) {
  const Call call = validate(args);
  run(call, card_of(call.device), workspace, stream);
}

std::size_t workspace_bytes(const MlpArgs& args) {
  const MlpCalls calls = validate(args);
  const DeviceFacts* card = card_of(args.x.device);
  return calls.product_bytes + std::max(stage(calls.gated, card).workspace_bytes,
                                        stage(calls.down, card).workspace_bytes);
}

void mlp(const MlpArgs& args, Workspace workspace, Stream stream) {
  const std::size_t product_bytes = validate(args).product_bytes;
  Checker(kMlpName, args.x.device).workspace(workspace, product_bytes);
  const MlpCalls calls = validate(args, workspace.data);
  const DeviceFacts* card = card_of(args.x.device);
  const Workspace rest{static_cast<std::byte*>(workspace.data) + product_bytes,
                       workspace.bytes - product_bytes};
  run(calls.gated, card, rest, stream);
  run(calls.down, card, rest, stream);
}

}  // namespace dropforge::dense
