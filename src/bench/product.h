// What the operators with quantised weights share: their operands, their memory and their bounds.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <string>
#include <vector>

#include "bench/operator.h"
#include "dropforge/gemm.h"

namespace dropforge::bench {

/// The inputs `name`_codes, `name`_scales and perhaps `name`_tensor_scale.
gemm::Quantized operand(const Arguments& x, const std::string& name);

/// Throws ArgumentError unless each input of that operand is constant.
void require_constant(const Arguments& x, const std::string& operand);

/// What a call made when it was loaded. Copies share the memory.
class Allocations {
 public:
  explicit Allocations(Processor& processor) : processor_(&processor) {}

  Tensor take(DType dtype, std::initializer_list<std::int64_t> shape);
  gemm::Packed pack(const gemm::PackArgs& weights);

 private:
  Processor* processor_;
  std::vector<std::shared_ptr<std::byte>> memory_;
};

/// Widening is exact and sums are fp32, so only the result is rounded.
double exact_bound(const Hardware* hardware, Backend backend);
/// Hopper's FP8 tensor cores do. With no hardware, any solution may use them.
bool truncates_fp8_sums(const Hardware* hardware, Backend backend);
double fp8_bound(const Hardware* hardware, Backend backend);

/// The CPU has only plain loops for these.
constexpr Cost kQuickProduct{.bytes = 4e6, .flop = 0.1e9};

}  // namespace dropforge::bench
