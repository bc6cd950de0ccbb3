// Sparse attention: the indexer, the top-k, attention over chosen keys, and the packed append.
#pragma once

#include "bench/operator.h"

namespace dropforge::bench {

/// Null unless it is one of ours, or one of FlashInfer's two for DeepSeek's sparse attention.
const Operator* find_sparse(std::string_view definition);

}  // namespace dropforge::bench
