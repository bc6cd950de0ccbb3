// The gated RMSNorm, at the speed of moving its rows.

#include "core/launch.cuh"
#include "core/warp.cuh"
#include "gdn/cuda/addressing.cuh"
#include "gdn/layer/cuda/kernels.h"
#include "gdn/layer/cuda/norm.cuh"
#include "gdn/layer/cuda/sheets.cuh"

namespace dropforge::gdn::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kRowsPerThread = 4;
constexpr int kWidth = 8;  ///< elements in an access

template <class Element>
__device__ Element* row_at(const NormParams& p, const Rows& rows, unsigned row) {
  return row_of<Element>(rows, row / p.heads, row % p.heads);
}

/// A row is one access for each of kLanes lanes. Blocks start from the end, where the L2 still
/// holds what the kernel before has written.
template <class Element, int kLanes>
__global__ void __launch_bounds__(kThreads) norm_kernel(const __grid_constant__ NormParams p) {
  using Piece = Vector<uint32_t, kWidth / 2>;
  constexpr int kRowsAbreast = kThreads / kLanes;
  const unsigned first_row =
      (gridDim.x - 1 - blockIdx.x) * kRowsAbreast * kRowsPerThread + threadIdx.x / kLanes;
  const int column = threadIdx.x % kLanes * kWidth;
  const auto piece = [&](const Rows& rows, int i) {
    return reinterpret_cast<Piece*>(row_at<Element>(p, rows, first_row + i * kRowsAbreast) +
                                    column);
  };
  const auto exists = [&](int i) {
    return column < p.size && first_row + i * kRowsAbreast < p.rows;
  };
  await_previous_kernel();

  Piece x[kRowsPerThread] = {}, z[kRowsPerThread] = {};
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    if (exists(i)) x[i] = *piece(p.x, i), z[i] = *piece(p.z, i);
  }
  float weight[kWidth] = {};
  if (column < p.size) {
    with_elements(p.weight.data, p.weight.dtype, [&](const auto* data) {
#pragma unroll
      for (int j = 0; j < kWidth; ++j) weight[j] = data[p.weight.at(column + j)];
    });
  }
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    float squares = 0.0F;
    for (const uint32_t bits : x[i].at) {
      const float2 pair = unpack<Element>(bits);
      squares += pair.x * pair.x + pair.y * pair.y;
    }
    const RowNorm norm(p, lane_sum<1, kLanes>(squares));
    Piece out;
#pragma unroll
    for (int j = 0; j < kWidth / 2; ++j) {
      const float2 pair = unpack<Element>(x[i].at[j]), gates = unpack<Element>(z[i].at[j]);
      out.at[j] = pack<Element>(norm(pair.x, gain(p, weight[2 * j], gates.x)),
                                norm(pair.y, gain(p, weight[2 * j + 1], gates.y)));
    }
    if (exists(i)) *piece(p.out, i) = out;
  }
}

/// Any size, dtype and alignment: a warp reads its row twice.
__global__ void __launch_bounds__(kThreads)
    general_norm_kernel(const __grid_constant__ NormParams p) {
  const unsigned row = blockIdx.x * (kThreads / kWarpSize) + threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  await_previous_kernel();
  if (row >= p.rows) return;
  with_elements(p.x.data, p.dtype, [&]<class Element>(Element*) {
    const Element* x = row_at<Element>(p, p.x, row);
    const Element* z = row_at<Element>(p, p.z, row);
    Element* out = row_at<Element>(p, p.out, row);
    float squares = 0.0F;
    for (int i = lane; i < p.size; i += kWarpSize) squares += float(x[i]) * float(x[i]);
    const RowNorm norm(p, lane_sum(squares));
    for (int i = lane; i < p.size; i += kWarpSize) {
      out[i] = norm(x[i], gain(p, load(p.weight, i), z[i]));
    }
  });
}

template <int kLanes>
void launch_rows(const NormParams& p, const DeviceFacts& device, Stream stream) {
  const auto kernel =
      p.dtype == DType::kBFloat16 ? norm_kernel<bf16, kLanes> : norm_kernel<fp16, kLanes>;
  const dim3 grid(ceil_div<int64_t>(p.rows, kThreads / kLanes * kRowsPerThread));
  launch("gdn: the norm kernel", kernel, {grid, kThreads}, device, stream, p);
}

}  // namespace

void launch_norm(const NormParams& p, const DeviceFacts& device, Stream stream) {
  if (p.rows == 0) return;
  if (!fits_vector_norm(p)) {
    const dim3 grid(ceil_div<int64_t>(p.rows, kThreads / kWarpSize));
    launch("gdn: the general norm kernel", general_norm_kernel, {grid, kThreads}, device, stream,
           p);
  } else if (p.size <= kWarpSize / 2 * kWidth) {
    launch_rows<kWarpSize / 2>(p, device, stream);
  } else {
    launch_rows<kWarpSize>(p, device, stream);
  }
}

}  // namespace dropforge::gdn::cuda
