// Eight neighbouring 16-bit columns. Unlike load_run, loading is apart from widening, so that a
// thread can have several loads in flight.
#pragma once

#include <cstdint>

#include "attention/runs.h"

namespace dropforge::sparse {

struct alignas(16) Piece {
  static constexpr int kColumns = attention::kWideRun;
  using Floats = attention::Run<kColumns>;

  std::array<std::uint32_t, kColumns / 2> pairs{};

  /// True of a tensor that is absent.
  static bool suits(const attention::Heads& t) {
    return t.data == nullptr || (dtype_size(t.dtype) == 2 && t.is_in_pieces());
  }

  static DROPFORGE_HOST_DEVICE Piece load(const attention::Heads& t, attention::Place at, int head,
                                          int column) {
    const std::int64_t i = t.index(at, head) + column;
    return reinterpret_cast<const Piece&>(static_cast<const std::uint16_t*>(t.data)[i]);
  }

  [[nodiscard]] DROPFORGE_HOST_DEVICE Floats widen(DType dtype) const {
    Floats floats;
    DROPFORGE_UNROLL
    for (int i = 0; i < kColumns; i += 2) {
      const Pair pair = from_16_bits(pairs[i / 2], dtype);
      floats[i] = pair.low;
      floats[i + 1] = pair.high;
    }
    return floats;
  }
};

}  // namespace dropforge::sparse
