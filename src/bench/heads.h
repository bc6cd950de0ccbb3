// Reads attention's tensors for the judge's references. All are in host memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "dropforge/tensor.h"

namespace dropforge::bench {

/// A view with a new axis, along which it repeats.
Tensor with_axis(Tensor t, int axis, std::int64_t size = 1);

/// Element [i] or [i, j] of int32 or int64.
std::int64_t index_at(const Tensor& t, std::int64_t i, std::int64_t j = 0);

/// The same of floats, or `otherwise` if there is no tensor.
double float_at(const std::optional<Tensor>& t, double otherwise, std::int64_t i,
                std::int64_t j = 0);

/// Floats or FP8, as [outer, rows, heads, width]. With three axes, `outer` is always 0.
class HeadReader {
 public:
  /// `period` is that of Arguments.
  explicit HeadReader(const Tensor& t, std::size_t period = 0);

  [[nodiscard]] std::int64_t width() const { return t_.shape[t_.rank - 1]; }
  [[nodiscard]] std::int64_t heads() const { return t_.shape[t_.rank - 2]; }

  /// Fills `to`, which is no longer than a head.
  void read(std::int64_t outer, std::int64_t row, std::int64_t head, std::span<double> to) const;

 private:
  void read_run(std::int64_t first, std::span<double> to) const;

  Tensor t_;
  std::int64_t period_;  ///< in elements
};

}  // namespace dropforge::bench
