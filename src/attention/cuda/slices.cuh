// One warp's two products for slices of keys, by mma.sync, from a cache of 16 bits or of FP8.
//
// ldmatrix moves pairs of bytes. So of FP8 a lane gets four neighbouring columns of a key, and the
// queries take that order. Transposed, it gets two columns of two keys, which go to different sums.
// FP8 widens to float16 in one instruction, so bfloat16 queries become that too, scaled to fit.
#pragma once

#include "attention/cuda/softmax.cuh"
#include "sm90/mma.cuh"
#include "sm90/wgmma.cuh"

namespace dropforge::attention::cuda {

constexpr int kSlice = 32;

/// Four e4m3 codes as two pairs of float16, exactly. Parted in the same statement, they need no
/// shift.
__device__ __forceinline__ uint2 widen_codes(uint32_t codes) {
  uint2 pairs;
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %2;"
      "cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high;}"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(codes));
  return pairs;
}

/// A load takes 32 bytes of 16 keys. The kTeamSize warps of a team take a row's loads in turn.
template <class Element, bool kFp8, int kKeyColumns, int kValueColumns, int kTeamSize>
class Slices {
 public:
  /// `row` is the thread's upper one, and `member` the warp's place in its team.
  template <class Params, class Request>
  __device__ __forceinline__ Slices(const Params& p, const Request& r, int kv_head, int row,
                                    int member, int lane)
      : member_(member), lane_(lane) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Query query = p.query(r, kv_head, row + 8 * half);
      const int first = member * kLoadColumns + lane % 4 * (kFp8 ? 4 : 2);
      const bool exists = row + 8 * half < p.rows(r);
      // Left to the compiler, each load would find its row again, in a dozen instructions.
      const auto fetch = [&](const Heads& t, int first_column, int end_column) {
        auto* start =
            static_cast<const Element*>(t.data) + t.index(query.place, query.head) + first;
        int columns = exists ? t.width - first : 0;
        asm("" : "+l"(start), "+r"(columns));
#pragma unroll
        for (int i = 0; i < 2 * kSteps; ++i) {
          const int column = i / 2 / kLoadSteps * kTeamSize * kLoadColumns +
                             i / 2 % kLoadSteps * 16 + i % 2 * (kFp8 ? 2 : 8) - first_column;
          if (column < 0 || first_column + column >= end_column) continue;
          const auto* pair = reinterpret_cast<const uint32_t*>(start + column);
          q_[i / 2][i % 2 * 2 + half] = column < columns ? __ldca(pair) : 0;
        }
      };
      fetch(p.q, 0, kValueColumns);
      if constexpr (kKeyColumns > kValueColumns) fetch(p.q_rotary, kValueColumns, kKeyColumns);
    }
    if constexpr (kConverts) unscale_ = {convert_row(0), convert_row(1)};
  }

  template <int kKeys>
  __device__ __forceinline__ void score(float (&scores)[kSlice / 2], sm90::Rows<kKeys>* chunks,
                                        int first_key) const {
    const uint32_t start = address(chunks, first_key + lane_ % 8 + lane_ / 16 * 8, lane_ / 8 % 2);
#pragma unroll
    for (int i = 0; i < kSlice / 2; ++i) scores[i] = 0;
    uint32_t blocks[kAtOnce][4];
#pragma unroll
    for (int i = 0; i < kSteps / kLoadSteps * 2; ++i) {
#pragma unroll
      for (int j = i; j < i + kAtOnce && i % kAtOnce == 0; ++j)
        sm90::load_block(blocks[j - i], moved<kKeys>(start, j / 2, j % 2));
      const uint32_t* k = blocks[i % kAtOnce];
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        float* eight_keys = scores + i % 2 * 8 + 4 * n;
        if constexpr (kFp8) {
#pragma unroll
          for (int j = 0; j < 2; ++j) {
            const uint2 pairs = widen_codes(k[2 * n + j]);
            sm90::mma<fp16>(eight_keys, q_[i / 2 * 2 + j], pairs.x, pairs.y);
          }
        } else {
          sm90::mma<Element>(eight_keys, q_[i / 2], k[2 * n], k[2 * n + 1]);
        }
      }
    }
    if constexpr (kConverts) scale_rows(scores, unscale_);
  }

  /// With what Totals::absorb made of the scores. In 16 bits, only the first `keys` need be finite.
  template <int kKeys>
  __device__ __forceinline__ void add_values(const float (&weights)[kSlice / 2], float2 factors,
                                             sm90::Rows<kKeys>* chunks, int first_key,
                                             int keys = kSlice) {
    uint32_t a[kSlice / 4];
    sm90::to_operand<std::conditional_t<kFp8, fp16, Element>>(weights, a);
    rescale(factors, sums_);
    const uint32_t start = address(chunks, first_key + lane_ % 16, lane_ / 16);
    uint32_t blocks[kAtOnce][4];
#pragma unroll
    for (int i = 0; i < 2 * kValueLoads; ++i) {
      const int load = i % kValueLoads;
      const uint32_t* sixteen_keys = a + i / kValueLoads * 4;
#pragma unroll
      for (int j = i; j < i + kAtOnce && i % kAtOnce == 0; ++j)
        sm90::load_transposed_block(blocks[j - i],
                                    moved<kKeys>(start, j % kValueLoads, j / kValueLoads));
      uint32_t* v = blocks[i % kAtOnce];
#pragma unroll
      for (int j = 0; j < 4 && keys < kSlice; ++j) {
        const int left = keys - (i / kValueLoads * 16 + j % 2 * 8 + lane_ % 4 * 2);
        v[j] &= left > 1 ? ~0U : left == 1 ? 0xFFFF : 0;
      }
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        if constexpr (kFp8) {
          const uint2 low = widen_codes(__byte_perm(v[2 * n], 0, 0x3120));
          const uint2 high = widen_codes(__byte_perm(v[2 * n + 1], 0, 0x3120));
          sm90::mma<fp16>(sums_ + 16 * load + 8 * n, sixteen_keys, low.x, high.x);
          sm90::mma<fp16>(sums_ + 16 * load + 8 * n + 4, sixteen_keys, low.y, high.y);
        } else {
          sm90::mma<Element>(sums_ + 8 * load + 4 * n, sixteen_keys, v[2 * n], v[2 * n + 1]);
        }
      }
    }
    sm90::publish_tiles();  // The stage's release must not pass these loads.
  }

  /// Writes the thread's sums of its upper or its lower row to their columns.
  template <int kHalf>
  __device__ __forceinline__ void spill(float* row, float factor = 1) const {
#pragma unroll
    for (int i = 0; i < kValueLoads * kLoadSteps; ++i) {
      float* to = row + (i / kLoadSteps * kTeamSize + member_) * kLoadColumns + i % kLoadSteps * 16;
      const auto x = [&](int j) { return factor * sums_[8 * i + 2 * kHalf + j]; };
      if constexpr (kFp8) {
        reinterpret_cast<float4*>(to)[lane_ % 4] = {x(0), x(4), x(1), x(5)};
      } else {
        reinterpret_cast<float2*>(to)[lane_ % 4] = {x(0), x(1)};
        reinterpret_cast<float2*>(to + 8)[lane_ % 4] = {x(4), x(5)};
      }
    }
  }

 private:
  static constexpr int kLoadSteps = kFp8 ? 2 : 1;  ///< of 16 columns
  static constexpr int kLoadColumns = 16 * kLoadSteps;
  static constexpr int kAtOnce = kFp8 ? 4 : 1;  ///< loads: ptxas waits for each in turn to widen it
  static constexpr int kSteps = kKeyColumns / kTeamSize / 16;
  static constexpr int kValueLoads = kValueColumns / kTeamSize / kLoadColumns;
  static constexpr bool kConverts = kFp8 && std::is_same_v<Element, bf16>;

  /// Of a lane's piece in the warp's first load.
  template <int kKeys>
  __device__ __forceinline__ uint32_t address(sm90::Rows<kKeys>* chunks, uint32_t key,
                                              int piece) const {
    return sm90::shared_address(&chunks->piece(key, 2 * member_ + piece));
  }

  /// The same in a later load, and for the first or second 16 keys.
  template <int kKeys>
  static __device__ __forceinline__ uint32_t moved(uint32_t start, int load, int half) {
    const int piece = 2 * kTeamSize * load;
    return (start ^ piece % 8 * 16) + (piece / 8 * kKeys + 16 * half) * 128;
  }

  /// Brings the row's largest value to about 2^14, and returns the factor that undoes it.
  __device__ __forceinline__ float convert_row(int half) {
    uint32_t peaks = 0;
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i)
      peaks = __vmaxu2(peaks, q_[i / 2][i % 2 * 2 + half] & 0x7F807F80);
    const float peak = lane_max<1, 4>(__uint_as_float(max(peaks << 16, peaks & 0xFFFF0000)));
    const float unscale = fmaxf(peak * 0x1p-14F, 0x1p-126F);
    const float scale = __uint_as_float(0x7F000000 - __float_as_uint(unscale));
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      uint32_t& pair = q_[i / 2][i % 2 * 2 + half];
      const float2 x = unpack<bf16>(pair);
      pair = pack<fp16>(x.x * scale, x.y * scale);
    }
    return unscale;
  }

  int member_;
  int lane_;
  float2 unscale_;
  uint32_t q_[kSteps][4];
  float sums_[kValueColumns / kTeamSize / 2] = {};
};

}  // namespace dropforge::attention::cuda
