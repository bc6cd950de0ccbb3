#include "bench/bank.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <numeric>
#include <vector>

#include "bench/codec.h"
#include "bench/narrow.h"
#include "core/dtype.h"
#include "dropforge/error.h"

namespace dropforge::bench {
namespace {

/// One row as a matrix. If its tensor repeats, it is pieced together in `copy`.
Tensor row_of(const Tensor& t, std::size_t period, std::int64_t expert, std::int64_t row,
              std::vector<std::byte>& copy) {
  const int size = dtype_size(t.dtype);
  auto* const data = static_cast<std::byte*>(t.data);
  const std::size_t first = (expert * t.strides[0] + row * t.strides[1]) * size;
  Tensor view = Tensor::contiguous(data + first, t.dtype, {1, t.shape[2]});
  view.strides[1] = t.strides[2];
  if (period == 0) return view;
  copy.resize(t.shape[2] * size);
  for (std::size_t done = 0; done < copy.size();) {
    const std::size_t at = (first + done) % period;
    const std::size_t run = std::min(period - at, copy.size() - done);
    std::memcpy(&copy[done], data + at, run);
    done += run;
  }
  view.data = copy.data();
  return view;
}

Tensor bank_tensor(const Arguments& x, const std::string& name) {
  const Tensor tensor = x.tensor(name);
  if (tensor.rank != 3) throw ArgumentError(name + ": expected 3 axes");
  return tensor;
}

}  // namespace

void repeat_if_large(dataset::TensorSpec& spec) {
  if (spec.shape.size() < 3 || !spec.strides.empty() ||
      !std::holds_alternative<dataset::Random>(spec.source)) {
    return;
  }
  // Values are drawn in whole rows, so the last may pass the end of the period.
  const std::size_t row = spec.shape.back() * find_codec(spec.dtype)->bytes;
  const std::size_t bytes =
      std::accumulate(spec.shape.begin(), spec.shape.end() - 1, row, std::multiplies());
  if (bytes > 2 * kBankPeriod && row < kBankPeriod) {
    spec.period = kBankPeriod;
  }
}

void settle_banks(dataset::Workload& workload) {
  for (auto& [name, spec] : workload.tensors) {
    if (spec.constant) repeat_if_large(spec);
  }
}

Bank::Bank(const Arguments& x, const std::string& name) {
  require_constant(x, name);
  const std::string values = x.has(name) ? name : name + "_codes";
  stored_ = values_ = bank_tensor(x, values);
  value_period_ = x.period(values);
  if (x.has(name)) return;
  stored_ = operand(x, name);
  scale_period_ = x.period(name + "_scales");
}

Bank::Bank(const Arguments& x, const std::string& codes, const std::string& scales)
    : values_(bank_tensor(x, codes)),
      stored_(gemm::Quantized{.format = gemm::Format::kFp8,
                              .codes = values_,
                              .scales = x.tensor(scales),
                              .block_rows = 128}),
      value_period_(x.period(codes)),
      scale_period_(x.period(scales)) {}

gemm::Bank Bank::load(DType activations, Allocations& memory) const {
  if (!is_fp4()) return stored_;
  return memory.pack({.weights = std::get<gemm::Quantized>(stored_), .activations = activations});
}

double Bank::bytes_of_expert() const {
  const auto* quantized = std::get_if<gemm::Quantized>(&stored_);
  return (bytes_of(values_) + (quantized != nullptr ? bytes_of(quantized->scales) : 0)) / experts();
}

Doubles Bank::row(std::int64_t expert, std::int64_t row) const {
  std::vector<std::byte> values;
  const Tensor own = row_of(values_, value_period_, expert, row, values);
  const auto* quantized = std::get_if<gemm::Quantized>(&stored_);
  if (quantized == nullptr) return token_of(own, gemm::Quantize::kNone, 0, 0);

  std::vector<std::byte> scales;
  gemm::Quantized matrix = *quantized;
  matrix.codes = own;
  matrix.scales = row_of(matrix.scales, scale_period_, expert, row / matrix.block_rows, scales);
  return narrow::decode_row(matrix, expert, 0);  // The expert still picks the tensor scale.
}

}  // namespace dropforge::bench
