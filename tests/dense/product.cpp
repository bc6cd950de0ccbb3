#include "dense/product.h"

#include <array>
#include <bit>
#include <cmath>
#include <numeric>

#include "core/activate.h"
#include "core/numbers.h"
#include "gemm/dense/args.h"
#include "gemm/dense/run.h"
#include "support/random.h"

namespace dropforge::test {
namespace {

constexpr DType kBf16 = DType::kBFloat16;
constexpr DType kFp16 = DType::kFloat16;
constexpr DType kFp32 = DType::kFloat32;
constexpr DType kFp8 = DType::kFloat8E4M3;

std::vector<std::int64_t> strides_for(Lie lie, int rows, int columns) {
  const auto padded = [](std::int64_t size) { return size / 16 * 16 + 16; };
  switch (lie) {
    case Lie::kRows: return {padded(columns), 1};
    case Lie::kColumns: return {1, padded(rows)};
    case Lie::kOdd: return {padded(columns) + 1, 1};
    case Lie::kOddColumns: return {1, padded(rows) + 1};
    case Lie::kSpaced: break;
  }
  return {2 * padded(columns), 2};
}

Array make_matrix(Target target, DType dtype, Lie lie, int rows, int columns) {
  return Array::make(device_of(target), dtype, {rows, columns}, strides_for(lie, rows, columns),
                     lie == Lie::kOdd || lie == Lie::kOddColumns ? 1 : 0);
}

/// Returns the values, row by row.
std::vector<float> fill(const Array& x, Product::Values kind, Random& random) {
  std::vector<float> values;
  for (std::int64_t row = 0; row < x.shape[0]; ++row) {
    for (std::int64_t column = 0; column < (x.rank == 2 ? x.shape[1] : 1); ++column) {
      const bool integer = kind == Product::Values::kIntegers;
      values.push_back(integer ? static_cast<float>(random.between(-3, 3)) : random.normal());
      if (x.dtype == kFp8) {
        x.memory->host()[x.at({row, column})] = static_cast<std::byte>(to_e4m3(values.back()));
      } else {
        x.set({row, column}, values.back());
      }
    }
  }
  x.memory->upload();
  return values;
}

DeviceFacts hopper_of(const Spec& spec) { return {"Hopper", 90, spec.sms}; }

Tensor view_of(const Array& x) { return x.on_device().value_or(Tensor{}); }

dense::Args with_scalars(dense::Args args, const Spec& spec, const Tensor& gate) {
  args.alpha = spec.alpha;
  args.beta = spec.beta;
  if (spec.gate) args.gate = {gate, *spec.gate};
  return args;
}

/// Each dtype and each pair of transposes, in turn with each way of finishing.
void add_variants(std::vector<Spec>& specs, Spec base, bool fp8, bool transposes) {
  const auto add = [&](DType dtype, Lie a, Lie b) {
    Spec spec = base;
    spec.dtype = dtype, spec.a = a, spec.b = b;
    spec.out_dtype = dtype == kFp16 ? kFp16 : kBf16;
    if (spec.gate && dtype == kFp16) spec.alpha = 0.25F;  // or the product would overflow
    specs.push_back(spec);
    if (spec.gate) {
      spec.gate = static_cast<Activation>(specs.size() / 2 % 6);
      spec.alpha = 0x1p-5F;
    } else {
      spec.bias = true, spec.alpha = 1.5F, spec.beta = a == b ? 2 : 0;
    }
    if (a == Lie::kColumns && b == Lie::kColumns) spec.out = Lie::kColumns;
    if (dtype == kFp16 && b == Lie::kRows) spec.out = Lie::kOdd;
    if (dtype == kBf16 && a == Lie::kColumns) spec.out_dtype = kFp32;
    specs.push_back(spec);
  };
  for (const DType dtype : {kBf16, kFp16}) {
    for (const Lie a : {Lie::kRows, Lie::kColumns}) {
      for (const Lie b : {Lie::kRows, Lie::kColumns}) {
        if (transposes || a == Lie::kRows) add(dtype, a, b);
      }
    }
  }
  if (fp8) add(kFp8, Lie::kRows, Lie::kRows);
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const Spec& spec) {
  return stream << spec.m << " x " << spec.n << " x " << spec.k << ", " << dtype_name(spec.dtype)
                << " to " << dtype_name(spec.out_dtype) << ", lies " << static_cast<int>(spec.a)
                << static_cast<int>(spec.b) << static_cast<int>(spec.out) << ", bias " << spec.bias
                << ", beta " << spec.beta << ", gate "
                << (spec.gate ? static_cast<int>(*spec.gate) : -1) << ", " << spec.sms
                << " SMs, workspace " << spec.workspace;
}

std::vector<Spec> tour() {
  constexpr Activation kRelu = Activation::kRelu;
  std::vector<Spec> specs;
  // Wide: in pairs with several turns, and then alone.
  add_variants(specs, {.m = 200, .n = 488, .k = 330, .sms = 2}, false, true);
  add_variants(specs, {.m = 130, .n = 376, .k = 200, .sms = 2}, false, true);
  add_variants(specs, {.m = 400, .n = 120, .k = 500, .sms = 2}, true, true);
  add_variants(specs, {.m = 130, .n = 232, .k = 200, .gate = kRelu, .sms = 2}, true, false);
  add_variants(specs, {.m = 400, .n = 56, .k = 200, .gate = kRelu, .sms = 2}, false, false);
  specs.push_back({.m = 300, .n = 1000, .k = 64, .sms = 2});
  specs.push_back({.m = 100, .n = 757, .k = 330, .sms = 2});
  specs.push_back({.m = 300, .n = 104, .k = 7, .sms = 3});
  specs.push_back({.m = 400, .n = 120, .k = 330, .sms = 2});  // Loaders carry over between jobs.
  specs.push_back({.m = 40, .n = 264, .k = 300, .dtype = kFp8, .sms = 2});  // under a slab of A
  // Slim: a ragged slab on each side, and then a slab that is absent.
  for (const DType dtype : {kBf16, kFp16}) {
    for (const Lie a : {Lie::kRows, Lie::kColumns}) {
      Spec spec{100, 264, 500, dtype, a, Lie::kRows, Lie::kRows, dtype, a == Lie::kRows};
      spec.sms = 4;
      specs.push_back(spec);
    }
  }
  specs.push_back({.m = 300, .n = 136, .k = 100, .sms = 6});
  specs.push_back({.m = 300, .n = 72, .k = 200, .sms = 4});
  // Narrow: swapped or not, and in 1 to 8 parts.
  add_variants(specs, {.m = 13, .n = 150, .k = 1023}, true, false);
  add_variants(specs, {.m = 150, .n = 9, .k = 520}, true, true);
  add_variants(specs, {.m = 1, .n = 140, .k = 2100, .gate = kRelu}, true, false);
  add_variants(specs, {.m = 140, .n = 64, .k = 1100}, false, true);
  add_variants(specs, {.m = 70, .n = 135, .k = 100}, false, true);
  add_variants(specs, {.m = 70, .n = 70, .k = 520, .gate = kRelu}, false, false);
  add_variants(specs, {.m = 120, .n = 250, .k = 1100, .sms = 4}, false, true);
  add_variants(specs, {.m = 100, .n = 104, .k = 1100, .gate = kRelu, .sms = 4}, false, false);
  // Narrow, with nothing to add to the sums.
  for (const int few : {8, 56, 120}) {
    specs.push_back({.m = few, .n = 248, .k = 1100, .sms = few > 64 ? 4 : 132});
    specs.push_back({.m = 250, .n = few, .k = 1100, .sms = few > 64 ? 4 : 132});
  }
  // Wide, with beta on the way to TMA.
  for (const int n : {120, 376, 488}) {
    specs.push_back({130, n, 200, kFp16, Lie::kRows, Lie::kRows, Lie::kRows, kFp16, false, 1, 2});
    specs.back().sms = 2;
  }
  // With copies, and then the general kernel.
  for (const bool workspace : {true, false}) {
    for (const DType dtype : {kBf16, kFp16, kFp32, kFp8}) {
      for (Spec spec : {
               Spec{70, 67, 45, dtype, Lie::kOdd, Lie::kColumns, Lie::kSpaced, kFp16, true, 2, 1},
               Spec{.m = 5, .n = 37, .k = 1025, .dtype = dtype, .b = Lie::kSpaced, .gate = kRelu},
               Spec{9, 521, 19, dtype, Lie::kOddColumns, Lie::kOddColumns},
           }) {
        spec.workspace = workspace;
        specs.push_back(spec);
      }
    }
  }
  return specs;
}

dense::Staged staged_of(const Spec& spec, int max_sms) {
  alignas(16) static std::byte somewhere[32];
  const auto view = [](DType dtype, Lie lie, int rows, int columns, int offset = 0) {
    const auto strides = strides_for(lie, rows, columns);
    return Tensor{somewhere + offset, dtype, {}, 2, {rows, columns}, {strides[0], strides[1]}};
  };
  const dense::Args args{.a = view(spec.dtype, spec.a, spec.m, spec.k),
                         .b = view(spec.dtype, spec.b, spec.n, spec.k),
                         .out = view(spec.out_dtype, spec.out, spec.m, spec.n, 16),
                         .max_sms = max_sms};
  const Tensor gate = view(spec.dtype, spec.gate_lie.value_or(spec.b), spec.n, spec.k);
  const dense::Call call = dense::validate(with_scalars(args, spec, gate));
  const DeviceFacts card = hopper_of(spec);
  return spec.workspace ? dense::stage(call, &card) : dense::Staged{call};
}

dense::Plan plan_of(const Spec& spec, int max_sms) {
  return dense::make_plan(staged_of(spec, max_sms).call, hopper_of(spec));
}

Product::Product(Target target, const Spec& spec, Values values)
    : target_(target),
      spec_(spec),
      a_(make_matrix(target, spec.dtype, spec.a, spec.m, spec.k)),
      b_(make_matrix(target, spec.dtype, spec.b, spec.n, spec.k)),
      out_(make_matrix(target, spec.out_dtype, spec.out, spec.m, spec.n)) {
  Random random(spec.m, spec.n);
  a_values_ = fill(a_, values, random);
  b_values_ = fill(b_, values, random);
  if (spec.gate) {
    gate_ = make_matrix(target, spec.dtype, spec.gate_lie.value_or(spec.b), spec.n, spec.k);
    gate_values_ = fill(gate_, values, random);
  }
  if (spec.bias) {
    bias_ = Array::make(device_of(target), spec.out_dtype, {spec.n}, {3});
    fill(bias_, values, random);
  }
  if (spec.beta != 0) fill(out_, values, random);
  out_.memory->upload();
}

dense::Args Product::args() const {
  const dense::Args args{.a = view_of(a_),
                         .b = view_of(b_),
                         .out = view_of(out_),
                         .bias = bias_.on_device(),
                         .backend = backend_of(target_)};
  return with_scalars(args, spec_, view_of(gate_));
}

std::vector<std::uint32_t> Product::run(int max_sms) const {
  out_.memory->upload();
  dense::Args capped = args();
  capped.max_sms = max_sms;
  const DeviceFacts* real = card_of(device_of(target_));
  DeviceFacts card = real != nullptr ? *real : DeviceFacts{};
  card.multiprocessors = spec_.sms;
  const std::size_t bytes = spec_.workspace ? dense::workspace_bytes(capped) : 0;
  Memory scratch(device_of(target_), static_cast<std::int64_t>(bytes));
  scratch.upload();
  dense::run(dense::validate(capped), real != nullptr ? &card : nullptr,
             {scratch.on_device(), bytes}, nullptr);
  scratch.download_and_accept();
  EXPECT_FALSE(scratch.first_change()) << spec_ << ": a write beside the workspace";
  out_.memory->download();
  std::vector<std::uint32_t> bits;
  for (int row = 0; row < spec_.m; ++row) {
    for (int column = 0; column < spec_.n; ++column) {
      bits.push_back(std::bit_cast<std::uint32_t>(out_.result({row, column})));
    }
  }
  return bits;
}

float Product::expected(int row, int column) const {
  const auto scaled = [&](const std::vector<float>& weights) {
    const float* x = a_values_.data() + std::int64_t{row} * spec_.k;
    const float* w = weights.data() + std::int64_t{column} * spec_.k;
    return spec_.alpha * std::transform_reduce(x, x + spec_.k, w, 0.0F);
  };
  const auto stored = [&](float x) { return round_to(spec_.out_dtype, x); };
  const float y = scaled(b_values_);
  if (spec_.gate) {
    std::array gate{stored(scaled(gate_values_))};
    activate_all(gate, *spec_.gate);
    return stored(stored(gate[0]) * stored(y));
  }
  const float old = spec_.beta != 0 ? out_.get({row, column}) : 0;
  return stored(y + (bias_ ? bias_.get({column}) : 0) + spec_.beta * old);
}

testing::AssertionResult Product::is_right() const {
  const bool exact = spec_.gate.value_or(Activation::kRelu) == Activation::kRelu;
  const double bound = exact ? 0 : spec_.out_dtype == kFp32 ? 1e-5 : 3e-3;
  constexpr int kGroup = 1024;
  double error = 0;
  double norm = 0;
  for (int row = 0, count = 0; row < spec_.m; ++row) {
    for (int column = 0; column < spec_.n; ++column, ++count) {
      const double wanted = expected(row, column);
      error += std::pow(out_.result({row, column}) - wanted, 2);
      norm += wanted * wanted;
    }
    if (!exact && count < kGroup && row + 1 < spec_.m) continue;
    if (!(error <= bound * bound * norm)) {
      return testing::AssertionFailure()
             << spec_ << ": an error of " << std::sqrt(error / norm) << " by row " << row;
    }
    // A short last group counts with the one before it.
    if ((spec_.m - row - 1) * spec_.n >= kGroup) error = norm = count = 0;
  }
  for (int row = 0; row < spec_.m; ++row) std::ignore = out_.accept(row);
  if (const auto at = out_.memory->first_change()) {
    return testing::AssertionFailure() << spec_ << ": a stray write at byte " << *at;
  }
  return testing::AssertionSuccess();
}

bool Product::wrote_nothing() const {
  out_.memory->download();
  return !out_.memory->first_change();
}

}  // namespace dropforge::test
