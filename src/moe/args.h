// Checks the arguments once, for every backend.
#pragma once

#include "core/check.h"
#include "moe/params.h"

namespace dropforge::moe {

/// A view with `rank` axes, which is 1 or 2.
Table check_table(const Checker& check, const char* name, const Tensor& t, int rank);

RouteParams validate_route(const RouteArgs& args);
/// `op` is the name in its errors.
AlignParams validate_align(const char* op, const Tensor& ids, const Alignment& out,
                           int least_experts = 1);

}  // namespace dropforge::moe
