// The entry points: validate, plan, launch.
#include "dropforge/moe.h"

#include "core/device.h"
#include "moe/args.h"
#include "moe/cuda/kernels.h"
#include "moe/reference.h"

namespace dropforge::moe {
namespace {

/// Takes either step, or both.
template <class... Steps>
void run(Device device, Stream stream, const Steps&... steps) {
  if (device.kind == Device::Kind::kCpu) return (run_reference(steps), ...);
  const DeviceFacts& card = device_facts(device.index);
  const DeviceGuard guard(device.index);
  if constexpr (kHasCuda) cuda::launch_steps(steps..., card, stream);
}

}  // namespace

void route(const RouteArgs& args, Stream stream) {
  run(args.logits.device, stream, validate_route(args));
}

void align(const Tensor& ids, const Alignment& out, Stream stream) {
  run(ids.device, stream, validate_align("moe.align", ids, out));
}

void route(const RouteArgs& args, const Alignment& out, Stream stream) {
  const RouteParams routing = validate_route(args);
  const int experts = routing.logits.columns + (args.shared_weight ? 1 : 0);
  const AlignParams sorting = validate_align("moe.route", args.ids, out, experts);
  if (fits_one_block(sorting)) return run(args.logits.device, stream, routing, sorting);
  run(args.logits.device, stream, routing);
  run(args.logits.device, stream, sorting);
}

}  // namespace dropforge::moe
