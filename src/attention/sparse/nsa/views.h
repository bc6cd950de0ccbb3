// Other views of a tensor's memory.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "core/dtype.h"
#include "dropforge/tensor.h"

namespace dropforge::sparse::native {

/// Only `size` indices of an axis, from `first` on.
inline Tensor narrowed(Tensor t, int axis, std::int64_t first, std::int64_t size = 1) {
  t.data = static_cast<std::byte*>(t.data) + first * t.strides.at(axis) * dtype_size(t.dtype);
  t.shape.at(axis) = size;
  return t;
}

/// With a new first axis of size 1.
inline Tensor as_batch(Tensor t) {
  std::shift_right(t.shape.begin(), t.shape.end(), 1);
  std::shift_right(t.strides.begin(), t.strides.end(), 1);
  t.shape[0] = 1;
  ++t.rank;
  return t;
}

/// Whether one stride steps through both of the first two axes.
inline bool can_flatten(const Tensor& t) {
  return t.shape[0] <= 1 || t.shape[1] <= 1 || t.strides[0] == t.shape[1] * t.strides[1];
}

/// With those two as one.
inline Tensor flattened(Tensor t) {
  if (t.shape[1] == 1) t.strides[1] = t.strides[0];
  t.shape[1] *= t.shape[0];
  std::shift_left(t.shape.begin(), t.shape.end(), 1);
  std::shift_left(t.strides.begin(), t.strides.end(), 1);
  --t.rank;
  return t;
}

/// Of a last axis: index i, or the one that all share.
inline Tensor column_of(const Tensor& t, std::int64_t i) {
  Tensor column = narrowed(t, t.rank - 1, t.shape.at(t.rank - 1) == 1 ? 0 : i);
  --column.rank;
  return column;
}

/// With a new last axis, along which it repeats.
inline Tensor repeated(Tensor t, std::int64_t times) {
  t.shape.at(t.rank) = times;
  t.strides.at(t.rank++) = 0;
  return t;
}

}  // namespace dropforge::sparse::native
