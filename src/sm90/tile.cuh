// The shared-memory tile that TMA, wgmma and the matrix loads and stores all understand.
#pragma once

#include <cstdint>

namespace dropforge::sm90 {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/// A kernel's dynamic shared memory. The shuffle hides where the address came from: in a cluster it
/// takes a slow special register to find, and the compiler would do that again in every step.
template <class Shared>
__device__ __forceinline__ Shared& dynamic_shared() {
  extern __shared__ __align__(1024) unsigned char memory[];
  return *static_cast<Shared*>(
      __cvta_shared_to_generic(__shfl_sync(~0U, shared_address(memory), 0)));
}

/// 64 x 64 elements of 16 bits. A row's eight 16-byte pieces are permuted by the row's number
/// (the 128-byte swizzle), so that reading down a column meets no bank conflict.
struct alignas(1024) Tile {
  static constexpr int kSide = 64;
  static constexpr int kRowBytes = 128;

  char bytes[kSide * kRowBytes];

  static __device__ __forceinline__ uint32_t offset(uint32_t row, uint32_t column) {
    return row * kRowBytes + (2 * column ^ row % 8 * 16);
  }

  // The two below swizzle the finished address, and not the offset. Otherwise the compiler keeps
  // every variant of a lane's offset in a register of its own, across a pipeline's whole loop.

  /// The element at (first_row + row, column), where first_row is a multiple of 8.
  template <class T>
  __device__ __forceinline__ T& at(uint32_t first_row, uint32_t row, uint32_t column) {
    const uint32_t address = shared_address(this) + first_row * kRowBytes + 2 * column;
    return *static_cast<T*>(__cvta_shared_to_generic((address ^ row % 8 * 16) + row * kRowBytes));
  }

  /// This lane's address for moving the 16 x 16 block at (row, column) as it is.
  __device__ __forceinline__ uint32_t block(int row, int column, uint32_t lane) const {
    return (shared_address(this) + row * kRowBytes + offset(lane % 16, lane / 16 * 8)) ^ 2 * column;
  }

  /// The same for moving it transposed.
  __device__ __forceinline__ uint32_t transposed_block(int row, int column, uint32_t lane) const {
    return shared_address(this) + row * kRowBytes +
           offset(lane % 8 + lane / 16 * 8, column + (lane & 8));
  }
};

/// Any multiple of 8 rows of 128 bytes, swizzled as a Tile's are.
template <int kRows>
struct alignas(1024) Rows {
  uint4 pieces[kRows][8];

  __device__ __forceinline__ uint4& piece(uint32_t row, uint32_t i) {
    return pieces[row][i ^ row % 8];
  }
};

/// Starts to copy an aligned piece of 4, 8 or 16 bytes from global memory, or zeros in its place.
/// Only the largest can pass the L1 by.
template <class Piece>
__device__ __forceinline__ void gather(Piece& to, const void* from, bool zeros = false) {
#define DROPFORGE_GATHER(level)                                                 \
  asm volatile("{.reg .pred z; setp.ne.b32 z, %2, 0; cp.async." level           \
               ".shared.global [%0], [%1], %3, z;}" ::"r"(shared_address(&to)), \
               "l"(from), "r"(int{zeros}), "n"(sizeof(Piece))                   \
               : "memory")
  if constexpr (sizeof(Piece) == 16) {
    DROPFORGE_GATHER("cg");
  } else {
    DROPFORGE_GATHER("ca");
  }
#undef DROPFORGE_GATHER
}

/// Ends a batch of those copies.
__device__ __forceinline__ void commit_gathers() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

/// Waits until at most kPending of this thread's batches are under way.
template <int kPending>
__device__ __forceinline__ void await_gathers() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// A warp moves a 16 x 16 block between shared memory and the four words of a wgmma A operand.

__device__ __forceinline__ void load_block(uint32_t* a, uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3])
               : "r"(address)
               : "memory");
}

__device__ __forceinline__ void load_transposed_block(uint32_t* a, uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3])
               : "r"(address)
               : "memory");
}

__device__ __forceinline__ void store_block(uint32_t address, const uint32_t* a) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(address),
               "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])
               : "memory");
}

__device__ __forceinline__ void store_transposed_block(uint32_t address, const uint32_t* a) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(address),
               "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])
               : "memory");
}

/// Makes the writes to shared memory that this thread has made or seen visible to wgmma and TMA.
__device__ __forceinline__ void publish_tiles() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

}  // namespace dropforge::sm90
