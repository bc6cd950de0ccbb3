// What WebGPU cannot take is an exception, and never the end of the process.
#include <dlfcn.h>

#include <atomic>
#include <functional>
#include <string>
#include <thread>

#include "support/refusal.h"
#include "webgpu/guest.h"

namespace dropforge::test {
namespace {

using WebGpuFaults = WebGpuTest;

const Spec kStep{.call = Call::kDecode, .lengths = {1, 1}};

template <typename Error>
testing::AssertionResult throws(const std::function<void()>& call, const std::string& words) {
  return refused<Error>(call, "", words);
}

/// A function of wgpu-native that the library has no use for.
template <typename Handle>
void call_wgpu(const char* name, Handle handle) {
  Dl_info info{};
  dladdr(reinterpret_cast<void*>(webgpu::api().DevicePoll), &info);
  reinterpret_cast<void (*)(Handle)>(dlsym(dlopen(info.dli_fname, RTLD_NOW), name))(handle);
}

TEST_F(WebGpuFaults, AViewMustLieInABufferOfItsDevice) {
  Guest guest(gpu_with(), kStep);
  const gdn::Args good = guest.args;
  const auto refused = [&](void* data, const std::string& words) {
    guest.args.v->data = data;
    return throws<ArgumentError>([&] { guest.launch(); }, words);
  };
  float host[512] = {};
  const std::string nowhere = "gdn.decode: v: expected 1024 bytes in a buffer of webgpu:";
  EXPECT_TRUE(refused(static_cast<std::byte*>(good.v->data) + 8, "got 1016"));
  EXPECT_TRUE(refused(host, nowhere));
  EXPECT_TRUE(refused(gpu_with(640 << 10).allocate(1024).get(), nowhere));
  void* const released = gpu_with().allocate(1024).get();
  EXPECT_TRUE(refused(released, "got an address in none"));
  guest.return_home();
  EXPECT_TRUE(guest.problem.unchanged());
}

TEST_F(WebGpuFaults, WhatCannotBeBoundIsRefusedByName) {
  Guest large(gpu_with(12 << 10), kStep);
  EXPECT_TRUE(throws<ArgumentError>([&] { large.launch(); },
                                    "state: expected one token, head and slot to fit"));

  const auto device = open_default_device();
  const webgpu::Gpu gpu({.device = device.get()});
  Guest scattered(gpu, {.call = Call::kDecode, .lengths = {1}, .gates = {DecayForm::kRaw}});
  EXPECT_TRUE(
      throws<ArgumentError>([&] { scattered.launch(); }, "maxStorageBuffersPerShaderStage, got 9"));
  scattered.return_home();
  EXPECT_TRUE(scattered.problem.unchanged());
}

TEST_F(WebGpuFaults, ACallOfTooManyDispatchesIsRefusedBeforeAnyRuns) {
  Guest guest(gpu_with(12 << 10),
              {.lengths = {4000, 4000, 4000}, .heads = {4, 16, 32, 32}, .final_state = PoolSpec{}});
  EXPECT_TRUE(throws<ArgumentError>([&] { guest.launch(); }, "65536 dispatches can bind"));
  guest.return_home();
  EXPECT_TRUE(guest.problem.unchanged());
}

TEST_F(WebGpuFaults, CopiesAreChecked) {
  const webgpu::Gpu& gpu = gpu_with();
  const webgpu::Buffer buffer = gpu.allocate(16);
  float host[8] = {};
  const auto refused = [&](void* to, const void* from, std::size_t bytes, const char* words) {
    return throws<ArgumentError>([&] { gpu.copy(to, from, bytes); }, words);
  };
  EXPECT_TRUE(refused(buffer.get(), host, 6, "bytes: expected a multiple of 4"));
  EXPECT_TRUE(refused(buffer.get() + 2, host, 4, "to: expected an address aligned"));
  EXPECT_TRUE(refused(host, buffer.get() + 4, 16, "from: expected 16 bytes"));
  EXPECT_TRUE(refused(nullptr, buffer.get(), 4, "null"));
  EXPECT_TRUE(refused(host, host + 1, 4, "the host's"));
}

TEST_F(WebGpuFaults, ATensorMayOutliveItsGpu) {
  const Device device = webgpu::Gpu({.device = gpu_with().handle()}).device();
  float values[2] = {};
  const Tensor row = Tensor::contiguous(&values[0], kF32, {1, 1, 1}, device);
  const Tensor out = Tensor::contiguous(&values[1], kF32, {1, 1, 1}, device);
  EXPECT_TRUE(throws<DeviceError>([&] { gdn::decode({.q = row, .k = row, .v = row, .out = out}); },
                                  "there is no webgpu:"));
}

TEST_F(WebGpuFaults, BadBuffersAreErrorsAndTheDeviceGoesOn) {
  const auto device = open_default_device();
  const webgpu::Gpu gpu({.device = device.get()});
  for (const int bits : {39, 63}) {
    EXPECT_THROW(static_cast<void>(gpu.allocate(std::size_t{1} << bits)), DeviceError);
  }
  const auto uniform = make_buffer(device.get(), {.usage = WGPUBufferUsage_Uniform, .size = 1024});
  EXPECT_THROW(static_cast<void>(gpu.attach(uniform.get())), ArgumentError);
  EXPECT_THROW(static_cast<void>(gpu.attach(nullptr)), ArgumentError);

  Guest guest(gpu, kStep);
  const auto launch_with = [&](WGPUBuffer buffer) {
    const webgpu::Buffer attached = gpu.attach(buffer);
    gdn::Args args = guest.args;
    args.v->data = attached.get();
    gdn::decode(args);
  };
  WGPUBufferDescriptor storage{.usage = WGPUBufferUsage_Storage, .size = 1024};
  const auto destroyed = make_buffer(device.get(), storage);
  float host = 0;
  EXPECT_TRUE(throws<DeviceError>([&] { gpu.copy(&host, gpu.attach(destroyed.get()).get(), 4); },
                                  "COPY_SRC"));
  call_wgpu("wgpuBufferDestroy", destroyed.get());
  EXPECT_TRUE(throws<DeviceError>([&] { launch_with(destroyed.get()); }, "destroyed"));
  storage.mappedAtCreation = true;
  EXPECT_TRUE(guest.passes());
  EXPECT_NO_THROW(launch_with(make_buffer(device.get(), storage).get()));
}

TEST_F(WebGpuFaults, GpusThatShareADeviceKeepTheirOwnErrors) {
  const auto device = open_default_device();
  std::atomic<int> wrong = 0;
  const auto work = [&](bool is_too_large) {
    const webgpu::Gpu gpu({.device = device.get()});
    const std::size_t bytes = is_too_large ? std::size_t{1} << 39 : 16;
    for (int round = 0; round < 20000; ++round) {
      const auto allocate = [&] { static_cast<void>(gpu.allocate(bytes)); };
      const bool failed = throws<DeviceError>(allocate, "making a buffer");
      if (failed != is_too_large) ++wrong;
    }
  };
  std::jthread other(work, true);
  work(false);
  other.join();
  EXPECT_EQ(wrong, 0);
}

TEST_F(WebGpuFaults, ALostDeviceIsAnError) {
  const webgpu::Gpu gpu;
  Guest guest(gpu, kStep);
  guest.launch();
  call_wgpu("wgpuDeviceDestroy", gpu.handle());
  EXPECT_THROW(guest.launch(), DeviceError);
  EXPECT_THROW(guest.return_home(), DeviceError);
  EXPECT_THROW(static_cast<void>(gpu.allocate(16)), DeviceError);
  gpu.wait();
}

}  // namespace
}  // namespace dropforge::test
