// Native sparse attention (NSA) for prefill, on the CPU and CUDA, in Flash Linear Attention's form.
//
// A sequence is cut into blocks, and each token has three softmaxes over its own past:
//
//   compressed  the means of the complete blocks' keys and values, rounded to q's dtype
//   selected    the tokens of some blocks, which are chosen for each key head
//   window      the latest tokens
//
//   out = g_cmp compressed + g_slc selected + g_swa window
//
// Integer tensors are int32 or int64 with any strides, and are read on the device.
#pragma once

#include <cstddef>
#include <optional>

#include "dropforge/tensor.h"

namespace dropforge::sparse {

/// "Tokens" stands for q's axes before its heads. Query head h meets the key head h / (Hq / Hkv).
struct NsaArgs {
  Tensor q;    ///< [B, L, Hq, D], or with `offsets` [T, Hq, D]. Any floating dtype.
  Tensor k;    ///< [tokens, Hkv, D], of q's dtype
  Tensor v;    ///< as k, with its own width
  Tensor out;  ///< as q, with v's width. It shares no memory with an input.
  std::optional<Tensor> offsets;  ///< [B + 1]. A token that no sequence has gives zeros.

  // [tokens, Hq] floats, which are used as they are.
  std::optional<Tensor> g_cmp;  ///< Without it there is no such branch.
  std::optional<Tensor> g_slc;  ///< by default 1
  std::optional<Tensor> g_swa;  ///< needed if there is a window

  /// [tokens, Hkv or 1, n], counted in the token's sequence. A negative one is skipped.
  ///
  /// Without them, blocks are chosen, which needs g_cmp: the first, the token's own and the one
  /// before that, and then those with the most compressed probability in all of a key head's group.
  std::optional<Tensor> block_indices;
  std::optional<Tensor> block_counts;  ///< [tokens, Hkv or 1]: only so many blocks count
  int max_blocks = 16;                 ///< how many are chosen, unless `block_counts` says fewer
  int block_size = 64;
  int window_size = 0;  ///< with the token itself; 0 for no such branch

  std::optional<float> scale;        ///< positive; by default 1 / sqrt(D)
  Backend backend = Backend::kAuto;  ///< of the compressed branch and the window
};

/// In proportion to the tokens. With both a compressed branch and a window, most of it is a second
/// `out`.
std::size_t workspace_bytes(const NsaArgs& args);

void nsa(const NsaArgs& args, Workspace workspace, Stream stream = nullptr);

}  // namespace dropforge::sparse
