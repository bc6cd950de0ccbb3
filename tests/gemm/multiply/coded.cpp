#include "gemm/multiply/coded.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

namespace dropforge::test {
namespace {

constexpr int kOneE2M1 = 2;
constexpr int kOneE4M3 = 0x38;
constexpr int kOneE8M0 = 127;

constexpr std::int64_t steps(std::int64_t x, std::int64_t step) { return (x + step - 1) / step; }
constexpr std::int64_t up(std::int64_t x, std::int64_t step) { return steps(x, step) * step; }

using Table = std::array<double, 256>;

/// The values of a sign, `exponent_bits` and `fraction_bits`, with subnormals and no infinity.
Table minifloats(int exponent_bits, int fraction_bits) {
  const int bias = (1 << (exponent_bits - 1)) - 1;
  const int sign = 1 << (exponent_bits + fraction_bits);
  Table values{};
  for (int code = 0; code < sign; ++code) {
    const int exponent = code >> fraction_bits;
    const double fraction = std::ldexp(code % (1 << fraction_bits), -fraction_bits);
    values[code] =
        exponent == 0 ? std::ldexp(fraction, 1 - bias) : std::ldexp(1 + fraction, exponent - bias);
    if (code == 0x7F) values[code] = NAN;
    values[sign + code] = -values[code];
  }
  return values;
}

const Table& code_values(Format format) {
  static const Table e2m1 = minifloats(2, 1);
  static const Table e4m3 = minifloats(4, 3);
  return format == Format::kFp8 ? e4m3 : e2m1;
}

/// To the nearest such number, ties to even.
double round_to_minifloat(double x, int fraction_bits, int lowest_exponent, double largest) {
  const int last_place = std::max(std::ilogb(x), lowest_exponent) - fraction_bits;
  return std::clamp(std::ldexp(std::nearbyint(std::ldexp(x, -last_place)), last_place), -largest,
                    largest);
}

void requantize_block(std::span<double> block, bool to_mxfp4) {
  if (!std::ranges::all_of(block, [](double x) { return std::isfinite(x); })) {
    std::ranges::fill(block, NAN);
    return;
  }
  double largest = 0;
  for (const double x : block) largest = std::max(largest, std::abs(x));
  if (largest == 0) return;
  if (to_mxfp4) {
    const int exponent = std::ilogb(largest);
    const bool steps_up = largest >= std::ldexp(1.75, exponent);
    const double scale = std::ldexp(1, std::max(exponent + (steps_up ? 1 : 0) - 2, -127));
    for (double& x : block) x = round_to_minifloat(x / scale, 1, 0, 6) * scale;
    return;
  }
  const float scale = std::max(static_cast<float>(largest), 1e-4F) / 448;
  for (double& x : block) {
    x = round_to_minifloat(static_cast<float>(x) * (1 / scale), 3, -6, 448) * scale;
  }
}

std::uint8_t& byte_at(const Array& array, std::int64_t place) {
  return reinterpret_cast<std::uint8_t*>(array.memory->host())[place];
}

}  // namespace

std::shared_ptr<Memory> Shelf::bytes(std::int64_t count) {
  auto memory = memories.emplace_back(std::make_shared<Memory>(device, count));
  std::fill_n(reinterpret_cast<std::uint16_t*>(memory->host()), count / 2, junk);
  return memory;
}

Array Shelf::matrices(DType dtype, std::int64_t batch, std::int64_t rows, std::int64_t columns,
                      View view) {
  Array array{.dtype = dtype, .rank = 3, .shape = {batch, rows, columns}};
  const auto with_rows = [&](std::int64_t stride, std::int64_t count) {
    array.strides = {count * stride, stride, 1};
  };
  switch (view) {
    case View::kDense: with_rows(columns, rows); break;
    case View::kPadded: with_rows(up(columns, 16) + 16, rows + 3); break;
    case View::kMisaligned: with_rows((columns | 1) + 2, rows + 1); break;
    case View::kTransposed: array.strides = {columns * up(rows, 4), 1, up(rows, 4)}; break;
    case View::kInterleaved: array.strides = {1, columns * (batch + 1), batch + 1}; break;
  }
  array.offset = view == View::kMisaligned ? 1 : 0;
  const std::int64_t elements =
      std::max({batch * array.strides[0], rows * array.strides[1], columns * array.strides[2]});
  array.memory = bytes((array.offset + elements) * dtype_size(dtype));
  return array;
}

Tensor Shelf::tensor(const Array& matrices) const {
  if (batched) return *matrices.on_device();
  const auto [batch, rows, columns, unused] = matrices.shape;
  return *matrices.view({rows, columns}, {matrices.strides[1], matrices.strides[2]}, 0).on_device();
}

Coded::Coded(const Coding& coding, int batch, int rows, int columns, double size, Random& random)
    : coding_(coding),
      batch_(batch),
      rows_(rows),
      columns_(columns),
      block_rows_(coding.format == Format::kFp8 ? coding.block_rows : 1),
      block_columns_(coding.format == Format::kFp8     ? coding.block_columns
                     : coding.format == Format::kNvfp4 ? 16
                                                       : 32),
      scale_rows_(steps(rows, block_rows_)),
      scale_columns_(steps(columns, block_columns_)),
      codes_(std::int64_t{batch} * rows * columns),
      scales_(std::int64_t{batch} * scale_rows_ * scale_columns_),
      tensor_scales_(coding.tensor_scale == TensorScale::kForEachMatrix ? batch : 1, 1.0F) {
  const bool fp8 = coding.format == Format::kFp8;
  for (std::uint8_t& code : codes_) {
    code = random.bits() & (fp8 ? 255 : 15);
    if (code % 128 == 0x7F) --code;
  }
  double unit = size / (fp8 ? 100 : 2);
  if (coding.tensor_scale != TensorScale::kNone) {
    for (float& scale : tensor_scales_) {
      scale = random.uniform(0.5F, 2) * unit / 64;
      if (coding.divides) scale = 1 / scale;
    }
    unit = 64;
  }
  for (float& scale : scales_) {
    if (has_float_scales()) {
      scale = random.uniform(0.3F, 2) * unit;
    } else if (coding.format == Format::kNvfp4) {
      scale = std::max(1, kOneE4M3 + 8 * std::ilogb(unit) + random.between(-12, 12));
    } else {
      // Most blocks are near the top, so that a wide span leaves every row something to sum.
      const int drop = random.one_in(4) ? coding.span : random.between(0, std::min(coding.span, 3));
      scale = kOneE8M0 + std::ilogb(unit) + 1 - drop;
    }
  }
}

std::int64_t Coded::code_at(int l, int row, int column) const {
  return (std::int64_t{l} * rows_ + row) * columns_ + column;
}

std::int64_t Coded::scale_at(int l, int row, int column) const {
  return (std::int64_t{l} * scale_rows_ + row / block_rows_) * scale_columns_ +
         column / block_columns_;
}

bool Coded::has_float_scales() const {
  return coding_.format == Format::kFp8 && !coding_.byte_scales;
}

double Coded::scale_value(float stored) const {
  if (has_float_scales()) return stored;
  const int byte = static_cast<int>(stored);
  if (coding_.format == Format::kNvfp4) return code_values(Format::kFp8)[byte];
  return byte == 255 ? NAN : std::ldexp(1, byte - kOneE8M0);
}

void Coded::fill(std::uint8_t code, float scale) {
  std::ranges::fill(codes_, code);
  std::ranges::fill(scales_, scale);
  std::ranges::fill(tensor_scales_, 1.0F);
}

void Coded::make_identity() {
  fill(0, has_float_scales() ? 1 : coding_.format == Format::kNvfp4 ? kOneE4M3 : kOneE8M0);
  for (int i = 0; i < rows_; ++i) {
    code(0, i, i) = coding_.format == Format::kFp8 ? kOneE4M3 : kOneE2M1;
  }
}

double Coded::block_value(int l, int row, int column) const {
  return code_values(coding_.format)[codes_[code_at(l, row, column)]] *
         scale_value(scales_[scale_at(l, row, column)]);
}

std::vector<double> Coded::decode(int l, int row) const {
  const Table& values = code_values(coding_.format);
  const double stored = tensor_scales_[l % tensor_scales_.size()];
  const double factor = coding_.divides ? 1 / stored : stored;
  std::vector<double> decoded(columns_);
  for (int first = 0; first < columns_; first += block_columns_) {
    const double scale = scale_value(scales_[scale_at(l, row, first)]) * factor;
    for (int k = first; k < std::min(columns_, first + block_columns_); ++k) {
      decoded[k] = values[codes_[code_at(l, row, k)]] * scale;
    }
  }
  return decoded;
}

Array Coded::lay_out_codes(Shelf& shelf) const {
  const bool fp8 = coding_.format == Format::kFp8;
  const bool aiter = coding_.layout == Layout::kAiter;
  const std::int64_t width = fp8 ? columns_ : columns_ / 2;
  Array array = shelf.matrices(fp8 ? DType::kFloat8E4M3 : DType::kUInt8, batch_, rows_, width,
                               aiter ? View::kDense : coding_.codes);
  for (int l = 0; l < batch_; ++l) {
    for (int n = 0; n < rows_; ++n) {
      const std::uint8_t* const row = codes_.data() + code_at(l, n, 0);
      for (int j = 0; j < width; ++j) {
        const std::int64_t place =
            aiter ? array.at({l, n - n % 16}) + j / 16 * 256 + n % 16 * 16 + j % 16
                  : array.at({l, n, j});
        byte_at(array, place) = fp8 ? row[j] : row[2 * j] | row[2 * j + 1] << 4;
      }
    }
  }
  return array;
}

Array Coded::lay_out_scales(Shelf& shelf) const {
  const DType dtype = has_float_scales()                 ? DType::kFloat32
                      : coding_.format == Format::kNvfp4 ? DType::kFloat8E4M3
                                                         : DType::kFloat8E8M0;
  const bool plain = coding_.layout == Layout::kRowMajor;
  const bool aiter = coding_.layout == Layout::kAiter;
  const std::int64_t width = plain ? scale_columns_ : up(scale_columns_, aiter ? 8 : 4);
  const std::int64_t height = plain ? scale_rows_ : up(scale_rows_, aiter ? 256 : 128);
  Array array = shelf.matrices(dtype, batch_, height, width, plain ? coding_.scales : View::kDense);
  const auto place = [&](int l, int r, int c) {
    if (plain) return array.at({l, r, c});
    if (aiter) {
      return array.at({l, r - r % 32}) + c / 8 * 256 + c % 4 * 64 + r % 16 * 4 + c / 4 % 2 * 2 +
             r / 16 % 2;
    }
    return array.at({l, r - r % 128}) + c / 4 * 512 + r % 32 * 16 + r / 32 % 4 * 4 + c % 4;
  };
  const float* next = scales_.data();
  for (int l = 0; l < batch_; ++l) {
    for (int r = 0; r < scale_rows_; ++r) {
      for (int c = 0; c < scale_columns_; ++c, ++next) {
        if (has_float_scales()) {
          array.set({l, r, c}, *next);
        } else {
          byte_at(array, place(l, r, c)) = static_cast<std::uint8_t>(*next);
        }
      }
    }
  }
  return array;
}

gemm::Quantized Coded::lay_out(Shelf& shelf) const {
  gemm::Quantized quantized{.format = coding_.format,
                            .codes = shelf.tensor(lay_out_codes(shelf)),
                            .scales = shelf.tensor(lay_out_scales(shelf)),
                            .layout = coding_.layout,
                            .divides = coding_.divides,
                            .block_rows = coding_.block_rows,
                            .block_columns = coding_.block_columns};
  if (coding_.tensor_scale == TensorScale::kNone) return quantized;
  const std::int64_t count = std::ssize(tensor_scales_);
  const Array array = shelf.matrices(DType::kFloat32, count, 1, 1, View::kMisaligned);
  for (int l = 0; l < count; ++l) array.set({l}, tensor_scales_[l]);
  quantized.tensor_scale = array.view({count}, {array.strides[0]}, 0).on_device();
  return quantized;
}

std::vector<double> requantize(std::vector<double> row, Quantize how) {
  if (how == Quantize::kNone) return row;
  const std::size_t block = how == Quantize::kMxfp4       ? 32
                            : how == Quantize::kFp8Per128 ? 128
                                                          : row.size();
  for (std::size_t first = 0; first < row.size(); first += block) {
    requantize_block(std::span(row).subspan(first, std::min(block, row.size() - first)),
                     how == Quantize::kMxfp4);
  }
  return row;
}

double dot(const std::vector<double>& x, const std::vector<double>& y) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (std::size_t k = 0; k < x.size(); ++k) sum += x[k] * y[k];
  return sum;
}

double rounding(DType dtype, double x) {
  const int exponent = std::max(std::ilogb(x), dtype == DType::kFloat16 ? -14 : -126);
  return std::ldexp(1, exponent - (dtype == DType::kFloat32   ? 24
                                   : dtype == DType::kFloat16 ? 11
                                                              : 8));
}

}  // namespace dropforge::test
