// Sparse attention over long runs of keys for many tokens, such as NSA's blocks. Taken token by
// token, that is bound by the L2. So neighbouring units sit in one block, which fetches a tile once
// for all of them that want it.
//
//   warps 0 to 10  have a seat each, and attend to the tiles that are theirs
//   warp 11        merges the seats' lists, a lane to each, and fills a ring of stages by TMA
//
// The lowest slot that any seat wants next goes first. Rising lists then share all that they can,
// and any list is taken in its own order, so a token's bits do not depend on its neighbours.

#include "attention/cuda/slices.cuh"
#include "attention/sparse/cuda/launch.cuh"
#include "attention/sparse/cuda/results.cuh"
#include "attention/sparse/cuda/stages.cuh"

namespace dropforge::sparse::cuda {
namespace {

constexpr int kColumns = value_columns(Width::k128);
constexpr int kChunks = kColumns / 64;
constexpr uint32_t kDepth = 11;
static_assert(kThreads == (kSeats + 1) * kWarpSize && kRunTile == attention::cuda::kSlice);

struct Maps {
  sm90::TileMap keys, values;
};

struct Stage {
  sm90::Rows<kRunTile> keys[kChunks], values[kChunks];
};

/// What a stage is to one seat.
struct alignas(2) Ticket {
  uint8_t keys;  ///< from the tile's first on
  bool closes;   ///< the units of all seats
};

struct Shared {
  Stage stages[kDepth];
  float sums[kSeats][8][kColumns + 8];  ///< half a unit's rows, padded to spread over the banks
  Ticket tickets[kDepth][kWarpSize];
  sm90::Signal<kDepth> loaded, released;
};

/// Calls body(unit) for a seat's units. The last may be past the plan's.
__device__ __forceinline__ void for_each_unit(const Plan& plan, int seat, auto body) {
#pragma unroll 1
  for (int first = blockIdx.x * kSeats; first < plan.units; first += plan.clusters * kSeats)
    body(first + seat);
}

/// A lane's place in its seat's list.
class Cursor {
 public:
  static constexpr int kEnd = INT_MAX;

  __device__ __forceinline__ Cursor(const Plan& plan, int i, bool seated) {
    if (!seated) return;
    const Unit unit = plan.unit(i);
    kv_head_ = unit.kv_head;
    list_ = KeyList(plan.params.sources[0], unit.token, unit.kv_head);
    take(0);
  }

  __device__ int slot() const { return run_.size() > 0 ? run_.begin : kEnd; }
  __device__ int kv_head() const { return kv_head_; }

  /// Moves on by up to `most` neighbouring slots, and returns how many.
  __device__ __forceinline__ int take(int most) {
    const int keys = min(run_.size(), most);
    run_.begin += keys;
    while (run_.size() == 0 && next_ < list_.runs()) run_ = list_.run(next_++);
    return keys;
  }

 private:
  KeyList list_;
  Range run_;
  int next_ = 0;
  int kv_head_ = 0;
};

__device__ __forceinline__ void fill(const Plan& plan, const Maps& maps, Shared& shared, int lane) {
  const Cache& cache = plan.params.sources[0].k;
  uint32_t turn = 0;
  for_each_unit(plan, lane, [&](int unit) {
    Cursor cursor(plan, unit, lane < kSeats && unit < plan.units);
    int slot = __reduce_min_sync(kAllLanes, cursor.slot());
#pragma unroll 1
    do {
      // If no seat has a key, a tile that TMA clips to nothing closes their units.
      const Place at = cache.place(slot);
      const bool wants = cursor.slot() == slot;
      const int kv_head = __reduce_max_sync(kAllLanes, wants ? cursor.kv_head() : 0);
      const bool served = wants && cursor.kv_head() == kv_head;
      const int keys = served ? cursor.take(min(cache.heads.rows - at.row, kRunTile)) : 0;
      slot = __reduce_min_sync(kAllLanes, cursor.slot());

      Stage& stage = shared.stages[turn % kDepth];
      shared.released.wait_lap_before(turn);
      if (sm90::elect_one()) {
        uint64_t* barrier = shared.loaded.barrier(turn);
        shared.loaded.arrive_expecting(turn, sizeof(stage));
#pragma unroll
        for (int i = 0; i < kChunks; ++i) {
          sm90::load_tile(stage.keys[i], {maps.keys, 64 * i, at.row, kv_head, at.outer}, barrier);
          sm90::load_tile(stage.values[i], {maps.values, 64 * i, at.row, kv_head, at.outer},
                          barrier);
        }
      }
      shared.tickets[turn % kDepth][lane] = {static_cast<uint8_t>(keys), slot == Cursor::kEnd};
      shared.loaded.arrive(turn++);
    } while (slot != Cursor::kEnd);
  });
}

template <class Element>
class Seat {
 public:
  __device__ Seat(const Plan& plan, Shared& shared, int seat, int lane)
      : plan_(plan), shared_(shared), seat_(seat), lane_(lane) {}

  __device__ __forceinline__ void run(int i) {
    const Params& p = plan_.params;
    const Unit unit = plan_.unit(min(i, plan_.units - 1));
    Products products(p, unit.token, unit.kv_head, unit.first_row + lane_ / 4, 0, lane_);
    hint(unit, i + plan_.clusters * kSeats);
    Softmax softmax(p, lane_);
#pragma unroll 1
    for (bool closed = false; !closed; ++turn_) {
      Stage& stage = shared_.stages[turn_ % kDepth];
      shared_.loaded.wait(turn_);
      const Ticket ticket = shared_.tickets[turn_ % kDepth][seat_];
      if (__any_sync(kAllLanes, ticket.keys > 0)) {
        float scores[kRunTile / 2];
        products.score(scores, stage.keys, 0);
        const float2 factors = softmax.absorb(scores, ~0U >> (kRunTile - ticket.keys));
        products.add_values(scores, factors, stage.values, 0, ticket.keys);
      }
      closed = __any_sync(kAllLanes, ticket.closes);
      shared_.released.arrive(turn_);
    }
    if (i >= plan_.units) return;
    store<0>(plan_.unit(i), products, softmax);
    store<1>(plan_.unit(i), products, softmax);
  }

 private:
  using Products = attention::cuda::Slices<Element, false, kColumns, kColumns, 1>;

  /// What this unit's end and the next one's start read.
  __device__ __forceinline__ void hint(const Unit& unit, int next) const {
    const Params& p = plan_.params;
    hint_rows(plan_, unit, p.gate, lane_);
    if (p.accumulate) hint_rows(plan_, unit, p.out, lane_);
    if (next < plan_.units) hint_rows(plan_, plan_.unit(next), p.q, lane_);
  }

  /// The upper or the lower eight rows.
  template <int kHalf>
  __device__ __forceinline__ void store(const Unit& unit, const Products& products,
                                        const Softmax& softmax) const {
    auto& sums = shared_.sums[seat_];
    const Total own = softmax.total(kHalf);
    products.template spill<kHalf>(sums[lane_ / 4]);
    __syncwarp();
#pragma unroll 1
    for (int row = 0; row < min(plan_.rows_of(unit) - 8 * kHalf, 8); ++row) {
      const Total total{__shfl_sync(kAllLanes, own.peak, 4 * row),
                        __shfl_sync(kAllLanes, own.sum, 4 * row)};
      const float4 runs[] = {reinterpret_cast<const float4*>(sums[row])[lane_]};
      store_row<Element>(plan_.params, unit, 8 * kHalf + row, total, runs, lane_);
    }
    __syncwarp();
  }

  const Plan& plan_;
  Shared& shared_;
  int seat_;
  int lane_;
  uint32_t turn_ = 0;
};

template <class Element>
__global__ void __launch_bounds__(kThreads, 1)
    runs_kernel(const __grid_constant__ Maps maps, const __grid_constant__ Plan plan) {
  Shared& shared = sm90::dynamic_shared<Shared>();
  const int warp = uniform_warp();
  const int lane = threadIdx.x % kWarpSize;
  if (warp == 0) {
    shared.loaded.init(lane, 1 + kWarpSize);
    shared.released.init(lane, kSeats * kWarpSize);
  }
  __syncwarp();
  sm90::publish_tiles();
  __syncthreads();
  await_previous_kernel();

  if (warp == kSeats) return fill(plan, maps, shared, lane);
  Seat<Element> seat(plan, shared, warp, lane);
  for_each_unit(plan, warp, [&](int unit) { seat.run(unit); });
}

template <class Element>
void launch_instance(const Launch& to) {
  using attention::cuda::map_cache;
  const Source& s = to.plan.params.sources[0];
  const Maps maps{map_cache(s.k.heads, kRunTile), map_cache(s.v.heads, kRunTile)};
  launch_hopper<runs_kernel<Element>, Shared>("sparse: the runs kernel", launch_shape(to.plan), to,
                                              maps, to.plan);
}

}  // namespace

void launch_runs(const Launch& to) {
  to.plan.params.q.dtype == DType::kBFloat16 ? launch_instance<bf16>(to)
                                             : launch_instance<fp16>(to);
}

}  // namespace dropforge::sparse::cuda
