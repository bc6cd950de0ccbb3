// One value head's two triangles, P and (I + M)^-1 - I, from the products of a chunk's q and k.
//
// Warp i of the warpgroup owns block row i, 16 rows. With L the diagonal block of M in that row and
// D = (I + L)^-1:
//
//   1. k k^T and q k^T, weighted by decay, give -M and P.
//   2. Each warp solves (I + L) Z = -M for its rows by forward substitution, a lane to a pair of
//      columns. Z is D - I on the diagonal and -D M to its left.
//   3. For j = 2, 1, 0, the warps below j eliminate block column j: Y += Y[:, j] Z[j, :], from
//      Y = Z. That leaves Y = (I + M)^-1 - I.
//
// Steps 2 and 3 are in fp16, whose range is enough: for unit keys no entry exceeds beta. None of
// it uses mma.sync, which gets the tensor cores only when no wgmma wants them.
#pragma once

#include "gdn/cuda/chunked/factors.cuh"
#include "sm90/wgmma.cuh"

namespace dropforge::gdn::cuda::chunked {

constexpr int kBlocks = kChunk / 16;  ///< 16 x 16 blocks along a side, and warps

struct InverseScratch {
  Tile z;  ///< zero above the diagonal blocks, from the start and for good
  /// Each warp's diagonal block of -M, transposed: piece s + 8 (t / 8) + 8 (s / 8) has 8 rows t of
  /// column s.
  uint4 diagonals[kBlocks][kWarpSize];
};

template <class Element>
class Inverter {
 public:
  __device__ Inverter(InverseScratch& scratch, int barrier, int warp, int lane)
      : scratch_(scratch), barrier_(barrier), warp_(warp), lane_(lane) {}

  /// The warpgroup must pass a barrier between two calls.
  __device__ void run(const float (&kk)[32], const float (&qk)[32], const Weights& weights,
                      Record& record) const {
    weigh(kk, qk, weights, record.scores);
    uint32_t y[4 * kBlocks];
    invert(y);
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      if (b > (warp_ | 1)) break;
      uint32_t block[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 pair = unpack<fp16>(y[4 * b + i]);
        block[i] = std::is_same_v<Element, fp16> ? y[4 * b + i] : pack<Element>(pair.x, pair.y);
      }
      store(record.inverse, b, block);
    }
  }

  /// Steps 2 and 3, once the scratch has this warp's rows of -M. `y` gets them as an A operand.
  __device__ void invert(uint32_t (&y)[4 * kBlocks]) const {
    __syncwarp();
    substitute();
    sm90::publish_tiles();
    sync_threads<sm90::kWarpgroupSize>(barrier_);
    eliminate(y);
  }

 private:
  /// Stores this warp's block `b` straight from the registers: each is one 8 x 8 of a slice.
  __device__ void store(Triangle& triangle, int b, const uint32_t (&block)[4]) const {
    auto* words = reinterpret_cast<uint32_t*>(triangle.slices[warp_ / 2 * 2 + b]) +
                  warp_ % 2 * 2 * kWarpSize + lane_;
#pragma unroll
    for (int i = 0; i < 4; ++i) words[(i / 2 * 4 + i % 2) * kWarpSize] = block[i];
  }

  /// Keeps a diagonal block's entries left of the diagonal, and with `inclusive` those on it.
  __device__ void keep_lower(uint32_t (&block)[4], bool inclusive) const {
    const int kept = lane_ / 4 - lane_ % 4 * 2 + inclusive;
    const uint32_t mask = kept > 1 ? 0xFFFFFFFF : kept == 1 ? 0xFFFF : 0;
    block[0] &= mask;
    block[2] = 0;
    block[3] &= mask;
  }

  __device__ void weigh(const float (&kk)[32], const float (&qk)[32], const Weights& weights,
                        Triangle& scores) const {
    float2 rows[2];  // the exponent, and what P has that M has not
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = 16 * warp_ + 8 * i + lane_ / 4;
      rows[i] = {weights.row[row].x, weights.row[row].y * weights.query[row]};
    }
    const auto* columns = reinterpret_cast<const float4*>(weights.column) + lane_ % 4;
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      if (b > warp_) break;
      uint32_t m[4], p[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 row = rows[i % 2];
        const float4 column = columns[8 * b + i / 2 * 4];
        // Above the diagonal these overflow, and keep_lower clears the bits.
        const float left = fast_exp2(row.x - column.x) * column.y;
        const float right = fast_exp2(row.x - column.z) * column.w;
        const int at = 8 * b + 2 * i;
        m[i] = pack<fp16>(-kk[at] * left, -kk[at + 1] * right);
        p[i] = pack<Element>(qk[at] * (row.y * left), qk[at + 1] * (row.y * right));
      }
      if (b == warp_) {
        keep_lower(m, false);
        keep_lower(p, true);
        sm90::store_transposed_block(sm90::shared_address(&scratch_.diagonals[warp_][lane_]), m);
      }
      sm90::store_block(scratch_.z.block(16 * warp_, 16 * b, lane_), m);
      store(scores, b, p);
    }
    if (warp_ % 2 == 0) store(scores, warp_ + 1, {});
  }

  __device__ void substitute() const {
    const auto entry = [&](int t) -> __half2& {
      return scratch_.z.at<__half2>(16 * warp_, t, 2 * lane_);
    };
    const auto* diagonal = reinterpret_cast<const Vector<__half2, 4>*>(scratch_.diagonals[warp_]);
    __half2 z[16];
#pragma unroll
    for (int t = 0; t < 16; ++t) z[t] = entry(t);
#pragma unroll
    for (int s = 0; s < 15; ++s) {
#pragma unroll
      for (int piece = (s + 1) / 8; piece < 2; ++piece) {
        const Vector<__half2, 4> column = diagonal[s + 8 * piece + s / 8 * 8];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const int t = 8 * piece + i;
          const __half2 pair = column.at[i / 2];
          if (t > s)
            z[t] = __hfma2(i % 2 == 0 ? __low2half2(pair) : __high2half2(pair), z[s], z[t]);
        }
      }
    }
    if (lane_ / 8 <= warp_) {
#pragma unroll
      for (int t = 1; t < 16; ++t) entry(t) = z[t];
    }
  }

  __device__ void eliminate(uint32_t (&y)[4 * kBlocks]) const {
#pragma unroll
    for (int b = 0; b < kBlocks; ++b)
      sm90::load_block(y + 4 * b, scratch_.z.block(16 * warp_, 16 * b, lane_));
#pragma unroll
    for (int j = kBlocks - 2; j >= 0; --j) {
      uint32_t column[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) column[i] = warp_ > j ? y[4 * j + i] : 0;
      sm90::wgmma_begin(y, column);
      sm90::wgmma_nn(y, column, sm90::Operand(&scratch_.z).rows(j));
      sm90::wgmma_commit();
      sm90::wgmma_wait<0>(y);
    }
  }

  InverseScratch& scratch_;
  int barrier_;
  int warp_;
  int lane_;
};

}  // namespace dropforge::gdn::cuda::chunked
