// Cuts a call into tiles and deals them to threads.
#include "gdn/cpu/recurrent.h"

#include <omp.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "core/dtype.h"
#include "gdn/cpu/tile.h"
#include "gdn/drafts.h"
#include "gdn/sequence.h"

namespace dropforge::gdn::cpu {
namespace {

// Fewer state elements than this are updated sooner than a second thread is woken.
constexpr double kThreadedWork = 1 << 17;

void zero_output(const Params& p, const Tile& tile) {
  const std::int64_t bytes = dtype_size(p.dtype);
  for (int token = tile.sequence.begin; token < tile.sequence.end; ++token) {
    const std::int64_t at = token * p.out.token_stride + tile.head * p.out.head_stride + tile.first;
    std::memset(static_cast<std::byte*>(p.out.data) + at * bytes, 0, tile.rows * bytes);
  }
}

/// Walks the sequences in order. Numbers -1 and N are the rows before and after them, as padding.
class SequenceCursor {
 public:
  explicit SequenceCursor(const Params& p)
      : p_(p), sequence_{0, std::max(offset_at(p, 0), 0), kPadding} {}

  const Sequence& advance_to(int n) {
    while (n_ < n) {
      ++n_;
      sequence_ = n_ < p_.sequences ? sequence_at(p_, n_, sequence_.end)
                                    : Sequence{sequence_.end, p_.tokens, kPadding};
      sequence_.slots = verified_slots(p_, n_, sequence_.slots);
    }
    return sequence_;
  }

 private:
  static constexpr Slots kPadding{kNoSlot, kNoSlot, false};

  const Params& p_;
  int n_ = -1;
  Sequence sequence_;
};

int tiles_per_head(const Params& p, int rows) { return (p.value_size + rows - 1) / rows; }

int tile_rows(const Params& p) {
  const std::int64_t heads = std::int64_t{p.sequences} * p.value_heads;
  int rows = kMaxTileRows;
  while (rows > kMinTileRows && heads * tiles_per_head(p, rows) < omp_get_max_threads()) rows /= 2;
  return rows;
}

/// As many as leave each thread several turns, so that none ends long after the others.
int tiles_abreast(std::int64_t tiles) {
  constexpr int kTurns = 4;
  const int threads = omp_get_max_threads();
  if (threads == 1) return kMaxTilesAbreast;
  return static_cast<int>(std::clamp<std::int64_t>(tiles / threads / kTurns, 1, kMaxTilesAbreast));
}

}  // namespace

void run(const Params& p, Isa isa) {
  const TileKernel kernel = tile_kernel(isa);
  const int rows = tile_rows(p);
  const int per_head = tiles_per_head(p, rows);
  const std::int64_t per_sequence = std::int64_t{p.value_heads} * per_head;
  const int abreast = tiles_abreast(p.sequences * per_sequence);
  const std::int64_t groups = (per_sequence + abreast - 1) / abreast;  // of a sequence
  const double work = 1.0 * std::max(p.tokens, p.sequences) * p.value_heads * p.value_size;

#pragma omp parallel if (work * p.key_size >= kThreadedWork)
  {
    [[maybe_unused]] const FlushDenormals flush;
    SequenceCursor cursor(p);
#pragma omp for schedule(monotonic : dynamic) nowait
    for (std::int64_t i = 0; i < (std::int64_t{p.sequences} + kGaps) * groups; ++i) {
      const int number = static_cast<int>(i / groups - 1);
      const Sequence& sequence = cursor.advance_to(number);
      const std::int64_t lead = i % groups * abreast;
      Tile storage[kMaxTilesAbreast];
      const std::span tiles(storage, std::min<std::int64_t>(abreast, per_sequence - lead));
      for (std::int64_t at = lead; Tile & tile : tiles) {
        const int first = static_cast<int>(at % per_head) * rows;
        tile = {sequence, number, static_cast<int>(at / per_head), first,
                std::min(rows, p.value_size - first)};
        ++at;
      }
      if (sequence.slots.live) {
        kernel(p, tiles);
      } else {
        for (const Tile& tile : tiles) zero_output(p, tile);
      }
    }
  }
}

}  // namespace dropforge::gdn::cpu
