// Softmax attention, on the CPU and CUDA: prefill and decode, over contiguous or paged keys, with
// grouped heads or DeepSeek's shared latent. Also the merge of partial results.
//
// Lengths, offsets and page tables are int32 or int64 with any strides, and are read on the device,
// so a captured call follows them. They are clipped to their tensors, and a page that does not
// exist reads as zeros. Keys and values that no query of their request sees may hold anything.
#pragma once

#include <cstddef>
#include <limits>
#include <optional>
#include <span>
#include <variant>

#include "dropforge/tensor.h"

namespace dropforge::attention {

constexpr int kMaxKeyWidth = 576;  ///< with a rotary part
constexpr int kMaxValueWidth = 512;
constexpr int kMaxPartials = 32;

/// k is [B, Lk, Hkv, D].
struct Batched {};

/// k is [Tk, Hkv, D].
struct Ragged {
  Tensor offsets;  ///< [B + 1]
};

/// k is [pages, P, Hkv, D]. A cache that has its heads first is such a view with other strides.
struct PageTable {
  Tensor pages;  ///< [B, most pages]: key t is row t % P of page pages[b, t / P].
};

/// The same cache with FlashInfer's table.
struct PageLists {
  Tensor offsets;  ///< [B + 1], into `pages`
  Tensor pages;
  std::optional<Tensor> last_page_lengths;  ///< [B]. Without them the last page is full.
};

using Keys = std::variant<Batched, Ragged, PageTable, PageLists>;

/// Query i of a request has the position p = i + Lk - Lq, and sees the keys from p - left to
/// p + right. -1 removes a bound, so causal attention is {-1, 0}.
struct Window {
  int left = -1;
  int right = -1;
};

/// How the logarithm of a row's sum of exp(score) is stored. It never includes a sink.
struct LseForm {
  bool base_2 = false;
  float empty = -std::numeric_limits<float>::infinity();  ///< for a row that sees no key
};

/// More columns for the scores, from tensors of their own: MLA's rotary part.
struct Rotary {
  Tensor q;
  Tensor k;
};

/// Query head h meets the key head h / (Hq / Hkv). A row that sees no key gives zeros.
struct Args {
  Tensor q;  ///< [B, Lq, Hq, D], or with `q_offsets` [T, Hq, D]. Any floating dtype.
  Tensor k;  ///< q's dtype, or kFloat8E4M3
  /// As k, with its own width. For MLA it is k itself, or a view of k's first 512 columns.
  Tensor v;
  Tensor out;                 ///< as q, with v's width. Rows that no request has are not written.
  std::optional<Tensor> lse;  ///< float32, with q's axes but the last
  Keys keys = Batched{};
  std::optional<Tensor> q_offsets;  ///< [B + 1]
  std::optional<Tensor> q_lengths;  ///< [B]: a request has only this many of its queries,
  std::optional<Tensor> k_lengths;  ///< [B]: and of its keys,
  int new_keys = 0;                 ///< and this many more keys, unless its length is negative.
  /// With `q_offsets`, the most queries of a request, or 0 for T. It affects only speed: without
  /// it, decode cannot be told from prefill.
  int max_q_length = 0;
  std::optional<Rotary> rotary;

  std::optional<float> scale;  ///< positive; by default 1 / sqrt(D), with any rotary columns
  Window window;
  float softcap = 0.0F;         ///< If positive, a score s becomes softcap tanh(s / softcap).
  std::optional<Tensor> sinks;  ///< [Hq] floats: one more logit, whose value is zero
  /// [B, Hkv] floats, as an FP8 cache has: what keys and values are multiplied by. The first are
  /// positive.
  std::optional<Tensor> k_scales;
  std::optional<Tensor> v_scales;
  float out_scale = 1.0F;
  LseForm lse_form;
  int max_sms = 0;  ///< Hopper's kernels keep to this many SMs; 0 means all.
  Backend backend = Backend::kAuto;
};

/// It depends on the kernel that the shapes choose, and is at most 128 KiB for each of the card's
/// SMs and 1% more. It does not grow with the context.
std::size_t workspace_bytes(const Args& args);

void attend(const Args& args, Workspace workspace = {}, Stream stream = nullptr);

/// Attention over some of the keys, without a sink. An infinite `lse` of either sign marks a row
/// that saw none, whose `out` may hold anything.
struct Partial {
  Tensor out;  ///< [T, H, Dv] or [B, L, H, Dv], any floating dtype
  Tensor lse;  ///< float32, with out's axes but the last
};

struct MergeArgs {
  std::span<const Partial> partials;  ///< 1 to kMaxPartials, of one shape
  Tensor out;                         ///< any floating dtype. It may be a partial's own,
  std::optional<Tensor> lse;          ///< and so may this.
  std::optional<Tensor> sinks;
  LseForm lse_form;  ///< The partials have its base too.
};

/// Attention over all their keys.
void merge(const MergeArgs& args, Stream stream = nullptr);

}  // namespace dropforge::attention
