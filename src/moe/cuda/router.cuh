// One warp chooses a token's experts.
//
// Each lane holds the ranks of a few experts of one group, as integers in the same order, and
// offers its best. A round has two reductions: for the top rank, and for the lowest id that has it.
#pragma once

#include <climits>
#include <cstring>

#include "core/approximate.h"
#include "core/elements.cuh"
#include "core/launch.cuh"
#include "core/softplus.cuh"
#include "core/warp.cuh"
#include "moe/plan.h"

namespace dropforge::moe::cuda {

using Rank = uint32_t;

constexpr Rank kOut = 0;  ///< below any expert's
constexpr uint32_t kSign = 1U << 31;

__device__ __forceinline__ Rank rank_of(float x) {
  const int bits = __float_as_int(fmaxf(x + 0.0F, -INFINITY));  // Neither -0 nor NaN is left.
  return bits ^ (bits >> 31 | kSign);
}

__device__ __forceinline__ float value_of(Rank rank) {
  return __uint_as_float((rank & kSign) != 0 ? rank ^ kSign : ~rank);
}

/// A column of `ids` and `weights`.
struct Choice {
  int id;
  float weight;
};

template <int kQuads>
class Router {
 public:
  __device__ Router(const RouteParams& p, const RoutePlan& plan, int token, int lane)
      : p_(p), plan_(plan), token_(token), lane_(lane) {
    first_ = group() * p.group_size + 4 * (lane & ((1 << plan.lane_bits) - 1));
    reach_ = min(group() + 1, p.groups) * p.group_size - first_;
  }

  /// For while the previous kernel runs. Each lane hints 32 experts, a line or half of one.
  __device__ void hint() const {
    const int e = min(lane_ * kWarpSize, p_.logits.columns - 1);
    hint_l2(address(p_.logits, token_, e));
    if (has_bias()) hint_l2(address(p_.bias, 0, e));
  }

  /// Lane j gets column j, and writes it. Lanes past the last get kNoExpert.
  __device__ __forceinline__ int run() {
    const bool is_padding = p_.is_padding.at(token_, 0) != 0;
    const Table& gates = p_.shared_logits;
    const uint32_t gate =
        gates.data == nullptr ? 0 : load_bits(gates.data, gates.dtype, gates.index(0, token_));
    rank_experts();
    Choice choice = weigh(choose(p_.groups == 1 || is_in_a_top_group()));
    if (lane_ >= p_.ids.columns) return kNoExpert;
    const float share = gates.data == nullptr ? 1.0F : logistic(widen(gate, gates.dtype));
    if (lane_ == p_.top_k) choice = {p_.logits.columns, p_.shared_weight * share};
    if (is_padding) choice = {kNoExpert, 0.0F};
    p_.ids.at<int>(token_, lane_) = choice.id;
    p_.weights.at<float>(token_, lane_) = choice.weight;
    return choice.id;
  }

 private:
  static constexpr int kCount = 4 * kQuads;

  __device__ int group() const { return lane_ >> plan_.lane_bits; }
  /// How far the lane's quad q is from its first.
  __device__ int offset(int q) const { return 4 * q << plan_.lane_bits; }
  __device__ bool exists(int i) const { return i % 4 < reach_ - offset(i / 4); }
  __device__ bool has_bias() const { return p_.bias.data != nullptr; }

  static __device__ const void* address(const Table& table, int row, int column) {
    const int bytes = table.dtype == DType::kFloat32 ? 4 : 2;
    return static_cast<const char*>(table.data) + table.index(row, column) * bytes;
  }

  template <class Body>
  static __device__ __forceinline__ void for_each(Body body) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) body(i);
  }

  /// Starts the loads of the lane's experts. `widen_all` ends them.
  __device__ __forceinline__ void fetch(uint4 (&quads)[kQuads], const Table& table, int row) const {
    const auto from = [&]<class Bits>(const Bits* data) {
      Vector<Bits, 4> stored[kQuads] = {};
      data += table.index(row, first_);
      if (plan_.aligned) {
#pragma unroll
        for (int q = 0; q < kQuads; ++q) {
          if (exists(4 * q))
            stored[q] = *reinterpret_cast<const Vector<Bits, 4>*>(data + offset(q));
        }
      } else {
        for_each([&](int i) {
          if (exists(i)) stored[i / 4].at[i % 4] = data[table.index(0, offset(i / 4) + i % 4)];
        });
      }
#pragma unroll
      for (int q = 0; q < kQuads; ++q) memcpy(&quads[q], &stored[q], sizeof stored[q]);
    };
    table.dtype == DType::kFloat32 ? from(static_cast<const uint32_t*>(table.data))
                                   : from(static_cast<const uint16_t*>(table.data));
  }

  static __device__ __forceinline__ void widen_all(float (&x)[kCount], const uint4 (&quads)[kQuads],
                                                   DType dtype) {
    const auto as = [&]<class Element>(Element) {
      for_each([&](int i) { x[i] = reinterpret_cast<const Element*>(&quads[i / 4])[i % 4]; });
    };
    dtype == DType::kBFloat16 ? as(bf16()) : dtype == DType::kFloat32 ? as(float()) : as(fp16());
  }

  __device__ __forceinline__ float score_of(Score score, float x) const {
    if (score == Score::kSoftmax) return fast_exp(x - peak_) * per_sum_;
    if (score == Score::kSigmoid) return logistic(x);
    return fast_sqrt(add_log1p(fmaxf(x, 0.0F), fast_exp(-fabsf(x))));
  }

  __device__ __forceinline__ void prepare_softmax(const float (&x)[kCount]) {
    float peak = -INFINITY;
    for_each([&](int i) { peak = exists(i) ? fmaxf(peak, x[i]) : peak; });
    peak_ = value_of(__reduce_max_sync(kAllLanes, rank_of(peak)));
    float sum = 0.0F;
    for_each([&](int i) { sum += exists(i) ? fast_exp(x[i] - peak_) : 0.0F; });
    per_sum_ = fast_reciprocal(lane_sum(sum));
  }

  __device__ __forceinline__ void rank_experts() {
    uint4 logits[kQuads], biases[kQuads];
    fetch(logits, p_.logits, token_);
    if (has_bias()) fetch(biases, p_.bias, 0);
    float x[kCount];
    widen_all(x, logits, p_.logits.dtype);
    if (p_.score == Score::kSoftmax) prepare_softmax(x);
    if (has_bias()) {
      float bias[kCount];
      widen_all(bias, biases, p_.bias.dtype);
      const auto add_to = [&](Score known) {
        for_each([&](int i) { x[i] = __fadd_rn(score_of(known, x[i]), bias[i]); });
      };
      p_.score == Score::kSoftmax   ? add_to(Score::kSoftmax)
      : p_.score == Score::kSigmoid ? add_to(Score::kSigmoid)
                                    : add_to(Score::kSqrtSoftplus);
    }
    for_each([&](int i) { ranks_[i] = exists(i) ? rank_of(x[i]) : kOut; });
  }

  __device__ __forceinline__ bool is_in_a_top_group() const {
    Rank best = kOut, second = kOut;
    const auto admit = [&](Rank rank) {
      second = max(second, min(best, rank));
      best = max(best, rank);
    };
    for_each([&](int i) { admit(ranks_[i]); });
#pragma unroll 1
    for (int bit = 1; bit < 1 << plan_.lane_bits; bit *= 2) {
      const Rank other_second = __shfl_xor_sync(kAllLanes, second, bit);
      admit(__shfl_xor_sync(kAllLanes, best, bit));
      second = max(second, other_second);
    }
    const bool sums = has_bias() && p_.group_size > 1;
    const Rank own = sums ? rank_of(value_of(best) + value_of(second)) : best;
    int ahead = 0;
    for (int g = 0; g < p_.groups; ++g) {
      const Rank other = __shfl_sync(kAllLanes, own, g << plan_.lane_bits);
      ahead += other > own || (other == own && g < group()) ? 1 : 0;
    }
    return ahead < p_.top_groups;
  }

  /// The lane's experts that have one rank.
  struct Offer {
    Rank rank = kOut;
    uint32_t places = 0;
  };

  /// The best below `ceiling`, where kOut is no ceiling. Subtracting it wraps just those around.
  __device__ __forceinline__ Offer offer_below(Rank ceiling) const {
    Rank most = kOut - ceiling;
    for_each([&](int i) { most = __viaddmax_u32(ranks_[i], -ceiling, most); });
    Offer offer{most + ceiling};
    for_each([&](int i) { offer.places |= ranks_[i] == offer.rank ? 1U << i : 0; });
    return offer;
  }

  /// Lane j gets the j-th best. Those past top-k get any expert.
  __device__ __forceinline__ int choose(bool takes_part) const {
    Offer offer = takes_part ? offer_below(kOut) : Offer();
    int own = 0;
#pragma unroll 1
    for (int j = 0;; ++j) {
      const int place = __ffs(offer.places) - 1;
      const int expert = first_ + offset(place >> 2) + (place & 3);
      const bool is_top = offer.rank == __reduce_max_sync(kAllLanes, offer.rank);
      const int id = __reduce_min_sync(kAllLanes, is_top ? expert : INT_MAX);
      if (lane_ == j) own = id;
      if (j + 1 == p_.top_k) return own;
      if (!is_top || expert != id) continue;
      offer.places &= offer.places - 1;
      if (offer.places == 0) offer = offer_below(offer.rank);
    }
  }

  __device__ __forceinline__ Choice weigh(int id) const {
    const Table& logits = p_.logits;
    const uint32_t bits = load_bits(logits.data, logits.dtype, logits.index(token_, id));
    const float score = lane_ < p_.top_k ? score_of(p_.score, widen(bits, logits.dtype)) : 0.0F;
    const float sum = p_.renormalize ? lane_sum(score) + kLeastSum : 1.0F;
    return {id, score * fast_reciprocal(sum) * p_.scale};
  }

  const RouteParams& p_;
  const RoutePlan& plan_;
  int token_;
  int lane_;
  int first_;  ///< of the lane's experts
  int reach_;  ///< from there to the end of its group
  float peak_ = 0.0F;
  float per_sum_ = 0.0F;
  Rank ranks_[kCount];
};

}  // namespace dropforge::moe::cuda
