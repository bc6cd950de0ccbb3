// Attention over chosen keys, and the caches that it reads, on the CPU and CUDA. None of these
// needs a workspace.
//
// A cache is [pages, P, Hkv, D], and a token's slot there is page * P + row. One of kUInt8 is
// packed: it is [pages, P, 1, bytes], has no gap within a page, and its bytes name its format.
//
//   bytes  columns  codes                 scales                   then
//   656    576      512 e4m3              fp32 for each 128        64 bf16   DeepSeek-V3.2
//   584    512      448 e4m3              e8m0 for each 64, apart  64 bf16   V4
//   528    512      512 e4m3              e8m0 for each 32, apart            V4.1
//   288    512      512 e2m1, low first   e4m3 for each 16, apart            V4.1
//   132    128      128 e4m3              one fp32, apart                    an indexer's keys
//
// Scales that lie apart follow all the other bytes of their page.
#pragma once

#include <optional>

#include "dropforge/attention.h"
#include "dropforge/tensor.h"

namespace dropforge::sparse {

/// Some keys of one cache for each query. "Tokens" stands for q's axes before its heads.
///
/// The index i names the slots start + i * run + j, for each j below `run`. A negative index is
/// skipped, and so is a slot outside the cache or not below `end`. One that comes twice counts
/// twice.
struct Selection {
  Tensor k;                        ///< a cache: any floating dtype, kFloat8E4M3, or packed
  Tensor indices;                  ///< [tokens, Hkv or 1, n], int32 or int64 as all integers here
  std::optional<Tensor> v;         ///< not packed. By default, k's first columns.
  std::optional<Tensor> k_rotary;  ///< more columns of k, exactly if there is a q_rotary
  std::optional<Tensor> lengths;   ///< [tokens, Hkv or 1]: only so many indices count
  std::optional<Tensor> starts;    ///< [tokens]
  std::optional<Tensor> ends;      ///< [tokens]
  int run = 1;
};

/// What multiplies the result, once that is rounded to out's dtype.
struct Gate {
  Tensor values;  ///< floats with out's shape. For one to a head, give the last axis the stride 0.
  bool sigmoid = false;
};

/// Query head h meets the key head h / (Hq / Hkv). A row with no key gives zeros.
struct Args {
  Tensor q;  ///< [T, Hq, D] or [B, L, Hq, D], any floating dtype
  std::optional<Tensor> q_rotary;
  Selection keys;
  std::optional<Selection> extra_keys;  ///< in the same softmax
  Tensor out;                           ///< as q, with the values' width
  std::optional<Tensor> lse;            ///< float32, with q's axes but the last
  std::optional<Tensor> max_logits;     ///< the same: the highest score, or minus infinity
  std::optional<Tensor> sinks;          ///< [Hq] floats: one more logit, whose value is zero
  std::optional<float> scale;           ///< by default 1 / sqrt(D), with any rotary columns
  float out_scale = 1.0F;
  std::optional<Gate> gate;
  bool accumulate = false;  ///< The result is added to what `out` holds.
  attention::LseForm lse_form;
};

void attend(const Args& args, Stream stream = nullptr);

/// Quantises x, [T, columns] floats, into the slots [T] of a packed cache. One that is out of
/// range, such as -1, is not written.
void append(const Tensor& x, const Tensor& slots, const Tensor& cache, Stream stream = nullptr);

/// out[g], of [G, Hkv, D], is the mean of the cache's slots[g], of [G, n], but for those out of
/// range. The mean of none is 0.
void pool(const Tensor& cache, const Tensor& slots, const Tensor& out, Stream stream = nullptr);

}  // namespace dropforge::sparse
