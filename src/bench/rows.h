// The steps of a product in fp64, a row at a time. All tensors are in host memory.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "dropforge/gemm.h"

namespace dropforge::bench {

using Doubles = std::vector<double>;

struct Span {
  std::int64_t first;
  std::int64_t size;

  /// "token 3", or "tokens 3 to 5".
  [[nodiscard]] std::string text(const std::string& unit) const;
};

/// Spans of `least`. The last takes what is left over.
std::vector<Span> cut(std::int64_t size, std::int64_t least);

/// What a row is worth once a call has quantised it.
Doubles quantized_as(std::span<const float> row, gemm::Quantize how);

/// The same of a row of matrix `l` of A, unless that came quantised.
Doubles token_of(const std::variant<Tensor, gemm::Quantized>& a, gemm::Quantize how, std::int64_t l,
                 std::int64_t token);

double dot(const Doubles& a, const Doubles& b);

/// `bias` is [N] or [L, N].
double bias_of(const std::optional<Tensor>& bias, std::int64_t l, std::int64_t column);

}  // namespace dropforge::bench
