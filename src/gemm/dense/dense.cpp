// The dense operators' entry points: validate, plan, launch.
#include "dropforge/dense.h"

#include "core/check.h"
#include "core/device.h"
#include "gemm/dense/args.h"
#include "gemm/dense/cuda/kernels.h"
#include "gemm/dense/plan.h"
#include "gemm/dense/reference.h"
#include "gemm/dense/run.h"

namespace dropforge::dense {

void run(const Call& call, const DeviceFacts* card, Stream stream) {
  if (call.params.out.is_empty()) return;
  if (card == nullptr) return run_reference(call.params);
  if constexpr (kHasCuda) {
    const DeviceGuard guard(call.device.index);
    const cuda::Launch launch{call.params, make_plan(call, *card), call.device, *card, stream};
    switch (launch.plan.path) {
      case Path::kGeneral: return cuda::launch_general(launch);
      case Path::kWide: return cuda::launch_wide(launch);
      case Path::kNarrow: return cuda::launch_narrow(launch);
    }
  }
}

std::size_t workspace_bytes(const Args& args) {
  validate(args);
  return 0;
}

void multiply(const Args& args, Workspace /*workspace*/, Stream stream) {
  const Call call = validate(args);
  run(call, card_of(call.device), stream);
}

std::size_t workspace_bytes(const MlpArgs& args) { return validate(args).workspace_bytes; }

void mlp(const MlpArgs& args, Workspace workspace, Stream stream) {
  Checker(kMlpName, args.x.device).workspace(workspace, workspace_bytes(args));
  const MlpCalls calls = validate(args, workspace.data);
  const DeviceFacts* card = card_of(args.x.device);
  run(calls.gated, card, stream);
  run(calls.down, card, stream);
}

}  // namespace dropforge::dense
