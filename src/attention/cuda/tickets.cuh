// Finds prefill's tiles from the lengths, which the host never sees.
//
// Tiles come request by request, and in each section by section of its key heads. A section starts
// with its last rows, which under a causal mask see the most keys.
#pragma once

#include "attention/cuda/loads.cuh"

namespace dropforge::attention::cuda {

/// Some rows of one key head.
struct Ticket {
  Request request;  ///< With no queries, the block is done.
  int kv_head;
  int first_row;
  Range tiles;  ///< of keys
};

/// For one warp, whose lanes hold 32 requests at a time.
template <int kRows, int kKeys>
class TicketOffice {
 public:
  __device__ TicketOffice(const Arguments& args, int lane) : args_(args), lane_(lane) {
    look_up(0, 0);
  }

  /// The block's n-th. Its jobs rise.
  __device__ __forceinline__ Ticket draw(uint32_t n) {
    const Params& p = args_.p;
    const int64_t job = job_for(n);
    uint32_t beyond = 0;
    while ((beyond = __ballot_sync(kAllLanes, end_ > job)) == 0) {
      if (first_ + kWarpSize >= p.requests.count) return {};
      look_up(first_ + kWarpSize, __shfl_sync(kAllLanes, end_, kWarpSize - 1));
    }
    const int owner = __ffs(beyond) - 1;
    const auto of = [&](auto x) { return __shfl_sync(kAllLanes, x, owner); };
    const Request r{first_ + owner,
                    {of(own_.first_query.outer), of(own_.first_query.row)},
                    of(own_.queries),
                    of(own_.first_key),
                    of(own_.keys)};

    const int per_section = row_tiles(r) * args_.section;
    const int left = of(end_) - job - 1;  // counts down within the request
    const int row = left % per_section / args_.section * kRows;
    return {r, left / per_section * args_.section + left % args_.section, row,
            tiles_of<kKeys>(p.visible(r, {row, row + kRows}))};
  }

 private:
  __device__ int row_tiles(const Request& r) const { return (args_.p.rows(r) + kRows - 1) / kRows; }

  /// The first rounds are dealt, to and fro, which pairs short tiles with long ones.
  __device__ __forceinline__ int64_t job_for(uint32_t n) const {
    if (n < kDealtRounds || args_.counter == nullptr) {
      return int64_t{n} * gridDim.x + (n % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
    }
    const unsigned drawn = lane_ == 0 ? atomicAdd(args_.counter, 1) : 0;
    return int64_t{gridDim.x} * kDealtRounds + __shfl_sync(kAllLanes, drawn, 0);
  }

  __device__ __forceinline__ void look_up(int first, int64_t before) {
    const Requests& requests = args_.p.requests;
    first_ = first;
    own_ = first + lane_ < requests.count ? requests.at(first + lane_) : Request{};
    end_ = before + lane_prefix_sum(int64_t{row_tiles(own_)} * args_.p.k.heads, lane_);
  }

  const Arguments& args_;
  int lane_;
  int first_ = 0;  ///< lane 0's request
  Request own_;
  int64_t end_ = 0;  ///< of its jobs
};

}  // namespace dropforge::attention::cuda
