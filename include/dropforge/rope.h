// Rotary position embedding fused with the append to a KV cache, on the CPU and CUDA. Each part is
// optional, and tensors may have any strides. It is one launch, and needs no workspace.
#pragma once

#include <optional>
#include <variant>

#include "dropforge/tensor.h"

namespace dropforge::attention {

/// Turns the first 2 R columns of each head: (a, b) becomes (a cos - b sin, b cos + a sin). To turn
/// other columns, pass a view of them.
struct Rotation {
  Tensor cos;  ///< [positions, R], any floating dtype
  Tensor sin;
  bool interleaved = false;  ///< Pair i is columns 2 i and 2 i + 1, and not i and i + R.
};

/// vLLM's way to name a token's place. One that is out of range, such as -1, is not written.
struct Slots {
  Tensor slots;  ///< page * P + row, with the tokens' axes
};

/// FlashAttention's way: a token's place is its position in its request.
struct AtPositions {
  std::optional<Tensor> pages;  ///< [B, most pages]. Without it, request b has the page b.
};

struct Cache {
  Tensor k;                 ///< [pages, P, Hkv, D], of any floating dtype or kFloat8E4M3
  std::optional<Tensor> v;  ///< exactly if the call has values
  std::variant<Slots, AtPositions> places;
  /// One float each. What is stored is divided by it, and FP8 saturates at 448.
  std::optional<Tensor> k_scale;
  std::optional<Tensor> v_scale;
};

/// Tokens have the axes [T] or [B, L], and then heads and columns. Any floating dtype.
struct RopeArgs {
  std::optional<Tensor> q;
  std::optional<Tensor> k;
  std::optional<Tensor> v;
  /// Where the turned q and k go, if anywhere. Each may be its input. The cache gets k's values
  /// after they are rounded to k's dtype, so it holds what separate steps would store.
  std::optional<Tensor> q_out;
  std::optional<Tensor> k_out;
  /// Integers with the tokens' axes; or [B], for the first of each request's rising positions. A
  /// token whose position has no row in `cos` is not turned.
  std::optional<Tensor> positions;
  std::optional<Rotation> rotation;
  std::optional<Cache> cache;
};

void rope_and_append(const RopeArgs& args, Stream stream = nullptr);

}  // namespace dropforge::attention
