// Quantised matrices as the tests know them: a code for each element and a scale for each block,
// decoded and laid out from the formats' descriptions. Nothing here comes from src/gemm.
#pragma once

#include <cstdint>
#include <vector>

#include "dropforge/gemm.h"
#include "support/array.h"
#include "support/random.h"

namespace dropforge::test {

using gemm::Format;
using gemm::Layout;
using gemm::Quantize;

/// How the axes [L, R, C] of a tensor lie in memory.
enum class View : std::uint8_t {
  kDense,
  kPadded,       ///< gaps after each row and each matrix, which keep rows aligned to 16 bytes
  kMisaligned,   ///< an odd address and an odd row stride
  kTransposed,   ///< R is contiguous and padded to 4, as DeepGEMM has its activations' scales
  kInterleaved,  ///< L is innermost, with a gap
};

/// Makes the arrays of one call, and fills what no element covers with `junk`.
struct Shelf {
  Device device;
  bool batched = false;  ///< otherwise tensors have no axis L
  std::uint16_t junk = 0xFFFF;
  std::vector<std::shared_ptr<Memory>> memories;

  std::shared_ptr<Memory> bytes(std::int64_t count);
  /// Always has three axes.
  Array matrices(DType dtype, std::int64_t batch, std::int64_t rows, std::int64_t columns,
                 View view);
  [[nodiscard]] Tensor tensor(const Array& matrices) const;
};

enum class TensorScale : std::uint8_t { kNone, kShared, kForEachMatrix };

struct Coding {
  Format format = Format::kMxfp4;
  Layout layout = Layout::kRowMajor;
  int block_rows = 1;        ///< FP8 only
  int block_columns = 128;   ///< FP8 only
  bool byte_scales = false;  ///< FP8 only
  TensorScale tensor_scale = TensorScale::kNone;
  bool divides = false;
  int span = 3;  ///< MXFP4: how far the scale bytes of a row lie apart
  View codes = View::kDense;
  View scales = View::kDense;
};

class Coded {
 public:
  /// Random, with values of about `size`.
  Coded(const Coding& coding, int batch, int rows, int columns, double size, Random& random);

  [[nodiscard]] int block_columns() const { return block_columns_; }
  [[nodiscard]] int code_count() const { return coding_.format == Format::kFp8 ? 256 : 16; }

  std::uint8_t& code(int l, int row, int column) { return codes_[code_at(l, row, column)]; }
  /// The scale that serves an element: its byte, or itself where scales are float32.
  float& scale(int l, int row, int column) { return scales_[scale_at(l, row, column)]; }
  float& tensor_scale(int l) { return tensor_scales_[l % tensor_scales_.size()]; }
  void fill(std::uint8_t code, float scale);
  /// One on the diagonal, and zero elsewhere.
  void make_identity();

  /// A code times its block's scale.
  [[nodiscard]] double block_value(int l, int row, int column) const;
  /// A row's values, with the tensor scale.
  [[nodiscard]] std::vector<double> decode(int l, int row) const;

  [[nodiscard]] gemm::Quantized lay_out(Shelf& shelf) const;

 private:
  [[nodiscard]] std::int64_t code_at(int l, int row, int column) const;
  [[nodiscard]] std::int64_t scale_at(int l, int row, int column) const;
  [[nodiscard]] bool has_float_scales() const;
  [[nodiscard]] double scale_value(float stored) const;
  [[nodiscard]] Array lay_out_codes(Shelf& shelf) const;
  [[nodiscard]] Array lay_out_scales(Shelf& shelf) const;

  Coding coding_;
  int batch_, rows_, columns_;
  int block_rows_, block_columns_;
  int scale_rows_, scale_columns_;
  std::vector<std::uint8_t> codes_;
  std::vector<float> scales_;
  std::vector<float> tensor_scales_;
};

/// What a row of activations decodes to once a call has quantised it.
std::vector<double> requantize(std::vector<double> row, Quantize how);

double dot(const std::vector<double>& x, const std::vector<double>& y);
/// The most that rounding to `dtype` moves a number near x.
double rounding(DType dtype, double x);

}  // namespace dropforge::test
