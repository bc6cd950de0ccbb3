#include "rowwise/operands.h"

#include <limits>

namespace dropforge::rowwise {

std::int64_t count_of(Extents sizes) {
  std::int64_t count = 1;
  for (const std::int64_t size : sizes) {
    if (__builtin_mul_overflow(count, size, &count)) {
      count = std::numeric_limits<std::int64_t>::max();
    }
  }
  return count;
}

Rows rows_of(const Tensor& t, int axes, int repeats) {
  Rows rows{.data = t.data, .dtype = t.dtype};
  if (is_empty(t)) return rows;
  if (axes < t.rank && t.shape[axes] > 1) rows.column_stride = t.strides[axes];
  // From the fastest axis outwards. The last one that is opened stays as the outer axis.
  std::int64_t size = repeats;
  for (int axis = axes - 1; axis >= 0; --axis) {
    if (t.shape[axis] == 1) continue;
    if (size > 1 && t.strides[axis] == size * rows.outer_stride) {
      size *= t.shape[axis];
      continue;
    }
    if (size > 1) rows.inner[rows.inner_axes++] = {Divisor(size), rows.outer_stride};
    size = t.shape[axis];
    rows.outer_stride = t.strides[axis];
  }
  return rows;
}

Rows rows_of(const std::optional<Tensor>& t) {
  return t ? rows_of(*t, std::ssize(leading_axes(*t))) : Rows{};
}

void check_as(const Checker& check, const char* name, const std::optional<Tensor>& t,
              const Tensor& x) {
  if (!t) return;
  check.dtype(name, *t, x.dtype);
  check.view(name, *t);
  check.shape(name, *t, shape_of(x), {});
}

void check_output_as(const Checker& check, const char* name, const std::optional<Tensor>& t,
                     const Tensor& x) {
  check_as(check, name, t, x);
  if (t) check.writable(name, *t);
}

Rows check_vector(const Checker& check, const char* name, const std::optional<Tensor>& t,
                  std::int64_t width) {
  if (t) check.floats(name, *t, {}, {width});
  return rows_of(t);
}

}  // namespace dropforge::rowwise
