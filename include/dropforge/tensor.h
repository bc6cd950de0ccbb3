// Views of memory that the caller owns.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>

#include "dropforge/error.h"

struct CUstream_st;

namespace dropforge {

enum class DType : std::uint8_t {
  kFloat32,
  kFloat16,
  kBFloat16,
  kInt32,
  kInt64,
  kBool,
  kUInt8,       ///< plain bytes, such as pairs of FP4 codes
  kFloat8E4M3,  ///< e4m3fn: no infinity, and at most 448
  kFloat8E8M0,  ///< a power of two, 2^(byte - 127), or NaN
};

struct Device {
  enum class Kind : std::uint8_t { kCpu, kCuda, kWebGpu };  ///< webgpu::Gpu gives the last

  Kind kind = Kind::kCpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {Kind::kCuda, index}; }
  friend constexpr bool operator==(Device, Device) = default;
};

/// A strided view. Strides count elements.
struct Tensor {
  static constexpr int kMaxRank = 6;

  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Device device;
  int rank = 0;
  std::array<std::int64_t, kMaxRank> shape{};
  std::array<std::int64_t, kMaxRank> strides{};

  /// A row-major view with no gaps.
  static Tensor contiguous(void* data, DType dtype, std::initializer_list<std::int64_t> shape,
                           Device device = Device::cpu());

  /// The same memory with its last two axes exchanged.
  [[nodiscard]] Tensor transposed() const;
};

/// Scratch memory on a call's device, aligned to 16 bytes. It may hold anything on entry, and
/// calls that can run at the same time must not share it.
struct Workspace {
  void* data = nullptr;
  std::size_t bytes = 0;
};

/// A cudaStream_t, which only CUDA calls use. Calls on CPU tensors return when they are done.
using Stream = CUstream_st*;

/// Which GPU kernels a call may use.
enum class Backend : std::uint8_t {
  kAuto,     ///< The fastest that fit the card, the shapes and the alignment.
  kGeneral,  ///< Only those that need nothing of Hopper; on WebGPU, only the recurrent one.
};

}  // namespace dropforge
