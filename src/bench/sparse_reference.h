// The judge's answers for the sparse operators. All tensors are in host memory, and valid.
#pragma once

#include <cstdint>
#include <vector>

#include "bench/attention_reference.h"
#include "bench/compare.h"
#include "dropforge/select.h"
#include "dropforge/sparse.h"

namespace dropforge::bench {

/// The slots that a token attends to, of one list for all heads.
std::vector<std::int64_t> chosen_slots(const sparse::Selection& keys, std::int64_t token);

/// A row's length, or `most` if that is less or there is none.
std::int64_t length_at(const std::optional<Tensor>& lengths, std::int64_t row, std::int64_t most);

/// A row's complete groups of tokens, up to `most`. It starts at 0.
std::int64_t keys_at(const sparse::Ranges& ranges, std::int64_t row, std::int64_t most);

/// The slot of a row's key, or -1 if its page does not exist. The rows share the table evenly.
std::int64_t slot_of(const sparse::Indexer& indexer, std::int64_t row, std::int64_t key);

/// Of "out", and of any "lse". q is [T, H, D], there are no rotary tensors, and a gate is a
/// sigmoid's.
Reference sample_sparse_attention(const sparse::Args& args, const PeriodOf& period_of,
                                  std::uint64_t seed);

/// Of "scores", which has `width` columns, over a paged cache.
Reference sample_scores(const sparse::Indexer& indexer, const sparse::Ranges& ranges,
                        std::int64_t width, std::uint64_t seed);

/// All of "indices".
Reference solve_top_k(const Tensor& scores, const std::optional<Tensor>& lengths, std::int64_t k);

/// All of "new_cache".
Reference solve_append(const Tensor& x, const Tensor& slots, const Tensor& cache);

}  // namespace dropforge::bench
