// Mixture of experts: choosing each token's experts, and sorting those choices by expert.
// Tensors may have any strides. No call needs a workspace, and outputs must not overlap inputs.
#pragma once

#include <cstdint>
#include <optional>

#include "dropforge/tensor.h"

namespace dropforge::moe {

constexpr int kMaxExperts = 1024;  ///< besides a shared one
constexpr int kMaxChoices = 32;    ///< for a token, with the shared expert

/// An expert's score, from its logit x.
enum class Score : std::uint8_t {
  kSoftmax,       ///< over all experts. With `renormalize`, that is gpt-oss's over those chosen.
  kSigmoid,       ///< 1 / (1 + exp(-x))
  kSqrtSoftplus,  ///< sqrt(log(1 + exp(x)))
};

/// Experts rank by score + bias in float32, or without a bias by their logits. Ties go to the lower
/// id, and NaN counts as -infinity. A token's ids are distinct and in range, whatever its logits.
struct RouteArgs {
  Tensor logits;   ///< [T, E], of a floating dtype
  Tensor weights;  ///< [T, top-k] float32: the scores of those chosen, without the bias
  Tensor ids;      ///< [T, top-k] int32, the best first
  Score score = Score::kSoftmax;
  std::optional<Tensor> bias;  ///< [E], of a floating dtype
  /// Experts come from the best `top_groups` of this many equal runs of ids. A group ranks by the
  /// sum of its two best experts if there is a bias, and otherwise by its best.
  int groups = 1;
  int top_groups = 1;
  bool renormalize = false;  ///< Weights are divided by their sum + 1e-20,
  float scale = 1.0F;        ///< and then multiplied by this.
  /// `weights` and `ids` then have one more column, which gets this weight and the id E.
  std::optional<float> shared_weight;
  std::optional<Tensor> is_padding;  ///< [T] bool. Such a token gets ids of -1 and weights of 0.
  /// [T], of a floating dtype. Their sigmoids multiply `shared_weight`, as in Qwen3.5.
  std::optional<Tensor> shared_logits;
};

/// The slots of `ids`, which are token * top-k + j, sorted by expert. Each expert's rise, and are
/// filled to whole blocks with S, the number of slots. A slot whose id is out of range is left out.
struct Alignment {
  int experts = 0;     ///< with the shared one, up to kMaxExperts + 1
  int block_size = 0;  ///< up to 65536
  /// int32 vectors, all of whose elements are written.
  Tensor slots;          ///< at least aligned_capacity. Those past `total` become S.
  Tensor block_experts;  ///< at least aligned_capacity / block_size. Those unused become -1.
  Tensor total;          ///< one element: how many of `slots` lie in an expert's blocks
  /// [experts] int32 or int64: the id that `block_experts` gives each expert. One that is not in
  /// [0, experts) means that the expert is absent, and becomes -1.
  std::optional<Tensor> expert_map;
  /// Absent experts get no blocks, and the others sort by their new ids.
  bool drop_absent = false;
  std::optional<Tensor> kept;  ///< [S] int32, written too: a slot's own number, or -1 if left out
};

/// The most that `total` can be.
constexpr std::int64_t aligned_capacity(std::int64_t slots, int experts, int block_size) {
  return slots + (slots < experts ? slots : experts) * (block_size - 1);
}

void route(const RouteArgs& args, Stream stream = nullptr);

/// `ids` is [T, top-k], int32 or int64.
void align(const Tensor& ids, const Alignment& out, Stream stream = nullptr);

/// Both, which for up to 16 tokens is one launch.
void route(const RouteArgs& args, const Alignment& out, Stream stream = nullptr);

}  // namespace dropforge::moe
