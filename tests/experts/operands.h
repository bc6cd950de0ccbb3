// The operands of grouped products as the tests know them. Nothing here comes from src/gemm.
#pragma once

#include <optional>
#include <string_view>
#include <variant>
#include <vector>

#include "dropforge/grouped.h"
#include "gemm/multiply/spec.h"

namespace dropforge::test {

using Values = std::vector<double>;

/// A kind of activations with a kind of weights.
struct Pair : Spec {
  bool plain = false;  ///< The weights have A's dtype.

  [[nodiscard]] bool takes_halves() const { return plain || b.format == Format::kFp8; }
};

/// Those that Hopper's kernel takes, and then with some that only the general one does.
const std::vector<Pair>& tuned_grouped_pairs();
const std::vector<Pair>& all_grouped_pairs();
const Pair& grouped_pair(std::string_view name);

struct Sizes {
  int batch;
  int rows;
  int columns;
};

/// Random matrices with values of about `size`: coded, or else of a 16-bit dtype.
class Operand {
 public:
  Operand(const std::optional<Coding>& coding, DType dtype, Sizes sizes, double size,
          Random& random);

  static Operand weights(const Pair& pair, Sizes sizes, Random& random);

  [[nodiscard]] Values decode(int l, int row) const;
  /// Fills a row with NaN, infinity or a huge number. Its scales must be its own.
  void spoil(int l, int row);

  [[nodiscard]] std::variant<Tensor, gemm::Quantized> as_input(Shelf& shelf, View view) const;
  [[nodiscard]] gemm::Bank as_bank(Shelf& shelf, const Pair& pair) const;

 private:
  std::optional<Coded> coded_;
  DType dtype_;
  Sizes sizes_;
  std::vector<float> values_;
};

/// Random floats [rows, columns], as the matrix 0 of an array.
struct Floats {
  Floats(Shelf& shelf, DType dtype, int rows, int columns, View view, Random& random);

  [[nodiscard]] double at(int row, int column) const { return array.get({0, row, column}); }
  [[nodiscard]] Tensor tensor() const;

  Array array;
};

/// One expert's results for one row, gated if there is a gate.
Values apply_expert(const std::vector<Values>& weights, const Values& row,
                    const std::optional<Floats>& bias, int expert,
                    const std::optional<gemm::Gate>& gate);

/// Copies a row of results to the host's side, where it no longer counts as a change.
Values take_row(const Array& out, int l, int row);
/// Downloads the shelf, but for the workspace, whose bytes it accepts.
void download(const Shelf& shelf, const Memory* workspace);
testing::AssertionResult is_unchanged(const Shelf& shelf);

}  // namespace dropforge::test
