#include "bench/narrow.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "bench/codec.h"
#include "core/dtype.h"

namespace dropforge::bench::narrow {
namespace {

using gemm::Format;
using gemm::Rule;

constexpr std::array<double, 16> kE2M1{0,    0.5,  1,  1.5,  2,  3,  4,  6,
                                       -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
constexpr int kE8M0Bias = 127;

const Codec& e4m3() {
  static const Codec& codec = *find_codec("float8_e4m3fn");
  return codec;
}

const std::array<double, 256>& e4m3_values() {
  static const std::array<double, 256> values = [] {
    std::array<double, 256> table{};
    for (int code = 0; code < 256; ++code) {
      const auto byte = static_cast<std::byte>(code);
      table[code] = e4m3().load(&byte, 0);
    }
    return table;
  }();
  return values;
}

/// Of MXFP4's scale, which brings `peak` to 4 or more unless the rule steps it up.
int exponent_for(float peak, Rule rule) {
  if (peak == 0) return -kE8M0Bias;
  const int exponent = std::ilogb(peak);
  const float significand = std::scalbn(peak, -exponent);
  const bool up =
      rule == Rule::kEven ? significand >= 1.75F : rule == Rule::kCeil && significand > 1.5F;
  return std::max(exponent - (up ? 1 : 2), -kE8M0Bias);
}

/// Appends a block's scale, and returns what its values are multiplied by. Each step is in fp32
/// and in its producer's order, since that decides ties.
float add_scale(float peak, const Scheme& scheme, std::vector<std::uint8_t>& scales) {
  if (scheme.format == Format::kMxfp4) {
    const int exponent = exponent_for(peak, scheme.rule);
    scales.push_back(exponent + kE8M0Bias);
    return std::ldexp(1.0F, -exponent);
  }
  if (scheme.format == Format::kNvfp4) {
    scales.push_back(to_e4m3(scheme.global_scale * (peak * (1.0F / 6))));
    const auto scale = static_cast<float>(e4m3_values()[scales.back()]);
    return scale == 0 ? 0 : 1 / (scale * (1 / scheme.global_scale));
  }
  float scale = std::max(peak, 1e-4F) / 448;
  if (scheme.rule == Rule::kCeil) scale = std::exp2(std::ceil(std::log2(double{scale})));
  const auto bytes = std::bit_cast<std::array<std::uint8_t, sizeof scale>>(scale);
  scales.insert(scales.end(), bytes.begin(), bytes.end());
  return 1 / scale;
}

std::int64_t block_of(Format format, std::int64_t fp8_block) {
  if (format == Format::kFp8) return fp8_block;
  return format == Format::kMxfp4 ? 32 : 16;
}

std::int64_t block_of(const Scheme& scheme, std::int64_t size) {
  return block_of(scheme.format, scheme.per_row ? size : 128);
}

/// In elements.
std::int64_t offset_of(const Tensor& t, std::int64_t l, std::int64_t row, std::int64_t column) {
  return (t.rank == 3 ? l * t.strides[0] : 0) + row * t.strides[t.rank - 2] +
         column * t.strides[t.rank - 1];
}

/// aiter's codes lie as [rows / 16, bytes / 16, 16 rows, 16 bytes].
std::uint8_t code_byte(const gemm::Quantized& q, std::int64_t l, std::int64_t row,
                       std::int64_t byte) {
  const auto* bytes = static_cast<const std::uint8_t*>(q.codes.data);
  if (q.layout == gemm::Layout::kRowMajor) return bytes[offset_of(q.codes, l, row, byte)];
  return bytes[offset_of(q.codes, l, row - row % 16, (byte / 16 * 16 + row % 16) * 16 + byte % 16)];
}

/// aiter's scales lie as [rows / 32, blocks / 8, 4 blocks, 16 rows, 2 blocks, 2 rows].
double scale_of(const gemm::Quantized& q, std::int64_t l, std::int64_t row, std::int64_t block) {
  std::int64_t at = offset_of(q.scales, l, row / q.block_rows, block);
  if (q.layout == gemm::Layout::kAiter) {
    const std::int64_t quad = (block / 8 * 4 + block % 4) * 16 + row % 16;
    at = offset_of(q.scales, l, row - row % 32, (quad * 2 + block % 8 / 4) * 2 + row % 32 / 16);
  }
  if (q.scales.dtype == DType::kFloat32) return static_cast<const float*>(q.scales.data)[at];
  const std::uint8_t byte = static_cast<const std::uint8_t*>(q.scales.data)[at];
  if (q.format == Format::kNvfp4) return e4m3_values()[byte];
  return byte == 0xFF ? NAN : std::ldexp(1.0, byte - kE8M0Bias);
}

double factor_of(const gemm::Quantized& q, std::int64_t l) {
  if (!q.tensor_scale) return 1;
  const Tensor& t = *q.tensor_scale;
  const bool each = t.rank == 1 && t.shape[0] > 1;
  const double stored = static_cast<const float*>(t.data)[each ? l * t.strides[0] : 0];
  return q.divides ? 1 / stored : stored;
}

}  // namespace

std::uint8_t to_e4m3(float x) {
  std::byte code{};
  e4m3().store(&code, 0, x);
  return std::to_integer<std::uint8_t>(code);
}

std::uint8_t to_e2m1(float x) {
  int code = 0;
  for (; code < 7; ++code) {
    const double middle = (kE2M1[code] + kE2M1[code + 1]) / 2;
    if (std::abs(x) < middle || (std::abs(x) == middle && code % 2 == 0)) break;
  }
  return std::signbit(x) ? code + 8 : code;
}

double from_e4m3(std::uint8_t code) { return e4m3_values()[code]; }

double from_e2m1(std::uint8_t code) { return kE2M1[code]; }

Row quantize(std::span<const float> values, const Scheme& scheme) {
  const std::int64_t size = std::ssize(values);
  const std::int64_t block = block_of(scheme, size);
  const bool fp8 = scheme.format == Format::kFp8;
  Row row{.codes = std::vector<std::uint8_t>(fp8 ? size : size / 2)};
  for (std::int64_t first = 0; first < size; first += block) {
    const std::int64_t end = std::min(first + block, size);
    float peak = 0;
    for (std::int64_t i = first; i < end; ++i) peak = std::max(peak, std::abs(values[i]));
    const float factor = add_scale(peak, scheme, row.scales);
    for (std::int64_t i = first; i < end; ++i) {
      if (fp8) {
        row.codes[i] = to_e4m3(values[i] * factor);
      } else {
        row.codes[i / 2] |= to_e2m1(values[i] * factor) << (i % 2 * 4);
      }
    }
  }
  return row;
}

std::vector<double> round_trip(std::span<const float> values, const Scheme& scheme) {
  Row row = quantize(values, scheme);
  const DType dtype = scheme.format == Format::kFp8 ? DType::kFloat32 : DType::kUInt8;
  float global_scale = scheme.global_scale;
  return decode_row(
      {.format = scheme.format,
       .codes = Tensor::contiguous(row.codes.data(), DType::kUInt8, {1, std::ssize(row.codes)}),
       .scales = Tensor::contiguous(row.scales.data(), dtype,
                                    {1, std::ssize(row.scales) / dtype_size(dtype)}),
       .tensor_scale = Tensor::contiguous(&global_scale, DType::kFloat32, {1}),
       .divides = true,
       .block_columns = static_cast<int>(block_of(scheme, std::ssize(values)))},
      0, 0);
}

std::vector<double> decode_row(const gemm::Quantized& matrix, std::int64_t l, std::int64_t row) {
  const bool fp8 = matrix.format == Format::kFp8;
  const std::int64_t size = matrix.codes.shape[matrix.codes.rank - 1] * (fp8 ? 1 : 2);
  const std::int64_t block = block_of(matrix.format, matrix.block_columns);
  const std::array<double, 256>& e4m3_table = e4m3_values();
  const double factor = factor_of(matrix, l);
  std::vector<double> values(size);
  for (std::int64_t first = 0; first < size; first += block) {
    const double scale = factor * scale_of(matrix, l, row, first / block);
    for (std::int64_t i = first; i < std::min(first + block, size); ++i) {
      const std::uint8_t byte = code_byte(matrix, l, row, fp8 ? i : i / 2);
      values[i] = scale * (fp8 ? e4m3_table[byte] : kE2M1[i % 2 == 0 ? byte % 16 : byte / 16]);
    }
  }
  return values;
}

std::vector<float> read_row(const Tensor& matrix, std::int64_t l, std::int64_t row) {
  std::vector<float> values(matrix.shape[matrix.rank - 1]);
  for (std::int64_t i = 0; i < std::ssize(values); ++i) {
    values[i] = load_float(matrix.data, matrix.dtype, offset_of(matrix, l, row, i));
  }
  return values;
}

}  // namespace dropforge::bench::narrow
