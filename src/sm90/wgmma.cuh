// Warpgroup matrix products, D[64, N] (+)= A[64, 16] B[16, N], on 16-bit operands. With
// FP8 ones, the inner dimension is 32.
//
// Warp w of the warpgroup holds rows 16 w to 16 w + 15 of D. Lane 4 g + t has, of each 8 columns,
// (g, 2t), (g, 2t + 1), (g + 8, 2t) and (g + 8, 2t + 1). Packed in pairs, 16 such columns are also
// an A operand, so one product's result feeds the next without leaving the registers.
//
// Only describe_rows is for clusters. There a shared address carries its block's rank, and must
// first be cut to 18 bits, which would cost every other kernel instructions in its loop.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/elements.cuh"
#include "sm90/tile.cuh"

namespace dropforge::sm90 {

constexpr int kWarpgroupSize = 128;

/// 16 columns (or, as B, 16 rows) of a Tile, and the steps to the rest of it.
struct Operand {
  uint32_t address;  ///< in units of 16 bytes

  /// `first_row` is a multiple of 8.
  __device__ explicit Operand(const Tile* tile, int first_row = 0)
      : address(shared_address(tile) / 16 + first_row * (Tile::kRowBytes / 16)) {}

  /// Slice `i` along a contiguous inner dimension, which continues in the next tile.
  __device__ uint64_t columns(int i) const { return describe(i / 4 * sizeof(Tile) + i % 4 * 32); }
  /// Slice `i` of the rows, for an operand whose N is contiguous and continues in the next tile.
  __device__ uint64_t rows(int i) const { return describe(i * 16 * Tile::kRowBytes); }

 private:
  __device__ uint64_t describe(uint32_t bytes) const {
    constexpr uint32_t kNextTile = sizeof(Tile) / 16 << 16;
    constexpr uint64_t kNextEightRows = uint64_t{8 * Tile::kRowBytes / 16} << 32;
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
    return (address + (bytes / 16 + kNextTile)) | kNextEightRows | kSwizzle128;
  }
};

/// Describes a B operand that lies unswizzled, as 8 x 8 matrices which are kAlongK matrices apart
/// along the inner dimension and neighbours along N.
template <int kAlongK>
__device__ __forceinline__ uint64_t describe_matrices(const void* base, uint32_t offset_bytes) {
  constexpr uint32_t kMatrix = 8 * 8 * 2 / 16;
  return (shared_address(base) / 16 + (offset_bytes / 16 + (kAlongK * kMatrix << 16))) |
         uint64_t{kMatrix} << 32;
}

/// Describes the first 32 bytes of each row, for either operand. Adding kNextSlice gives the next.
template <int kRows>
__device__ __forceinline__ uint64_t describe_rows(const Rows<kRows>& rows, int first_row = 0) {
  constexpr uint64_t kRest = uint64_t{1} << 62 | uint64_t{1024 / 16} << 32 | 1 << 16;
  return kRest | shared_address(rows.pieces[first_row]) % (1 << 18) / 16;
}
constexpr uint64_t kNextSlice = 32 / 16;

/// Describes the first 16 rows as a B whose N runs along them, and on into the next Rows. Adding
/// kNextRows gives the next 16.
template <int kRows>
__device__ __forceinline__ uint64_t describe_columns(const Rows<kRows>& rows) {
  return describe_rows(rows) + ((sizeof(rows) / 16 - 1) << 16);
}
constexpr uint64_t kNextRows = 16 * 128 / 16;

/// Keeps the compiler from moving accesses to `registers` across this point.
template <int N>
__device__ __forceinline__ void pin(float (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

template <int N>
__device__ __forceinline__ void pin(uint32_t (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

/// Opens a batch of products that read `registers`, which must have their final values.
template <class... Registers>
__device__ __forceinline__ void wgmma_begin(Registers&... registers) {
  (pin(registers), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits until at most kPending batches are running; `results` are those of the finished ones.
template <int kPending, class... Registers>
__device__ __forceinline__ void wgmma_wait(Registers&... results) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  (pin(results), ...);
}

// clang-format off
#define DROPFORGE_4(c, d, i) c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3])
#define DROPFORGE_8(c, d, i) DROPFORGE_4(c, d, i), DROPFORGE_4(c, d, i + 4)
#define DROPFORGE_16(c, d, i) DROPFORGE_8(c, d, i), DROPFORGE_8(c, d, i + 8)
#define DROPFORGE_32(c, d, i) DROPFORGE_16(c, d, i), DROPFORGE_16(c, d, i + 16)
#define DROPFORGE_40(c, d, i) DROPFORGE_32(c, d, i), DROPFORGE_8(c, d, i + 32)
#define DROPFORGE_64(c, d, i) DROPFORGE_32(c, d, i), DROPFORGE_32(c, d, i + 32)
#define DROPFORGE_A(a) "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])
#define DROPFORGE_D8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define DROPFORGE_D16 DROPFORGE_D8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define DROPFORGE_D32 DROPFORGE_D16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define DROPFORGE_D40 DROPFORGE_D32 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define DROPFORGE_D64 DROPFORGE_D40 ",%40,%41,%42,%43,%44,%45,%46,%47" \
                                    ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define DROPFORGE_WGMMA(shape, ...)                                                    \
  if constexpr (std::is_same_v<Element, bf16>) {                                       \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.bf16.bf16 " __VA_ARGS__); \
  } else {                                                                             \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.f16.f16 " __VA_ARGS__);   \
  }

/// D[64, 64] = A B^T over 16 kSteps columns, with A in registers. The first step only writes D, so
/// that the compiler does not keep D's registers reserved up to here.
template <class Element, int kSteps>
__device__ __forceinline__ void wgmma_nt(float (&d)[32], const uint32_t (&a)[4 * kSteps], Operand b) {
  DROPFORGE_WGMMA("m64n64k16", "{" DROPFORGE_D32 "}, {%32,%33,%34,%35}, %36, 0, 1, 1, 0;"
                  : DROPFORGE_32("=f", d, 0) : DROPFORGE_A(a), "l"(b.columns(0)))
#pragma unroll
  for (int i = 1; i < kSteps; ++i) {
    DROPFORGE_WGMMA("m64n64k16", "{" DROPFORGE_D32 "}, {%32,%33,%34,%35}, %36, 1, 1, 1, 0;"
                    : DROPFORGE_32("+f", d, 0) : DROPFORGE_A((a + 4 * i)), "l"(b.columns(i)))
  }
}

/// The same with A in shared memory.
template <class Element, int kSteps>
__device__ __forceinline__ void wgmma_nt(float (&d)[32], Operand a, Operand b) {
  DROPFORGE_WGMMA("m64n64k16", "{" DROPFORGE_D32 "}, %32, %33, 0, 1, 1, 0, 0;"
                  : DROPFORGE_32("=f", d, 0) : "l"(a.columns(0)), "l"(b.columns(0)))
#pragma unroll
  for (int i = 1; i < kSteps; ++i) {
    DROPFORGE_WGMMA("m64n64k16", "{" DROPFORGE_D32 "}, %32, %33, 1, 1, 1, 0, 0;"
                    : DROPFORGE_32("+f", d, 0) : "l"(a.columns(i)), "l"(b.columns(i)))
  }
}

/// D[64, 32] = A B^T in the same way.
template <class Element, int kSteps>
__device__ __forceinline__ void wgmma_nt(float (&d)[16], Operand a, Operand b) {
  DROPFORGE_WGMMA("m64n32k16", "{" DROPFORGE_D16 "}, %16, %17, 0, 1, 1, 0, 0;"
                  : DROPFORGE_16("=f", d, 0) : "l"(a.columns(0)), "l"(b.columns(0)))
#pragma unroll
  for (int i = 1; i < kSteps; ++i) {
    DROPFORGE_WGMMA("m64n32k16", "{" DROPFORGE_D16 "}, %16, %17, 1, 1, 1, 0, 0;"
                    : DROPFORGE_16("+f", d, 0) : "l"(a.columns(i)), "l"(b.columns(i)))
  }
}

/// Columns 32 kHalf to 32 kHalf + 31 of D += A B^T, with A in registers and B a descriptor.
template <class Element, int kHalf>
__device__ __forceinline__ void wgmma_nt_half(float (&d)[32], const uint32_t* a, uint64_t b) {
  DROPFORGE_WGMMA("m64n32k16", "{" DROPFORGE_D16 "}, {%16,%17,%18,%19}, %20, 1, 1, 1, 0;"
                  : DROPFORGE_16("+f", d, 16 * kHalf) : DROPFORGE_A(a), "l"(b))
}

/// D[64, 128] += A B, with A in registers and B = Operand::rows.
template <class Element>
__device__ __forceinline__ void wgmma_nn(float (&d)[64], const uint32_t* a, uint64_t b) {
  DROPFORGE_WGMMA("m64n128k16", "{" DROPFORGE_D64 "}, {%64,%65,%66,%67}, %68, 1, 1, 1, 1;"
                  : DROPFORGE_64("+f", d, 0) : DROPFORGE_A(a), "l"(b))
}

/// D[64, 64] += A B with all three in fp16, D packed in pairs.
__device__ __forceinline__ void wgmma_nn(uint32_t (&d)[16], const uint32_t* a, uint64_t b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f16.f16.f16 "
               "{" DROPFORGE_D16 "}, {%16,%17,%18,%19}, %20, 1, 1, 1, 1;"
               : DROPFORGE_16("+r", d, 0) : DROPFORGE_A(a), "l"(b));
}

// D[64, N] += A B^T, one instruction each. `i` to `add` are the numbers of the operands after D.
// Without kAdd they overwrite D. With kByColumns it is A B, and B comes from describe_columns.
#define DROPFORGE_PRODUCTS(n, list, d_operands, i, j, k, l, m, add)                                   \
  template <class Element, bool kByColumns = false>                                                   \
  __device__ __forceinline__ void wgmma(float (&d)[n / 2], const uint32_t* a, uint64_t b) {           \
    DROPFORGE_WGMMA("m64n" #n "k16", "{" list "}, {" i "," j "," k "," l "}, " m ", 1, 1, 1, " add ";" \
                    : d_operands : DROPFORGE_A(a), "l"(b), "n"(int{kByColumns}))                      \
  }                                                                                                   \
  template <class Element, bool kAdd = true>                                                          \
  __device__ __forceinline__ void wgmma(float (&d)[n / 2], uint64_t a, uint64_t b) {                  \
    DROPFORGE_WGMMA("m64n" #n "k16", "{" list "}, " i ", " j ", " k ", 1, 1, 0, 0;"                   \
                    : d_operands : "l"(a), "l"(b), "n"(int{kAdd}))                                    \
  }                                                                                                   \
  template <bool kAdd>                                                                                \
  __device__ __forceinline__ void wgmma_fp8(float (&d)[n / 2], const uint32_t* a, uint64_t b) {       \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k32.f32.e4m3.e4m3 "                          \
                 "{" list "}, {" i "," j "," k "," l "}, " m ", " add ", 1, 1;"                       \
                 : d_operands : DROPFORGE_A(a), "l"(b), "n"(int{kAdd}));                              \
  }                                                                                                   \
  template <bool kAdd>                                                                                \
  __device__ __forceinline__ void wgmma_fp8(float (&d)[n / 2], uint64_t a, uint64_t b) {              \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k32.f32.e4m3.e4m3 "                          \
                 "{" list "}, " i ", " j ", " k ", 1, 1;"                                             \
                 : d_operands : "l"(a), "l"(b), "n"(int{kAdd}));                                      \
  }
DROPFORGE_PRODUCTS(8, "%0,%1,%2,%3", DROPFORGE_4("+f", d, 0), "%4", "%5", "%6", "%7", "%8", "%9")
DROPFORGE_PRODUCTS(16, DROPFORGE_D8, DROPFORGE_8("+f", d, 0), "%8", "%9", "%10", "%11", "%12", "%13")
DROPFORGE_PRODUCTS(32, DROPFORGE_D16, DROPFORGE_16("+f", d, 0), "%16", "%17", "%18", "%19", "%20", "%21")
DROPFORGE_PRODUCTS(64, DROPFORGE_D32, DROPFORGE_32("+f", d, 0), "%32", "%33", "%34", "%35", "%36", "%37")
DROPFORGE_PRODUCTS(80, DROPFORGE_D40, DROPFORGE_40("+f", d, 0), "%40", "%41", "%42", "%43", "%44", "%45")
DROPFORGE_PRODUCTS(128, DROPFORGE_D64, DROPFORGE_64("+f", d, 0), "%64", "%65", "%66", "%67", "%68", "%69")
// clang-format on

#undef DROPFORGE_PRODUCTS
#undef DROPFORGE_4
#undef DROPFORGE_8
#undef DROPFORGE_16
#undef DROPFORGE_32
#undef DROPFORGE_40
#undef DROPFORGE_64
#undef DROPFORGE_A
#undef DROPFORGE_D8
#undef DROPFORGE_D16
#undef DROPFORGE_D32
#undef DROPFORGE_D40
#undef DROPFORGE_D64
#undef DROPFORGE_WGMMA

/// Rounds an accumulator into A operands, four words for each 16 columns.
template <class Element, int N>
__device__ __forceinline__ void to_operand(const float (&d)[2 * N], uint32_t (&a)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) a[i] = pack<Element>(d[2 * i], d[2 * i + 1]);
}

/// Trades registers between a block's warpgroups; each thread of this one ends with kCount.
template <int kCount>
__device__ __forceinline__ void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ __forceinline__ void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

}  // namespace dropforge::sm90
