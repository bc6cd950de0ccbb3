// Every block of a cluster tells every other one number, once, through their shared memory.
#pragma once

#include <cuda/ptx>

#include "gdn/layer/plan.h"
#include "sm90/cluster.cuh"
#include "sm90/signal.cuh"

namespace dropforge::gdn::cuda {

/// A number arrives together with its signal, so no fence is needed, which would wait for all of
/// the sender's stores to global memory. Every block must send, or none.
class Exchange {
 public:
  __device__ static int rank() { return ::cuda::ptx::get_sreg_cluster_ctarank(); }
  __device__ static int blocks() { return ::cuda::ptx::get_sreg_cluster_nctarank(); }

  /// By all of a block's threads, at its start. After await_peers, they can also use any other
  /// mbarrier that thread 0 has initialised by now.
  __device__ void open() {
    if (threadIdx.x == 0) {
      arrived_.init(0, 1);
      arrived_.arrive_expecting(0, blocks() * sizeof(float));
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
  }

  /// By every warp. Racecheck hangs if one leaves it out.
  __device__ static void await_peers() {
    asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
  }

  __device__ void send(float number, int lane) {
    if (lane >= blocks()) return;
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
            sm90::address_in_block(&numbers_[rank()], lane)),
        "r"(__float_as_uint(number)), "r"(sm90::address_in_block(arrived_.barrier(0), lane))
        : "memory");
  }

  /// The numbers by rank. Some thread of each block must call this before it exits.
  __device__ const float* receive() {
    arrived_.wait(0);
    return numbers_;
  }

 private:
  sm90::Signal<1> arrived_;
  float numbers_[kMaxClusterBlocks];
};

}  // namespace dropforge::gdn::cuda
