// One warp's two products for a slice of 16 keys, by mma.sync, from a cache of 16 bits or of FP8.
//
// ldmatrix moves pairs of bytes. So of FP8 a lane gets four neighbouring columns of a key, and the
// queries take that order. Transposed, it gets two columns of two keys, which go to different sums.
#pragma once

#include <cuda_fp8.h>

#include "attention/cuda/results.cuh"
#include "sm90/mma.cuh"
#include "sm90/tile.cuh"

namespace dropforge::attention::cuda {

constexpr int kSlice = 16;

/// For kSteps times 16 columns of the keys, and kColumns of the values.
template <class Element, bool kFp8, int kSteps, int kColumns>
class Slices {
 public:
  static constexpr Columns kOrder = kFp8 ? Columns::kInFours : Columns::kInPairs;

  /// The warp has the `part`-th such columns of each. `row` is the thread's upper one.
  __device__ __forceinline__ Slices(const Params& p, const Request& r, int kv_head, int row,
                                    int part, int lane)
      : part_(part), lane_(lane) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Query query = p.query(r, kv_head, row + 8 * half);
      const bool exists = row + 8 * half < p.rows(r);
      const auto* main = static_cast<const Element*>(p.q.data) + p.q.index(query.place, query.head);
      const auto* rotary = static_cast<const Element*>(p.q_rotary.data) +
                           p.q_rotary.index(query.place, query.head) - p.q.width;
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i) {
        const int column = (part * kSteps + i / 2) * 16 +
                           (kFp8 ? lane % 4 * 4 + i % 2 * 2 : lane % 4 * 2 + i % 2 * 8);
        const auto* pair =
            reinterpret_cast<const uint32_t*>((column < p.q.width ? main : rotary) + column);
        q_[i / 2][i % 2 * 2 + half] = exists && column < p.q.width + p.q_rotary.width ? *pair : 0;
      }
    }
  }

  template <int kKeys>
  __device__ __forceinline__ void score(float (&scores)[8], sm90::Rows<kKeys>* chunks,
                                        int first_key) const {
    const int key = first_key + lane_ % 8 + lane_ / 16 * 8;
    constexpr int kLoads = kFp8 ? kSteps / 2 : kSteps;
    float chains[2][8] = {};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      uint32_t k[4];
      sm90::load_block(k, address(chunks, key, 2 * (part_ * kLoads + i) + lane_ / 8 % 2));
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        if constexpr (kFp8) {
#pragma unroll
          for (int j = 0; j < 2; ++j) {
            sm90::mma<Element>(chains[j] + 4 * n, q_[2 * i + j], widen(k[2 * n + j]),
                               widen(k[2 * n + j] >> 16));
          }
        } else {
          sm90::mma<Element>(chains[i % 2] + 4 * n, q_[i], k[2 * n], k[2 * n + 1]);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) scores[i] = chains[0][i] + chains[1][i];
  }

  template <int kKeys>
  __device__ __forceinline__ void add_values(float (&sums)[kColumns / 2],
                                             const uint32_t (&weights)[4],
                                             sm90::Rows<kKeys>* chunks, int first_key) const {
    constexpr int kLoads = kColumns / (kFp8 ? 32 : 16);
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      uint32_t v[4];
      sm90::load_transposed_block(
          v, address(chunks, first_key + lane_ % 16, 2 * (part_ * kLoads + i) + lane_ / 16));
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        if constexpr (kFp8) {
          const uint32_t low = __byte_perm(v[2 * n], 0, 0x3120);
          const uint32_t high = __byte_perm(v[2 * n + 1], 0, 0x3120);
          sm90::mma<Element>(sums + 16 * i + 8 * n, weights, widen(low), widen(high));
          sm90::mma<Element>(sums + 16 * i + 8 * n + 4, weights, widen(low >> 16),
                             widen(high >> 16));
        } else {
          sm90::mma<Element>(sums + 8 * i + 4 * n, weights, v[2 * n], v[2 * n + 1]);
        }
      }
    }
  }

 private:
  template <int kKeys>
  static __device__ __forceinline__ uint32_t address(sm90::Rows<kKeys>* chunks, uint32_t key,
                                                     uint32_t piece) {
    return sm90::shared_address(&chunks[piece / 8].piece(key, piece % 8));
  }

  /// The low two bytes, exactly.
  static __device__ __forceinline__ uint32_t widen(uint32_t codes) {
    const __half2 pair = __nv_cvt_fp8x2_to_halfraw2(static_cast<uint16_t>(codes), __NV_E4M3);
    if constexpr (std::is_same_v<Element, fp16>) return reinterpret_cast<const uint32_t&>(pair);
    return pack<Element>(__low2float(pair), __high2float(pair));
  }

  int part_;
  int lane_;
  uint32_t q_[kSteps][4];
};

}  // namespace dropforge::attention::cuda
