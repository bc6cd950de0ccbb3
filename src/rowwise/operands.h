// Checks the family's tensors, and describes them as rows.
#pragma once

#include <cstdint>
#include <optional>

#include "core/check.h"
#include "rowwise/rows.h"

namespace dropforge::rowwise {

/// Of rows, and of the columns of a row that is reduced. Sums of two still fit in an int.
constexpr std::int64_t kMostIndices = 1 << 30;

/// The product of these sizes, or INT64_MAX if that is less.
std::int64_t count_of(Extents sizes);

/// All axes but the last, if there is one.
inline Extents leading_axes(const Tensor& t) { return shape_of(t).first(t.rank - (t.rank > 0)); }

/// The first `axes` axes number at most kMostIndices rows, each of which comes `repeats` times. Any
/// axis after them is the columns.
Rows rows_of(const Tensor& t, int axes, int repeats = 1);

/// The last axis is the columns. An absent tensor gives absent rows.
Rows rows_of(const std::optional<Tensor>& t);

/// Checks that a tensor, if it is there, has x's shape and dtype.
void check_as(const Checker& check, const char* name, const std::optional<Tensor>& t,
              const Tensor& x);

/// The same for an output.
void check_output_as(const Checker& check, const char* name, const std::optional<Tensor>& t,
                     const Tensor& x);

/// Checks a vector of `width` floats, if it is there, and gives it as one row.
Rows check_vector(const Checker& check, const char* name, const std::optional<Tensor>& t,
                  std::int64_t width);

/// The columns in a piece.
constexpr int piece_width(DType dtype, bool wide) {
  return wide ? kPieceBytes / dtype_size(dtype) : 1;
}

}  // namespace dropforge::rowwise
