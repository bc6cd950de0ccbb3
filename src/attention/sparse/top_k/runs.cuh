// A row of scores as runs of eight keys. Runs are aligned in memory, wherever the row starts, so
// all but the two at its ends come in 16-byte loads.
#pragma once

#include <array>
#include <bit>

#include "attention/sparse/top_k/plan.h"
#include "attention/sparse/top_k/ranking.h"
#include "core/elements.cuh"

namespace dropforge::sparse::cuda {

using Merits = std::array<uint32_t, kRun>;

struct Run {
  std::array<float, kRun> scores;  ///< A place without a key repeats a neighbour.
  unsigned exist = 0xFF;           ///< a bit for each

  [[nodiscard]] __device__ Merits merits() const {
    Merits merits;
#pragma unroll
    for (int i = 0; i < kRun; ++i) merits[i] = exist >> i & 1 ? merit_of(scores[i]) : kNoMerit;
    return merits;
  }

  /// The highest of those, for one instruction a key.
  [[nodiscard]] __device__ uint32_t best() const {
    float best = scores[0];
#pragma unroll
    for (int i = 1; i < kRun; ++i) asm("max.NaN.f32 %0, %0, %1;" : "+f"(best) : "f"(scores[i]));
    return merit_of(best);
  }
};

class Runs {
 public:
  __device__ explicit Runs(const RankedRow& row) : scores_(row.scores()), keys_(row.size()) {
    char* first = static_cast<char*>(scores_.data) + (row.offset(0) << log_bytes());
    lead_ = is_dense() ? (reinterpret_cast<uintptr_t>(first) >> log_bytes()) % kRun : 0;
    origin_ = first - (lead_ << log_bytes());
    whole_end_ = is_dense() ? (lead_ + keys_) / kRun : 0;
  }

  [[nodiscard]] __device__ int size() const { return ceil_div(lead_ + keys_, kRun); }
  [[nodiscard]] __device__ int key(int run, int i) const { return run * kRun + i - lead_; }

  [[nodiscard]] __device__ Run at(int run) const {
    return is_whole(run) ? decode(fetch(run)) : piece_together(run);
  }

  /// The block calls use(i, at(which(i))) for each i below `count`, in any order. `which` rises.
  /// A thread has the loads of kInFlight runs under way at once.
  template <int kInFlight, class Which, class Use>
  __device__ __forceinline__ void read(int count, Which which, Use use) const {
    // The slow runs come first, and go to the threads that have the fewest others.
    const int step = is_dense() ? max(count - 1, 1) : 1;
#pragma unroll 1
    for (int i = (blockDim.x - 1 - threadIdx.x) * step; i < count; i += blockDim.x * step) {
      if (!is_whole(which(i))) use(i, piece_together(which(i)));
    }
#pragma unroll 1
    for (int first = threadIdx.x; first < count; first += kInFlight * blockDim.x) {
      Bytes bytes[kInFlight] = {};
      bool fetched[kInFlight];
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
        const int i = first + j * blockDim.x, run = i < count ? which(i) : -1;
        fetched[j] = is_whole(run);
        if (fetched[j]) bytes[j] = fetch(run);
      }
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
        if (fetched[j]) use(first + j * blockDim.x, decode(bytes[j]));
      }
    }
  }

 private:
  using Bytes = std::array<uint4, 2>;  ///< Scores of 16 bits fill only the first.

  __device__ bool is_dense() const { return scores_.head_stride == 1; }
  __device__ bool is_wide() const { return scores_.dtype == DType::kFloat32; }
  __device__ int log_bytes() const { return is_wide() ? 2 : 1; }
  __device__ bool is_whole(int run) const { return run >= min(lead_, 1) && run < whole_end_; }

  __device__ Bytes fetch(int run) const {
    const auto* from = reinterpret_cast<const uint4*>(origin_ + uint64_t{unsigned(run)} *
                                                                    unsigned(kRun << log_bytes()));
    return {from[0], is_wide() ? from[1] : uint4{}};
  }

  __device__ Run decode(Bytes bytes) const {
    using Floats = std::array<float, kRun>;
    if (is_wide()) return {std::bit_cast<Floats>(bytes)};
    const auto widen = [&]<class Element>(Element) {
      const auto [x, y, z, w] = bytes[0];
      return std::bit_cast<Floats>(std::array{unpack<Element>(x), unpack<Element>(y),
                                              unpack<Element>(z), unpack<Element>(w)});
    };
    return {scores_.dtype == DType::kBFloat16 ? widen(bf16{}) : widen(fp16{})};
  }

  /// For a run at an end of the row, and for scores with gaps between them.
  __device__ Run piece_together(int run) const {
    const Range places = Range::within(kRun, -key(run, 0), keys_ - key(run, 0));
    Run pieces{.exist = (1U << places.end) - (1U << places.begin)};
    with_elements(origin_, scores_.dtype, [&](const auto* origin) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const int place = run * kRun + min(max(i, places.begin), places.end - 1);
        pieces.scores[i] = origin[place * scores_.head_stride];
      }
    });
    return pieces;
  }

  const Heads& scores_;
  char* origin_;  ///< of run 0
  int keys_;
  int lead_;       ///< places of run 0 before key 0
  int whole_end_;  ///< No run from here on can be fetched whole.
};

}  // namespace dropforge::sparse::cuda
