// Integer arithmetic for plans and kernels.
#pragma once

#include <bit>
#include <cstdint>

#include "core/host_device.h"

namespace dropforge {

template <class Integer>
DROPFORGE_HOST_DEVICE constexpr Integer ceil_div(Integer x, Integer y) {
  return x / y + (x % y != 0 ? 1 : 0);
}

/// Divides any int that is not negative by one multiplication. A card's own division takes over
/// 100 cycles.
class Divisor {
 public:
  constexpr Divisor() : Divisor(1) {}
  constexpr explicit Divisor(int value)
      : value_(value),
        shift_(31 + std::bit_width<unsigned>(value - 1)),
        factor_(((std::uint64_t{1} << shift_) - 1) / value + 1) {}

  friend constexpr int operator/(int x, Divisor d) {
    return static_cast<int>(std::uint64_t{d.factor_} * static_cast<unsigned>(x) >> d.shift_);
  }
  friend constexpr int operator%(int x, Divisor d) { return x - x / d * d.value_; }

 private:
  int value_;
  unsigned shift_;
  std::uint32_t factor_;
};

}  // namespace dropforge
