// Runs a call and judges every byte that it could have written.
#pragma once

#include <functional>

#include "layer/scene.h"

namespace dropforge::test::layer {

using Convolve = std::function<void(const gdn::ConvArgs&)>;

/// Against the fp64 reference, with histories exact. Padding's inputs are NaN.
void check_conv(const Spec& spec, Target target, const Convolve& convolve = {});

/// Against the three operators in turn, bit for bit. The call runs from a graph, on a workspace of
/// NaN that is just large enough.
void check_layer(const Spec& spec, Target target);

void run_layer(const gdn::LayerArgs& args);

/// Part of the first axis.
Tensor rows_of(Tensor t, int first, int count);

/// Whether `got` is `right`, as nearly as fp32 arithmetic on terms of about `size` and then one
/// rounding to `dtype` allow.
bool is_near(double got, double right, DType dtype, double size);

}  // namespace dropforge::test::layer
