// The exact top-k of long rows. A block, or each block of a cluster, takes a stretch of a row's
// runs of eight keys.
//
// Rank the runs by their best keys, and equal ones by their order. The row's k best keys are all in
// its k best runs, since each of those has a key that beats all the keys of every other run. So:
//
//   sift     read the row once, keep each run's best merit, and select k runs by those
//   select   read these runs again, keep all their merits, and select k keys
//
// What a block keeps is thus bounded by the shapes alone, whatever the scores are. A row that is
// not much longer than k runs is not sifted. One for which shared memory is too small either way is
// read anew for each pass.

#include "attention/sparse/top_k/rank.h"
#include "attention/sparse/top_k/selector.cuh"
#include "core/launch.cuh"

namespace dropforge::sparse::cuda {
namespace {

// Runs that a thread has in flight. Selecting needs more registers for each.
constexpr int kSiftedAtOnce = 4;
constexpr int kSelectedAtOnce = 2;

/// The start of a block's shared memory.
union Fixed {
  Selector::Shared selector;
  char bytes[kFixedBytes];
};
static_assert(sizeof(Fixed) == kFixedBytes);

/// Merits in shared memory, by runs. The halves of every other four runs change places, so that
/// lanes with neighbouring runs meet no bank conflict.
struct Kept {
  uint4* halves;

  static __device__ unsigned front(unsigned run) { return 2 * run + run / 4 % 2; }

  __device__ Merits operator()(int run) const {
    const uint4 a = halves[front(run)], b = halves[front(run) ^ 1];
    return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
  }

  __device__ void set(int run, const Merits& m) const {
    halves[front(run)] = {m[0], m[1], m[2], m[3]};
    halves[front(run) ^ 1] = {m[4], m[5], m[6], m[7]};
  }

  /// Just the `i`th of all the merits.
  __device__ void set_merit(unsigned i, uint32_t merit) const {
    reinterpret_cast<uint32_t*>(halves)[i ^ (i / 32 % 2 * 4)] = merit;
  }
};

class Stretch {
 public:
  __device__ Stretch(const RankedRow& row, const LongRowPlan& plan, Team team, Selector& selector,
                     void* memory)
      : row_(row),
        plan_(plan),
        runs_(row),
        selector_(selector),
        kept_{static_cast<uint4*>(memory)} {
    const int share = plan.share(runs_.size());
    own_ = Range::within(runs_.size(), team.rank * share, (team.rank + 1) * share);
  }

  /// The whole team takes the same way.
  __device__ __forceinline__ void choose() {
    const int wanted = row_.wanted(), share = plan_.share(runs_.size());
    int most = most_sifted(wanted);
    bool sifts = plan_.repays_sifting(runs_.size(), wanted);
    if (share > plan_.capacity) {
      if (share > plan_.capacity * kRun || wanted > plan_.capacity) return select_from_memory();
      most = min(most, plan_.capacity);
      sifts = true;
    }
    select(sifts ? sift(most - wanted) : Candidates{false, own_.size(), Window::whole(wanted)});
  }

 private:
  /// The runs that may have winners.
  struct Candidates {
    bool sifted;  ///< If not, they are all the block's.
    int runs;
    Window window;
  };

  // Two lists follow the merits: of the block's runs, and of the places of kept merits.
  __device__ uint16_t* sifted() const {
    return reinterpret_cast<uint16_t*>(kept_.halves + 2 * plan_.capacity);
  }
  __device__ uint16_t* winners() const { return sifted() + plan_.capacity; }

  __device__ __forceinline__ int list_winners(Cut cut, int runs, uint16_t* list) const {
    const int count =
        selector_.for_each_winner(cut, runs, kept_, [&](int place, int i) { list[place] = i; });
    __syncthreads();
    return count;
  }

  __device__ __forceinline__ Candidates sift(int spare) {
    const Window window = Window::whole(row_.wanted());
    const int eights = ceil_div(own_.size(), kRun);
    const unsigned padding = own_.size() + threadIdx.x;
    if (padding < eights * kRun) kept_.set_merit(padding, kNoMerit);
    runs_.read<kSiftedAtOnce>(
        own_.size(), [&](int i) { return own_.begin + i; },
        [&](int i, const Run& run) {
          const uint32_t best = run.best();
          kept_.set_merit(i, best);
          selector_.count(window, best);
        });
    const Cut cut = selector_.find_cut(window, spare, eights, kept_);
    return {true, list_winners(cut, eights, sifted()), Window::from(cut.bar, row_.wanted())};
  }

  __device__ __forceinline__ void select(const Candidates& among) {
    const auto which = [&](int i) { return own_.begin + (among.sifted ? sifted()[i] : i); };
    runs_.read<kSelectedAtOnce>(among.runs, which, [&](int i, const Run& run) {
      const Merits merits = run.merits();
      kept_.set(i, merits);
      selector_.count(among.window, merits);
    });
    const Cut cut = selector_.find_cut(among.window, 0, among.runs, kept_);
    // By way of a list, so that all lanes have a key to look up and their stores are neighbours.
    const int count = list_winners(cut, among.runs, winners());
#pragma unroll 1
    for (int place = threadIdx.x; place < count; place += blockDim.x) {
      const int i = winners()[place];
      row_.choose(cut.first_place + place, runs_.key(which(i / kRun), i % kRun));
    }
  }

  __device__ __forceinline__ void select_from_memory() {
    const Window window = Window::whole(row_.wanted());
    const auto at = [&](int i) { return runs_.at(own_.begin + i).merits(); };
#pragma unroll 1
    for (int i = threadIdx.x; i < own_.size(); i += blockDim.x) selector_.count(window, at(i));
    const Cut cut = selector_.find_cut(window, 0, own_.size(), at);
    selector_.for_each_winner(cut, own_.size(), at, [&](int place, int i) {
      row_.choose(cut.first_place + place, runs_.key(own_.begin, i));
    });
  }

  const RankedRow& row_;
  const LongRowPlan& plan_;
  Runs runs_;
  Selector& selector_;
  Kept kept_;
  Range own_;  ///< of the runs
};

__global__ void __launch_bounds__(kMostThreads, 1)
    long_rows_kernel(const __grid_constant__ Ranking p, const __grid_constant__ LongRowPlan plan) {
  Fixed& fixed = sm90::dynamic_shared<Fixed>();
  const Team team(plan);
  Selector selector(fixed.selector, team);
  await_previous_kernel();
  const RankedRow row(p, team.row);
  row.finish(team.rank * blockDim.x + threadIdx.x, team.blocks * blockDim.x);
  if (row.wanted() == 0) return;
  Stretch(row, plan, team, selector, &fixed + 1).choose();
  team.leave();
}

}  // namespace

void launch_long_rows(const Ranking& p, const LongRowPlan& plan, Device device, Stream stream) {
  const DeviceFacts& card = device_facts(device.index);
  const unsigned blocks = plan.blocks;
  reserve_shared<long_rows_kernel>(most_shared_bytes(card), device);
  launch("sparse: the top-k kernel for long rows", long_rows_kernel,
         {dim3(p.rows * blocks), plan.threads, plan.shared_bytes, blocks}, card, stream, p, plan);
}

}  // namespace dropforge::sparse::cuda
