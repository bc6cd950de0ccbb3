#include "experts/operands.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <stdexcept>

namespace dropforge::test {
namespace {

Pair plain_pair(const char* name, DType dtype) { return {{.name = name, .a = dtype}, true}; }

Pair with_weights(const char* name, const char* like, Coding b) {
  Pair pair{pair_named(like)};
  pair.name = name;
  pair.b = b;
  return pair;
}

}  // namespace

const std::vector<Pair>& tuned_grouped_pairs() {
  static const std::vector<Pair> pairs = [] {
    std::vector<Pair> all{
        plain_pair("bf16 x bf16", DType::kBFloat16),
        plain_pair("fp16 x fp16", DType::kFloat16),
        {pair_named("fp8 per 32 x folded")},
        with_weights("to fp8 per 128 x fp8", "to fp8 per 128 x packed fp8",
                     {.format = Format::kFp8, .block_rows = 128, .byte_scales = true}),
        with_weights("to fp8 per token x fp8 per row", "to fp8 per token x packed fp8 per tensor",
                     {.format = Format::kFp8, .block_columns = 1 << 20})};
    all[3].packed_for.reset();
    for (const Spec& spec : tuned_pairs()) {
      if (spec.b.layout != Layout::kAiter) all.push_back({spec});
    }
    return all;
  }();
  return pairs;
}

const std::vector<Pair>& all_grouped_pairs() {
  static const std::vector<Pair> pairs = [] {
    std::vector<Pair> all = tuned_grouped_pairs();
    for (const char* name :
         {"fp8 per 32 x fp8", "bf16 x plain fp8", "fp16 x plain nvfp4", "to mxfp4 x aiter"}) {
      all.push_back({pair_named(name)});
    }
    return all;
  }();
  return pairs;
}

const Pair& grouped_pair(std::string_view name) {
  for (const Pair& pair : all_grouped_pairs()) {
    if (pair.name == name) return pair;
  }
  throw std::out_of_range("no pair " + std::string(name));
}

Operand::Operand(const std::optional<Coding>& coding, DType dtype, Sizes sizes, double size,
                 Random& random)
    : dtype_(dtype), sizes_(sizes) {
  if (coding) {
    coded_.emplace(*coding, sizes.batch, sizes.rows, sizes.columns, size, random);
    return;
  }
  values_.resize(std::int64_t{sizes.batch} * sizes.rows * sizes.columns);
  float block = 1;
  for (std::size_t i = 0; i < values_.size(); ++i) {
    if (i % 32 == 0) block = random.pick({0.4F, 1.0F, 1.7F});  // so that blocks differ in scale
    values_[i] = round_to(dtype, static_cast<float>(size) * block * random.normal());
  }
}

Operand Operand::weights(const Pair& pair, Sizes sizes, Random& random) {
  return {pair.plain ? std::nullopt : std::optional(pair.b), pair.a, sizes,
          1 / std::sqrt(sizes.columns + 1), random};
}

Values Operand::decode(int l, int row) const {
  if (coded_) return coded_->decode(l, row);
  const auto first = values_.begin() + (std::int64_t{l} * sizes_.rows + row) * sizes_.columns;
  return {first, first + sizes_.columns};
}

void Operand::spoil(int l, int row) {
  constexpr std::array kJunk{std::numeric_limits<float>::quiet_NaN(),
                             std::numeric_limits<float>::infinity(), 3e38F};
  for (int k = 0; k < sizes_.columns; ++k) {
    if (coded_) {
      coded_->code(l, row, k) = coded_->code_count() - 1;
      coded_->scale(l, row, k) = 255;
    } else {
      values_[(std::int64_t{l} * sizes_.rows + row) * sizes_.columns + k] = kJunk.at(row % 3);
    }
  }
}

std::variant<Tensor, gemm::Quantized> Operand::as_input(Shelf& shelf, View view) const {
  if (coded_) return coded_->lay_out(shelf);
  const Array array = shelf.matrices(dtype_, sizes_.batch, sizes_.rows, sizes_.columns, view);
  auto value = values_.begin();
  for (int l = 0; l < sizes_.batch; ++l) {
    for (int row = 0; row < sizes_.rows; ++row) {
      for (int k = 0; k < sizes_.columns; ++k) array.set({l, row, k}, *value++);
    }
  }
  return shelf.tensor(array);
}

gemm::Bank Operand::as_bank(Shelf& shelf, const Pair& pair) const {
  Shelf checkpoint{shelf.device, /*batched=*/true, shelf.junk};
  const auto stored = as_input(checkpoint, pair.b.codes);
  for (const auto& memory : checkpoint.memories) memory->upload();
  if (!pair.packed_for) {
    shelf.memories.insert(shelf.memories.end(), checkpoint.memories.begin(),
                          checkpoint.memories.end());
    return std::visit([](const auto& b) { return gemm::Bank(b); }, stored);
  }
  const gemm::PackArgs weights{.weights = std::get<gemm::Quantized>(stored),
                               .activations = *pair.packed_for};
  const auto size = static_cast<std::int64_t>(gemm::packed_bytes(weights));
  const auto bytes = shelf.bytes(size);
  bytes->upload();
  const gemm::Packed packed = gemm::pack(
      weights, Tensor::contiguous(bytes->on_device(), DType::kUInt8, {size}, shelf.device));
  copy(shelf.device, bytes->host(), bytes->on_device(), size);
  return packed;
}

Floats::Floats(Shelf& shelf, DType dtype, int rows, int columns, View view, Random& random)
    : array(shelf.matrices(dtype, 1, rows, columns, view)) {
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < columns; ++column) array.set({0, row, column}, random.normal());
  }
}

Tensor Floats::tensor() const { return Shelf{}.tensor(array); }

Values apply_expert(const std::vector<Values>& weights, const Values& row,
                    const std::optional<Floats>& bias, int expert,
                    const std::optional<gemm::Gate>& gate) {
  using enum gemm::Gate::Order;
  Values y(weights.size());
  for (int n = 0; n < std::ssize(y); ++n)
    y[n] = dot(weights[n], row) + (bias ? bias->at(expert, n) : 0);
  if (!gate) return y;
  Values gated(y.size() / 2);
  const double limit = gate->limit;
  for (std::size_t i = 0; i < gated.size(); ++i) {
    double g = gate->order == kInterleaved ? y[2 * i] : y[i];
    double up = gate->order == kInterleaved ? y[2 * i + 1] : y[gated.size() + i];
    if (gate->order == kUpFirst) std::swap(g, up);
    g = std::min(g, limit);
    gated[i] =
        g / (1 + std::exp(-gate->alpha * g)) * (std::clamp(up, -limit, limit) + gate->offset);
  }
  return gated;
}

Values take_row(const Array& out, int l, int row) {
  const int size = dtype_size(out.dtype);
  Values values(out.shape[2]);
  for (int column = 0; column < std::ssize(values); ++column) {
    values[column] = out.result({l, row, column});
    const std::int64_t at = out.at({l, row, column}) * size;
    std::memcpy(out.memory->host() + at, out.memory->result() + at, size);
  }
  return values;
}

void download(const Shelf& shelf, const Memory* workspace) {
  for (const auto& memory : shelf.memories) memory->download();
  if (workspace != nullptr) std::memcpy(workspace->host(), workspace->result(), workspace->bytes());
}

testing::AssertionResult is_unchanged(const Shelf& shelf) {
  for (std::size_t i = 0; i < shelf.memories.size(); ++i) {
    if (const auto change = shelf.memories[i]->first_change()) {
      return testing::AssertionFailure()
             << "a stray write at byte " << *change << " of buffer " << i;
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace dropforge::test
