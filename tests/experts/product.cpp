#include "experts/product.h"

#include <algorithm>
#include <cmath>

namespace dropforge::test {
namespace {

constexpr int kWorkspaceSkip = 16;

}  // namespace

GroupedSpec& GroupedSpec::size(int n, int k) {
  pair.gated = gate.has_value();
  if (pair.plain) pair.b.format = Format::kFp8;  // which has any K too
  pair.shape = pair.with({.n = n, .k = k}).shape;
  return *this;
}

std::ostream& operator<<(std::ostream& stream, const GroupedSpec& spec) {
  const Arrangement& a = spec.arrangement;
  stream << spec.pair << ", " << a.rows << " in blocks of " << a.block << ", counts "
         << testing::PrintToString(a.counts) << ", expecting " << spec.expected_rows;
  return spec.gate ? stream << ", gate order " << static_cast<int>(spec.gate->order) : stream;
}

GroupedProduct::GroupedProduct(Target target, const GroupedSpec& spec)
    : target_(target),
      spec_(spec),
      random_(spec.pair.seed),
      shelf_{device_of(target), spec.arrangement.rows == Rows::kMasked, spec.pair.junk},
      layouts_(spec.arrangement, shelf_, spec.pair.seed),
      a_(spec.pair.coded_a, spec.pair.a,
         {layouts_.batch(), layouts_.rows() / layouts_.top_k(), spec.pair.shape.k}, 1, random_),
      b_(Operand::weights(spec.pair, {layouts_.experts(), spec.pair.shape.n, spec.pair.shape.k},
                          random_)) {
  const Pair& pair = spec.pair;
  if (spec.spoils) spoil_unused_rows();
  out_ = shelf_.matrices(pair.out, layouts_.batch(), layouts_.rows(),
                         pair.shape.n / (spec.gate ? 2 : 1), pair.out_view);
  args_ = {.a = a_.as_input(shelf_, pair.a_view),
           .b = b_.as_bank(shelf_, pair),
           .out = shelf_.tensor(out_),
           .groups = layouts_.groups(),
           .gate = spec.gate,
           .quantize = pair.quantize,
           .expected_rows = spec.expected_rows,
           .backend = backend_of(target)};
  if (pair.bias) {
    args_.bias =
        bias_.emplace(shelf_, *pair.bias, layouts_.experts(), pair.shape.n, pair.bias_view, random_)
            .tensor();
  }
  if (spec.input_weights) {
    const int top_k = layouts_.top_k();
    args_.input_weights = input_weights_
                              .emplace(shelf_, DType::kFloat32, layouts_.rows() / top_k, top_k,
                                       View::kPadded, random_)
                              .tensor();
  }
  workspace_ =
      shelf_.bytes(static_cast<std::int64_t>(gemm::workspace_bytes(args_)) + kWorkspaceSkip);
  for (const auto& memory : shelf_.memories) memory->upload();
}

void GroupedProduct::spoil_unused_rows() {
  const int top_k = layouts_.top_k();
  for (int l = 0; l < layouts_.batch(); ++l) {
    for (int row = 0; row < layouts_.rows(); row += top_k) {
      bool used = false;
      for (int j = 0; j < top_k; ++j) used = used || layouts_.owner(l, row + j) >= 0;
      if (!used) a_.spoil(l, row / top_k);
    }
  }
}

Workspace GroupedProduct::workspace() const {
  return {workspace_->on_device() + kWorkspaceSkip,
          static_cast<std::size_t>(workspace_->bytes() - kWorkspaceSkip)};
}

GroupedProduct& GroupedProduct::run() {
  return run([&] { gemm::multiply(args_, workspace()); });
}

GroupedProduct& GroupedProduct::run(const std::function<void()>& call) {
  out_.memory->poison();
  out_.memory->upload();
  call();
  download(shelf_, workspace_.get());
  return *this;
}

std::vector<Values> GroupedProduct::results() const {
  std::vector<Values> rows;
  for (int l = 0; l < layouts_.batch(); ++l) {
    for (int row = 0; row < layouts_.rows(); ++row) {
      if (layouts_.owner(l, row) >= 0) rows.push_back(take_row(out_, l, row));
    }
  }
  return rows;
}

testing::AssertionResult GroupedProduct::is_close() const {
  // On the error that is left once the output's own rounding is taken off, as for plain products.
  const double bound = !runs_hopper_kernels(target_)      ? 1e-5
                       : spec_.pair.has_fp8_activations() ? 5e-3
                                                          : 2e-4;
  const int top_k = layouts_.top_k();
  for (int expert = 0; expert < layouts_.experts(); ++expert) {
    const int l = layouts_.batch() == 1 ? 0 : expert;
    std::vector<Values> weights;
    for (int row = 0; row < layouts_.rows(); ++row) {
      if (layouts_.owner(l, row) != expert) continue;
      while (std::ssize(weights) < spec_.pair.shape.n)
        weights.push_back(b_.decode(expert, static_cast<int>(weights.size())));
      Values x = requantize(a_.decode(l, row / top_k), spec_.pair.quantize);
      for (double& value : x)
        value *= input_weights_ ? input_weights_->at(row / top_k, row % top_k) : 1;
      const Values wanted = apply_expert(weights, x, bias_, expert, spec_.gate);
      Values errors = take_row(out_, l, row);
      for (std::size_t i = 0; i < wanted.size(); ++i) {
        errors[i] =
            std::max(std::abs(errors[i] - wanted[i]) - rounding(out_.dtype, wanted[i]), 0.0);
      }
      // A handful of sums may all be small by chance, where others are about 1.
      const double size =
          std::max(dot(wanted, wanted), wanted.size() < 32 ? 1.0 * wanted.size() : 0);
      if (!(dot(errors, errors) <= bound * bound * size)) {
        return testing::AssertionFailure()
               << spec_ << ": row " << row << " of expert " << expert << " is off by "
               << std::sqrt(dot(errors, errors) / size);
      }
    }
  }
  return is_unchanged(shelf_) << ", for " << spec_;
}

testing::AssertionResult GroupedProduct::wrote_only_rows() const {
  for (int l = 0; l < layouts_.batch(); ++l) {
    for (int row = 0; row < layouts_.rows(); ++row) take_row(out_, l, row);
  }
  return is_unchanged(shelf_) << ", for " << spec_;
}

testing::AssertionResult GroupedProduct::is_untouched() const {
  download(shelf_, nullptr);
  return is_unchanged(shelf_);
}

}  // namespace dropforge::test
