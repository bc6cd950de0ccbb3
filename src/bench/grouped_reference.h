// Seeded samples of a grouped product, in fp64.
#pragma once

#include <cstdint>
#include <vector>

#include "bench/bank.h"
#include "bench/compare.h"

namespace dropforge::bench {

/// One row of the product.
struct Place {
  std::int64_t matrix;  ///< of A
  std::int64_t token;   ///< its row there
  std::int64_t result;  ///< among all rows of `out`
};

/// The rows of each expert. `args` is valid and in host memory, and has Choices, Contiguous, Masked
/// or Offsets. Choices are read as the slots of tokens, however many they are.
std::vector<std::vector<Place>> rows_by_expert(const gemm::GroupedArgs& args, std::int64_t experts);

/// A group is at least 128 neighbouring results of a row of "out". Every expert that has rows is
/// checked on its first, its last and a few seeded ones. The first and last such expert have all
/// their columns checked, and any other a seeded share of them.
Reference sample_grouped(const gemm::GroupedArgs& args, const Bank& bank, std::uint64_t seed);

}  // namespace dropforge::bench
