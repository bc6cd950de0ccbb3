// The recurrence on tiles, in fp32. Highway compiles this file once per instruction set.
#include "gdn/cpu/tile.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <vector>

#include "gdn/cpu/gates.h"
#include "gdn/legs.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "gdn/cpu/tile.cpp"
#include <hwy/foreach_target.h>

#include "gdn/cpu/chunked_inl.h"
#include "gdn/cpu/view_inl.h"

HWY_BEFORE_NAMESPACE();
namespace dropforge::gdn::cpu::HWY_NAMESPACE {
namespace {

/// One token does not repay transposing a [V, K] pool, so it streams that pool row by row. Rows of
/// whole fp32 vectors are used where they lie.
void stream_rows(const Params& p, const Tile& tile) {
  const Slots slots = tile.sequence.slots;
  const int keys = p.key_size;
  const TileView view(p, tile);
  Token token;
  view.fetch(tile.sequence.begin, token);
  HWY_ALIGN float probe[kMaxHeadSize] = {};
  for (int key = 0; key < keys; ++key) probe[key] = token.decay[key] * token.k[key];

  const auto is_direct = [&](const Line& line) {
    return line.dtype == DType::kFloat32 && keys % kLanes == 0;
  };
  HWY_ALIGN float widened[kMaxHeadSize] = {};
  HWY_ALIGN float unrounded[kMaxHeadSize];
  for (int row = 0; row < tile.rows; ++row) {
    const float* before = widened;
    if (slots.source != kNoSlot) {
      const Line line = view.state_row(p.source, slots.source, row);
      if (is_direct(line)) {
        before = static_cast<const float*>(line.data);
      } else {
        read(line, widened);
      }
    }
    const bool writes = slots.target != kNoSlot;
    const Line target = writes ? view.state_row(p.target, slots.target, row) : Line{};
    float* const after = writes && is_direct(target) ? static_cast<float*>(target.data) : unrounded;

    const float recalled = p.update_rule == UpdateRule::kDelta ? dot(before, probe, keys) : 0.0F;
    const float u = token.beta * (token.v[row] - recalled);
    Vector out = hn::Zero(kTag);
    for (int i = 0; i < keys; i += kLanes) {
      const Vector decayed = hn::Mul(load(token.decay + i), load(before + i));
      const Vector s = hn::MulAdd(splat(u), load(token.k + i), decayed);
      store(s, after + i);
      out = hn::MulAdd(s, load(token.q + i), out);
    }
    token.v[row] = u;
    token.out[row] = total(out);
    if (writes && after == unrounded) write(after, target);
  }
  view.deliver(tile.sequence.begin, token);
}

/// The tiles take turns, a chunk each, so that they share the pages of its tokens.
void run_chunks(const Params& p, std::span<const Tile> tiles) {
  thread_local std::vector<std::optional<ChunkedTile>> storage(kMaxTilesAbreast);
  const std::span running = std::span(storage).first(tiles.size());
  for (std::size_t i = 0; i < tiles.size(); ++i) running[i].emplace(p, tiles[i]);
  const Sequence& sequence = tiles.front().sequence;
  for (Legs legs(p, tiles.front().number, sequence); !legs.done();) {
    const Leg leg = legs.next(p);
    if (leg.restarts) {
      for (auto& tile : running) tile->restart();
    }
    for (int first = leg.begin, count = 0; first < leg.end; first += count) {
      count = std::min(leg.end - first, kChunkTokens);
      for (auto& tile : running) tile->advance(first, count);
    }
    for (const auto& tile : running) tile->save(saved_pool(p), leg.slot);
  }
  for (const auto& tile : running) tile->save(p.target, sequence.slots.target);
}

}  // namespace

void run_tiles(const Params& p, std::span<const Tile> tiles) {
  const auto& [begin, end, slots] = tiles.front().sequence;
  const bool keys_last = (slots.source == kNoSlot || p.source.key_stride == 1) &&
                         (slots.target == kNoSlot || p.target.key_stride == 1);
  // The two ways round apart, so a batch mate's checkpoints must not decide between them.
  const bool has_legs =
      has_drafts(p) || CheckpointCursor(tiles.front().number, end - begin).next(p).slot != kNoSlot;
  if (end - begin != 1 || !keys_last || has_legs) return run_chunks(p, tiles);
  for (const Tile& tile : tiles) stream_rows(p, tile);
}

}  // namespace dropforge::gdn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace dropforge::gdn::cpu {

TileKernel tile_kernel(Isa isa) { return DROPFORGE_SIMD_COPY(isa, run_tiles); }

}  // namespace dropforge::gdn::cpu
#endif
