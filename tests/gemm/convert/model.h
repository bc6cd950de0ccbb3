// What quantised matrices mean, apart from any layout. It shares no arithmetic with the library.
#pragma once

#include <cstdint>
#include <vector>

#include "dropforge/quantized.h"

namespace dropforge::test::convert {

using gemm::Format;
using gemm::Rule;

struct Spec {
  Format format = Format::kMxfp4;
  int rows = 1;
  int columns = 32;
  int batch = 1;  ///< 1 has no axis
  int block_rows = 1;
  int block_columns = format == Format::kFp8 ? 128 : format == Format::kNvfp4 ? 16 : 32;
  bool float_scales = format == Format::kFp8;
  std::vector<float> tensor_scales = {};  ///< none, one, or one for each matrix
  bool divides = false;

  [[nodiscard]] int size() const { return batch * rows * columns; }
  [[nodiscard]] int scale_rows() const { return rows == 0 ? 0 : (rows - 1) / block_rows + 1; }
  [[nodiscard]] int scale_columns() const {
    return columns == 0 ? 0 : (columns - 1) / block_columns + 1;
  }
  [[nodiscard]] int blocks() const { return batch * scale_rows() * scale_columns(); }
  [[nodiscard]] int block_of(int element) const;
};

/// Both vectors are row-major.
struct Model {
  Spec spec;
  std::vector<std::uint8_t> codes = std::vector<std::uint8_t>(spec.size());  ///< one an element
  std::vector<std::uint32_t> scales = std::vector<std::uint32_t>(spec.blocks());  ///< their bits

  /// Every code, and scales from all their bytes or from `low` to `high`.
  static Model random(const Spec& spec, int seed, int low = 0, int high = 255);
  static Model quantized(const Spec& spec, const std::vector<float>& x, Rule rule);

  [[nodiscard]] std::vector<float> values() const;
};

/// The value of an E4M3 code for FP8, and otherwise of an E2M1 code.
float value_of(Format format, int code);

/// Bell-shaped, at a size that changes every few elements, and exact in `dtype`.
std::vector<float> random_values(int count, DType dtype, int seed);

}  // namespace dropforge::test::convert
