#include "bench/dense.h"

#include <cmath>
#include <functional>
#include <numbers>
#include <string>
#include <utility>
#include <vector>

#include "bench/heads.h"
#include "bench/product.h"
#include "bench/random.h"
#include "bench/rows.h"
#include "core/dtype.h"
#include "dropforge/dense.h"

namespace dropforge::bench {
namespace {

constexpr std::int64_t kGroupSize = 128;

/// Rows of results, in fp64.
using Block = std::vector<Doubles>;

Doubles row_of(const Tensor& matrix, std::int64_t row) {
  Tensor heads = matrix;  // as [rows, 1, width]
  heads.rank = 3;
  heads.shape = {matrix.shape[0], 1, matrix.shape[1]};
  heads.strides = {matrix.strides[0], 0, matrix.strides[1]};
  Doubles values(matrix.shape[1]);
  HeadReader(heads).read(0, row, 0, values);
  return values;
}

/// Each of the weights is read once, for all the tokens.
Block times(const Block& tokens, const Tensor& weights) {
  Block results(tokens.size(), Doubles(weights.shape[0]));
#pragma omp parallel for
  for (std::int64_t n = 0; n < weights.shape[0]; ++n) {
    const Doubles row = row_of(weights, n);
    for (std::size_t t = 0; t < tokens.size(); ++t) results[t][n] = dot(tokens[t], row);
  }
  return results;
}

/// Every column, for the first and last tokens and for some from each of so many `stretches`.
/// `solve` gets the tokens' numbers and their rows of `input`.
Reference sample(
    const Tensor& input, const Tensor& out, std::int64_t stretches, std::uint64_t seed,
    const std::function<Block(const std::vector<std::int64_t>&, const Block&)>& solve) {
  const std::int64_t n = out.shape[1];
  const std::vector<Span> strips = cut(n, kGroupSize);
  const std::vector<Span> bands = cut(out.shape[0], n == 0 ? 1 : (kGroupSize + n - 1) / n);
  const auto picks = spread_picks(std::ssize(bands), stretches, RandomStream(seed, "tokens"));
  std::vector<std::int64_t> tokens;
  Block rows;
  for (const std::int64_t pick : picks) {
    for (std::int64_t t = 0; t < bands[pick].size; ++t) {
      tokens.push_back(bands[pick].first + t);
      rows.push_back(row_of(input, tokens.back()));
    }
  }
  const Block results = solve(tokens, rows);

  Reference reference{.groups_in_all = std::ssize(bands) * std::ssize(strips)};
  std::vector<Group>& groups = reference.groups["out"];
  auto first = results.begin();
  for (const std::int64_t pick : picks) {
    const Span band = bands[pick];
    for (const Span strip : strips) {
      Group group{band.first * n + strip.first, band.size, strip.size, n,
                  band.text("token") + ", " + strip.text("column")};
      for (auto row = first; row != first + band.size; ++row) {
        const auto from = row->begin() + strip.first;
        group.values.insert(group.values.end(), from, from + strip.size);
      }
      groups.push_back(std::move(group));
    }
    first += band.size;
  }
  reference.groups_checked = std::ssize(groups);
  return reference;
}

namespace product {

dense::Args args_of(const Arguments& x) {
  dense::Args args{.a = x.tensor("a"),
                   .b = x.tensor("b"),
                   .out = x.tensor("out"),
                   .alpha = static_cast<float>(x.scalar("alpha")),
                   .beta = static_cast<float>(x.scalar("beta"))};
  args.max_sms = x.count("num_sms");
  return args;
}

Call bind(const Arguments& x, Backend backend) {
  dense::Args args = args_of(x);
  args.backend = backend;
  return {dense::workspace_bytes(args),
          [args](Workspace workspace, Stream stream) { dense::multiply(args, workspace, stream); }};
}

Cost cost(const Arguments& x) {
  const dense::Args args = args_of(x);
  dense::workspace_bytes(args);  // It validates them.
  return {
      .bytes = bytes_of(args.a) + bytes_of(args.b) + (args.beta == 0 ? 1 : 2) * bytes_of(args.out),
      .flop = 2.0 * args.a.shape[0] * args.b.shape[0] * args.a.shape[1]};
}

Reference reference(const Arguments& x, std::uint64_t seed) {
  const dense::Args args = args_of(x);
  Reference reference = sample(args.a, args.out, 32, seed, [&](auto& tokens, auto& rows) {
    Block results = times(rows, args.b);
    for (std::size_t t = 0; t < tokens.size(); ++t) {
      const Doubles old = args.beta == 0 ? Doubles(results[t].size()) : row_of(args.out, tokens[t]);
      for (std::size_t n = 0; n < old.size(); ++n) {
        results[t][n] = args.alpha * results[t][n] + args.beta * old[n];
      }
    }
    return results;
  });
  reference.kept["out"] = {};
  std::vector<Group>& rewritten = reference.rewritten["out"];
  const std::int64_t size = args.out.shape[0] * args.out.shape[1];
  for (const Span span : cut(size, kGroupSize)) {
    rewritten.push_back({span.first, 1, span.size, 0, span.text("element")});
  }
  return reference;
}

}  // namespace product

namespace mlp {

/// By the definition's numbers, which skip the squared ReLU.
constexpr Activation kActivations[] = {Activation::kSilu, Activation::kRelu, Activation::kGelu,
                                       Activation::kGeluTanh};

dense::MlpArgs args_of(const Arguments& x) {
  return {x.tensor("x"),    x.tensor("gate"), x.tensor("up"),
          x.tensor("down"), x.tensor("out"),  kActivations[x.count("activation", 3)]};
}

Call bind(const Arguments& x, Backend backend) {
  dense::MlpArgs args = args_of(x);
  args.backend = backend;
  return {dense::workspace_bytes(args),
          [args](Workspace workspace, Stream stream) { dense::mlp(args, workspace, stream); }};
}

Cost cost(const Arguments& x) {
  const dense::MlpArgs args = args_of(x);
  dense::workspace_bytes(args);  // It validates them.
  const double weights = bytes_of(args.gate) + bytes_of(args.up) + bytes_of(args.down);
  return {.bytes = bytes_of(args.x) + weights + bytes_of(args.out),
          .flop = 2 * weights / dtype_size(args.x.dtype) * args.x.shape[0]};
}

/// What an activation multiplies its argument by.
double opening(Activation activation, double g) {
  if (activation == Activation::kSilu) return 1 / (1 + std::exp(-g));
  if (activation == Activation::kRelu) return g > 0 ? 1 : 0;
  if (activation == Activation::kGelu) return (1 + std::erf(g / std::numbers::sqrt2)) / 2;
  return (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (g + 0.044715 * g * g * g))) / 2;
}

Reference reference(const Arguments& x, std::uint64_t seed) {
  const dense::MlpArgs args = args_of(x);
  const auto stored = [&](double y) -> double {
    return round_to(args.x.dtype, static_cast<float>(y));
  };
  return sample(args.x, args.out, 8, seed, [&](auto& /*tokens*/, auto& rows) {
    const Block gates = times(rows, args.gate);
    Block gated = times(rows, args.up);
    for (std::size_t t = 0; t < gated.size(); ++t) {
      for (std::size_t i = 0; i < gated[t].size(); ++i) {
        const double g = stored(gates[t][i]);
        gated[t][i] = stored(stored(g * opening(args.activation, g)) * stored(gated[t][i]));
      }
    }
    return times(gated, args.down);
  });
}

}  // namespace mlp
}  // namespace

const Operator* find_dense(std::string_view definition) {
  static constexpr Operator kProduct{.cost = product::cost,
                                     .bind = product::bind,
                                     .reference = product::reference,
                                     .bound = exact_bound,
                                     .quick_limit = kQuickProduct};
  static constexpr Operator kMlp{.cost = mlp::cost,
                                 .bind = mlp::bind,
                                 .reference = mlp::reference,
                                 .bound = [](const Hardware*, Backend) { return kTensorCoreBound; },
                                 .quick_limit = kQuickProduct};
  if (definition == "gemm_alpha_beta") return &kProduct;
  return definition == "linear_gluact_linear" ? &kMlp : nullptr;
}

}  // namespace dropforge::bench
