// Finds a block's tiles from the grouping, which the host never sees.
//
// Each run is cut into tiles of tokens, and a job is one of those with one tile of weight rows.
// Jobs that run together share their tokens, and an expert's weights. Every block works them out
// for itself, so there is no table in the workspace and no launch to write one.
#pragma once

#include <utility>

#include "core/launch.cuh"
#include "gemm/grouped/cuda/ring.cuh"

namespace dropforge::gemm::grouped {

template <class C>
class Scheduler {
 public:
  __device__ Scheduler(const Arguments& args, Shared<C>& shared)
      : args_(args), g_(args.g), shared_(shared) {}

  // By the whole block, with a barrier after each.

  __device__ __forceinline__ void clear() const {
    if (!sorts()) return;
    for (int e = threadIdx.x; e < g_.experts.count; e += kThreads) shared_.tally[e] = 0;
    if (const int past = g_.places + threadIdx.x; past < round_up(g_.places, kSweep)) {
      shared_.chosen[past] = kNoExpert;
    }
  }

  __device__ __forceinline__ void count() const {
    if (g_.runs_are_blocks()) return;
#pragma unroll 1
    for (int i = threadIdx.x; i < g_.runs; i += kThreads) {
      const Run run = g_.run(i);
      if (!sorts()) {
        shared_.tally[i] = run.end - run.begin;
        continue;
      }
      shared_.chosen[i] = run.expert;
      if (run.expert != kNoExpert) atomicAdd(&shared_.tally[run.expert], 1);
    }
  }

  /// By one warp.
  __device__ __forceinline__ void run(int lane) const {
    const int tiles = g_.runs_are_blocks() ? args_.most_tiles : add_up(lane);
    const int jobs = tiles * args_.row_tiles;
    const bool counted = C::kShape == kTall && args_.counter != nullptr;
    uint32_t n = 0;
#pragma unroll 1
    for (int job = blockIdx.x; job < jobs;) {
      // The other lanes look further on, so that a row of empty tiles is passed at once.
      const int tile =
          counted ? job / args_.by_row_tiles + lane : (job + lane * gridDim.x) / args_.by_row_tiles;
      const Run own = tile < tiles ? locate(tile) : Run{};
      const int empty = __clz(__brev(__ballot_sync(kAllLanes, own.begin < own.end)));
      if (empty == 0) {
        const auto first = [](int x) { return __shfl_sync(kAllLanes, x, 0); };
        n += post(n, {first(own.expert), first(own.begin), first(own.end)},
                  job % args_.by_row_tiles * C::kRows, lane);
      }
      job = counted ? draw(empty == 0 ? 0 : min(tile + empty, tiles) * args_.row_tiles, lane)
                    : job + max(empty, 1) * gridDim.x;
    }
    shared_.spent.wait_lap_before(n);
    if (lane == 0) shared_.tickets[n % kTickets].tokens = 0;
    shared_.posted.arrive(n);
    await_previous_kernel();  // Even an idle block must not end before that kernel.
  }

 private:
  static constexpr int kSweep = 8 * kWarpSize;

  __device__ bool sorts() const { return g_.kind == Grouping::Kind::kChoices; }

  /// The next job that no block has taken. Lane 0 knows that none is left before `least`.
  __device__ __forceinline__ int draw(int least, int lane) const {
    int job = 0;
    if (lane == 0) {
      if (least > 0) atomicMax(args_.counter, least - int(gridDim.x));
      job = gridDim.x + atomicAdd(args_.counter, 1);
    }
    return __shfl_sync(kAllLanes, job, 0);
  }

  /// Turns the tally's rows into running counts of tiles, and returns the last. Ranges that overlap
  /// may give more than the host allowed for, or wrap around; `locate` is safe with any numbers.
  __device__ __forceinline__ int add_up(int lane) const {
    const int experts = g_.experts.count;
    const int share = ceil_div(experts, kWarpSize) | 1;  // An odd one meets no bank conflict.
    const int end = min((lane + 1) * share, experts);
    const auto tiles_for = [](unsigned rows) { return (rows + C::kTokens - 1) / C::kTokens; };
    unsigned own = 0;
#pragma unroll 4
    for (int e = lane * share; e < end; ++e) own += tiles_for(shared_.tally[e]);
    const unsigned through = lane_prefix_sum(own, lane);
    unsigned before = through - own;
#pragma unroll 4
    for (int e = lane * share; e < end; ++e)
      before += tiles_for(std::exchange(shared_.tally[e], before));
    __syncwarp();
    return min(__shfl_sync(kAllLanes, through, kWarpSize - 1), unsigned(args_.most_tiles));
  }

  /// A tile's places. When sorting, they count only among the slots of its expert.
  __device__ __forceinline__ Run locate(int tile) const {
    int i = tile / args_.tiles_per_run;
    unsigned nth = tile % args_.tiles_per_run;
    if (!g_.runs_are_blocks()) {
      i = 0;
#pragma unroll 1
      for (int stride = 1 << (31 - __clz(g_.experts.count)); stride > 0; stride /= 2) {
        if (i + stride < g_.experts.count && shared_.tally[i + stride] <= unsigned(tile))
          i += stride;
      }
      nth = tile - shared_.tally[i];
    }
    const Run run = sorts() ? Run{i, 0, g_.places} : g_.run(i);
    const int begin = run.begin + std::min<int64_t>(int64_t{nth} * C::kTokens, run.end - run.begin);
    return {run.expert, begin, min(begin + C::kTokens, run.end)};
  }

  /// Writes ticket `n`, unless the places hold only padding.
  __device__ __forceinline__ bool post(uint32_t n, Run places, int row, int lane) const {
    auto& ticket = shared_.tickets[n % kTickets];
    shared_.spent.wait_lap_before(n);
    const int tokens =
        sorts() ? list_chosen(ticket, places, lane) : list_rows(ticket, places, lane);
    if (tokens == 0) return false;
    if (lane == 0) ticket.tokens = tokens, ticket.expert = places.expert, ticket.row = row;
    __syncwarp();
    shared_.posted.arrive(n);
    hint_rows(ticket, lane);
    if (n == 0) await_previous_kernel();
    price(ticket, lane);
    shared_.priced.arrive(n);
    return true;
  }

  __device__ __forceinline__ void list(Ticket<C::kTokens>& ticket, int token, int row) const {
    ticket.targets[token] = row;
    ticket.sources[token] = row / g_.top_k;
  }

  __device__ __forceinline__ int list_rows(Ticket<C::kTokens>& ticket, Run places, int lane) const {
    int tokens = 0;
#pragma unroll 1
    for (int first = places.begin; first < places.end; first += kWarpSize) {
      const int row = first + lane < places.end ? g_.row(places.expert, first + lane) : kNoRow;
      const uint32_t found = __ballot_sync(kAllLanes, row != kNoRow);
      if (row != kNoRow) list(ticket, tokens + __popc(found & ((1U << lane) - 1)), row);
      tokens += __popc(found);
    }
    return tokens;
  }

  /// A lane looks at 8 slots of each kSweep. Any order will do, as long as all blocks have the
  /// same.
  __device__ __forceinline__ int list_chosen(Ticket<C::kTokens>& ticket, Run places,
                                             int lane) const {
    static_assert(kMaxChosen / kWarpSize <= 64);
    uint64_t matches = 0;
#pragma unroll 1
    for (int sweep = 0; sweep * kSweep < g_.places; ++sweep) {
      const auto experts =
          reinterpret_cast<const Vector<int16_t, 8>*>(shared_.chosen)[sweep * kWarpSize + lane];
      uint32_t eight = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) eight |= uint32_t{experts.at[i] == places.expert} << i;
      matches |= uint64_t{eight} << 8 * sweep;
    }
    const int through = lane_prefix_sum(__popcll(matches), lane) - places.begin;
    for (int token = through - __popcll(matches); matches != 0 && token < C::kTokens; ++token) {
      const int bit = __ffsll(matches) - 1;
      if (token >= 0) list(ticket, token, bit / 8 * kSweep + lane * 8 + bit % 8);
      matches &= matches - 1;
    }
    return std::clamp(__shfl_sync(kAllLanes, through, kWarpSize - 1), 0, int{C::kTokens});
  }

  /// What a token's sums are multiplied by at the end.
  __device__ __forceinline__ void price(Ticket<C::kTokens>& ticket, int lane) const {
    constexpr bool kOneScale = C::kFp8 && C::kScaling == Scaling::kAtTheEnd;
    const int l = g_.batch(ticket.expert);
#pragma unroll 1
    for (int i = lane; i < ticket.tokens; i += kWarpSize) {
      const float scale =
          kOneScale ? args_.a_scales.at(l, ticket.sources[i], 0) : args_.p.a.factor(l);
      ticket.factors[i] = scale * g_.input_weight(ticket.targets[i]);
    }
  }

  /// Asks the L2 for what the consumers read of a tile's weight rows, besides the panels.
  __device__ __forceinline__ void hint_rows(const Ticket<C::kTokens>& ticket, int lane) const {
    const Params& p = args_.p;
    const int n = p.b.extent.rows;
    const int row =
        g_.weight_row(min(ticket.row + lane * (C::kRows / kWarpSize) + lane % 2, n - 1), n);
    if (p.b.peaks != nullptr) hint_l2(p.b.peaks + ticket.expert * round_up(n, kPanelRows) + row);
    if (p.bias.data != nullptr) {
      const int64_t at = p.bias.strides.at(ticket.expert, 0, row);
      with_elements(p.bias.data, p.bias.dtype, [&](auto* bias) { hint_l2(bias + at); });
    }
  }

  const Arguments& args_;
  const Grouping& g_;
  Shared<C>& shared_;
};

}  // namespace dropforge::gemm::grouped
