// The public entry points: validate, then hand the call to its device's backend.
#include "dropforge/gdn.h"

#include "core/check.h"
#include "core/device.h"
#include "gdn/args.h"
#include "gdn/cpu/commit.h"
#include "gdn/cpu/recurrent.h"
#include "gdn/cuda/launch.h"
#include "gdn/gdn.h"
#include "gdn/webgpu/launch.h"

namespace dropforge::gdn {
namespace {

bool has_no_work(const Params& p) { return p.tokens == 0 && p.sequences == 0; }
bool on_cpu(const Params& p) { return p.device.kind == Device::Kind::kCpu; }
bool on_webgpu(const Params& p) { return p.device.kind == Device::Kind::kWebGpu; }

void refuse_webgpu(const char* op, const Params& p) {
  if (on_webgpu(p))
    Checker(op, p.device).fail("the call", "CPU or CUDA tensors", describe(p.device));
}

std::size_t cuda_workspace_bytes(const Params& p, const DeviceFacts& device) {
  if constexpr (kHasCuda) return cuda::prefill_workspace_bytes(p, device);
  return 0;
}

}  // namespace

std::size_t workspace_bytes(const Params& p) {
  if (has_no_work(p) || on_cpu(p)) return 0;
  if (on_webgpu(p)) return wgsl::workspace_bytes(p, Checker("gdn.prefill", p.device));
  return cuda_workspace_bytes(p, device_facts(p.device.index));
}

void prefill(const Params& p, Workspace workspace, Stream stream) {
  if (has_no_work(p)) return;
  if (on_cpu(p)) return cpu::run(p);
  const Checker check("gdn.prefill", p.device);
  if (on_webgpu(p)) return wgsl::run(p, workspace, check);

  const DeviceFacts& device = device_facts(p.device.index);
  check.workspace(workspace, cuda_workspace_bytes(p, device));
  const DeviceGuard guard(p.device.index);
  if constexpr (kHasCuda) cuda::prefill(p, device, workspace.data, stream);
}

std::size_t workspace_bytes(const Args& args) { return workspace_bytes(validate_prefill(args)); }

void prefill(const Args& args, Workspace workspace, Stream stream) {
  prefill(validate_prefill(args), workspace, stream);
}

void decode(const Args& args, Stream stream) {
  const Params p = validate_decode(args);
  if (has_no_work(p)) return;
  if (on_cpu(p)) return cpu::run(p);
  if (on_webgpu(p)) return wgsl::run(p, {}, Checker("gdn.decode", p.device));

  const DeviceFacts& device = device_facts(p.device.index);
  const DeviceGuard guard(p.device.index);
  if constexpr (kHasCuda) cuda::decode(p, device, stream);
}

void verify(const Args& args, const Drafts& drafts, Stream stream) {
  const Params p = validate_verify(args, drafts);
  refuse_webgpu("gdn.verify", p);
  if (has_no_work(p)) return;
  if (on_cpu(p)) return cpu::run(p);

  const DeviceFacts& device = device_facts(p.device.index);
  const DeviceGuard guard(p.device.index);
  if constexpr (kHasCuda) cuda::verify(p, device, stream);
}

void commit(const CommitArgs& args, Stream stream) {
  const Params p = validate_commit(args);
  refuse_webgpu("gdn.commit", p);
  if (has_no_work(p)) return;
  if (on_cpu(p)) return cpu::commit(p);

  const DeviceFacts& device = device_facts(p.device.index);
  const DeviceGuard guard(p.device.index);
  if constexpr (kHasCuda) cuda::commit(p, device, stream);
}

}  // namespace dropforge::gdn
