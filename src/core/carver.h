// Lays out a workspace.
#pragma once

#include <cstddef>
#include <cstdint>

namespace dropforge {

/// Hands out aligned parts of a workspace. From address 0, it measures them.
class Carver {
 public:
  static constexpr std::size_t kAlignment = 128;  ///< a cache line

  explicit Carver(void* start) : next_(reinterpret_cast<std::uintptr_t>(start)) {}

  template <class T>
  T* take(std::int64_t count) {
    const std::uintptr_t address = (next_ + kAlignment - 1) / kAlignment * kAlignment;
    next_ = address + count * sizeof(T);
    return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
  }

  /// Enough for the same parts from any address.
  [[nodiscard]] std::size_t measured_bytes() const { return next_ == 0 ? 0 : next_ + kAlignment; }

 private:
  std::uintptr_t next_;
};

}  // namespace dropforge
