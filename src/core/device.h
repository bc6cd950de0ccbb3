// What the library needs to know of a CUDA card. Without CUDA these throw DeviceError.
#pragma once

#include <string>

#include "dropforge/tensor.h"

namespace dropforge {

/// Where this is false no kernel is linked.
constexpr bool kHasCuda = DROPFORGE_CUDA != 0;

struct DeviceFacts {
  std::string name;
  int compute_capability = 0;  ///< 90 on Hopper
  int multiprocessors = 0;
  int l2_bytes = 0;
};

/// 0 when there is no driver, no card, or the build has no CUDA. Never throws.
int cuda_device_count() noexcept;

/// Asked once per card. Throws DeviceError, naming the card, for one older than sm_80.
const DeviceFacts& device_facts(int index);

/// Null for the CPU.
inline const DeviceFacts* card_of(Device device) {
  return device.kind == Device::Kind::kCpu ? nullptr : &device_facts(device.index);
}

/// Makes a card current for a scope.
class DeviceGuard {
 public:
  explicit DeviceGuard(int index);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  int previous_ = -1;  ///< -1 when the card was current already
};

}  // namespace dropforge
