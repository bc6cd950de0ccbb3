// wgmma with both 16-bit operands in shared memory, either way round, and up to 256 columns.
#pragma once

#include <cstdint>
#include <type_traits>

#include "sm90/wgmma.cuh"

namespace dropforge::sm90 {

/// How an operand's 128-byte rows run.
enum class Along : uint8_t {
  kInner,  ///< along the inner dimension, as describe_rows has them
  kOuter,  ///< along M or N, as describe_columns has them
};

template <Along kAlong, int kRows>
__device__ __forceinline__ uint64_t describe(const Rows<kRows>& rows) {
  return kAlong == Along::kInner ? describe_rows(rows) : describe_columns(rows);
}

/// From one product's descriptor to the next one's.
constexpr uint64_t next_slice(Along along) {
  return along == Along::kInner ? kNextSlice : kNextRows;
}

// clang-format off
#define DROPFORGE_8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                       "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define DROPFORGE_32(i) DROPFORGE_8(i), DROPFORGE_8(i + 8), DROPFORGE_8(i + 16), DROPFORGE_8(i + 24)
#define DROPFORGE_D8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define DROPFORGE_D32 DROPFORGE_D8 ",%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19" \
                                   ",%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define DROPFORGE_D48 DROPFORGE_D32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define DROPFORGE_D64 DROPFORGE_D48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define DROPFORGE_D96 DROPFORGE_D64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79" \
                                    ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define DROPFORGE_D128 DROPFORGE_D96 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106" \
                                     ",%107,%108,%109,%110,%111,%112,%113,%114,%115,%116,%117" \
                                     ",%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define DROPFORGE_WGMMA(n, type, list, a_b, flag, transposes, ...)                             \
  asm volatile("{.reg .pred add; setp.ne.b32 add, " flag ", 0; "                               \
               "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type                 \
               " {" list "}, " a_b ", add, 1, 1, " transposes ";}"                             \
               : __VA_ARGS__                                                                   \
               : "l"(a), "l"(b), "r"(int{add}), "n"(int{kA == Along::kOuter}), "n"(int{kB == Along::kOuter}))

// D[64, N] += A B^T. Without `add` it overwrites D. The strings number the operands after D.
#define DROPFORGE_PRODUCT(n, list, a_b, flag, transposes, ...)                                        \
  template <class Element, Along kA, Along kB>                                                        \
  __device__ __forceinline__ void wgmma_shared(float (&d)[n / 2], uint64_t a, uint64_t b, bool add) { \
    if constexpr (std::is_same_v<Element, bf16>) {                                                    \
      DROPFORGE_WGMMA(n, "bf16", list, a_b, flag, transposes, __VA_ARGS__);                           \
    } else {                                                                                          \
      DROPFORGE_WGMMA(n, "f16", list, a_b, flag, transposes, __VA_ARGS__);                            \
    }                                                                                                 \
  }
DROPFORGE_PRODUCT(16, DROPFORGE_D8, "%8, %9", "%10", "%11, %12", DROPFORGE_8(0))
DROPFORGE_PRODUCT(64, DROPFORGE_D32, "%32, %33", "%34", "%35, %36", DROPFORGE_32(0))
DROPFORGE_PRODUCT(96, DROPFORGE_D48, "%48, %49", "%50", "%51, %52",
                  DROPFORGE_32(0), DROPFORGE_8(32), DROPFORGE_8(40))
DROPFORGE_PRODUCT(128, DROPFORGE_D64, "%64, %65", "%66", "%67, %68", DROPFORGE_32(0), DROPFORGE_32(32))
DROPFORGE_PRODUCT(192, DROPFORGE_D96, "%96, %97", "%98", "%99, %100",
                  DROPFORGE_32(0), DROPFORGE_32(32), DROPFORGE_32(64))
DROPFORGE_PRODUCT(256, DROPFORGE_D128, "%128, %129", "%130", "%131, %132",
                  DROPFORGE_32(0), DROPFORGE_32(32), DROPFORGE_32(64), DROPFORGE_32(96))
// clang-format on

#undef DROPFORGE_PRODUCT
#undef DROPFORGE_WGMMA
#undef DROPFORGE_8
#undef DROPFORGE_32
#undef DROPFORGE_D8
#undef DROPFORGE_D32
#undef DROPFORGE_D48
#undef DROPFORGE_D64
#undef DROPFORGE_D96
#undef DROPFORGE_D128

}  // namespace dropforge::sm90
