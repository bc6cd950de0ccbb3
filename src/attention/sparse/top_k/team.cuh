// The blocks that share a row: a cluster on Hopper, and one block on other cards.
#pragma once

#include "attention/sparse/top_k/plan.h"
#include "sm90/cluster.cuh"

namespace dropforge::sparse::cuda {

#if __CUDA_ARCH__ >= 900

struct Team {
  int blocks;
  int rank;
  int row;

  __device__ explicit Team(const LongRowPlan& plan)
      : blocks(plan.blocks),
        rank(int(blockIdx.x) % plan.by_blocks),
        row(int(blockIdx.x) / plan.by_blocks) {}

  __device__ void sync() const { blocks > 1 ? sm90::sync_cluster() : __syncthreads(); }

  /// No block may exit while another can still read it.
  __device__ void leave() const {
    if (blocks > 1) sm90::meet_cluster();
  }

  /// The counterpart of `own` in one of the blocks.
  __device__ int read(const int& own, int block) const {
    int x;
    asm volatile("ld.shared::cluster.s32 %0, [%1];"
                 : "=r"(x)
                 : "r"(sm90::address_in_block(&own, block))
                 : "memory");
    return x;
  }
};

#else

struct Team {
  static constexpr int blocks = 1;
  static constexpr int rank = 0;
  int row;

  __device__ explicit Team(const LongRowPlan& /*plan*/) : row(blockIdx.x) {}

  __device__ void sync() const { __syncthreads(); }
  __device__ void leave() const {}
  __device__ int read(const int& own, int /*block*/) const { return own; }
};

#endif

}  // namespace dropforge::sparse::cuda
