// The two formats that run on FP8 tensor cores: FP8 weights in blocks, and folded MXFP4.
//
// Tokens are the accumulators' columns, so a thread needs many tokens' scales at each step. The
// helpers fetch them, from any layout, and multiply the weights' scale in.

#include <cuda_fp8.h>

#include "gemm/cuda/kernels.h"
#include "gemm/cuda/packed.cuh"
#include "gemm/cuda/pipeline.cuh"
#include "gemm/cuda/widen.cuh"

namespace dropforge::gemm::cuda {
namespace {

/// The scales of kCount rows of an FP8 matrix, `apart` from one another. Past the last row they
/// are the last row's, whose results are dropped.
template <int kCount>
class ScaleRows {
 public:
  __device__ ScaleRows(const Matrix& m, int l, int first, int apart) : m_(m), batch_(l) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      rows_[i] = min(first + i * apart, m.extent.rows - 1) / m.block_rows;
    }
  }

  __device__ __forceinline__ void fetch(float (&scales)[kCount], int step) const {
    const int64_t first = m_.scale_strides.at(batch_, 0, step * kStep / m_.block_columns);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int64_t at = first + rows_[i] * m_.scale_strides.row;
      scales[i] = m_.float_scales ? static_cast<const float*>(m_.scales)[at]
                                  : from_e8m0(static_cast<const uint8_t*>(m_.scales)[at]);
    }
  }

 private:
  const Matrix& m_;
  int batch_;
  int rows_[kCount];
};

template <bool kWeightsHaveScales>
struct Factors {
  using Element = __nv_fp8_e4m3;
  static constexpr int kPreparers = kWarpSize;

  /// The warps take steps in turn, since each must wait for its loads.
  template <class C>
  static __device__ void prepare(const Arguments& args, Shared<C>& shared, const Work& work,
                                 uint32_t first_turn, int warp, int lane) {
    constexpr int kMine = (C::kTokens + kWarpSize - 1) / kWarpSize;
    const ScaleRows<kMine> tokens(args.p.a.quantized, work.batch, work.token + lane, kWarpSize);
    const ScaleRows<C::kSlabs> blocks(args.p.b, work.batch, work.row, tiles::kSide);
    const int skip = (warp + kHelperWarps - first_turn % kHelperWarps) % kHelperWarps;
    for (int step = work.first_step + skip; step < work.last_step; step += kHelperWarps) {
      const uint32_t turn = first_turn + (step - work.first_step);
      float a[kMine];
      float b[C::kSlabs];
      tokens.fetch(a, step);
      if constexpr (kWeightsHaveScales) blocks.fetch(b, step);
      shared.released.wait(turn - C::kDepth);
#pragma unroll
      for (int s = 0; s < C::kSlabs; ++s) {
        auto* factors = reinterpret_cast<float*>(shared.factors[turn % C::kDepth][s]);
#pragma unroll
        for (int i = 0; i < kMine; ++i) {
          if (lane >= C::kTokens) break;
          factors[i * kWarpSize + factor_at(lane)] = kWeightsHaveScales ? a[i] * b[s] : a[i];
        }
      }
      shared.prepared.arrive(turn);
    }
  }
};

class Fp8 : public Factors<true> {
 public:
  template <int kRows>
  struct Stage {
    sm90::Rows<kRows> codes;
  };

  struct Operand {
    uint64_t descriptor;

    template <class Sums>
    __device__ void begin(Sums& sums) const {
      sm90::wgmma_begin(sums);
    }
    __device__ uint64_t slice(int i) const { return descriptor + i * sm90::kNextSlice; }
  };

  static void map(Arguments& args, unsigned rows) {
    const Matrix& b = args.p.b;
    args.b_codes = map_matrices(b.codes, 1, b.extent, b.code_strides, {rows});
  }

  template <int kRows>
  static __device__ void hint(const Arguments& args, const Work& work, int step) {
    sm90::hint_tile(box(args, work, step));
  }

  template <int kRows>
  static __device__ void load(Stage<kRows>& to, const Arguments& args, const Work& work, int step,
                              uint64_t* barrier) {
    sm90::load_tile(to.codes, box(args, work, step), barrier, weight_reuse(args.schedule));
  }

  __device__ void open(const Arguments& /*args*/, const Work& /*work*/, Seat place) {
    seat = place;
  }

  template <int kRows>
  __device__ Operand operand(const Stage<kRows>& stage) const {
    return {sm90::describe_rows(stage.codes, seat.slab * kSlabRows)};
  }

  __device__ float factor(int /*row*/) const { return 1.0F; }

  Seat seat;

 private:
  static __device__ sm90::TileAt box(const Arguments& args, const Work& work, int step) {
    return {args.b_codes, step * kStep, work.row, work.batch, 0};
  }
};

/// A block's scale goes into its codes' exponents, so that the row's peak becomes 2^6.
class Folded : public PackedTiles<Format::kMxfp4, uint32_t>, public Factors<false> {
 public:
  struct Operand {
    uint32_t fragments[16];

    template <class Sums>
    __device__ void begin(Sums& sums) {
      sm90::wgmma_begin(sums, fragments);
    }
    __device__ const uint32_t* slice(int i) const { return fragments + 4 * i; }
  };

  __device__ void open(const Arguments& args, const Work& work, Seat place) {
    seat = place;
    const Matrix& b = args.p.b;
    const uint8_t* peaks = b.peaks + work.batch * round_up(b.extent.rows, tiles::kSide);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      lift_[i] = kPeakExponent - peaks[min(work.row + seat.row() + 8 * i, b.extent.rows - 1)];
    }
  }

  template <int kRows>
  __device__ __forceinline__ Operand operand(const Stage<kRows>& stage) const {
    Operand a;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Share share = read(stage, half);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        uint32_t* step = a.fragments + 8 * half + i / 2 * 4;
        const uint32_t byte = pick_bytes(share.scales, 0, 0x4440 + i);
        widen_folded(step[i % 2], step[i % 2 + 2], share.words[i], byte + lift_[i % 2]);
      }
    }
    return a;
  }

  __device__ float factor(int row) const {
    return from_e8m0(kPeakExponent - lift_[row]) / (1 << kPeakExponent);
  }

 private:
  static constexpr int kPeakExponent = 6;
  static_assert(kPeakExponent - (tiles::kFoldSpan - 1) == -5, "what widen_folded takes");

  int lift_[2];
};

}  // namespace

void launch_fp8(const Plan& plan, Device device, const DeviceFacts& card, Stream stream) {
  if (plan.path == Path::kFp8) {
    launch_product<Path::kFp8, Fp8>(plan, device, card, stream);
  } else {
    launch_product<Path::kFolded, Folded>(plan, device, card, stream);
  }
}

}  // namespace dropforge::gemm::cuda
