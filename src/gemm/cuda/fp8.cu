// The two formats that run on FP8 tensor cores: FP8 weights in blocks, and folded MXFP4.
//
// Tokens are the accumulators' columns, so a thread needs many tokens' scales. Where those change
// at each step, helpers fetch them, from any layout, and multiply the weights' scale in.

#include <cuda_fp8.h>

#include "gemm/cuda/direct.cuh"
#include "gemm/cuda/folded.cuh"
#include "gemm/cuda/kernels.h"
#include "gemm/cuda/pipeline.cuh"

namespace dropforge::gemm::cuda {
namespace {

/// The scales of kCount rows, `apart` from one another. Past the last row they are the last row's,
/// whose results are dropped.
template <int kCount>
class ScaleRows {
 public:
  __device__ ScaleRows(const Matrix& m, int l, int first, int apart) : m_(m), batch_(l) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      rows_[i] = min(first + i * apart, m.extent.rows - 1) / m.block_rows;
    }
  }

  /// Gives them as stored, so that nothing waits for the loads until `value`.
  __device__ __forceinline__ void fetch(uint32_t (&stored)[kCount], int step) const {
    const int block = m_.block_columns == kStep ? step : step * kStep / m_.block_columns;
    const int64_t first = m_.scale_strides.at(batch_, 0, block);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int64_t at = first + rows_[i] * m_.scale_strides.row;
      stored[i] = m_.float_scales ? static_cast<const uint32_t*>(m_.scales)[at]
                                  : static_cast<const uint8_t*>(m_.scales)[at];
    }
  }

  __device__ __forceinline__ float value(uint32_t stored) const {
    return m_.float_scales ? __uint_as_float(stored) : from_e8m0(stored);
  }

 private:
  const Matrix& m_;
  int batch_;
  int rows_[kCount];
};

/// For tokens that have one scale each. They need no helpers.
struct TokenScales {
  using Element = __nv_fp8_e4m3;

  static constexpr int helper_warps(int /*tokens*/) { return 0; }

  static __device__ float token_scale(const Arguments& args, const Work& work, int token) {
    const ScaleRows<1> row(args.p.a.quantized, work.batch, work.token + token, 0);
    uint32_t stored[1];
    row.fetch(stored, 0);
    return row.value(stored[0]);
  }
};

template <bool kWeightsHaveScales>
struct StepScales {
  using Element = __nv_fp8_e4m3;
  static constexpr int kHelperWarps = 3;

  static constexpr int helper_warps(int /*tokens*/) { return kHelperWarps; }
  static constexpr int preparers(int /*tokens*/) { return kWarpSize; }

  /// The warps take steps in turn, since each must wait for its loads.
  template <class C>
  static __device__ void prepare(const Arguments& args, Shared<C>& shared, const Work& work,
                                 uint32_t first_turn, int warp, int lane) {
    static_assert(C::kDepth >= kHelperWarps, "or a helper could be lapped");
    constexpr int kMine = (C::kTokens + kWarpSize - 1) / kWarpSize;
    const ScaleRows<kMine> tokens(args.p.a.quantized, work.batch, work.token + lane, kWarpSize);
    const ScaleRows<C::kSlabs> blocks(args.p.b, work.batch, work.row, tiles::kSide);
    const int skip = (warp + kHelperWarps - first_turn % kHelperWarps) % kHelperWarps;
    for (int step = work.first_step + skip; step < work.last_step; step += kHelperWarps) {
      const uint32_t turn = first_turn + (step - work.first_step);
      uint32_t a[kMine];
      uint32_t b[C::kSlabs];
      tokens.fetch(a, step);
      if constexpr (kWeightsHaveScales) blocks.fetch(b, step);
      shared.released.wait_lap_before(turn);
#pragma unroll
      for (int s = 0; s < C::kSlabs; ++s) {
        auto* factors = reinterpret_cast<float*>(shared.factors[turn % C::kDepth][s]);
        const float block = kWeightsHaveScales ? blocks.value(b[s]) : 1.0F;
#pragma unroll
        for (int i = 0; i < kMine; ++i) {
          if (lane >= C::kTokens) break;
          factors[i * kWarpSize + factor_at(lane)] = tokens.value(a[i]) * block;
        }
      }
      shared.prepared.arrive(turn);
    }
  }
};

struct Fp8 : Direct, StepScales<true> {
  static void map(Arguments& args) { args.panels = map_codes(args.p.b, {kPanelRows}); }

  template <class Copy>
  static __device__ __forceinline__ void fetch(Panel& to, const Arguments& args, Corner at,
                                               Copy copy) {
    copy(to, {args.panels, at.step * kStep, at.row, at.batch, 0});
  }
};

template <class Scales>
struct FoldedWith : Folded, Scales {};

}  // namespace

void launch_fp8(const Plan& plan, Device device, const DeviceFacts& card, Stream stream) {
  if (plan.path == Path::kFp8) {
    launch_product<Path::kFp8, Fp8>(plan, device, card, stream);
  } else if (plan.params.a.quantized.blocks_per_row() == 1) {
    launch_product<Path::kFolded, FoldedWith<TokenScales>>(plan, device, card, stream);
  } else {
    launch_product<Path::kFolded, FoldedWith<StepScales<false>>>(plan, device, card, stream);
  }
}

}  // namespace dropforge::gemm::cuda
