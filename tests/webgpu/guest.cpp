#include "webgpu/guest.h"

#include <algorithm>
#include <utility>

#include "webgpu/address.h"

namespace dropforge::test {
namespace {

using webgpu::api;
using webgpu::round_up;

constexpr std::size_t kOneBufferBytes = 8 << 20;

std::vector<Tensor*> tensors_of(gdn::Args& a) {
  std::vector<Tensor*> tensors{&a.out};
  for (auto* t :
       {&a.q, &a.k, &a.v, &a.qkv, &a.g, &a.beta, &a.a_log, &a.dt_bias, &a.offsets, &a.state,
        &a.state_indices, &a.has_initial_state, &a.final_state, &a.final_state_indices}) {
    if (*t) tensors.push_back(&**t);
  }
  if (!a.journal) return tensors;
  for (Tensor* t : {&a.journal->decay, &a.journal->k, &a.journal->u}) tensors.push_back(t);
  if (a.journal->counts) tensors.push_back(&*a.journal->counts);
  return tensors;
}

std::vector<Memory*> memories_of(const Problem& p) {
  std::vector<Memory*> memories;
  for (const Array* array :
       {&p.q, &p.k, &p.v, &p.out, &p.g, &p.beta, &p.a_log, &p.dt_bias, &p.offsets, &p.state,
        &p.state_indices, &p.has_initial_state, &p.final_state, &p.final_state_indices,
        &p.journal_decay, &p.journal_k, &p.journal_u, &p.journal_counts}) {
    if (*array) memories.push_back(array->memory.get());
  }
  memories.erase(std::unique(memories.begin(), memories.end()), memories.end());
  return memories;
}

}  // namespace

Guest::Guest(const webgpu::Gpu& gpu, const Spec& spec, Buffers buffers)
    : problem(Target::kCpu, spec), args(problem.args()), gpu_(gpu) {
  if (buffers == Buffers::kOne) {
    buffers_.push_back(gpu.allocate(kOneBufferBytes));
    used_ = 16;
  }
  problem.upload();
  for (Memory* const memory : memories_of(problem)) {
    const std::size_t bytes = round_up(memory->bytes(), 4);
    std::byte* const home = memory->on_device();
    std::byte* const away = places_.emplace_back(memory, place(bytes)).second;
    gpu.copy(away, home, bytes);
    for (Tensor* t : tensors_of(args)) {
      auto* const data = static_cast<std::byte*>(t->data);
      if (data >= home && data < home + bytes) t->data = away + (data - home);
      t->device = gpu.device();
    }
  }
  if (spec.decodes()) return;
  workspace.bytes = gdn::workspace_bytes(args);
  workspace.data = place(workspace.bytes);
  const std::vector poison(workspace.bytes, std::byte{0xFF});
  gpu.copy(workspace.data, poison.data(), poison.size());
}

std::byte* Guest::place(std::size_t bytes) {
  if (!used_) return buffers_.emplace_back(gpu_.allocate(bytes)).get();
  return buffers_.front().get() + std::exchange(*used_, *used_ + round_up(bytes, 16));
}

void Guest::launch() { problem.spec.decodes() ? gdn::decode(args) : gdn::prefill(args, workspace); }

void Guest::return_home() {
  for (const auto& [memory, away] : places_) {
    gpu_.copy(memory->on_device(), away, round_up(memory->bytes(), 4));
  }
}

testing::AssertionResult Guest::passes() {
  launch();
  return_home();
  return problem.verify();
}

webgpu::Owned<WGPUDevice> open_default_device() {
  const auto take = [](auto, auto handle, WGPUStringView, void* place, void*) {
    *static_cast<decltype(handle)*>(place) = handle;
  };
  const WGPUInstanceExtras extras{
      .chain = {.sType = static_cast<WGPUSType>(WGPUSType_InstanceExtras)},
      .backends = WGPUInstanceBackend_Primary};
  const WGPUInstanceDescriptor descriptor{.nextInChain = &extras.chain};
  WGPUInstance instance = api().CreateInstance(&descriptor);
  WGPUAdapter adapter = nullptr;
  WGPUDevice device = nullptr;
  api().InstanceRequestAdapter(instance, nullptr, {.callback = take, .userdata1 = &adapter});
  api().AdapterRequestDevice(adapter, nullptr, {.callback = take, .userdata1 = &device});
  api().AdapterRelease(adapter);
  api().InstanceRelease(instance);
  return {device, api().DeviceRelease};
}

webgpu::Owned<WGPUBuffer> make_buffer(WGPUDevice device, const WGPUBufferDescriptor& descriptor) {
  return {api().DeviceCreateBuffer(device, &descriptor), api().BufferRelease};
}

}  // namespace dropforge::test
