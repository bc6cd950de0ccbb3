// Choosing a query's keys, on the CPU and CUDA: an indexer's scores, the exact top-k, and both in
// one call. Integer tensors are int32 or int64 unless stated, have any strides, and are read on the
// device. Ranges are clipped to the keys that exist.
#pragma once

#include <cstddef>
#include <optional>

#include "dropforge/tensor.h"

namespace dropforge::sparse {

/// Row t has the tokens from starts[t] up to but without lengths[t]; by default all of them.
struct Ranges {
  std::optional<Tensor> starts;   ///< [T], multiples of `group`
  std::optional<Tensor> lengths;  ///< [T]
  /// Key j stands for this many tokens, from j * group on. A row has only the complete groups.
  int group = 1;
};

struct Paging {
  Tensor table;  ///< [B, most pages]
  /// [T]: each row's row of the table. By default B divides T, and row t has row t / (T / B).
  std::optional<Tensor> requests;
};

/// score[t, j] = sum over h of weights[t, h] relu(s), with s = scale k_scales[j] q[t, h] . k[j]
///
/// Hopper uses its tensor cores where q and k are both FP8 (up to 128 heads, and no `lse`) or of
/// one 16-bit dtype (up to 64 heads), heads are at most 128 columns in aligned pieces of 16 bytes,
/// a packed k has no `k_scales`, and a row's scores are contiguous. Its FP8 sums are narrower than
/// fp32. Other calls on a card take a thread for each score, which is far slower.
struct Indexer {
  Tensor q;  ///< [T, H, D], of any floating dtype or kFloat8E4M3
  Tensor k;  ///< [pages, P, 1, D] of the same choice, or packed (see sparse.h)
  std::optional<Tensor> k_scales;  ///< [pages, P] floats
  std::optional<Tensor> weights;   ///< [T, H] floats
  std::optional<Tensor> lse;       ///< [T, H] floats: with it, exp(s - lse) replaces relu(s)
  /// Without it, key j is slot j. A key whose page does not exist scores minus infinity.
  std::optional<Paging> paging;
  float scale = 1.0F;
};

struct Scores {
  Tensor values;  ///< float32 [T, N]. Keys that have no column there are left out.
  /// Whether the columns outside a row's range get minus infinity. If not, they are not written.
  bool clean = true;
  bool from_start = false;  ///< Column 0 is the row's first key, and not key 0.
};

void score(const Indexer& indexer, const Ranges& ranges, const Scores& out,
           Stream stream = nullptr);

/// The k best keys of each row, in rising order and counted from the row's start; then -1. Ties go
/// to the earlier key, and NaN beats every number.
struct Choice {
  /// int32 [T, k]. With groups it is [T, k group + group - 1], and holds each chosen key's tokens
  /// and then those of the incomplete group.
  Tensor indices;
  std::optional<Tensor> counts;  ///< [T]: a row takes only this many keys
  int pinned_first = 0;          ///< So many keys at each end of a range beat all others.
  int pinned_last = 0;
  /// Turns each index into a slot, page * page_size + row, or -1 if the table has no such page.
  std::optional<Paging> paging;
  int page_size = 0;
};

/// `scores` is [T, N], of any floating dtype. It needs no workspace.
void top_k(const Tensor& scores, const Ranges& ranges, const Choice& out, Stream stream = nullptr);

/// Room for the scores of as many rows as fit in 128 MiB, and of one at least.
std::size_t workspace_bytes(const Indexer& indexer, const Ranges& ranges, const Choice& out);

/// `score` and then `top_k`, on some rows at a time.
void select(const Indexer& indexer, const Ranges& ranges, const Choice& out, Workspace workspace,
            Stream stream = nullptr);

}  // namespace dropforge::sparse
