// Checks NSA's arguments, so fully that none of its steps can refuse them later.
#pragma once

#include <vector>

#include "dropforge/nsa.h"

namespace dropforge::sparse::native {

constexpr const char* kName = "sparse.nsa";

/// Valid arguments in one form. Tokens are [B, L], even with offsets. There is a `scale`, and there
/// is g_swa only with a window. Where there is g_cmp, the tokens of q, `out` and `block_counts` can
/// be flattened.
struct Call : NsaArgs {};

/// Gives one call, or one for each sequence of a batch whose strides need that. With no work, none.
std::vector<Call> validate(const NsaArgs& args);

}  // namespace dropforge::sparse::native
