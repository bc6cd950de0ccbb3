// Attention straight from the 656-byte format, for the narrow kernel. With so few heads, to decode
// a stage would take longer than to fetch it.
//
// A team has a warp for each block of 128 codes, so a key has one scale there. That multiplies the
// warp's share of the score, and the weight that it gives the value. The codes only widen to
// float16.
#pragma once

#include "attention/cuda/teams.cuh"
#include "attention/sparse/cuda/scout.cuh"

namespace dropforge::sparse::cuda {

using attention::cuda::kSlice;

/// Keys as the cache has them, in chunks of 128 bytes: four of codes, and then these.
struct CodedStage {
  static constexpr Format kFormat = kFormats[0];
  static constexpr int kBlocks = kFormat.coded / kFormat.block;

  sm90::Rows<kSlice> codes[kBlocks];
  sm90::Rows<kSlice> rotary;
  alignas(16) float scales[kSlice][kBlocks];

  /// By a warp: eight rows from `first` on. Each lane from `first_lane` on names one in `own`.
  __device__ __forceinline__ void gather(int first, const Heads& cache, uint32_t own, int lane,
                                         int first_lane) {
    using attention::cuda::gather_rows;
    constexpr int kScalesStart = kFormat.coded / 16;
    gather_rows<kBlocks, 1, 8>(codes, first, cache, own, lane, first_lane);
    gather_rows<1, 1, 8>(&rotary, first, cache, own == kZeros ? own : own + kScalesStart + 1, lane,
                         first_lane);
    if (lane / 8 * 8 != first_lane) return;
    sm90::gather(reinterpret_cast<uint4&>(scales[first + lane % 8]),
                 static_cast<const uint4*>(cache.data) + own + kScalesStart, own == kZeros);
  }
};

/// A warp's products, as Slices has them.
class CodedSlices {
 public:
  __device__ __forceinline__ CodedSlices(const Params& p, Place token, int kv_head, int row,
                                         int member, int lane)
      : codes_(Columns{p, p.q, member * kBlock}, token, kv_head, row, 0, lane),
        rotary_(Columns{p, p.q_rotary, 0}, token, kv_head, row, member, lane),
        member_(member),
        lane_(lane) {}

  __device__ __forceinline__ void score(float (&scores)[kSlice / 2], CodedStage& stage,
                                        int /*first_key*/) const {
    float plain[kSlice / 2];
    codes_.score(scores, stage.codes + member_, 0);
    rotary_.score(plain, &stage.rotary, 0);
#pragma unroll
    for (int i = 0; i < kSlice / 2; ++i) scores[i] = fmaf(scores[i], scale(stage, i), plain[i]);
  }

  __device__ __forceinline__ void add_values(float (&weights)[kSlice / 2], float2 factors,
                                             CodedStage& stage) {
    float tops[2] = {};
#pragma unroll
    for (int i = 0; i < kSlice / 2; ++i) {
      weights[i] *= scale(stage, i);
      tops[i / 2 % 2] = fmaxf(tops[i / 2 % 2], fabsf(weights[i]));
    }
    const float2 before{unit(0) * factors.x, unit(1) * factors.y};
    tops_[0] = fmaxf(tops_[0] * factors.x, lane_max<1, 4>(tops[0]));
    tops_[1] = fmaxf(tops_[1] * factors.y, lane_max<1, 4>(tops[1]));
    const float2 inverses{inverse_of(unit(0)), inverse_of(unit(1))};
    attention::cuda::scale_rows(weights, inverses);
    codes_.add_values(weights, {before.x * inverses.x, before.y * inverses.y},
                      stage.codes + member_, 0);
  }

  template <int kHalf>
  __device__ __forceinline__ void spill(float* row) const {
    codes_.spill<kHalf>(row + member_ * kBlock, unit(kHalf));
  }

 private:
  static constexpr int kBlock = CodedStage::kFormat.block;
  static constexpr int kRotary = attention::kRotaryWidth;

  /// The call, with some columns of a tensor for its queries.
  struct Columns {
    const Params& p;
    Heads q, q_rotary;

    __device__ Columns(const Params& call, const Heads& from, int first) : p(call), q(from) {
      q.data = static_cast<bf16*>(q.data) + first;
      q.width -= first;
    }
    __device__ int rows(Place token) const { return p.rows(token); }
    __device__ auto query(Place token, int head, int row) const {
      return p.query(token, head, row);
    }
  };

  /// Of the key that has the thread's score `i`.
  __device__ float scale(const CodedStage& stage, int i) const {
    return stage.scales[i / 4 * 8 + lane_ % 4 * 2 + i % 2][member_];
  }

  /// Scales may be far outside float16. So a row counts its weights and sums in a power of two that
  /// puts its largest weight so far at about 2^14.
  __device__ float unit(int row) const {
    return __uint_as_float(__float_as_uint(fmaxf(tops_[row] * 0x1p-14F, 0x1p-126F)) & 0x7F800000);
  }

  static __device__ float inverse_of(float power_of_two) {
    return __uint_as_float(0x7F000000 - __float_as_uint(power_of_two));
  }

  attention::cuda::Slices<bf16, true, kBlock, kBlock, 1> codes_;
  attention::cuda::Slices<bf16, false, kRotary, kRotary, CodedStage::kBlocks> rotary_;
  int member_;
  int lane_;
  float tops_[2] = {};  ///< the largest weight times scale of each row
};

struct CodedConfig : attention::cuda::TeamConfig<bf16, CodedStage::kFormat.width,
                                                 CodedStage::kFormat.coded, false> {
  using Stage = CodedStage;
  using Products = CodedSlices;

  static constexpr uint32_t kDepth = 8;
  static_assert(kKeys == kSlice && kTeamSize == CodedStage::kBlocks);
};

template <class C>
constexpr bool kIsCoded = std::is_same_v<C, CodedConfig>;

}  // namespace dropforge::sparse::cuda
