// A warpgroup's two products. Each starts a batch of wgmmas, which the caller waits for.
#pragma once

#include <algorithm>

#include "attention/cuda/results.cuh"
#include "attention/cuda/softmax.cuh"
#include "sm90/wgmma.cuh"

namespace dropforge::attention::cuda {

/// 64 rows of queries from `first_row` on, against a tile of keys.
template <class Element, int kChunks, int kRows, int kKeys>
__device__ __forceinline__ void start_scores(float (&scores)[kKeys / 2],
                                             const sm90::Rows<kRows> (&q)[kChunks], int first_row,
                                             const sm90::Rows<kKeys> (&k)[kChunks]) {
  const uint64_t a = sm90::describe_rows(q[0], first_row);
  const uint64_t b = sm90::describe_rows(k[0]);
  sm90::wgmma_begin(scores);
  sm90::wgmma<Element, false>(scores, a, b);
#pragma unroll
  for (int i = 1; i < 4 * kChunks; ++i) {
    const uint64_t slice = i % 4 * sm90::kNextSlice;
    sm90::wgmma<Element>(scores, a + (i / 4 * sizeof(q[0]) / 16 + slice),
                         b + (i / 4 * sizeof(k[0]) / 16 + slice));
  }
  sm90::wgmma_commit();
}

/// Sums of kColumns of the values, in the spans that one wgmma covers.
template <int kColumns>
struct ValueSums {
  static constexpr int kSpan = std::min(kColumns, 128);
  static constexpr int kSpans = kColumns / kSpan;

  float spans[kSpans][kSpan / 2] = {};

  /// `v` is the first of these columns' chunks.
  template <class Element, int kKeys>
  __device__ __forceinline__ void start_adding(uint32_t (&weights)[kKeys / 4],
                                               const sm90::Rows<kKeys>* v) {
    const uint64_t b = sm90::describe_columns(*v);
    pin();
    sm90::wgmma_begin(weights);
#pragma unroll
    for (int i = 0; i < kKeys / 16 * kSpans; ++i) {
      const int span = i % kSpans;
      sm90::wgmma<Element, true>(spans[span], weights + i / kSpans * 4,
                                 b + (i / kSpans * sm90::kNextRows + span * 2 * sizeof(*v) / 16));
    }
    sm90::wgmma_commit();
  }

  __device__ __forceinline__ void pin() {
#pragma unroll
    for (auto& span : spans) sm90::pin(span);
  }

  __device__ __forceinline__ void rescale(float2 factors) {
    if constexpr (kSpans == 1) {
      cuda::rescale(factors, spans[0]);
    } else {
      cuda::rescale(factors, spans[0], spans[1]);
    }
  }

  template <class Element>
  __device__ __forceinline__ void store(const Row<Element> (&rows)[2], int first_column,
                                        int lane) const {
#pragma unroll
    for (int i = 0; i < kSpans; ++i) store_rows(rows, spans[i], first_column + i * kSpan, lane);
  }
};

}  // namespace dropforge::attention::cuda
