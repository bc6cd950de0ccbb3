// Whether Hopper's tensor cores can make a call's scores, and in what shape. It needs no card.
#pragma once

#include <optional>

#include "attention/sparse/indexer/scoring.h"
#include "core/device.h"

namespace dropforge::sparse::indexer {

constexpr int kTileKeys = 64;
constexpr int kHeadSize = 128;  ///< Smaller heads are padded to it.
/// A panel is the queries of one product: all heads of a few rows, with a column for each.
constexpr int kNarrowPanel = 64;
constexpr int kWidePanel = 128;  ///< only of FP8
constexpr int kMostPanels = 3;   ///< that share a tile of keys
constexpr int kCrewRows = 512;   ///< A block looks at so many rows, with a thread for each.

/// A row's heads are padded to a power of two, and to at least this.
constexpr int least_heads(int element_bytes) { return element_bytes == 1 ? 16 : 4; }

struct Plan {
  Scoring p;  ///< with a packed cache taken apart, into plain keys and `k_scales`
  int panel_columns = 0;
  int head_bits = 0;  ///< A row has 2^head_bits columns,
  int row_bits = 0;   ///< and a panel 2^row_bits rows.
  int band_rows = 0;  ///< Rows share keys only between two multiples of this.
  Divisor by_band_rows;
  int crews = 0;    ///< which are dealt the bands
  int members = 0;  ///< blocks of a crew, which split its keys
  Divisor by_members;
  int box = 0;                  ///< keys of one TMA copy; 0 if they are gathered
  bool keys_in_pieces = false;  ///< of 16 bytes, and not just of 4
  bool reads_once = false;
};

/// None if the call is for the general kernel or the CPU, whichever of its rows `p` has.
std::optional<Plan> make_plan(const Scoring& p, const DeviceFacts* card);

/// On the current card.
void launch_products(const Plan& plan, Device device, const DeviceFacts& card, Stream stream);

}  // namespace dropforge::sparse::indexer
