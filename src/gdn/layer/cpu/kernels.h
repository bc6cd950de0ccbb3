// The convolution and the norm on OpenMP's threads. Results do not depend on how many there are.
#pragma once

#include "core/simd.h"
#include "gdn/layer/params.h"

namespace dropforge::gdn::cpu {

void convolve(const Params& batch, const ConvParams& p, Isa isa = widest_isa());
void normalise(const NormParams& p, Isa isa = widest_isa());

}  // namespace dropforge::gdn::cpu
