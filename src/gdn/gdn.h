// Prefill after validation, for a caller that sizes the workspace and launches in one go.
#pragma once

#include <cstddef>

#include "gdn/params.h"

namespace dropforge::gdn {

/// As the public functions, with what validate_prefill returned.
std::size_t workspace_bytes(const Params& p);
void prefill(const Params& p, Workspace workspace, Stream stream);

}  // namespace dropforge::gdn
