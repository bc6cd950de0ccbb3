// The three things that can be done with a copy, which is a box of a map or a run of bytes.
#pragma once

#include "sm90/tma.cuh"

namespace dropforge::gemm::cuda {

struct Hint {
  template <class Buffer>
  __device__ void operator()(Buffer& /*to*/, const sm90::TileAt& from) const {
    sm90::hint_tile(from);
  }
  template <class Buffer>
  __device__ void operator()(Buffer& to, const uint8_t* from) const {
    sm90::hint_bytes(from, sizeof(to));
  }
};

struct Load {
  uint64_t* barrier;
  sm90::Reuse reuse = sm90::Reuse::kLikely;

  template <class Buffer>
  __device__ void operator()(Buffer& to, const sm90::TileAt& from) const {
    sm90::load_tile(to, from, barrier, reuse);
  }
  template <class Buffer>
  __device__ void operator()(Buffer& to, const uint8_t* from) const {
    sm90::load_bytes(&to, from, sizeof(to), barrier, reuse);
  }
};

struct LoadForPair {
  static constexpr uint16_t kBoth = 0b11;

  uint64_t* barrier;

  template <class Buffer>
  __device__ void operator()(Buffer& to, const sm90::TileAt& from) const {
    sm90::multicast_tile(to, from, barrier, kBoth);
  }
};

}  // namespace dropforge::gemm::cuda
