#include "gdn/layer/reference.h"

#include <cmath>
#include <cstddef>
#include <numeric>

namespace dropforge::gdn {
namespace {

double activated(Activation activation, double x) {
  if (activation == Activation::kNone) return x;
  return (activation == Activation::kSilu ? x : 1.0) / (1.0 + std::exp(-x));
}

}  // namespace

double reference_conv(std::span<const double> inputs, std::span<const double> weight, double bias,
                      Activation activation) {
  return activated(activation,
                   std::inner_product(inputs.begin(), inputs.end(), weight.begin(), bias));
}

void reference_norm(std::span<double> x, std::span<const double> z, std::span<const double> weight,
                    double eps, Activation activation) {
  const double squares = std::inner_product(x.begin(), x.end(), x.begin(), 0.0);
  if (squares == 0.0) return;
  const double rms = std::sqrt(squares / static_cast<double>(x.size()) + eps);
  for (std::size_t i = 0; i < x.size(); ++i) x[i] *= weight[i] * activated(activation, z[i]) / rms;
}

}  // namespace dropforge::gdn
