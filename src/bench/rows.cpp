#include "bench/rows.h"

#include "bench/narrow.h"
#include "core/dtype.h"

namespace dropforge::bench {

std::string Span::text(const std::string& unit) const {
  if (size == 1) return unit + " " + std::to_string(first);
  return unit + "s " + std::to_string(first) + " to " + std::to_string(first + size - 1);
}

std::vector<Span> cut(std::int64_t size, std::int64_t least) {
  std::vector<Span> spans;
  for (std::int64_t first = 0; first < size; first += spans.back().size) {
    spans.push_back({first, size - first < 2 * least ? size - first : least});
  }
  return spans;
}

Doubles quantized_as(std::span<const float> row, gemm::Quantize how) {
  using enum gemm::Quantize;
  if (how == kNone) return {row.begin(), row.end()};
  if (how == kMxfp4) return narrow::round_trip(row, {gemm::Format::kMxfp4, gemm::Rule::kEven});
  return narrow::round_trip(row, {gemm::Format::kFp8, gemm::Rule::kFree, 1, how == kFp8PerToken});
}

Doubles token_of(const std::variant<Tensor, gemm::Quantized>& a, gemm::Quantize how, std::int64_t l,
                 std::int64_t token) {
  if (const auto* given = std::get_if<gemm::Quantized>(&a))
    return narrow::decode_row(*given, l, token);
  return quantized_as(narrow::read_row(std::get<Tensor>(a), l, token), how);
}

double dot(const Doubles& a, const Doubles& b) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (std::size_t k = 0; k < a.size(); ++k) sum += a[k] * b[k];
  return sum;
}

double bias_of(const std::optional<Tensor>& bias, std::int64_t l, std::int64_t column) {
  if (!bias) return 0;
  const Tensor& t = *bias;
  return load_float(t.data, t.dtype,
                    (t.rank == 2 ? l * t.strides[0] : 0) + column * t.strides[t.rank - 1]);
}

}  // namespace dropforge::bench
