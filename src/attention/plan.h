// Chooses attention's kernel from shapes and alignment. No length is known here.
#pragma once

#include <cstddef>
#include <cstdint>

#include "attention/params.h"
#include "core/device.h"

namespace dropforge::attention {

enum class Kernel : std::uint8_t {
  kGeneral,
  kPrefill,  ///< Blocks draw tiles of rows.
  kDecode,   ///< They take equal shares of the keys, for up to 64 rows at a time in steps of 16.
  kLatent,   ///< The same for MLA, in steps of 64.
};

/// The head sizes that kernels are built for. Narrower heads are filled up with zeros.
enum class Width : std::uint8_t { k64, k128, k192, k256, kLatent };

constexpr int kLatentWidth = 512;
constexpr int kRotaryWidth = 64;

constexpr int key_columns(Width w) {
  return w == Width::kLatent ? kLatentWidth + kRotaryWidth : 64 * (static_cast<int>(w) + 1);
}
constexpr int value_columns(Width w) {
  return w == Width::kLatent ? kLatentWidth : w == Width::k192 ? 128 : key_columns(w);
}

/// The most rows and keys that a block multiplies at a time.
struct Tile {
  int rows;
  int keys;
};

constexpr int kDecodeWarps = 8;
/// A warp of the decode kernel has 16 rows, and up to 128 columns of the values.
constexpr int decode_teams(int values) { return kDecodeWarps / ceil_div(values, 128); }

constexpr Tile decode_tile(int values, int cache_bytes) {
  return {std::min(16 * decode_teams(values), 64), std::max(16 * 1024 / cache_bytes / values, 32)};
}

constexpr Tile tile_of(Kernel kernel, Width w, int cache_bytes = 2) {
  if (kernel == Kernel::kLatent) return {64, 64};
  if (kernel == Kernel::kDecode) return decode_tile(value_columns(w), cache_bytes);
  return {w == Width::k64 ? 192 : 128, w == Width::k256 ? 80 : 128};
}

/// Keeps the kernels' counts of tiles inside an int.
constexpr int kMaxTiles = 1 << 30;
constexpr int kDealtRounds = 2;
constexpr int kMaxParts = 160;

/// Part of a unit, which is a request's keys for some rows of a key head. A block has at most two
/// that are not whole: its first, and its last.
struct Part {
  Request request;
  int kv_head;
  int first_row;
  Range tiles;  ///< of the whole unit, among all. An empty range marks a slot that is not used.
  int share_size;
};

/// How the kernels for decode share out the keys. A request's rows go in passes, and a pass's units
/// in rounds. Neighbouring blocks are siblings: they take a round's units, and so walk the same
/// keys at the same time, for different heads or rows.
struct Split {
  int rows = 0;  ///< of a unit
  int pass_rows = 0;
  int siblings = 1;
  int rounds = 1;          ///< in a pass
  int shares = 1;          ///< blocks / siblings
  int window_tiles = 0;    ///< the most that a unit can see
  bool reads_once = true;  ///< No two units have the same keys.
  Divisor by_row_groups;   ///< the units of a key head in a pass
  Divisor by_pass_rows, by_siblings, by_rounds, by_shares;
  // In the workspace, with two slots for each block.
  Part* parts = nullptr;
  float* logs = nullptr;          ///< [slot, row]: the LSE in bits
  std::uint16_t* outs = nullptr;  ///< [slot, row, column], in the dtype of `out`
};

struct Plan {
  Kernel kernel = Kernel::kGeneral;
  Width width = Width::k64;
  Params params;  ///< A latent's rotary columns are apart here.
  int blocks = 0;
  int box = 0;  ///< keys that one TMA copy takes, or 0 if pages are too small for any
  Split split;
  /// Prefill's, of the tiles after each block's first kDealtRounds, if there can be any. It is
  /// zeroed first.
  int* counter = nullptr;
  int section = 1;  ///< key heads whose tiles prefill takes together
  std::size_t workspace_bytes = 0;
};

/// Whether the kernels can move it in pieces of 16 bytes, which they count in 32 bits.
bool suits_hopper(const Heads& t);

/// TMA cannot map an empty tensor, nor one that repeats itself.
bool suits_tma(const Heads& t);

/// Moves any columns after a 16-bit latent's to `rotary`.
void part_rotary_columns(Heads& whole, Heads& rotary);

/// `card` is null on the CPU. The workspace's address changes nothing but the addresses in it.
Plan make_plan(const Call& call, const DeviceFacts* card, void* workspace = nullptr);

}  // namespace dropforge::attention
