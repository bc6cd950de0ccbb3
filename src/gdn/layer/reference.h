// The convolution and the gated norm in plain fp64 loops, which every backend is judged against.
#pragma once

#include <span>

#include "dropforge/gdn_layer.h"

namespace dropforge::gdn {

/// One output of one channel, from its last W inputs, oldest first.
double reference_conv(std::span<const double> inputs, std::span<const double> weight, double bias,
                      Activation activation);

/// One row, in place.
void reference_norm(std::span<double> x, std::span<const double> z, std::span<const double> weight,
                    double eps, Activation activation);

}  // namespace dropforge::gdn
