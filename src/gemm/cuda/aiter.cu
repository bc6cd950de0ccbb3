// MXFP4 on both sides in one launch, with weights in aiter's layout as they are.
//
// The helpers round each stage of A to MXFP4 where it lies, as bfloat16 values. They also reorder
// each block's columns, so that a word of eight neighbouring codes is one thread's fragments.
// Nothing has looked at these scales before, so every byte must work, NaN too.

#include "gemm/cuda/kernels.h"
#include "gemm/cuda/pipeline.cuh"
#include "gemm/cuda/widen.cuh"

namespace dropforge::gemm::cuda {
namespace {

constexpr uint32_t kExponents = 0x7F80 * kBothHalves;

/// The values of an E8M0 byte in each half.
__device__ __forceinline__ __nv_bfloat162 scales_of(uint32_t bytes) {
  const auto scales = as_pair(__vmaxu2(bytes << 7, 0x0040 * kBothHalves));
  return __hfma2(scales, as_pair(0), scales);  // 255 came out as infinity, and is NaN now
}

/// Quantises a block of 32 by Rule::kEven, and decodes it again.
__device__ __forceinline__ void round_to_mxfp4(uint32_t (&block)[16]) {
  uint32_t peaks = 0;
#pragma unroll
  for (const uint32_t pair : block) peaks = __vmaxu2(peaks, pair & 0x7FFF * kBothHalves);
  const int peak = max(peaks >> 16, peaks & 0xFFFF);
  const int byte = peak >= 0x7F80 ? kNanE8M0 : max((peak + 0x20) / 128 - 2, 0);
  const auto scale = scales_of(byte * kBothHalves);
  const auto inverse = power_of_two(127 - min(byte, 253));
  const auto ninety_six = as_pair(0x42C0 * kBothHalves);
#pragma unroll
  for (uint32_t& pair : block) {
    // Below 7, adding 96 times a value's binade leaves just E2M1's bits. Below 1 they are 1's.
    const auto x = __hmul2(as_pair(pair), inverse);
    const auto binade = __hmax2(as_pair(bits_of(x) & kExponents), power_of_two(0));
    const auto rounded = __hfma2(binade, __hneg2(ninety_six), __hfma2(binade, ninety_six, x));
    pair = bits_of(__hmul2(rounded, scale));
  }
}

class Aiter {
 public:
  using Element = bf16;
  static constexpr int kPreparers = kHelperWarps * kWarpSize;

  /// The scales are those of two steps, which the layout interleaves.
  template <int kRows>
  struct alignas(128) Stage {
    uint4 codes[kRows / 16][4][16];        ///< [16 rows][block][row]
    uint8_t scales[kRows / 32][4][16][4];  ///< [32 rows][block][row % 16][2 * step % 2 + row / 16]
  };

  static void map(Arguments& args, unsigned rows) {
    const Matrix& b = args.p.b;
    const auto [batch, n, k] = b.extent;
    const int scale_words = 8 * round_up(b.blocks_per_row(), 8);
    args.b_codes = map_matrices(b.codes, 4, {batch, n / 16, 2 * k},
                                {b.code_strides.batch / 4, 2 * int64_t{k}}, {rows / 16, 1024});
    args.b_scales =
        map_matrices(b.scales, 4, {batch, static_cast<int>(divide_up(n, 32)), scale_words},
                     {b.scale_strides.batch / 4, scale_words}, {rows / 32, 256});
  }

  template <int kRows>
  static __device__ void hint(const Arguments& args, const Work& work, int step) {
    sm90::hint_tile(codes_box(args, work, step));
    sm90::hint_tile(scales_box(args, work, step));
  }

  template <int kRows>
  static __device__ void load(Stage<kRows>& to, const Arguments& args, const Work& work, int step,
                              uint64_t* barrier) {
    sm90::load_tile(to.codes, codes_box(args, work, step), barrier, weight_reuse(args.schedule));
    sm90::load_tile(to.scales, scales_box(args, work, step), barrier);
  }

  template <class C>
  static __device__ void prepare(const Arguments& args, Shared<C>& shared, const Work& work,
                                 uint32_t turn, int warp, int lane) {
    // Eight neighbouring threads take eight rows, which the swizzle puts in different banks.
    const int blocks = 4 * round_up(min(C::kTokens, args.p.out.extent.rows - work.token), 8);
    for (int step = work.first_step; step < work.last_step; ++step, ++turn) {
      shared.loaded.wait(turn);
#pragma unroll 1
      for (int i = warp * kWarpSize + lane; i < blocks; i += kPreparers) {
        auto& rows = shared.ring.tokens[turn % C::kDepth][i / 16 % 2];
        requantize(rows, i / 32 * 8 + i % 8, i / 8 % 2 * 4);
      }
      sm90::publish_tiles();
      shared.prepared.arrive(turn);
    }
  }

  __device__ void open(const Arguments& args, const Work& /*work*/, Seat place) {
    seat = place;
    columns_ = args.p.b.extent.columns;
  }

  template <int kRows>
  __device__ __forceinline__ void widen(uint32_t (&a)[16], const Stage<kRows>& stage, int step,
                                        int half) const {
    const int group = seat.row() / 16;
    const int lane = seat.thread % kWarpSize;
    uint32_t words[4];  // rows g and g + 8 of one block, and then of the next
    sm90::load_block(words,
                     sm90::shared_address(&stage.codes[group][2 * half + lane / 16][lane % 16]));
    const bool in_k = step * kStep + half * (kStep / 2) < columns_;  // else its scales are padding
#pragma unroll
    for (int block = 0; block < 2; ++block) {
      const auto& rows = stage.scales[group / 2][2 * half + block];
      const int which = step % 2 * 2 + group % 2;
      const uint32_t bytes = rows[lane / 4][which] | rows[lane / 4 + 8][which] << 16;
      const auto scales = scales_of(in_k ? bytes : 0);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const Pairs pairs = spread_nibbles(words[2 * block + row]);
        const auto scale = row == 0 ? __low2bfloat162(scales) : __high2bfloat162(scales);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const auto codes = __hmul2(as_pair(pairs[i]), power_of_two(126));
          a[8 * block + 2 * i + row] = bits_of(__hmul2(codes, scale));
        }
      }
    }
  }

  __device__ float factor(int /*row*/) const { return 1.0F; }

  Seat seat;

 private:
  static __device__ sm90::TileAt codes_box(const Arguments& args, const Work& work, int step) {
    return {args.b_codes, step * 256, work.row / 16, work.batch, 0};
  }

  static __device__ sm90::TileAt scales_box(const Arguments& args, const Work& work, int step) {
    return {args.b_scales, step / 2 * 64, work.row / 32, work.batch, 0};
  }

  /// Column 8 t + 4 h + i of the block goes to 8 i + 2 t + h, where spread_nibbles expects it.
  template <int kTokens>
  static __device__ __forceinline__ void requantize(sm90::Rows<kTokens>& rows, int row, int first) {
    uint32_t block[16];
#pragma unroll
    for (int t = 0; t < 4; ++t) {
      const uint4 piece = rows.piece(row, first + t);
      block[4 * t] = piece.x;
      block[4 * t + 1] = piece.y;
      block[4 * t + 2] = piece.z;
      block[4 * t + 3] = piece.w;
    }
    round_to_mxfp4(block);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto pair = [&](int t) {
        return pick_bytes(block[4 * t + i / 2], block[4 * t + 2 + i / 2],
                          i % 2 == 0 ? 0x5410 : 0x7632);
      };
      rows.piece(row, first + i) = {pair(0), pair(1), pair(2), pair(3)};
    }
  }

  int columns_;
};

}  // namespace

void launch_aiter(const Plan& plan, Device device, const DeviceFacts& card, Stream stream) {
  launch_product<Path::kAiter, Aiter>(plan, device, card, stream);
}

}  // namespace dropforge::gemm::cuda
