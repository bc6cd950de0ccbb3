// Attention's entry points: validate, plan, launch.
#include "dropforge/attention.h"

#include "attention/args.h"
#include "attention/cuda/kernels.h"
#include "attention/reference.h"
#include "core/check.h"

namespace dropforge::attention {

std::size_t workspace_bytes(const Args& args) {
  const Call call = validate(args);
  return make_plan(call, card_of(call.device)).workspace_bytes;
}

void attend(const Args& args, Workspace workspace, Stream stream) {
  const Call call = validate(args);
  if (call.has_no_work()) return;
  const DeviceFacts* card = card_of(call.device);
  if (card == nullptr) return run_reference(call.params);
  const Plan plan = make_plan(call, card, workspace.data);
  Checker(kAttendName, call.device).workspace(workspace, plan.workspace_bytes);

  const DeviceGuard guard(call.device.index);
  if constexpr (kHasCuda) {
    const cuda::Launch launch{plan, call.device, *card, stream};
    switch (plan.kernel) {
      case Kernel::kGeneral: return launch_general(launch, call.max_queries);
      case Kernel::kPrefill: return launch_prefill(launch);
      case Kernel::kDecode: launch_decode(launch); break;
      case Kernel::kLatent: launch_latent(launch); break;
    }
    if (plan.split.shares > 1) launch_join(launch);
  }
}

}  // namespace dropforge::attention
