// A bank of experts' weights, [E, N, K], which may take gigabytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "bench/product.h"
#include "bench/rows.h"
#include "dropforge/grouped.h"

namespace dropforge::bench {

/// A prime times 256. So rows, experts and offsets that wrap at 32 bits do not meet their copies.
constexpr std::size_t kBankPeriod = std::size_t{65521} * 256;

/// A random input of three or more axes and more than two periods is made to repeat. Only its first
/// period is then drawn, held by the host and sent to the processor, which makes the rest.
void repeat_if_large(dataset::TensorSpec& spec);

/// The same for each constant input.
void settle_banks(dataset::Workload& workload);

/// It borrows the arguments' memory.
class Bank {
 public:
  /// The constant input `name`, or else the quantised operand of that name.
  Bank(const Arguments& x, const std::string& name);
  /// FP8 in blocks of 128 x 128, which need not be constant.
  Bank(const Arguments& x, const std::string& codes, const std::string& scales);

  [[nodiscard]] const gemm::Bank& as_stored() const { return stored_; }
  /// Packs FP4. The kernels take any other as it is.
  [[nodiscard]] gemm::Bank load(DType activations, Allocations& memory) const;

  [[nodiscard]] std::int64_t experts() const { return values_.shape[0]; }
  [[nodiscard]] std::int64_t rows() const { return values_.shape[1]; }
  [[nodiscard]] std::int64_t columns() const { return values_.shape[2] * (is_fp4() ? 2 : 1); }
  [[nodiscard]] bool is_fp8() const { return values_.dtype == DType::kFloat8E4M3; }
  [[nodiscard]] double bytes_of_expert() const;

  /// From host memory.
  [[nodiscard]] Doubles row(std::int64_t expert, std::int64_t row) const;

 private:
  [[nodiscard]] bool is_fp4() const { return values_.dtype == DType::kUInt8; }

  Tensor values_;  ///< or codes
  gemm::Bank stored_;
  std::size_t value_period_ = 0;
  std::size_t scale_period_ = 0;
};

}  // namespace dropforge::bench
