// Counter-based random numbers: any draw can be had without those before it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <set>
#include <string_view>

namespace dropforge::bench {

class RandomStream {
 public:
  RandomStream(std::uint64_t seed, std::string_view name) : key_(seed) {
    for (const char letter : name) key_ = bits(static_cast<unsigned char>(letter));
  }

  /// Draw number `i` of SplitMix64.
  [[nodiscard]] std::uint64_t bits(std::uint64_t i) const {
    std::uint64_t x = key_ + (i + 1) * 0x9E3779B97F4A7C15;
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
    return x ^ (x >> 31);
  }

  /// In [0, 1).
  [[nodiscard]] double uniform(std::uint64_t i) const {
    return static_cast<double>(bits(i) >> 11) * 0x1p-53;
  }

 private:
  std::uint64_t key_;
};

/// Of 0 to `count` - 1: the first, the last, and one from each of so many equal stretches.
inline std::set<std::int64_t> spread_picks(std::int64_t count, std::int64_t stretches,
                                           const RandomStream& random) {
  if (count == 0) return {};
  std::set<std::int64_t> picks{0, count - 1};
  stretches = std::min(stretches, count);
  for (std::int64_t i = 0; i < stretches; ++i) {
    const std::int64_t first = i * count / stretches;
    picks.insert(first + random.bits(i) % ((i + 1) * count / stretches - first));
  }
  return picks;
}

}  // namespace dropforge::bench
