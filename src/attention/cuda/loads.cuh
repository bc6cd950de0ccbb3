// How one warp brings queries, keys and values into shared memory, in chunks of 128 bytes a row.
//
// Keys come by TMA where they can: a tile that is all visible, in pages that hold whole boxes.
// Other tiles are gathered row by row, with zeros for the keys that no query sees. A weight of zero
// would not do, since such values may be NaN.
#pragma once

#include "attention/cuda/arguments.cuh"
#include "core/warp.cuh"
#include "sm90/signal.cuh"
#include "sm90/tma.cuh"

namespace dropforge::attention::cuda {

constexpr int kChunkBytes = 128;
/// What a Signal counts for a stage that one warp fills.
constexpr int kLoadArrivals = 1 + kWarpSize;

/// In place of a row's number of pieces.
constexpr uint32_t kZeros = ~0U;

/// Where a row starts, in pieces of 16 bytes.
template <int kElementBytes>
__device__ __forceinline__ uint32_t pieces_before(const Heads& t, Place at, int head) {
  return at.outer == kNoPage ? kZeros : uint64_t(t.index(at, head)) / (16 / kElementBytes);
}

/// Copies kCount rows from `first` on, which is a multiple of 8. Each lane from `first_lane` on
/// names one in `own`.
template <int kChunks, int kElementBytes, int kCount = kWarpSize, int kRows>
__device__ __forceinline__ void gather_rows(sm90::Rows<kRows>* to, int first, const Heads& from,
                                            uint32_t own, int lane, int first_lane = 0) {
  constexpr int kAtOnce = std::min(kCount / 4, 4);
  const int piece = lane % 8;
  const int bytes_left = kElementBytes * from.width - 16 * piece;
  const uint4* start = static_cast<const uint4*>(from.data) + piece;
#pragma unroll
  for (int base = 0; base < kCount; base += 4 * kAtOnce) {
    if (kRows % kCount != 0 && first + base >= kRows) break;
    uint32_t rows[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      rows[i] = __shfl_sync(kAllLanes, own, first_lane + base + 4 * i + lane / 8);
#pragma unroll
    for (int i = 0; i < kAtOnce * kChunks; ++i) {
      const int row = i / kChunks;
      const int chunk = i % kChunks;
      uint4* target = &to[chunk].piece(4 * row + lane / 8, piece) + 8 * (first + base);
      sm90::gather(*target, start + rows[row] + 8 * chunk,
                   rows[row] == kZeros || bytes_left <= chunk * kChunkBytes);
    }
  }
}

/// Some `rows` of a tile. Those past the request's last become zeros.
template <int kChunks, int kCount = kWarpSize, int kRows, class Params, class Request>
__device__ __forceinline__ void gather_queries(sm90::Rows<kRows>* to, Range rows, const Params& p,
                                               const Heads& q, const Request& r, int kv_head,
                                               int first_row, int lane) {
#pragma unroll 1
  for (int first = rows.begin; first < rows.end; first += kCount) {
    const int row = first_row + first + lane;
    const Query query = p.query(r, kv_head, row);
    const Place at = row < p.rows(r) ? query.place : Place{kNoPage};
    gather_rows<kChunks, 2, kCount>(to, first, q, pieces_before<2>(q, at, query.head), lane);
  }
}

/// The tiles of kKeys that hold these keys.
template <int kKeys>
constexpr Range tiles_of(Range keys) {
  return keys.size() == 0 ? Range{} : Range{keys.begin / kKeys, (keys.end + kKeys - 1) / kKeys};
}

/// Where a tile's keys lie. Making one starts the look-ups, which can so overlap a wait for its
/// stage.
template <int kKeys, int kElementBytes = 2>
class KeyTile {
 public:
  __device__ __forceinline__ KeyTile(const Arguments& args, const Request& r, int kv_head, int tile,
                                     int lane)
      : requests_(args.p.requests),
        request_(r),
        first_(tile * kKeys),
        kv_head_(kv_head),
        lane_(lane) {
    const Range seen{requests_.visible(r, 0).begin, min(first_ + kKeys, r.keys)};
    box_ = __shfl_sync(kAllLanes, first_ >= seen.begin && first_ + kKeys == seen.end ? args.box : 0,
                       0);
    const auto page_of = [&](int key) {
      return key >= seen.begin && key < seen.end ? requests_.page_of(r, key) : kNoPage;
    };
    pages_[0] = page_of(first_ + lane * max(box_, 1));
    row_ = requests_.row_of(r, first_ + lane * box_);
    if (box_ != 0) return;
#pragma unroll
    for (int i = 1; i < kGroups; ++i) pages_[i] = page_of(first_ + i * kWarpSize + lane);
  }

  /// Brackets a stage's loads, of `bytes` in all.
  template <uint32_t kDepth, class Loads>
  __device__ __forceinline__ void fill(sm90::Signal<kDepth>& loaded, uint32_t turn, uint32_t bytes,
                                       Loads loads) const {
    if (sm90::elect_one()) loaded.arrive_expecting(turn, box_ != 0 ? bytes : 0);
    __syncwarp();
    loads(loaded.barrier(turn));
    __syncwarp();
    loaded.arrive_after_gathers(turn);
  }

  template <int kChunks>
  __device__ __forceinline__ void load(sm90::Rows<kKeys>* to, const sm90::TileMap& map,
                                       const Heads& from, uint64_t* barrier,
                                       sm90::Reuse reuse) const {
    if (box_ != 0) {
      return for_each_box<kChunks>(map, [&](int chunk, int row, const sm90::TileAt& at) {
        sm90::load_tile(to[chunk].pieces[row], at, barrier, reuse);
      });
    }
#pragma unroll 1
    for (int first = 0; first < kKeys; first += kWarpSize) {
      Place at{pages_[0], requests_.row_of(request_, first_ + first + lane_)};
#pragma unroll
      for (int i = 1; i < kGroups; ++i) at.outer = first == i * kWarpSize ? pages_[i] : at.outer;
      gather_rows<kChunks, kElementBytes>(to, first, from,
                                          pieces_before<kElementBytes>(from, at, kv_head_), lane_);
    }
  }

  /// Asks the L2 for what `load` is to fetch.
  template <int kChunks>
  __device__ __forceinline__ void hint(const sm90::TileMap& map) const {
    if (box_ != 0)
      for_each_box<kChunks>(map, [](int, int, const sm90::TileAt& at) { sm90::hint_tile(at); });
  }

 private:
  static constexpr int kGroups = (kKeys + kWarpSize - 1) / kWarpSize;

  /// TMA reads kNoPage, and columns past a head's, as zeros.
  template <int kChunks, class Copy>
  __device__ __forceinline__ void for_each_box(const sm90::TileMap& map, Copy copy) const {
#pragma unroll 1
    for (int i = 0, row = 0; row < kKeys; ++i, row += box_) {
      const Place at{__shfl_sync(kAllLanes, pages_[0], i), __shfl_sync(kAllLanes, row_, i)};
      if (sm90::elect_one()) {
#pragma unroll
        for (int c = 0; c < kChunks; ++c)
          copy(c, row, {map, c * (kChunkBytes / kElementBytes), at.row, kv_head_, at.outer});
      }
    }
  }

  const Requests& requests_;
  const Request& request_;
  int first_;
  int kv_head_;
  int lane_;
  int box_;                  ///< 0 if it is gathered
  int row_;                  ///< of each box
  int pages_[kGroups] = {};  ///< of each box, or of each key
};

}  // namespace dropforge::attention::cuda
