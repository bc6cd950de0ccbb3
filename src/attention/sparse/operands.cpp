#include "attention/sparse/operands.h"

#include <algorithm>
#include <string>

namespace dropforge::sparse {
namespace {

const Format& check_packed(const Checker& check, const char* name, const Tensor& t) {
  const auto* format = std::ranges::find(kFormats, t.shape[3], &Format::bytes);
  if (format == kFormats.end() || t.shape[2] != 1) {
    check.fail(name, "a packed cache, with one head of 656, 584, 528, 288 or 132 bytes",
               "shape " + describe(shape_of(t)));
  }
  if (is_empty(t)) return *format;
  if (t.strides[3] != 1 || (t.shape[1] > 1 && t.strides[1] != format->bytes)) {
    check.fail(name, "pages without gaps", "strides " + describe(strides_of(t)));
  }
  const std::int64_t page_stride = t.shape[0] > 1 ? t.strides[0] : 0;
  if ((reinterpret_cast<std::intptr_t>(t.data) | page_stride) % sizeof(float) != 0) {
    check.fail(name, "pages aligned to 4 bytes", "another address or stride");
  }
  return *format;
}

}  // namespace

Cache check_cache(const Checker& check, const char* name, const Tensor& t) {
  const bool packed = t.dtype == DType::kUInt8;
  Tensor bytes = t;
  if (packed) bytes.dtype = DType::kFloat8E4M3;
  const Heads heads = attention::check_heads(check, name, bytes, 4, /*cache=*/true);
  check.range(name, std::int64_t{heads.outer} * heads.rows, 0, kMostIndices, " slots");
  return {heads, packed ? check_packed(check, name, t) : Format{},
          Divisor(std::max(heads.rows, 1))};
}

Integers check_integers(const Checker& check, const char* name, const std::optional<Tensor>& t,
                        Extents leading, std::initializer_list<std::int64_t> trailing, int first) {
  if (!t) return {};
  check.integers(name, *t);
  check.shape(name, *t, leading, trailing);
  Integers integers{.values = {t->data, 1, t->dtype}};
  for (int axis = 0; axis < t->rank; ++axis) {
    check.range(name, t->shape[axis], 0, kMostIndices, " along an axis");
    integers.strides.at(first + axis) = t->shape[axis] > 1 ? t->strides[axis] : 0;
  }
  return integers;
}

Heads check_matrix(const Checker& check, const char* name, const std::optional<Tensor>& t,
                   std::int64_t rows, std::int64_t columns) {
  if (!t) return {};
  check.floats(name, *t, {}, {rows, columns});
  Tensor heads = *t;
  heads.shape[heads.rank++] = 1;
  return attention::check_heads(check, name, heads, 3);
}

}  // namespace dropforge::sparse
