// Reads an array of a block as numbers.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <vector>

#include "bench/layout.h"

namespace dropforge::bench {

/// An array's elements in row-major order: in place, or a copy if it is strided.
class Values {
 public:
  Values(const Array& array, const std::byte* block) : array_(array), data_(block + array.offset) {
    if (array.contiguous) return;
    copy_.resize(array.count * array.codec->bytes);
    array.for_each_run([&](std::size_t to, std::size_t at, std::size_t bytes) {
      std::memcpy(&copy_[to], block + at, bytes);
    });
    data_ = copy_.data();
  }
  Values(const Values&) = delete;
  Values& operator=(const Values&) = delete;

  double operator[](std::int64_t i) const { return array_.codec->load(data_, i); }
  [[nodiscard]] const std::byte* data() const { return data_; }

  /// Whether `count` elements from `first` have the same bits as another block's.
  [[nodiscard]] bool same(const Values& other, std::int64_t first, std::int64_t count) const {
    const int bytes = array_.codec->bytes;
    return count == 0 ||
           std::memcmp(data_ + first * bytes, other.data_ + first * bytes, count * bytes) == 0;
  }

  template <typename Predicate>
  [[nodiscard]] std::optional<std::int64_t> find(Predicate predicate) const {
    return find_index([&](std::int64_t i) { return predicate((*this)[i]); });
  }

  template <typename Predicate>
  [[nodiscard]] std::optional<std::int64_t> find_index(Predicate predicate) const {
    std::int64_t first = array_.count;
#pragma omp parallel for schedule(static) reduction(min : first)
    for (std::int64_t i = 0; i < array_.count; ++i) {
      if (predicate(i)) first = std::min(first, i);
    }
    return first == array_.count ? std::nullopt : std::optional(first);
  }

 private:
  const Array& array_;
  const std::byte* data_;
  std::vector<std::byte> copy_;
};

}  // namespace dropforge::bench
