#include "gemm/multiply/product.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <utility>

namespace dropforge::test {
namespace {

using testing::AssertionFailure;
using testing::AssertionResult;
using testing::AssertionSuccess;

constexpr int kGroup = 128;

double norm(const std::vector<double>& x) { return std::sqrt(dot(x, x)); }

template <class Visit>
void for_each_element(const Array& array, Visit visit) {
  for (int l = 0; l < array.shape[0]; ++l) {
    for (int row = 0; row < array.shape[1]; ++row) {
      for (int column = 0; column < array.shape[2]; ++column) visit(l, row, column);
    }
  }
}

}  // namespace

Product::Product(Target target, const Spec& spec)
    : target_(target),
      spec_(spec),
      random_(spec.seed),
      b_(spec.b, batch(), spec.shape.n / (spec.two_matrices ? 2 : 1), spec.shape.k,
         1 / std::sqrt(spec.shape.k + 1), random_),
      shelf_{device_of(target), spec.shape.batch.has_value(), spec.junk} {
  const auto [m, n, k, unused] = spec.shape;
  if (spec.two_matrices) up_.emplace(spec.b, batch(), n / 2, k, 1 / std::sqrt(k + 1), random_);
  if (spec.coded_a) {
    coded_a_.emplace(*spec.coded_a, batch(), m, k, 1, random_);
    return;
  }
  a_.resize(std::int64_t{batch()} * m * k);
  float size = 1;
  for (std::size_t i = 0; i < a_.size(); ++i) {
    if (i % 32 == 0) size = random_.pick({0.4F, 1.0F, 1.7F});  // so that blocks differ in scale
    a_[i] = size * random_.normal();
  }
}

float& Product::a(int l, int row, int column) {
  return a_.at((std::int64_t{l} * spec_.shape.m + row) * spec_.shape.k + column);
}

void Product::lay_out_a() {
  if (coded_a_) {
    args_->a = coded_a_->lay_out(shelf_);
    return;
  }
  a_array_ = shelf_.matrices(spec_.a, batch(), spec_.shape.m, spec_.shape.k, spec_.a_view);
  for_each_element(a_array_, [&](int l, int row, int k) {
    a_array_.set({l, row, k}, a(l, row, k));
  });
  args_->a = shelf_.tensor(a_array_);
}

void Product::lay_out_b() {
  if (!spec_.packed_for) {
    args_->b = b_.lay_out(shelf_);
    return;
  }
  Shelf checkpoint{shelf_.device, shelf_.batched, shelf_.junk};
  gemm::PackArgs weights{.weights = b_.lay_out(checkpoint), .activations = *spec_.packed_for};
  if (up_) weights.up = up_->lay_out(checkpoint);
  const auto size = static_cast<std::int64_t>(gemm::packed_bytes(weights));
  const auto bytes = shelf_.bytes(size);
  for (const auto& memory : checkpoint.memories) memory->upload();
  bytes->upload();
  args_->b = gemm::pack(
      weights, Tensor::contiguous(bytes->on_device(), DType::kUInt8, {size}, shelf_.device));
  copy(shelf_.device, bytes->host(), bytes->on_device(), size);
}

void Product::lay_out_bias() {
  const bool each = spec_.bias_for_each_matrix && shelf_.batched;
  const int n = spec_.shape.n;
  bias_ = shelf_.matrices(*spec_.bias, each ? batch() : 1, 1, n, spec_.bias_view);
  for_each_element(bias_, [&](int l, int, int i) { bias_.set({l, 0, i}, random_.normal()); });
  const auto [step, unused, stride, none] = bias_.strides;
  args_->bias = (each ? bias_.view({batch(), n}, {step, stride}, 0) : bias_.view({n}, {stride}, 0))
                    .on_device();
  if (!each) bias_.strides[0] = 0;
}

gemm::Args& Product::args() {
  if (args_) return *args_;
  args_ = {.gated = spec_.gated, .quantize = spec_.quantize, .backend = backend_of(target_)};
  lay_out_a();
  lay_out_b();
  if (spec_.bias) lay_out_bias();
  out_ = shelf_.matrices(spec_.out, batch(), spec_.shape.m, spec_.shape.n / (spec_.gated ? 2 : 1),
                         spec_.out_view);
  out_.memory->poison();
  args_->out = shelf_.tensor(out_);
  for (const auto& memory : shelf_.memories) memory->upload();
  return *args_;
}

/// Aligned to 16 bytes and no more, which is all that a caller promises.
Workspace Product::workspace() {
  constexpr int kSkip = 16;
  const std::size_t bytes = gemm::workspace_bytes(args());
  if (bytes == 0) return {};
  if (!workspace_) {
    workspace_ = shelf_.bytes(bytes + kSkip);
    workspace_->upload();
  }
  return {workspace_->on_device() + kSkip, bytes};
}

Product& Product::run() {
  return run([this, scratch = workspace()] { gemm::multiply(args(), scratch); });
}

Product& Product::run(const std::function<void()>& call) {
  const Workspace scratch = workspace();
  out_.memory->poison();
  out_.memory->upload();
  call();
  for (const auto& memory : shelf_.memories) memory->download();

  // What the call may write no longer counts as a change.
  const int size = dtype_size(spec_.out);
  for_each_element(out_, [&](int l, int row, int column) {
    const std::int64_t at = out_.at({l, row, column}) * size;
    std::memcpy(out_.memory->host() + at, out_.memory->result() + at, size);
  });
  if (scratch.bytes != 0) {
    const std::int64_t at = static_cast<std::byte*>(scratch.data) - workspace_->on_device();
    std::memcpy(workspace_->host() + at, workspace_->result() + at, scratch.bytes);
  }
  return *this;
}

float Product::result(int l, int row, int column) const { return out_.result({l, row, column}); }

std::vector<std::uint32_t> Product::result_bits() const {
  std::vector<std::uint32_t> bits;
  for_each_element(out_, [&](int l, int row, int column) {
    bits.push_back(std::bit_cast<std::uint32_t>(result(l, row, column)));
  });
  return bits;
}

std::vector<double> Product::decode_a(int l, int row) const {
  if (coded_a_) return coded_a_->decode(l, row);
  std::vector<double> values(spec_.shape.k);
  for (int k = 0; k < spec_.shape.k; ++k) values[k] = a_array_.get({l, row, k});
  return requantize(std::move(values), spec_.quantize);
}

/// The last, and every so many. An odd step meets every place in a tile.
std::vector<int> Product::judged_columns() const {
  constexpr double kAffordableTerms = 0x1p27;
  constexpr double kWidestStep = 31;
  const auto [m, n, k, unused] = spec_.shape;
  const double terms = 1.0 * batch() * m * n * k;
  const int step = static_cast<int>(std::min(terms / kAffordableTerms, kWidestStep)) | 1;
  std::vector<int> columns;
  for (int column = out_.shape[2] - 1; column >= 0; column -= step) columns.push_back(column);
  return columns;
}

/// Row by row.
std::vector<Product::Expected> Product::expected() const {
  const std::vector<int> columns = judged_columns();
  const int m = spec_.shape.m;
  std::vector<Expected> all(batch() * m * columns.size());
  for (int l = 0; l < batch(); ++l) {
    std::vector<std::vector<double>> rows(m);
    std::vector<double> sizes(m);
    for (int row = 0; row < m; ++row) {
      rows[row] = decode_a(l, row);
      sizes[row] = norm(rows[row]) / std::sqrt(std::max(spec_.shape.k, 1));
    }
    for (std::size_t i = 0; i < columns.size(); ++i) {
      for (int half = 0; half <= (spec_.gated ? 1 : 0); ++half) {
        const int n = spec_.gated ? 2 * columns[i] + half : columns[i];
        const std::vector<double> weights =
            !up_ ? b_.decode(l, n) : (n % 2 == 0 ? b_ : *up_).decode(l, n / 2);
        const double size = norm(weights);
        const double bias = bias_ ? bias_.get({l, 0, n}) : 0;
        for (int row = 0; row < m; ++row) {
          Expected& slot = all[(l * m + row) * columns.size() + i];
          const Expected gate = slot;
          slot = {l, row, columns[i], dot(rows[row], weights) + bias,
                  std::hypot(sizes[row] * size, bias)};
          if (half == 0) continue;
          slot.value *= gate.value / (1 + std::exp(-gate.value));
          slot.typical *= gate.typical;
        }
      }
    }
  }
  return all;
}

/// On the error that is left once the output's own rounding is taken off. Products on 16-bit tensor
/// cores are exact, but their sums truncate.
double Product::bound() const {
  if (!runs_hopper_kernels(target_)) return 1e-5;
  return spec_.has_fp8_activations() ? 5e-3 : 2e-4;
}

AssertionResult Product::wrote_only_the_output() const {
  for (const auto& memory : shelf_.memories) {
    const std::optional<std::int64_t> change = memory->first_change();
    if (!change) continue;
    const char* const name = memory == out_.memory  ? "the output"
                             : memory == workspace_ ? "the workspace"
                                                    : "an input";
    return AssertionFailure() << spec_ << ": a stray write at byte " << *change << " of " << name;
  }
  return AssertionSuccess();
}

AssertionResult Product::is_untouched() {
  for (const auto& memory : shelf_.memories) memory->download();
  return wrote_only_the_output();
}

AssertionResult Product::mismatch(const Expected& wanted) const {
  const auto [l, row, column, value, typical] = wanted;
  return AssertionFailure() << spec_ << ": out[" << l << ", " << row << ", " << column << "] is "
                            << result(l, row, column) << ", not " << value;
}

AssertionResult Product::is_exact() const {
  for (const Expected& wanted : expected()) {
    const float got = result(wanted.l, wanted.row, wanted.column);
    const float rounded = round_to(spec_.out, static_cast<float>(wanted.value));
    if (std::isnan(rounded) ? !std::isnan(got) : got != rounded) return mismatch(wanted);
  }
  return wrote_only_the_output();
}

AssertionResult Product::is_close() const {
  const std::vector<Expected> all = expected();
  const std::size_t width = judged_columns().size();
  for (std::size_t first = 0, end = 0; first < all.size(); first = end) {
    // A group takes the rest of its row, if that is too little for a group of its own.
    end = std::min(first + kGroup, all.size());
    if (const std::size_t rest = (width - end % width) % width; rest < kGroup) end += rest;

    double errors = 0, values = 0, typical = 0, worst = 0;
    std::size_t worst_at = first;
    for (std::size_t i = first; i < end; ++i) {
      const Expected& wanted = all[i];
      const double got = result(wanted.l, wanted.row, wanted.column);
      if (std::isfinite(got) != std::isfinite(wanted.value)) return mismatch(wanted);
      if (!std::isfinite(got)) continue;
      const double error = std::max(std::abs(got - wanted.value) - rounding(spec_.out, got), 0.0);
      errors += error * error;
      values += wanted.value * wanted.value;
      typical += wanted.typical * wanted.typical;
      if (error > worst) worst_at = i;
      worst = std::max(worst, error);
    }
    // A handful of sums may all be small by chance.
    if (end - first < kGroup) values = std::max(values, typical);
    if (errors > bound() * bound() * values) {
      return mismatch(all[worst_at])
             << ", in a group that is off by " << std::sqrt(errors / values);
    }
  }
  if (std::cmp_less(width, out_.shape[2])) {
    std::int64_t bad = 0;
    for_each_element(out_,
                     [&](int l, int row, int i) { bad += !std::isfinite(result(l, row, i)); });
    if (bad != 0) return AssertionFailure() << spec_ << ": " << bad << " values are not finite";
  }
  return wrote_only_the_output();
}

}  // namespace dropforge::test
