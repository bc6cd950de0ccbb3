// What a Gated DeltaNet layer does between its projections, as one call and as its parts:
//
//   qkv <- causal_conv(qkv)      out <- the recurrence of gdn.h      out <- gated_rms_norm(out, z)
//
// Each step rounds its result to the inputs' dtype. They run on the CPU and CUDA.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "dropforge/gdn.h"

namespace dropforge::gdn {

enum class Activation : std::uint8_t { kNone, kSilu, kSigmoid };

/// A depthwise causal convolution over C channels: with x_t a sequence's token t,
///
///   y_t = activation(bias + sum over i < W of weight[:, i] * x_(t - W + 1 + i))
///
/// The W - 1 inputs before a token are its history, oldest first. Each tensor has any floating
/// dtype and any strides.
struct Conv {
  Tensor weight;  ///< [C, W], W <= 8
  /// [slots, C, L], L >= W - 1, whose first W - 1 columns hold a history. The others serve only
  /// Drafts::accepted. Without it every sequence starts from zeros.
  std::optional<Tensor> state;
  std::optional<Tensor> bias;  ///< [C]
  Activation activation = Activation::kSilu;
  /// With drafts: [rows, D, C, W - 1]. The history after token t goes to [Drafts::rows[n], t]. A
  /// chain's windows may overlap, with one stride for their second and last axes.
  std::optional<Tensor> windows;
  /// With checkpoints: where their histories go, laid out by the rules for `state`. By default it
  /// is `state`, unless Checkpoints::pool is given: then no history is saved.
  std::optional<Tensor> checkpoint_pool;
};

/// The fields after `conv` mean what they do in Args.
struct ConvArgs {
  Tensor x;  ///< [T, C] or [B, S, C], any strides
  /// Like x, with strides of its own. Except for a tree it may be x itself, which on CUDA suits
  /// only short sequences. Rows of padding, and rows that no sequence covers, become zero.
  Tensor out;
  Conv conv;

  std::optional<Tensor> offsets;
  std::optional<Tensor> state_indices;
  std::optional<Tensor> has_initial_state;
  std::optional<Tensor> final_state_indices;
  bool update_state = true;
  std::int64_t null_slot = -1;
  std::optional<Checkpoints> checkpoints;  ///< without a pool
  /// Without `slots` or `states`. A token's history follows `parents`. With `accepted`, a sequence
  /// of S tokens finds its history from column accepted[n] - 1 on, or is padding if there is none
  /// there. It leaves the last W - 2 of that, and then its own inputs, in W - 2 + S columns.
  std::optional<Drafts> drafts;
};

void causal_conv(const ConvArgs& args, Stream stream = nullptr);

/// For each row x of V values: x / sqrt(mean(x^2) + eps) * weight * activation(z). A row of zeros,
/// as padding is, stays zero whatever z holds.
struct Norm {
  Tensor z;       ///< of x's shape and dtype
  Tensor weight;  ///< [V], any floating dtype
  float eps = 1e-6F;
  Activation activation = Activation::kSilu;
};

/// x is [T, V], [T, heads, V] or [B, S, heads, V], where one stride walks B and S and the last axis
/// is contiguous. `out` is like it, and may be x itself.
void gated_rms_norm(const Tensor& x, const Norm& norm, const Tensor& out, Stream stream = nullptr);

struct LayerArgs {
  /// With `qkv`, as the projection left it, and no `final_state`. Its offsets, indices, flags and
  /// checkpoints serve the convolution too, whose pools have as many slots as its own.
  Args recurrence;
  Conv conv;
  std::optional<Norm> norm;
  /// The caller's word that the first so many sequences have one token each, and no checkpoints.
  /// Their offsets are not read. Without offsets it is 0, or T for a batch of T decodes.
  std::int64_t decodes = 0;
  /// These make the call a verify. With `accepted`, the convolution's slot is slots[n, 0].
  std::optional<Drafts> drafts;
};

/// The scratch that this call needs: at most qkv's bytes, 512 more, and what its prefill needs.
std::size_t workspace_bytes(const LayerArgs& args);

/// Prefill, decode, a batch of both, or verify.
void layer(const LayerArgs& args, Workspace workspace = {}, Stream stream = nullptr);

}  // namespace dropforge::gdn
