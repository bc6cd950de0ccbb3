// The hand-over between two stages of a pipeline, as a ring of mbarriers.
#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "sm90/tile.cuh"

namespace dropforge::sm90 {

/// Polls until `ready`. A debug build traps rather than hang the card.
template <class Ready>
__device__ __forceinline__ void spin_until(Ready ready) {
#ifdef NDEBUG
  while (!ready()) {
  }
#else
  constexpr long long kPatienceCycles = 1LL << 32;
  for (const long long start = clock64(); !ready();) {
    if (clock64() - start > kPatienceCycles) __trap();
  }
#endif
}

/// A step's place in a ring, for a loop that cannot spare the instructions to find it each time.
template <uint32_t kDepth>
struct Place {
  uint32_t slot;
  uint32_t parity;

  __device__ Place(uint32_t step) : slot(step % kDepth), parity(step / kDepth % 2) {}

  __device__ void advance() {
    if (++slot == kDepth) slot = 0, parity ^= 1;
  }
};

/// An event that happens once for each of the steps 0, 1, 2, ..., when enough arrivals have come.
/// A barrier only knows the parity of its phase, so whoever waits for step s must know that
/// s - kDepth has happened and that s + kDepth cannot happen without them.
template <uint32_t kDepth>
class Signal {
 public:
  /// By a warp. One lane does it all: shared among lanes, it becomes a loop with a fence a turn.
  __device__ void init(uint32_t lane, uint32_t arrivals) {
    if (lane != 0) return;
#pragma unroll
    for (uint64_t& barrier : barriers_) cuda::ptx::mbarrier_init(&barrier, arrivals);
  }

  __device__ uint64_t* barrier(Place<kDepth> step) { return &barriers_[step.slot]; }

  /// Steps -kDepth to -1 count as having happened, if kDepth divides the 2^32 that they wrap at.
  __device__ void wait(Place<kDepth> step) {
    spin_until([&] { return cuda::ptx::mbarrier_try_wait_parity(barrier(step), step.parity); });
  }

  /// Waits for step - kDepth, at any depth.
  __device__ void wait_lap_before(Place<kDepth> step) {
    step.parity ^= 1;
    wait(step);
  }

  /// Each thread arrives for itself, which lets compute-sanitizer follow the hand-over.
  __device__ void arrive(Place<kDepth> step) { cuda::ptx::mbarrier_arrive(barrier(step)); }

  /// Arrives once this thread's earlier `gather` copies have landed.
  __device__ void arrive_after_gathers(Place<kDepth> step) {
    asm volatile(
        "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(barrier(step)))
        : "memory");
  }

  /// Arrives, and makes the step also wait for `bytes` from TMA.
  __device__ void arrive_expecting(Place<kDepth> step, uint32_t bytes) {
    namespace ptx = cuda::ptx;
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared,
                                   barrier(step), bytes);
  }

 private:
  uint64_t barriers_[kDepth];
};

}  // namespace dropforge::sm90
