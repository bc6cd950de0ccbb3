// Weights that need no widening. The tensor cores read them from shared memory.
#pragma once

#include "gemm/cuda/ring.cuh"

namespace dropforge::gemm::cuda {

struct Direct {
  using Panel = sm90::Rows<kPanelRows>;

  struct Operand {
    uint64_t descriptor;

    __device__ void pin() const {}
    __device__ uint64_t slice(int i) const { return descriptor + i * sm90::kNextSlice; }
  };

  __device__ void open(const auto& /*args*/, const Work& /*work*/, Seat place) { seat = place; }

  __device__ Operand read(const Panel& panel, int /*step*/, int half) const {
    const uint64_t rows = sm90::describe_rows(panel, seat.slab_in_panel() * kSlabRows);
    return {rows + 2 * half * sm90::kNextSlice};
  }

  __device__ void widen(Operand& a, Operand as_read) const { a = as_read; }

  __device__ float factor(int /*row*/) const { return 1.0F; }

  Seat seat;
};

}  // namespace dropforge::gemm::cuda
