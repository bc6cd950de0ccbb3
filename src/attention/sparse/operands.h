// Checks the tensors that the sparse operators share.
#pragma once

#include <optional>

#include "attention/operands.h"
#include "attention/sparse/cache.h"
#include "attention/sparse/integers.h"

namespace dropforge::sparse {

Cache check_cache(const Checker& check, const char* name, const Tensor& t);

/// A tensor of the shape `leading` and then `trailing`, or none. Its first axis becomes axis
/// `first`.
Integers check_integers(const Checker& check, const char* name, const std::optional<Tensor>& t,
                        Extents leading, std::initializer_list<std::int64_t> trailing,
                        int first = 0);

/// [rows, columns] floats or none, as the rows and heads of a Heads.
Heads check_matrix(const Checker& check, const char* name, const std::optional<Tensor>& t,
                   std::int64_t rows, std::int64_t columns);

}  // namespace dropforge::sparse
