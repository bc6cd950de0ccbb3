// The public entry points: validate, then hand the call to its device's backend.
#include <algorithm>
#include <cstdint>

#include "core/check.h"
#include "core/device.h"
#include "dropforge/gdn_layer.h"
#include "gdn/cpu/recurrent.h"
#include "gdn/cuda/launch.h"
#include "gdn/layer/args.h"
#include "gdn/layer/cpu/kernels.h"
#include "gdn/layer/cuda/kernels.h"
#include "gdn/layer/plan.h"

namespace dropforge::gdn {
namespace {

bool on_cpu(Device device) { return device.kind == Device::Kind::kCpu; }

bool is_fused(const LayerParams& p) {
  const Device device = p.recurrence.device;
  return !on_cpu(device) && fits_fused_decode(p, device_facts(device.index));
}

/// The staging, with room to align it, and then the recurrence's own scratch.
std::size_t workspace_bytes(const std::optional<LayerParams>& phase) {
  if (!phase || is_fused(*phase)) return 0;
  std::size_t bytes = kStagingAlignment + staging_bytes(*phase);
  const Device device = phase->recurrence.device;
  if (on_cpu(device) || phase->phase != Phase::kPrefill) return bytes;
  if constexpr (kHasCuda) {
    // Of an address, only its alignment enters a plan.
    bytes += cuda::prefill_workspace_bytes(stage(*phase, nullptr).recurrence,
                                           device_facts(device.index));
  }
  return bytes;
}

std::size_t workspace_bytes(const Phases& phases) {
  return std::max(workspace_bytes(phases.rest), workspace_bytes(phases.decodes));
}

void run_on_cuda(const LayerParams& p, void* scratch, Stream stream) {
  const DeviceFacts& device = device_facts(p.recurrence.device.index);
  if constexpr (kHasCuda) {
    cuda::launch_conv(p.recurrence, p.conv, device, stream);
    switch (p.phase) {
      case Phase::kPrefill: cuda::prefill(p.recurrence, device, scratch, stream); break;
      case Phase::kDecode: cuda::decode(p.recurrence, device, stream); break;
      case Phase::kVerify: cuda::verify(p.recurrence, device, stream); break;
    }
    cuda::launch_norm(p.norm, device, stream);
  }
}

void run(const LayerParams& phase, Workspace workspace, Stream stream) {
  const Device device = phase.recurrence.device;
  if (is_fused(phase)) {
    if constexpr (kHasCuda) cuda::launch_fused_decode(phase, device_facts(device.index), stream);
    return;
  }
  auto* const staging = static_cast<std::byte*>(workspace.data) +
                        -reinterpret_cast<std::uintptr_t>(workspace.data) % kStagingAlignment;
  const LayerParams p = stage(phase, staging);
  if (!on_cpu(device)) return run_on_cuda(p, staging + staging_bytes(p), stream);
  cpu::convolve(p.recurrence, p.conv);
  cpu::run(p.recurrence);
  cpu::normalise(p.norm);
}

Phases phases_of(const LayerArgs& args) {
  return split(validate_layer(args), static_cast<int>(args.decodes));
}

}  // namespace

void causal_conv(const ConvArgs& args, Stream stream) {
  const ConvCall call = validate_conv(args);
  if (on_cpu(args.x.device)) return cpu::convolve(call.batch, call.conv);
  const DeviceFacts& device = device_facts(args.x.device.index);
  const DeviceGuard guard(args.x.device.index);
  if constexpr (kHasCuda) cuda::launch_conv(call.batch, call.conv, device, stream);
}

void gated_rms_norm(const Tensor& x, const Norm& norm, const Tensor& out, Stream stream) {
  const NormParams p = validate_norm(x, norm, out);
  if (on_cpu(x.device)) return cpu::normalise(p);
  const DeviceFacts& device = device_facts(x.device.index);
  const DeviceGuard guard(x.device.index);
  if constexpr (kHasCuda) cuda::launch_norm(p, device, stream);
}

std::size_t workspace_bytes(const LayerArgs& args) { return workspace_bytes(phases_of(args)); }

void layer(const LayerArgs& args, Workspace workspace, Stream stream) {
  const Phases phases = phases_of(args);
  const Device device = args.recurrence.qkv->device;
  Checker(kLayerName, device).workspace(workspace, workspace_bytes(phases));
  std::optional<DeviceGuard> guard;
  if (!on_cpu(device)) guard.emplace(device.index);
  if (phases.rest) run(*phases.rest, workspace, stream);
  if (phases.decodes) run(*phases.decodes, workspace, stream);
}

}  // namespace dropforge::gdn
