// Seeded samples of a product with quantised weights, in fp64.
#pragma once

#include <cstdint>
#include <optional>

#include "bench/compare.h"
#include "dropforge/gemm.h"

namespace dropforge::bench {

/// `args` is valid and in host memory, with weights that are not packed. With `up`, they are the
/// gate of a pair. A group is at least 128 neighbouring results of "out". Every column is checked,
/// for the first and last token and for one of each 32nd of the tokens.
Reference sample_product(const gemm::Args& args, const std::optional<gemm::Quantized>& up,
                         std::uint64_t seed);

}  // namespace dropforge::bench
