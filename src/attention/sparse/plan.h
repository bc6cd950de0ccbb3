// Chooses sparse attention's kernel from shapes and alignment. No index is known here.
#pragma once

#include <cstdint>

#include "attention/plan.h"
#include "attention/sparse/params.h"
#include "core/device.h"

namespace dropforge::sparse {

enum class Kernel : std::uint8_t {
  kGeneral,
  kNarrow,  ///< 16, 32 or 64 heads at a time, and at most 32 over a latent.
  kWide,    ///< 64 heads at a time, over a latent.
  kRuns,    ///< 16 heads of several tokens at a time, which fetch the runs they share once.
};

/// The heads that kernels are built for. Narrower ones are filled up with zeros.
enum class Width : std::uint8_t { k128, k256, kLatent, kLatentAndRotary };

constexpr int value_columns(Width w) {
  return w == Width::k128 ? 128 : w == Width::k256 ? 256 : attention::kLatentWidth;
}
constexpr int key_columns(Width w) {
  return value_columns(w) + (w == Width::kLatentAndRotary ? attention::kRotaryWidth : 0);
}

constexpr int kMostParts = 8;
/// The units that a block of the runs kernel has at a time, and the keys in its tiles.
constexpr int kSeats = 11;
constexpr int kRunTile = 32;
/// The kernels count the bytes before a packed token's scales in these, and in 32 bits.
constexpr int kScaleUnit = 8;

/// Some rows of a token's key head. They have the same keys.
struct Unit {
  Place token;
  int kv_head = 0;
  int first_row = 0;
};

/// Either blocks take the units in turn, or a cluster takes each, and its blocks a part of the
/// keys.
struct Plan {
  Kernel kernel = Kernel::kGeneral;
  Width width = Width::k128;
  Params params;  ///< Rotary columns are apart here, unless they are packed.
  int sources = 1;
  int rows = 0;  ///< of a unit
  int units = 0;
  int parts = 1;  ///< a power of two
  int clusters = 0;
  bool coded = false;  ///< The narrow kernel multiplies the codes of 656-byte tokens as they are.
  Divisor by_row_groups, by_tokens, by_queries;

  /// Key heads change last, so that the units which run together have few keys among them.
  [[nodiscard]] constexpr Unit unit(int i) const {
    const int token = i / by_row_groups % by_tokens;
    return {{token / by_queries, token % by_queries},
            i / by_row_groups / by_tokens,
            i % by_row_groups * rows};
  }

  [[nodiscard]] constexpr int rows_of(const Unit& unit) const {
    return std::min(rows, params.group_size - unit.first_row);
  }
};

/// Of a call that has work.
Plan make_plan(const Params& p, const DeviceFacts& card);

}  // namespace dropforge::sparse
