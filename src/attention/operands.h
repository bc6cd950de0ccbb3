// Checks the tensors that the family's operators share.
#pragma once

#include <optional>

#include "attention/total.h"
#include "core/check.h"

namespace dropforge::attention {

/// `rank` is 4, or 3 without the outer axis. Only a cache may be FP8.
Heads check_heads(const Checker& check, const char* name, const Tensor& t, int rank,
                  bool cache = false);

/// Floats with `like`'s axes but for the last, which has `width`.
Heads check_output(const Checker& check, const char* name, const Tensor& t, const Tensor& like,
                   std::int64_t width);

/// float32 with `like`'s axes but the last.
Heads check_lse(const Checker& check, const char* name, const Tensor& t, const Tensor& like);

/// The arguments `lse` and `sinks`, for results like `out`.
Ending check_ending(const Checker& check, const Tensor& out, const std::optional<Tensor>& lse,
                    const std::optional<Tensor>& sinks, LseForm form);

/// A matrix of integers, whose elements the caller finds by its strides.
Indices check_table(const Checker& check, const char* name, const Tensor& t, int rows);

}  // namespace dropforge::attention
