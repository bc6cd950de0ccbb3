#include "bench/heads.h"

#include <algorithm>
#include <array>
#include <string>

#include "bench/codec.h"
#include "core/dtype.h"
#include "dropforge/error.h"

namespace dropforge::bench {
namespace {

const std::array<double, 256>& fp8_values() {
  static const std::array<double, 256> values = [] {
    std::array<double, 256> table{};
    for (std::size_t i = 0; i < table.size(); ++i) {
      const auto code = static_cast<std::byte>(i);
      table[i] = find_codec("float8_e4m3fn")->load(&code, 0);
    }
    return table;
  }();
  return values;
}

}  // namespace

Tensor with_axis(Tensor t, int axis, std::int64_t size) {
  if (t.rank < axis || t.rank == Tensor::kMaxRank) {
    throw ArgumentError("a tensor of attention cannot have " + std::to_string(t.rank) + " axes");
  }
  for (int i = t.rank++; i > axis; --i) {
    t.shape[i] = t.shape[i - 1];
    t.strides[i] = t.strides[i - 1];
  }
  t.shape[axis] = size;
  t.strides[axis] = 0;
  return t;
}

std::int64_t index_at(const Tensor& t, std::int64_t i, std::int64_t j) {
  const std::int64_t at = i * t.strides[0] + j * t.strides[1];
  return t.dtype == DType::kInt64 ? static_cast<const std::int64_t*>(t.data)[at]
                                  : static_cast<const std::int32_t*>(t.data)[at];
}

double float_at(const std::optional<Tensor>& t, double otherwise, std::int64_t i, std::int64_t j) {
  return t ? load_float(t->data, t->dtype, i * t->strides[0] + j * t->strides[1]) : otherwise;
}

HeadReader::HeadReader(const Tensor& t, std::size_t period)
    : t_(t), period_(static_cast<std::int64_t>(period) / dtype_size(t.dtype)) {}

void HeadReader::read(std::int64_t outer, std::int64_t row, std::int64_t head,
                      std::span<double> to) const {
  const std::int64_t first =
      outer * t_.strides[0] + row * t_.strides[t_.rank - 3] + head * t_.strides[t_.rank - 2];
  if (period_ == 0) return read_run(first, to);
  const std::int64_t at = first % period_;
  const std::int64_t before_end = std::min<std::int64_t>(period_ - at, std::ssize(to));
  read_run(at, to.first(before_end));
  read_run(0, to.subspan(before_end));
}

void HeadReader::read_run(std::int64_t first, std::span<double> to) const {
  const std::int64_t step = t_.strides[t_.rank - 1];
  if (t_.dtype == DType::kFloat8E4M3) {
    const std::array<double, 256>& values = fp8_values();
    const auto* codes = static_cast<const std::uint8_t*>(t_.data) + first;
    for (std::size_t i = 0; i < to.size(); ++i) to[i] = values[codes[i * step]];
  } else if (t_.dtype == DType::kBFloat16 && step == 1) {  // It vectorises.
    const auto* bits = static_cast<const std::uint16_t*>(t_.data) + first;
    std::transform(bits, bits + to.size(), to.begin(), [](auto x) { return from_bfloat16(x); });
  } else {
    for (std::size_t i = 0; i < to.size(); ++i) {
      to[i] = load_float(t_.data, t_.dtype, first + i * step);
    }
  }
}

}  // namespace dropforge::bench
