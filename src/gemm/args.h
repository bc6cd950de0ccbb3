// Checks a product's arguments, once for every backend.
#pragma once

#include "gemm/params.h"

namespace dropforge::gemm {

constexpr const char* kMultiplyName = "gemm.multiply";

Call validate(const Args& args);

}  // namespace dropforge::gemm
