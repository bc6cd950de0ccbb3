// What the indexer's kernel keeps in shared memory, and how a warp brings it there.
//
// A key is a row of the product and a head a column, so junk in a key that no row sees reaches only
// scores that nobody stores. Tiles are therefore loaded whole, wherever a range ends.
#pragma once

#include "attention/sparse/indexer/schedule.cuh"
#include "core/elements.cuh"
#include "core/launch.cuh"
#include "sm90/signal.cuh"
#include "sm90/tma.cuh"

namespace dropforge::sparse::indexer {

constexpr int kChunkBytes = 128;
constexpr int kQuad = 4;  ///< lanes that hold a key's columns of a product

template <class Type, int kPanelColumns>
struct Config {
  using Element = Type;

  static constexpr int kBytes = sizeof(Element);
  static constexpr bool kFp8 = kBytes == 1;
  static constexpr int kChunks = kHeadSize * kBytes / kChunkBytes;
  static constexpr int kColumns = kPanelColumns;
  static constexpr int kOwnColumns = kColumns / kQuad;
};

/// wgmma deals a panel's columns to a quad's lanes in pairs. The heads of its rows, end to end, are
/// laid out so that each lane gets a run of them: lane t has those from t kOwnColumns on.
template <class C>
struct Panel {
  /// For each lane, padded so that the lanes read different banks.
  using Floats = float[kQuad][C::kOwnColumns + 4];

  static __device__ int lane_of(unsigned column) { return column / 2 % kQuad; }
  static __device__ int place_in_lane(unsigned column) { return column / 8 * 2 + column % 2; }
};

/// Those of a pass.
template <class C>
struct Queries {
  sm90::Rows<C::kColumns> panels[kMostPanels][C::kChunks];
  typename Panel<C>::Floats weights[kMostPanels];
  typename Panel<C>::Floats lse[kMostPanels];
};

/// What there is to a key besides its elements.
struct alignas(8) KeyNote {
  float scale;
  int exists;
};

/// An element of a matrix, if it has one there. Only a conversion waits for the load.
__device__ __forceinline__ void fetch_float(float& to, const Heads& from, int row, int column,
                                            bool exists, float absent) {
  if (!exists || from.data == nullptr) {
    to = absent;
  } else if (from.dtype == DType::kFloat32) {
    sm90::gather(to, static_cast<const float*>(from.data) + from.index({0, row}, column));
  } else {
    to = widen(static_cast<const uint16_t*>(from.data)[from.index({0, row}, column)], from.dtype);
  }
}

__device__ __forceinline__ const char* pointer_of_lane(const char* own, int lane) {
  return reinterpret_cast<const char*>(
      __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(own), lane));
}

/// Copies 32 rows of `bytes` from `first` on, and pads them with zeros. Each lane names one, or
/// asks for zeros with a null pointer.
template <int kChunks, int kRows>
__device__ __forceinline__ void gather_rows(sm90::Rows<kRows> (&to)[kChunks], int first,
                                            const char* own, int bytes, int lane) {
#pragma unroll 4
  for (int base = 0; base < kWarpSize; base += 4) {
    const int row = base + lane / 8;
    const char* from = pointer_of_lane(own, row);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const int byte = chunk * kChunkBytes + lane % 8 * 16;
      sm90::gather(to[chunk].piece(first + row, lane % 8), from + byte,
                   from == nullptr || byte >= bytes);
    }
  }
}

/// The same for whole chunks that are aligned to only 4 bytes. It leaves a null row as it was.
template <int kRows>
__device__ __forceinline__ void gather_rows_by_words(sm90::Rows<kRows>& to, int first,
                                                     const char* own, int lane) {
#pragma unroll 8
  for (int row = 0; row < kWarpSize; ++row) {
    const char* from = pointer_of_lane(own, row);
    if (from != nullptr)
      sm90::gather((&to.piece(first + row, lane / 4).x)[lane % 4], from + 4 * lane);
  }
}

/// 32 columns of a pass's panels, from `first` on. Padding has the weight 0.
template <class C>
__device__ __forceinline__ void gather_queries(Queries<C>& to, const Plan& plan, const Pass& pass,
                                               unsigned first, int lane) {
  const Scoring& p = plan.p;
  const int panel = first / C::kColumns;
  const int column = first % C::kColumns + lane;
  const int owner = Panel<C>::lane_of(column);
  const int place = Panel<C>::place_in_lane(column);
  const int in_pass = panel * C::kColumns + owner * C::kOwnColumns + place;
  const int row = pass.first_row + (in_pass >> plan.head_bits);
  const int head = in_pass & ((1 << plan.head_bits) - 1);
  const bool exists = row < pass.first_row + pass.row_count && head < p.q.heads;
  const char* q = static_cast<const char*>(p.q.data) + p.q.index({0, row}, head) * C::kBytes;
  gather_rows(to.panels[panel], first % C::kColumns, exists ? q : nullptr, p.q.width * C::kBytes,
              lane);
  fetch_float(to.weights[panel][owner][place], p.weights, row, head, exists, exists ? 1.0F : 0.0F);
  if constexpr (!C::kFp8) fetch_float(to.lse[panel][owner][place], p.lse, row, head, exists, 0.0F);
}

/// A request's pages, in the order of its keys.
class PageList {
 public:
  __device__ __forceinline__ PageList(const Scoring& p, int request) : p_(p) {
    const Integers& table = p.pages.table;
    if (request < 0) return;
    pages_ = {table.values.address(request * table.strides[0]), table.strides[1],
              table.values.dtype};
  }

  /// It has no branch, so that look-ups in a row share one trip to memory.
  __device__ __forceinline__ Place place_of(int key) const {
    key = min(key, p_.keys - 1);
    const int nth = key / p_.k.page_size;
    const uint64_t page = pages_.at(nth, p_.pages.page_size == 0 ? nth : kNoPage);
    return {page < unsigned(p_.k.heads.outer) ? int(page) : kNoPage, key % p_.k.page_size};
  }

  /// Asks the L2 for the entries of some tiles. Each thread takes a sector.
  __device__ __forceinline__ void hint(Range tiles, int thread) const {
    constexpr int kEntries = 8;
    const int nth = tiles.begin * kTileKeys / p_.k.page_size + kEntries * thread;
    const int last = (min(tiles.end * kTileKeys, p_.keys) - 1) / p_.k.page_size;
    if (pages_.data != nullptr && nth <= last) hint_l2(pages_.address(nth));
  }

 private:
  const Scoring& p_;
  Indices pages_;  ///< absent without a table, or a row of it
};

/// Where a tile's keys lie. Making one starts the look-ups, which can so overlap a wait for its
/// stage. A lane has one key of each half.
template <class C>
class KeyTile {
 public:
  using Stage = sm90::Rows<kTileKeys>[C::kChunks];

  /// What a Signal counts for a stage.
  static constexpr int kArrivals = 1 + kWarpSize;

  __device__ __forceinline__ KeyTile(const Plan& plan, const PageList& pages, int tile, int lane)
      : plan_(plan),
        lane_(lane),
        places_{pages.place_of(tile * kTileKeys + lane),
                pages.place_of(tile * kTileKeys + kWarpSize + lane)} {}

  template <uint32_t kDepth>
  __device__ __forceinline__ void load(Stage& to, KeyNote (&notes)[kTileKeys],
                                       const sm90::TileMap& map, sm90::Signal<kDepth>& loaded,
                                       uint32_t turn) const {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const Place at = places_[half];
      KeyNote& note = notes[half * kWarpSize + lane_];
      note.exists = at.outer != kNoPage;
      fetch_float(note.scale, plan_.p.k_scales, at.outer, at.row, at.outer != kNoPage, 1.0F);
    }
    __syncwarp();
    if (sm90::elect_one()) loaded.arrive_expecting(turn, plan_.box != 0 ? sizeof(to) : 0);
    __syncwarp();
    plan_.box != 0 ? copy_boxes(to, map, loaded.barrier(turn)) : gather(to);
    __syncwarp();
    loaded.arrive_after_gathers(turn);
  }

 private:
  static constexpr int kHalves = kTileKeys / kWarpSize;

  __device__ Place place_in_half_of(int key) const {
    return key < kWarpSize ? Place{places_[0]} : Place{places_[1]};
  }

  /// TMA reads kNoPage, and columns past a head's, as zeros.
  __device__ __forceinline__ void copy_boxes(Stage& to, const sm90::TileMap& map,
                                             uint64_t* barrier) const {
    const sm90::Reuse reuse = plan_.reads_once ? sm90::Reuse::kNever : sm90::Reuse::kLikely;
#pragma unroll 1
    for (int key = 0; key < kTileKeys; key += plan_.box) {
      const Place own = place_in_half_of(key);
      const Place at{__shfl_sync(kAllLanes, own.outer, key), __shfl_sync(kAllLanes, own.row, key)};
      if (sm90::elect_one()) {
#pragma unroll
        for (int c = 0; c < C::kChunks; ++c) {
          sm90::load_tile(to[c].pieces[key],
                          {map, c * kChunkBytes / C::kBytes, at.row, 0, at.outer}, barrier, reuse);
        }
      }
    }
  }

  __device__ __forceinline__ void gather(Stage& to) const {
    const Heads& k = plan_.p.k.heads;
#pragma unroll 1
    for (int key = 0; key < kTileKeys; key += kWarpSize) {
      const Place at = place_in_half_of(key);
      const char* own = at.outer == kNoPage
                            ? nullptr
                            : static_cast<const char*>(k.data) + k.index(at, 0) * C::kBytes;
      if (C::kFp8 && !plan_.keys_in_pieces) {
        gather_rows_by_words(to[0], key, own, lane_);
      } else {
        gather_rows(to, key, own, k.width * C::kBytes, lane_);
      }
    }
  }

  const Plan& plan_;
  int lane_;
  Place places_[kHalves];
};

}  // namespace dropforge::sparse::indexer
