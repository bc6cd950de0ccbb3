// The dense product for any dtype, strides and alignment, on any card, without tensor cores.
//
// A block takes 64 rows of each operand, and a thread four of each. With a gate, even rows on the
// right are the gate's and odd ones B's.

#include <cuda_fp8.h>

#include "gemm/dense/cuda/launch.cuh"
#include "gemm/dense/cuda/results.cuh"

namespace dropforge::dense::cuda {
namespace {

constexpr int kSide = 4;  ///< of a thread's square of sums
constexpr int kAcross = kGeneralRows / kSide;
constexpr int kThreads = kAcross * kAcross;
constexpr int kColumns = 32;  ///< of K, in a step

/// A step of one operand, transposed. The padding spreads a row's elements over the banks.
struct alignas(16) Panel {
  float at[kColumns][kGeneralRows + 4];

  __device__ Vector<float, kSide> four(int k, int row) const {
    return reinterpret_cast<const Vector<float, kSide>&>(at[k][row]);
  }
};

/// Fills every kApart-th row of a panel from `place` on, with zeros beyond the matrix.
template <int kApart>
__device__ __forceinline__ void fill(Panel& panel, int place, const Matrix& m, int row, int k) {
  constexpr int kRows = kGeneralRows / kApart;
  // Neighbouring threads walk the axis with the shorter stride.
  const bool along_k = m.rows == 1 || m.column_stride <= m.row_stride;
  const auto from = [&](const auto* data) {
#pragma unroll
    for (int turn = 0; turn < kRows * kColumns / kThreads; ++turn) {
      const int n = turn * kThreads + threadIdx.x;
      const int i = along_k ? n / kColumns : n % kRows;
      const int j = along_k ? n % kColumns : n / kRows;
      const bool exists = row + i < m.rows && k + j < m.columns;
      panel.at[j][place + kApart * i] = exists ? float(data[m.at(row + i, k + j)]) : 0.0F;
    }
  };
  if (m.dtype == DType::kFloat8E4M3) return from(static_cast<const __nv_fp8_e4m3*>(m.data));
  with_elements(m.data, m.dtype, from);
}

__device__ __forceinline__ void finish_row(const Params& p, float (&sums)[kSide], int row,
                                           int first_column, int right) {
  scale(sums, p.alpha);
  if (!p.gated) return store_run<kSide>(p, row, first_column + right, sums);
  float gate[] = {sums[0], sums[2]};
  float up[] = {sums[1], sums[3]};
  apply_gate(gate, up, p);
  store_run<kSide / 2>(p, row, first_column + right / 2, up);
}

__global__ void __launch_bounds__(kThreads)
    general_kernel(const __grid_constant__ Params p, const __grid_constant__ Plan plan) {
  __shared__ Panel a;
  __shared__ Panel b;
  const int left = threadIdx.x / kAcross * kSide;
  const int right = threadIdx.x % kAcross * kSide;
  await_operands(plan);
  for (int job = blockIdx.x; job < plan.schedule.jobs(); job += gridDim.x) {
    const Sides corner = plan.schedule.corner(job);
    float sums[kSide][kSide] = {};
    for (int first = 0; first < p.a.columns; first += kColumns) {
      fill<1>(a, 0, p.a, corner.left, first);
      if (p.gated) {
        fill<2>(b, 0, p.gate, corner.right, first);
        fill<2>(b, 1, p.b, corner.right, first);
      } else {
        fill<1>(b, 0, p.b, corner.right, first);
      }
      __syncthreads();
#pragma unroll 8
      for (int k = 0; k < kColumns; ++k) {
        const auto x = a.four(k, left);
        const auto y = b.four(k, right);
#pragma unroll
        for (int i = 0; i < kSide; ++i) {
#pragma unroll
          for (int j = 0; j < kSide; ++j) sums[i][j] = fmaf(x.at[i], y.at[j], sums[i][j]);
        }
      }
      __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < kSide; ++i) {
      finish_row(p, sums[i], corner.left + left + i, corner.right, right);
    }
  }
}

}  // namespace

void launch_general(const Launch& launch) {
  start("dense: the general kernel", general_kernel, kThreads, 0, launch, launch.p, launch.plan);
}

}  // namespace dropforge::dense::cuda
