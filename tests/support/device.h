// The few things that a test does to a device, in one form for the CPU, CUDA and WebGPU.
#pragma once

#include <gtest/gtest.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <ostream>
#include <string>

#include "dropforge/tensor.h"
#include "dropforge/webgpu.h"

namespace dropforge::test {

enum class Target : std::uint8_t {
  kCpu,
  kCudaGeneral,
  kCudaAuto,
  kWebGpuGeneral,
  kWebGpuAuto,
  kWebGpuSplit,  ///< as kWebGpuAuto, with bindings of 640 KiB
};

std::ostream& operator<<(std::ostream& stream, Target target);
Device device_of(Target target);
Backend backend_of(Target target);
bool runs_hopper_kernels(Target target);

/// Opened on first use, and never closed. Throws DeviceError where there is no WebGPU.
const webgpu::Gpu& gpu_with(std::uint64_t max_binding_bytes = UINT64_MAX);
/// Why the target cannot run here, or nothing.
std::string obstacle_to(Target target);

/// Skips a target that cannot run here.
class TargetTest : public testing::TestWithParam<Target> {
 protected:
  void SetUp() override;
};

/// Runs the TEST_Ps of `suite` on every target, as suite.test/cpu, /cuda_general and so on.
#define DROPFORGE_ON_EVERY_TARGET(suite)                                                  \
  INSTANTIATE_TEST_SUITE_P(                                                               \
      , suite,                                                                            \
      testing::Values(Target::kCpu, Target::kCudaGeneral, Target::kCudaAuto,              \
                      Target::kWebGpuGeneral, Target::kWebGpuAuto, Target::kWebGpuSplit), \
      testing::PrintToStringParamName())

/// For operators that have the CPU and CUDA, and no choice of backend.
#define DROPFORGE_ON_BOTH_DEVICES(suite)                                              \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::Values(Target::kCpu, Target::kCudaAuto), \
                           testing::PrintToStringParamName())

using Bytes = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

/// Memory that costs no time until it is touched.
Bytes allocate(Device device, std::size_t bytes);

/// Copies to, from or within `device`, after all the work that it has been given.
void copy(Device device, void* to, const void* from, std::size_t bytes);

/// Returns a function that does `work` again: a captured CUDA graph, or elsewhere `work` itself.
std::function<void()> record(Device device, const std::function<void(Stream)>& work);

/// Of CUDA work, which is captured and not run.
std::size_t count_launches(const std::function<void(Stream)>& work);

}  // namespace dropforge::test
