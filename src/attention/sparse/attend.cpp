// Sparse attention's entry point: validate, plan, launch.
#include "attention/sparse/args.h"
#include "attention/sparse/cuda/kernels.h"
#include "attention/sparse/reference.h"
#include "dropforge/sparse.h"

namespace dropforge::sparse {

void attend(const Args& args, Stream stream) {
  const Params p = validate(args);
  if (p.tokens() == 0 || p.q.heads == 0) return;
  const DeviceFacts* card = card_of(args.q.device);
  if (card == nullptr) return run_reference(p);
  const Plan plan = make_plan(p, *card);

  const DeviceGuard guard(args.q.device.index);
  if constexpr (kHasCuda) {
    const cuda::Launch launch{plan, args.q.device, *card, stream};
    switch (plan.kernel) {
      case Kernel::kGeneral: return launch_general(launch);
      case Kernel::kNarrow: return launch_narrow(launch);
      case Kernel::kRuns: return launch_runs(launch);
      case Kernel::kWide: return launch_wide(launch);
    }
  }
}

}  // namespace dropforge::sparse
