// Deals the keys out among blocks, from lengths that the host never sees.
//
// The tiles of keys of all units lie end to end, and each set of siblings takes an equal share. A
// unit inside one share goes straight to `out`. The others leave parts in the workspace, for
// join.cu. Every block adds up the lengths for itself, so no launch has to plan.
#pragma once

#include "attention/cuda/loads.cuh"
#include "attention/cuda/results.cuh"

namespace dropforge::attention::cuda {

/// What a block has of one unit.
struct Piece {
  Request request;
  int kv_head;
  int first_row;
  Range tiles;
  int slot;  ///< in the workspace, or kWhole

  static constexpr int kWhole = -1;
};

/// It lies in shared memory.
template <int kKeys, int kThreads>
class Share {
 public:
  /// By the whole block, in place of await_previous_kernel. It goes through the lengths twice. The
  /// first time they may be stale, but will do to ask the L2 for the first tiles meanwhile: each of
  /// kHinted warps calls hint(request, kv_head, tile), and the next asks for the queries.
  template <int kHinted, class Hint>
  __device__ __forceinline__ void open(const Arguments& args, Hint hint) {
    hint_table(args.p.requests);
#pragma unroll 1
    for (bool rehearses = true;; rehearses = false) {
      find(args);
      if (!rehearses) break;
      const int warp = uniform_warp();
      if (warp <= kHinted && uniform(range_.size()) > 0)
        hint_start(args, warp < kHinted ? warp : -1, hint);
      only_await_previous_kernel();
      forget_stale_reads();
      if (threadIdx.x < 2) args.split.parts[2 * blockIdx.x + threadIdx.x].tiles = {};
    }
  }

  /// Calls body(piece) for each of the block's. One thread of the block must describe the parts.
  /// It lets join.cu start before the last piece, so that the join's blocks with no part pass
  /// through idle SMs meanwhile.
  template <class Body>
  __device__ __forceinline__ void for_each_piece(const Arguments& args, bool describes,
                                                 Body body) const {
    const Params& p = args.p;
    const Split& split = args.split;
    Request r = first_;
    if (uniform(range_.size()) <= 0) {
      if (describes) let_next_kernel_start();
      return;
    }
    for (int start = uniform(start_), round = uniform(round_);;) {
      const int size = uniform(unit_size(args, r));
      const Range own =
          Range::within(size, uniform(range_.begin) - start, uniform(range_.end) - start);
      Piece piece = piece_of(args, r, round, own);
      const bool works = own.size() > 0 && uniform(piece.first_row < p.rows(r));
      if (works && own.size() < size) {
        piece.slot = 2 * blockIdx.x + (own.begin == 0 ? 1 : 0);
        if (describes)
          split.parts[piece.slot] = {
              r, piece.kv_head, piece.first_row, {start, start + size}, size_};
      }
      if (describes && start + size >= range_.end) let_next_kernel_start();
      __syncwarp();
      if (works) body(piece);
      if ((start += size) >= uniform(range_.end)) return;
      if (++round < uniform(rounds(args, r))) continue;
      round = 0;
      r = p.requests.at(r.index + 1);
    }
  }

 private:
  static __device__ int uniform(int x) { return __shfl_sync(kAllLanes, x, 0); }

  static __device__ int rounds(const Arguments& args, const Request& r) {
    const Split& split = args.split;
    return (args.p.rows(r) + split.pass_rows - 1) / split.by_pass_rows * split.rounds;
  }

  /// The same for all of a request's units, and at least their tiles. Queries that see no key must
  /// still get their zeros from some block.
  static __device__ int unit_size(const Arguments& args, const Request& r) {
    const Range all = tiles_of<kKeys>(args.p.requests.visible(r, Range{0, r.queries}));
    return r.queries == 0 ? 0 : max(min(all.size(), args.split.window_tiles), 1);
  }

  /// Of the block's unit in a round, with `own` counted from that unit's first tile.
  static __device__ __forceinline__ Piece piece_of(const Arguments& args, const Request& r,
                                                   int round, Range own) {
    const Params& p = args.p;
    const Split& split = args.split;
    const int unit = round % split.by_rounds * split.siblings + int(blockIdx.x) % split.by_siblings;
    const int row =
        round / split.by_rounds * split.pass_rows + unit % split.by_row_groups * split.rows;
    const Range all = tiles_of<kKeys>(p.visible(r, {row, row + split.rows}));
    const Range tiles = Range::within(all.end, all.begin + own.begin, all.begin + own.end);
    return {r,
            uniform(unit / split.by_row_groups),
            row,
            {uniform(tiles.begin), uniform(tiles.end)},
            Piece::kWhole};
  }

  __device__ __forceinline__ void find(const Arguments& args) {
    const Requests& requests = args.p.requests;
    const int lane = threadIdx.x % kWarpSize;
    const int warp = threadIdx.x / kWarpSize;
    const int each = (requests.count + kThreads - 1) / kThreads;
    const Range own = Range::within(requests.count, threadIdx.x * each, (threadIdx.x + 1) * each);
    const auto cost_of = [&](const Request& r) {
      return int64_t{unit_size(args, r)} * rounds(args, r);
    };
    Request r;
    int64_t sum = 0;
#pragma unroll 1
    for (int b = own.end - 1; b >= own.begin; --b) sum += cost_of(r = requests.at(b));
    const int64_t through = lane_prefix_sum(sum, lane);
    if (lane == kWarpSize - 1) warp_sums_[warp] = std::min<int64_t>(through, 2U * kMaxTiles - 1);
    __syncthreads();

    // Only requests that overlap can have more tiles than the plan allows, and they get no work.
    const int of_warp = lane < kThreads / kWarpSize ? warp_sums_[lane] : 0;
    const bool fits = __reduce_add_sync(kAllLanes, of_warp / 16) <= kMaxTiles / 16;
    const int total = __reduce_add_sync(kAllLanes, fits ? of_warp : 0);
    const int size = (total + args.split.shares - 1) / args.split.by_shares;
    const int begin = int(blockIdx.x) / args.split.by_siblings * size;
    int start = __reduce_add_sync(kAllLanes, fits && lane < warp ? of_warp : 0) + through - sum;
    if (threadIdx.x == 0) size_ = size, range_ = {begin, min(begin + size, total)};
    if (fits && begin >= start && begin < start + sum) {
      while (r.index + 1 < own.end && start + cost_of(r) <= begin) {
        start += cost_of(r);
        r = requests.at(r.index + 1);
      }
      const unsigned per_round = max(unit_size(args, r), 1);
      const int round = begin - start < per_round ? 0 : (begin - start) / per_round;
      first_ = r, round_ = round, start_ = start + round * per_round;
    }
    __syncthreads();
  }

  /// The grid asks for a line with each thread, while the lengths are on their way.
  static __device__ __forceinline__ void hint_table(const Requests& requests) {
    const int64_t byte = 128 * int64_t{threadIdx.x * gridDim.x + blockIdx.x};
    if (byte < requests.table_bytes) hint_l2(requests.table.data() + byte);
  }

  /// The share's `nth` tile if its first unit has that many, or with -1 that unit's queries.
  template <class Hint>
  __device__ __forceinline__ void hint_start(const Arguments& args, int nth, Hint hint) const {
    const Params& p = args.p;
    const Piece piece =
        piece_of(args, first_, round_, {range_.begin - start_, range_.end - start_});
    const Request& r = piece.request;
    if (nth >= 0) {
      if (nth < piece.tiles.size()) hint(r, piece.kv_head, piece.tiles.begin + nth);
      return;
    }
    const int end = min(piece.first_row + args.split.rows, p.rows(r));
    for (int row = piece.first_row + threadIdx.x % kWarpSize; row < end; row += kWarpSize) {
      const Query query = p.query(r, piece.kv_head, row);
      const auto* q = static_cast<const uint16_t*>(p.q.data) + p.q.index(query.place, query.head);
      for (int column = 0; column < p.q.width; column += kChunkBytes / 2) hint_l2(q + column);
    }
  }

  int warp_sums_[kThreads / kWarpSize];
  int size_;     ///< of every share but the last
  Range range_;  ///< this one
  Request first_;
  int round_;
  int start_;  ///< of that round's tiles
};

/// Where a row of a piece goes. `row` counts in the unit.
template <class Element>
__device__ __forceinline__ Row<Element> row_of(const Arguments& args, const Piece& piece, int row,
                                               Total total, bool leads) {
  const Params& p = args.p;
  const float scale = p.value_scale(piece.request, piece.kv_head);
  if (piece.slot == Piece::kWhole)
    return Row<Element>::whole(p, piece.request, piece.kv_head, piece.first_row + row, total, scale,
                               leads);
  const int width = piece.first_row + row < p.rows(piece.request) ? p.v.width : 0;
  return Row<Element>::partial(args.split, piece.slot * args.split.rows + row, width, total, scale,
                               leads);
}

}  // namespace dropforge::attention::cuda
