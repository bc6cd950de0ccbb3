// Reads and writes N neighbouring columns of a head: 8 where a tensor is in pieces, or else 1.
#pragma once

#include <array>
#include <cstdint>

#include "attention/heads.h"
#include "core/pairs.h"

namespace dropforge::attention {

constexpr int kWideRun = 8;

template <int N>
using Run = std::array<float, N>;

template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Stored {
  std::array<T, N> at;
};

/// From any dtype but FP8.
template <int N>
DROPFORGE_HOST_DEVICE Run<N> load_run(const Heads& t, Place at, int head, int column) {
  if constexpr (N == 1) {
    return {t.value(at, head, column)};
  } else {
    const std::int64_t i = t.index(at, head) + column;
    if (t.dtype == DType::kFloat32) {
      return reinterpret_cast<const Stored<float, N>&>(static_cast<const float*>(t.data)[i]).at;
    }
    const auto pairs = reinterpret_cast<const Stored<std::uint32_t, N / 2>&>(
        static_cast<const std::uint16_t*>(t.data)[i]);
    Run<N> run;
    DROPFORGE_UNROLL
    for (int j = 0; j < N / 2; ++j) {
      const Pair pair = from_16_bits(pairs.at[j], t.dtype);
      run[2 * j] = pair.low;
      run[2 * j + 1] = pair.high;
    }
    return run;
  }
}

template <int N>
DROPFORGE_HOST_DEVICE void store_run(const Heads& t, Place at, int head, int column,
                                     const Run<N>& run) {
  if constexpr (N == 1) {
    t.set(at, head, column, run[0]);
  } else {
    const std::int64_t i = t.index(at, head) + column;
    const auto store_pairs = [&]<class Two>(auto* to, Two /*type*/, auto narrow) {
      Stored<Two, N / 2> pairs;
      DROPFORGE_UNROLL
      for (int j = 0; j < N / 2; ++j) pairs.at[j] = narrow(Pair{run[2 * j], run[2 * j + 1]});
      reinterpret_cast<Stored<Two, N / 2>&>(to[i]) = pairs;
    };
    if (t.dtype == DType::kFloat32) {
      reinterpret_cast<Stored<float, N>&>(static_cast<float*>(t.data)[i]) = {run};
    } else if (t.dtype == DType::kFloat8E4M3) {
      store_pairs(static_cast<std::uint8_t*>(t.data), std::uint16_t{},
                  [](Pair x) { return to_e4m3_pair(x); });
    } else {
      store_pairs(static_cast<std::uint16_t*>(t.data), std::uint32_t{},
                  [&](Pair x) { return to_16_bits(x, t.dtype); });
    }
  }
}

/// Whether each of these that is present can be taken in wide runs.
template <class... Tensors>
bool have_wide_runs(const Tensors&... all) {
  return ((all.data == nullptr || (all.is_in_pieces() && all.width % kWideRun == 0)) && ...);
}

}  // namespace dropforge::attention
