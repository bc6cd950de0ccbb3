// Lengths, offsets and page numbers. Unlike Indices they are read as ints, in a third of the
// instructions: a decode step is short enough for that to show.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>

#include "core/indices.h"

namespace dropforge::attention {

class Counts {
 public:
  Counts() = default;
  explicit Counts(Indices vector)
      : data_(static_cast<const char*>(vector.data)),
        size_(vector.size()),
        stride_(vector.stride * size_) {}

  [[nodiscard]] constexpr const char* data() const { return data_; }
  [[nodiscard]] constexpr bool exist() const { return size_ != 0; }

  /// The nearest int to element `i`, or `absent` if there is no vector. `skip` counts bytes.
  [[nodiscard]] DROPFORGE_HOST_DEVICE int at(unsigned i, int absent, std::int64_t skip = 0) const {
    const char* from = data_ + (skip + i * stride_);
    int low = absent;
    int high = 0;
#ifdef __CUDA_ARCH__
    // Predicates, not branches: several look-ups in a row then share one trip to memory.
    asm volatile(
        "{.reg .pred p4, p8; setp.ge.s32 p4, %3, 4; setp.eq.s32 p8, %3, 8;"
        "@p4 ld.global.s32 %0, [%2]; @p8 ld.global.s32 %1, [%2 + 4];}"
        : "+r"(low), "+r"(high)
        : "l"(from), "r"(size_));
#else
    if (size_ >= 4) std::memcpy(&low, from, 4);
    if (size_ == 8) std::memcpy(&high, from + 4, 4);
#endif
    return size_ != 8 || high == low >> 31 ? low : std::numeric_limits<int>::max() ^ high >> 31;
  }

 private:
  const char* data_ = nullptr;
  int size_ = 0;             ///< of an element
  std::int64_t stride_ = 0;  ///< in bytes
};

}  // namespace dropforge::attention
