// The packed caches of sparse.h, for the judge. It shares no code with the library.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace dropforge::bench {

/// How a page holds its tokens.
class Packing {
 public:
  /// Any `bytes` above 4 that name no format of MLA are an indexer's: e4m3 codes and one scale.
  Packing(std::int64_t bytes, std::int64_t page_size);

  [[nodiscard]] std::int64_t width() const { return format_.coded + format_.plain; }
  /// So many columns share a scale.
  [[nodiscard]] std::int64_t block() const { return format_.block; }

  /// `token` is finite.
  void write(std::span<const float> token, std::byte* page, std::int64_t row) const;
  void read(const std::byte* page, std::int64_t row, std::span<double> token) const;

 private:
  enum class Scale : std::uint8_t { kFloat, kFloatPowerOfTwo, kE8M0, kE4M3 };
  struct Format {
    std::int64_t coded, plain, block;
    Scale scale;
    std::int64_t row_bytes;  ///< without the scales that follow all the rows
  };
  /// In bytes from the start of a page.
  struct Places {
    std::int64_t codes, scales, plain;
  };

  static Format format_of(std::int64_t bytes);
  [[nodiscard]] Places places(std::int64_t row) const;
  /// Returns the scale that it stores.
  float write_scale(float peak, std::byte* scales, std::int64_t block) const;
  [[nodiscard]] double read_scale(const std::byte* scales, std::int64_t block) const;
  [[nodiscard]] bool is_fp4() const { return format_.scale == Scale::kE4M3; }

  std::int64_t bytes_, page_size_;
  Format format_;
};

}  // namespace dropforge::bench
