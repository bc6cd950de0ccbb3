// WebGPU devices and buffers, for the operators' Tensors and Workspaces to point into.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "dropforge/tensor.h"

struct WGPUBufferImpl;  // What webgpu.h's WGPUBuffer and WGPUDevice point to.
struct WGPUDeviceImpl;

namespace dropforge::webgpu {

/// The address of a buffer's first byte, which keeps the buffer alive. Like a CUDA device pointer
/// it can be offset, but the host cannot read or write through it.
using Buffer = std::shared_ptr<std::byte>;

struct Options {
  /// A wgpu-native device of yours. Without one, the fastest adapter is opened, at its own limits.
  WGPUDeviceImpl* device = nullptr;
  /// Lowers the device's maxStorageBufferBindingSize, past which a call is split.
  std::uint64_t max_binding_bytes = UINT64_MAX;
};

class Context;

/// Operators submit to the device's queue and return without waiting; they take no Stream. Any
/// thread may call. A failure of the device, or the lack of wgpu-native, is a DeviceError.
class Gpu {
 public:
  explicit Gpu(const Options& options = {});

  /// For Tensors. It is valid while any copy of this object lives.
  [[nodiscard]] Device device() const { return device_; }
  /// The WGPUDevice, for buffers and shaders of your own.
  [[nodiscard]] WGPUDeviceImpl* handle() const;
  /// The adapter's name, if the device was opened here.
  [[nodiscard]] const std::string& name() const;
  /// Whether that adapter is a CPU's.
  [[nodiscard]] bool is_software() const;

  /// A new buffer of zeros.
  [[nodiscard]] Buffer allocate(std::size_t bytes) const;
  /// Gives an address to a buffer of this device with the Storage usage, and unmaps it.
  [[nodiscard]] Buffer attach(WGPUBufferImpl* buffer) const;

  /// In queue order, to, from or between buffers. Their addresses and `bytes` are multiples of 4.
  /// Only a copy to the host waits.
  void copy(void* to, const void* from, std::size_t bytes) const;
  /// Returns when the queue is empty.
  void wait() const;

 private:
  std::shared_ptr<Context> context_;
  Device device_;
};

}  // namespace dropforge::webgpu
