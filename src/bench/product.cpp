#include "bench/product.h"

#include <algorithm>

#include "dropforge/error.h"

namespace dropforge::bench {

using gemm::Format;
using gemm::Quantized;

Quantized operand(const Arguments& x, const std::string& name) {
  Quantized q{.codes = x.tensor(name + "_codes"), .scales = x.tensor(name + "_scales")};
  if (q.codes.dtype == DType::kFloat8E4M3) {
    q.format = Format::kFp8;
    q.block_rows = name == "a" ? 1 : 128;
  } else if (q.scales.dtype == DType::kFloat8E4M3) {
    q.format = Format::kNvfp4;
    q.tensor_scale = x.find(name + "_tensor_scale");
  }
  return q;
}

void require_constant(const Arguments& x, const std::string& operand) {
  for (const char* part : {"", "_codes", "_scales", "_tensor_scale"}) {
    const std::string name = operand + part;
    if (x.has(name) && !x.is_constant(name)) {
      throw ArgumentError(name + ": expected a constant input, since it is prepared only once");
    }
  }
}

Tensor Allocations::take(DType dtype, std::initializer_list<std::int64_t> shape) {
  Tensor tensor = Tensor::contiguous(nullptr, dtype, shape, processor_->device());
  const auto bytes = static_cast<std::size_t>(bytes_of(tensor));
  tensor.data = memory_.emplace_back(processor_->allocate(std::max<std::size_t>(bytes, 1))).get();
  return tensor;
}

gemm::Packed Allocations::pack(const gemm::PackArgs& weights) {
  const auto size = static_cast<std::int64_t>(gemm::packed_bytes(weights));
  return gemm::pack(weights, take(DType::kUInt8, {size}), processor_->stream());
}

double exact_bound(const Hardware* /*hardware*/, Backend /*backend*/) { return kRoundingBound; }

bool truncates_fp8_sums(const Hardware* hardware, Backend backend) {
  return hardware == nullptr || (hardware->compute_capability == 90 && backend == Backend::kAuto);
}

double fp8_bound(const Hardware* hardware, Backend backend) {
  return truncates_fp8_sums(hardware, backend) ? 5e-3 : kRoundingBound;
}

}  // namespace dropforge::bench
