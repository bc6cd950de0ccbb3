#include "bench/packed.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "bench/narrow.h"
#include "core/dtype.h"

namespace dropforge::bench {
namespace {

constexpr int kE8M0Bias = 127;

template <class T>
T load(const std::byte* values, std::int64_t i) {
  T value;
  std::memcpy(&value, values + i * sizeof value, sizeof value);
  return value;
}

template <class T>
void store(std::byte* values, std::int64_t i, T value) {
  std::memcpy(values + i * sizeof value, &value, sizeof value);
}

}  // namespace

Packing::Packing(std::int64_t bytes, std::int64_t page_size)
    : bytes_(bytes), page_size_(page_size), format_(format_of(bytes)) {}

Packing::Format Packing::format_of(std::int64_t bytes) {
  switch (bytes) {
    case 656: return {512, 64, 128, Scale::kFloatPowerOfTwo, 656};
    case 584: return {448, 64, 64, Scale::kE8M0, 576};
    case 528: return {512, 0, 32, Scale::kE8M0, 512};
    case 288: return {512, 0, 16, Scale::kE4M3, 256};
    default: return {bytes - 4, 0, bytes - 4, Scale::kFloat, bytes - 4};
  }
}

Packing::Places Packing::places(std::int64_t row) const {
  const std::int64_t codes = row * format_.row_bytes;
  const std::int64_t apart = bytes_ - format_.row_bytes;
  return {codes, apart == 0 ? codes + format_.coded : page_size_ * format_.row_bytes + row * apart,
          codes + format_.row_bytes - 2 * format_.plain};
}

float Packing::write_scale(float peak, std::byte* scales, std::int64_t block) const {
  if (is_fp4()) {
    const std::uint8_t code = narrow::to_e4m3(std::max(peak / 6, 0x1p-9F));
    store(scales, block, code);
    return narrow::from_e4m3(code);
  }
  float scale = std::max(peak, 1e-4F) / 448;
  if (format_.scale != Scale::kFloat) {
    scale = std::exp2(std::ceil(std::log2(double{std::max(peak / 448, 1e-4F)})));
  }
  if (format_.scale == Scale::kE8M0) {
    store<std::uint8_t>(scales, block, std::ilogb(scale) + kE8M0Bias);
  } else {
    store(scales, block, scale);
  }
  return scale;
}

double Packing::read_scale(const std::byte* scales, std::int64_t block) const {
  if (is_fp4()) return narrow::from_e4m3(load<std::uint8_t>(scales, block));
  if (format_.scale != Scale::kE8M0) return load<float>(scales, block);
  const int code = load<std::uint8_t>(scales, block);
  return code == 0xFF ? NAN : std::ldexp(1.0, code - kE8M0Bias);
}

void Packing::write(std::span<const float> token, std::byte* page, std::int64_t row) const {
  const Places at = places(row);
  std::memset(page + at.scales, 0, bytes_ - format_.row_bytes);  // One byte may be padding.
  for (std::int64_t first = 0; first < format_.coded; first += block()) {
    float peak = 0;
    for (const float x : token.subspan(first, block())) peak = std::max(peak, std::abs(x));
    const float scale = write_scale(peak, page + at.scales, first / block());
    for (std::int64_t i = first; i < first + block(); ++i) {
      if (!is_fp4()) {
        store(page + at.codes, i, narrow::to_e4m3(token[i] / scale));
      } else if (i % 2 == 0) {
        store<std::uint8_t>(
            page + at.codes, i / 2,
            narrow::to_e2m1(token[i] / scale) + 16 * narrow::to_e2m1(token[i + 1] / scale));
      }
    }
  }
  for (std::int64_t i = 0; i < format_.plain; ++i) {
    store(page + at.plain, i, to_bfloat16(token[format_.coded + i]));
  }
}

void Packing::read(const std::byte* page, std::int64_t row, std::span<double> token) const {
  const Places at = places(row);
  for (std::int64_t first = 0; first < format_.coded; first += block()) {
    const double scale = read_scale(page + at.scales, first / block());
    for (std::int64_t i = first; i < first + block(); ++i) {
      const auto byte = load<std::uint8_t>(page + at.codes, is_fp4() ? i / 2 : i);
      token[i] = scale * (is_fp4() ? narrow::from_e2m1(i % 2 == 0 ? byte % 16 : byte / 16)
                                   : narrow::from_e4m3(byte));
    }
  }
  for (std::int64_t i = 0; i < format_.plain; ++i) {
    token[format_.coded + i] = from_bfloat16(load<std::uint16_t>(page + at.plain, i));
  }
}

}  // namespace dropforge::bench
