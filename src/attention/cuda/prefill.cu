// Attention for many queries. A tile's rows are a key head's: its whole group of heads for each
// token, so they share every key whatever the ratio.
//
//   consumer warpgroups   64 rows each: scores, softmax, and the sums of values
//   the next warp         draws the block's tickets
//   three more            fill a ring each: of keys, of values and of queries
//
// The softmax hides twice. A warpgroup starts the next scores and the last values together, and
// exponentiates while the second product runs. And warpgroups start their products in turn.

#include "attention/cuda/products.cuh"
#include "attention/cuda/results.cuh"
#include "attention/cuda/tickets.cuh"

namespace dropforge::attention::cuda {
namespace {

using sm90::kWarpgroupSize;

template <class Type, Width kWidth>
struct Config {
  using Element = Type;

  static constexpr int kRows = tile_of(Kernel::kPrefill, kWidth).rows;
  static constexpr int kKeys = tile_of(Kernel::kPrefill, kWidth).keys;
  static constexpr int kKeyChunks = key_columns(kWidth) / 64;
  static constexpr int kValueColumns = value_columns(kWidth);
  static constexpr int kGroups = kRows / 64;
  static constexpr int kConsumers = kGroups * kWarpgroupSize;
  static constexpr int kThreads = kConsumers + kWarpgroupSize;
  static constexpr int kConsumerRegisters = kGroups == 2 ? 232 : 160;
  static constexpr int kOtherRegisters = kGroups == 2 ? 40 : 32;
  /// Three warpgroups hide one another well enough, and lack the registers for two tiles' weights.
  static constexpr bool kOverlaps = kGroups == 2;
  static constexpr uint32_t kDepth = kWidth == Width::k64 ? 4 : 2;
  static constexpr uint32_t kQueryDepth = kWidth <= Width::k128 ? 2 : 1;
};

template <int kChunks, int kRows, uint32_t kDepth>
struct Ring {
  using Stage = sm90::Rows<kRows>[kChunks];

  struct Signals {
    sm90::Signal<kDepth> loaded;
    sm90::Signal<kDepth> released;
  };

  Stage stages[kDepth];

  __device__ Stage& operator[](uint32_t turn) { return stages[turn % kDepth]; }
};

template <class C>
struct Shared {
  static constexpr uint32_t kTickets = kDealtRounds;

  Ring<C::kKeyChunks, C::kRows, C::kQueryDepth> q;
  Ring<C::kKeyChunks, C::kKeys, C::kDepth> k;
  Ring<C::kValueColumns / 64, C::kKeys, C::kDepth> v;
  typename decltype(q)::Signals q_is;
  typename decltype(k)::Signals k_is;
  typename decltype(v)::Signals v_is;
  Ticket tickets[kTickets];
  sm90::Signal<kTickets> posted;
  sm90::Signal<kTickets> spent;

  __device__ void init(int lane) {
    q_is.loaded.init(lane, kWarpSize);
    k_is.loaded.init(lane, kLoadArrivals);
    v_is.loaded.init(lane, kLoadArrivals);
    q_is.released.init(lane, C::kConsumers);
    k_is.released.init(lane, C::kConsumers);
    v_is.released.init(lane, C::kConsumers);
    posted.init(lane, 1);
    spent.init(lane, C::kConsumers + 3 * kWarpSize);
  }

  /// Calls body(ticket, its tiles of keys, its number) for each of the block's.
  template <class Body>
  __device__ __forceinline__ void for_each_ticket(Body body) {
    for (uint32_t n = 0;; ++n) {
      posted.wait(n);
      const Ticket& ticket = tickets[n % kTickets];
      const auto uniform = [](int x) { return __shfl_sync(kAllLanes, x, 0); };
      if (uniform(ticket.request.queries) == 0) return;
      body(ticket, Range{uniform(ticket.tiles.begin), uniform(ticket.tiles.end)}, n);
      spent.arrive(n);
    }
  }
};

template <class C>
__device__ __forceinline__ void post_tickets(const Arguments& args, Shared<C>& shared, int lane) {
  TicketOffice<C::kRows, C::kKeys> office(args, lane);
  for (uint32_t n = 0;; ++n) {
    shared.spent.wait_lap_before(n);
    const Ticket ticket = office.draw(n);
    if (lane == 0) {
      shared.tickets[n % Shared<C>::kTickets] = ticket;
      shared.posted.arrive(n);
    }
    if (ticket.request.queries == 0) return;
  }
}

template <class C>
__device__ __forceinline__ void load_queries(const Params& p, Shared<C>& shared, int lane) {
  shared.for_each_ticket([&](const Ticket& ticket, Range /*tiles*/, uint32_t n) {
    shared.q_is.released.wait_lap_before(n);
    gather_queries<C::kKeyChunks>(shared.q[n], {0, C::kRows}, p, p.q, ticket.request,
                                  ticket.kv_head, ticket.first_row, lane);
    shared.q_is.loaded.arrive_after_gathers(n);
  });
}

template <class C, int kChunks>
__device__ __forceinline__ void load_ring(const Arguments& args, Shared<C>& shared,
                                          Ring<kChunks, C::kKeys, C::kDepth>& ring, auto& signals,
                                          const sm90::TileMap& map, const Heads& from, int lane) {
  uint32_t turn = 0;
  shared.for_each_ticket([&](const Ticket& ticket, Range tiles, uint32_t /*n*/) {
    const int kv_head = __shfl_sync(kAllLanes, ticket.kv_head, 0);
#pragma unroll 1
    for (int tile = tiles.begin; tile < tiles.end; ++tile, ++turn) {
      const KeyTile<C::kKeys> keys(args, ticket.request, kv_head, tile, lane);
      signals.released.wait_lap_before(turn);
      keys.fill(signals.loaded, turn, sizeof(ring[0]), [&](uint64_t* barrier) {
        keys.template load<kChunks>(ring[turn], map, from, barrier, sm90::Reuse::kLikely);
      });
    }
  });
}

template <class C>
class Consumer {
 public:
  __device__ Consumer(const Arguments& args, Shared<C>& shared, int group, int thread)
      : p_(args.p), shared_(shared), group_(group), thread_(thread) {}

  __device__ __forceinline__ void run() {
    if (group_ == C::kGroups - 1) pass_turn();
    shared_.for_each_ticket([&](const Ticket& ticket, Range tiles, uint32_t n) {
      const int lane = thread_ % kWarpSize;
      const auto row = [&] {
        return ticket.first_row + group_ * 64 + thread_ / kWarpSize * 16 + lane / 4;
      };
      Softmax softmax(p_, ticket.request, ticket.kv_head, row(), lane);
      ValueSums<C::kValueColumns> sums;
      shared_.q_is.loaded.wait(n);
      if (tiles.size() == 0) {
        shared_.q_is.released.arrive(n);
      } else {
        attend(softmax, sums, tiles, n);
      }
      const float scale = p_.value_scale(ticket.request, ticket.kv_head);
      const auto whole = [&](int i) {
        return Row<Element>::whole(p_, ticket.request, ticket.kv_head, row() + 8 * i,
                                   softmax.total(i), scale, lane % 4 == 0);
      };
      const Row<Element> rows[] = {whole(0), whole(1)};
      sums.store(rows, 0, lane);
    });
    if (group_ == 0) await_turn();
  }

 private:
  using Element = typename C::Element;

  __device__ void await_turn() const { sync_threads<2 * kWarpgroupSize>(1 + group_); }
  __device__ void pass_turn() const {
    pass_threads<2 * kWarpgroupSize>(1 + (group_ + 1) % C::kGroups);
  }

  __device__ __forceinline__ void attend(Softmax& softmax, ValueSums<C::kValueColumns>& sums,
                                         Range tiles, uint32_t n) {
    float scores[C::kKeys / 2] = {};
    uint32_t weights[C::kKeys / 4];
    const auto start_keys = [&](uint32_t turn) {
      start_scores<Element>(scores, shared_.q[n], group_ * 64, shared_.k[turn]);
    };
    const auto start_values = [&] {
      sums.template start_adding<Element>(weights, shared_.v[turn_]);
    };
    const auto end_values = [&] {
      sm90::wgmma_wait<0>(weights);
      sums.pin();
      shared_.v_is.released.arrive(turn_++);
    };

    shared_.k_is.loaded.wait(turn_);
    start_keys(turn_);
    sm90::wgmma_wait<0>(scores);
    shared_.k_is.released.arrive(turn_);
    softmax.absorb(scores, tiles.begin * C::kKeys);
    sm90::to_operand<Element>(scores, weights);
    shared_.v_is.loaded.wait(turn_);
#pragma unroll 1
    for (int tile = tiles.begin + 1; tile < tiles.end; ++tile) {
      shared_.k_is.loaded.wait(turn_ + 1);
      await_turn();
      start_keys(turn_ + 1);
      start_values();
      pass_turn();
      sm90::wgmma_wait<1>(scores);
      shared_.k_is.released.arrive(turn_ + 1);
      if (!C::kOverlaps) end_values();
      const float2 factors = softmax.absorb(scores, tile * C::kKeys);
      sm90::pin(scores);
      // This wait's branch also keeps ptxas from waiting for the product before the exponentials.
      shared_.v_is.loaded.wait(turn_ + (C::kOverlaps ? 1 : 0));
      if (C::kOverlaps) end_values();
      sm90::to_operand<Element>(scores, weights);
      sums.rescale(factors);
    }
    shared_.q_is.released.arrive(n);
    start_values();
    end_values();
  }

  const Params& p_;
  Shared<C>& shared_;
  int group_;
  int thread_;
  uint32_t turn_ = 0;  ///< of the next values
};

template <class C>
__global__ void __launch_bounds__(C::kThreads, 1)
    prefill_kernel(const __grid_constant__ Arguments args) {
  Shared<C>& shared = sm90::dynamic_shared<Shared<C>>();
  const int warp = uniform_warp();
  const int lane = threadIdx.x % kWarpSize;
  if (warp == 0) shared.init(lane);
  __syncwarp();
  sm90::publish_tiles();
  __syncthreads();
  await_previous_kernel();

  const int role = warp - C::kConsumers / kWarpSize;
  if (role < 0) {
    sm90::take_registers<C::kConsumerRegisters>();
    return Consumer<C>(args, shared, warp / 4,
                       __shfl_sync(kAllLanes, threadIdx.x, lane) % kWarpgroupSize)
        .run();
  }
  sm90::give_up_registers<C::kOtherRegisters>();
  if (role == 0) post_tickets(args, shared, lane);
  if (role == 3) load_queries(args.p, shared, lane);
  if (role == 1) load_ring(args, shared, shared.k, shared.k_is, args.keys, args.p.k, lane);
  if (role == 2) load_ring(args, shared, shared.v, shared.v_is, args.second, args.p.v, lane);
}

template <class Element, Width kWidth>
void launch_instance(const Launch& to) {
  using C = Config<Element, kWidth>;
  launch_hopper<prefill_kernel<C>, Shared<C>>("attention: the prefill kernel",
                                              {dim3(to.plan.blocks), C::kThreads}, to,
                                              arguments_for(to.plan));
}

}  // namespace

void launch_prefill(const Launch& to) {
  if (to.plan.counter != nullptr) {
    check_cuda(cudaMemsetAsync(to.plan.counter, 0, sizeof(int), to.stream),
               "attention: zeroing the counter");
  }
  with_element(to, [&]<class Element>() {
    switch (to.plan.width) {
      case Width::k64: return launch_instance<Element, Width::k64>(to);
      case Width::k128: return launch_instance<Element, Width::k128>(to);
      case Width::k192: return launch_instance<Element, Width::k192>(to);
      default: return launch_instance<Element, Width::k256>(to);
    }
  });
}

}  // namespace dropforge::attention::cuda
