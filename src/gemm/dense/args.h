// Checks the dense operators' arguments, once for every backend.
#pragma once

#include <cstddef>

#include "gemm/dense/params.h"

namespace dropforge::dense {

constexpr const char* kMultiplyName = "dense.multiply";
constexpr const char* kMlpName = "dense.mlp";

Call validate(const Args& args);

/// The first writes to the workspace what the second reads.
struct MlpCalls {
  Call gated;
  Call down;
  std::size_t product_bytes = 0;  ///< when laid out from a null pointer
};

MlpCalls validate(const MlpArgs& args, void* workspace = nullptr);

}  // namespace dropforge::dense
