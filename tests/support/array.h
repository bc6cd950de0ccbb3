// Test tensors that show what a call did to every byte in and around them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "core/dtype.h"
#include "support/device.h"

namespace dropforge::test {

/// Bytes between two guard bands, in three copies: the test's, the device's, and the result read
/// back. All start as 0xFF, which is NaN in every floating dtype.
class Memory {
 public:
  Memory(Device device, std::int64_t bytes);

  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] std::int64_t bytes() const { return bytes_; }
  [[nodiscard]] std::byte* host() const { return host_.get() + kGuardBytes; }
  [[nodiscard]] std::byte* on_device() const { return on_device_.get() + kGuardBytes; }
  [[nodiscard]] std::byte* result() const { return result_.get() + kGuardBytes; }

  void poison();  ///< the host's copy
  void upload();
  void download();
  /// For a workspace: downloads it, and takes all but its guards as the host's copy.
  void download_and_accept();
  /// The first byte, guards included, at which the result differs from the host's copy.
  [[nodiscard]] std::optional<std::int64_t> first_change() const;

 private:
  static constexpr std::int64_t kGuardBytes = 1 << 15;
  /// In whole words, as WebGPU copies.
  [[nodiscard]] std::int64_t total_bytes() const { return (bytes_ + 3) / 4 * 4 + 2 * kGuardBytes; }

  Device device_;
  std::int64_t bytes_;
  Bytes host_, on_device_, result_;
};

/// A strided view of a Memory, of up to four axes. A default one stands for an absent argument.
struct Array {
  using Index = std::array<std::int64_t, 4>;

  std::shared_ptr<Memory> memory;
  DType dtype = DType::kFloat32;
  int rank = 0;
  Index shape{};
  Index strides{};
  std::int64_t offset = 0;

  /// In a Memory that is just large enough.
  static Array make(Device device, DType dtype, const std::vector<std::int64_t>& shape,
                    const std::vector<std::int64_t>& strides, std::int64_t offset = 0);
  /// Another view of the same memory, starting `skip` elements after this one.
  [[nodiscard]] Array view(const std::vector<std::int64_t>& new_shape,
                           const std::vector<std::int64_t>& new_strides, std::int64_t skip) const;

  explicit operator bool() const { return memory != nullptr; }
  [[nodiscard]] std::optional<Tensor> on_device() const;
  [[nodiscard]] void* host_data() const { return memory->host() + offset * dtype_size(dtype); }

  [[nodiscard]] std::int64_t at(const Index& i) const {
    return offset + i[0] * strides[0] + i[1] * strides[1] + i[2] * strides[2] + i[3] * strides[3];
  }
  [[nodiscard]] float get(const Index& i) const { return load_float(memory->host(), dtype, at(i)); }
  [[nodiscard]] float result(const Index& i) const {
    return load_float(memory->result(), dtype, at(i));
  }
  void set(const Index& i, float value) const { store_float(memory->host(), dtype, at(i), value); }
  /// Sets everything at position `first` of the first axis.
  void set_all(std::int64_t first, float value) const;

  [[nodiscard]] std::vector<std::int64_t> integers() const;
  void set_integers(const std::vector<std::int64_t>& values) const;

  /// Takes the result at position `first` of the first axis into the host's copy, so that it no
  /// longer counts as a change. Returns whether all of it is finite.
  [[nodiscard]] bool accept(std::int64_t first) const;
};

}  // namespace dropforge::test
