// The exact top-k by radix selection. A block takes a row, and each warp a stretch of it.
//
// Up to three passes count a digit of the merits that match the digits found so far, which narrows
// down the cut. One more counts each stretch's keys above the cut and at it, and the last writes
// them in order. No pass holds candidates, so no distribution of scores can overflow anything.

#include "attention/sparse/top_k/rank.h"
#include "core/launch.cuh"
#include "core/warp.cuh"

namespace dropforge::sparse::cuda {
namespace {

constexpr int kWarps = kWarpSize;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kDigitBits = 11;
constexpr int kBins = 1 << kDigitBits;
constexpr int kInFlight = 8;  ///< loads of a lane

/// The merits whose bits under `mask` are `bits`. All above them are chosen, and `room` of them.
struct Cut {
  uint32_t bits;
  uint32_t mask;
  int room;
  bool whole;  ///< There is room for them all, so no further digit matters.

  [[nodiscard]] __device__ bool is_above(uint32_t merit) const { return (merit & mask) > bits; }
  [[nodiscard]] __device__ bool is_at(uint32_t merit) const { return (merit & mask) == bits; }
};

struct Shared {
  int bins[kBins];
  int of_warp[kWarps];
  Cut cut;
};

class Selector {
 public:
  __device__ Selector(const RankedRow& row, Shared& shared)
      : row_(row), shared_(shared), warp_(uniform_warp()), lane_(threadIdx.x % kWarpSize) {
    const int stretch = ceil_div(row.size(), kThreads) * kWarpSize;
    keys_ = Range::within(row.size(), warp_ * stretch, (warp_ + 1) * stretch);
  }

  __device__ Cut find_cut() const {
    Cut cut{0, 0, row_.wanted(), row_.wanted() == row_.size()};
    for (int top = 32; top > 0 && !cut.whole; top -= kDigitBits) {
      cut = narrowed(cut, max(top - kDigitBits, 0));
    }
    return cut;
  }

  __device__ void write(Cut cut) const {
    int above = 0, at = 0;
    sweep([&](int /*key*/, bool exists, uint32_t merit) {
      above += exists && cut.is_above(merit);
      at += exists && cut.is_at(merit);
    });
    // From here on, they count the keys before the 32 that the warp is looking at.
    above = __shfl_sync(kAllLanes, sum_before(above), 0);
    at = __shfl_sync(kAllLanes, sum_before(at), 0);
    const unsigned earlier = (1U << lane_) - 1;
    sweep([&](int key, bool exists, uint32_t merit) {
      const unsigned aboves = __ballot_sync(kAllLanes, exists && cut.is_above(merit));
      const unsigned ats = __ballot_sync(kAllLanes, exists && cut.is_at(merit));
      const int ties = at + __popc(ats & earlier);
      if ((aboves | (ties < cut.room ? ats : 0)) >> lane_ & 1) {
        row_.choose(above + __popc(aboves & earlier) + min(ties, cut.room), key);
      }
      above += __popc(aboves);
      at += __popc(ats);
    });
  }

 private:
  /// Calls use(key, whether it exists, its merit) in all lanes, for the warp's keys in rising
  /// order.
  template <class Use>
  __device__ void sweep(Use use) const {
    for (int first = keys_.begin; first < keys_.end; first += kInFlight * kWarpSize) {
      const auto key = [&](int i) { return first + i * kWarpSize + lane_; };
      uint32_t merits[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) merits[i] = row_.merit(min(key(i), keys_.end - 1));
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) use(key(i), key(i) < keys_.end, merits[i]);
    }
  }

  /// The sum over the block's earlier threads.
  __device__ int sum_before(int x) const {
    const int in_warp = lane_prefix_sum(x, lane_);
    if (lane_ == kWarpSize - 1) shared_.of_warp[warp_] = in_warp;
    __syncthreads();
    const int warps = __reduce_add_sync(kAllLanes, lane_ < warp_ ? shared_.of_warp[lane_] : 0);
    __syncthreads();
    return warps + in_warp - x;
  }

  /// By the digit that starts at bit `shift`. The last one repeats a bit that the cut already has.
  __device__ Cut narrowed(Cut cut, int shift) const {
    constexpr int kEach = kBins / kThreads;
    const int highest = kBins - 1 - kEach * threadIdx.x;
    for (int i = 0; i < kEach; ++i) shared_.bins[highest - i] = 0;
    __syncthreads();
    sweep([&](int /*key*/, bool exists, uint32_t merit) {
      if (exists && cut.is_at(merit)) atomicAdd(&shared_.bins[(merit >> shift) % kBins], 1);
    });
    __syncthreads();

    int own = 0;
    for (int i = 0; i < kEach; ++i) own += shared_.bins[highest - i];
    int room = cut.room - sum_before(own);
    for (int i = 0; i < kEach; ++i) {
      const int count = shared_.bins[highest - i];
      if (room > 0 && room <= count) {
        shared_.cut = {cut.bits | uint32_t(highest - i) << shift, ~0U << shift, room,
                       room == count};
      }
      room -= count;
    }
    __syncthreads();
    return shared_.cut;
  }

  const RankedRow& row_;
  Shared& shared_;
  int warp_, lane_;
  Range keys_;
};

__global__ void __launch_bounds__(kThreads) top_k_kernel(const __grid_constant__ Ranking p) {
  __shared__ Shared shared;
  await_previous_kernel();
  const RankedRow row(p, blockIdx.x);
  row.finish(threadIdx.x, kThreads);
  if (row.wanted() == 0) return;
  const Selector selector(row, shared);
  selector.write(selector.find_cut());
}

}  // namespace

void launch_top_k(const Ranking& p, const DeviceFacts& card, Stream stream) {
  launch("sparse: the top-k kernel", top_k_kernel, {dim3(p.rows), kThreads}, card, stream, p);
}

}  // namespace dropforge::sparse::cuda
